"""`lost-update`"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradwatch.ledger.accounts import Applied, Closed
from gradwatch.ledger.books import Ledger
from gradwatch.model import events as ev
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Leaf, Optimizer, Site
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Case, Rule, TraceLine, on

_STUCK_PATIENCE = 24
_HALF = ("bfloat16", "float16")


@dataclass
class _Stuck:
    optimizer: Optimizer
    first_step: int
    digest: ev.Digest
    steps: int = 0
    share: float | None = None


@dataclass
class _Resets:
    optimizer: Optimizer
    starts: int
    first_step: int
    count: int = 0
    since: int = 0
    longest: int = 0
    """The checked steps since the last reset, and the most between any two."""
    undone: int = 0
    site: Site | None = None


class LostUpdate(Rule):
    name = "lost-update"
    group = "Lost"
    severity = "warning"
    summary = """
        An update ran and had no lasting effect: it was rounded away, had a zero learning rate, or was overwritten.
    """
    why = """
        bfloat16 keeps about three digits, so a step below 0.4% of a weight rounds back to the old value. A schedule
        that is too short leaves the rate at zero. Restoring a backup after the step, or copying between networks the
        wrong way round, undoes it.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=3)
        for _ in range(12):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            schedule.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=12)
        for _ in range(12):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            schedule.step()
    """
    limits = """
        A zero rate must hold for the whole optimizer, in the last quarter of its steps or more. Rounding is reported
        for 16-bit tensors that never move, and for others only if nothing in the optimizer does. Overwriting is
        reported when the tensor keeps returning to its first value under one optimizer. Runs that are restarted on
        purpose look the same, unless they also build the optimizer again or reload its state.
    """
    evidence = """
        The share of the elements that were rounded back, the number of steps at a zero rate, or the number of updates
        undone.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._rates: dict[Optimizer, tuple[int, int]] = {}
        """For each optimizer now at a zero rate, its steps before that, and the run's step when it began."""
        self._stuck: dict[Leaf, _Stuck] = {}
        self._moving: set[Leaf] = set()
        self._swapped: set[Leaf] = set()
        self._resets: dict[Leaf, _Resets] = {}

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        if fact.step and fact.step.has_zero_rate and fact.accounts and len(self._rates) < 1000:
            self._rates.setdefault(fact.step.optimizer, (fact.step.optimizer.steps - 1, fact.update.step))
        elif fact.step:
            self._rates.pop(fact.step.optimizer, None)

    @on(ev.Stepped)
    def stepped(self, event: ev.Stepped) -> None:
        if event.moved:
            self._rates.pop(event.optimizer, None)  # it sets its own rate
        self._moving.update(event.moved)
        for leaf in event.digests if self._resets else ():
            if resets := self._resets.get(leaf):
                resets.since += 1
        for leaf, digest in event.digests.items() if self._stuck else ():
            if leaf in self._stuck and self._stuck[leaf].digest != digest:  # perhaps in a step that was not looked at
                del self._stuck[leaf]
                self._moving.add(leaf)
        for leaf in () if event.optimizer in self._rates else event.stuck - self._moving:
            stuck = self._stuck.setdefault(leaf, _Stuck(event.optimizer, self.ledger.step, event.digests[leaf]))
            stuck.steps += 1
            if stuck.steps < _STUCK_PATIENCE and (leaf.dtype in _HALF or not event.moved):
                self.ask_for_values(1)  # compensated summation moves it only now and then
            if stuck.steps == 3 and leaf.dtype in _HALF:
                self.feedback.changes.update(event.optimizer.leaves[:64])
        if event.changes and self._stuck:
            sizes = {leaf: leaf.size for leaf in event.changes}
            share = sum(change.unchanged * sizes[leaf] for leaf, change in event.changes.items()) / sum(sizes.values())
            for stuck in self._stuck.values():
                stuck.share = share if stuck.optimizer is event.optimizer else stuck.share
            self.feedback.changes.difference_update(event.changes)

    @on(ev.Moved)
    def moved(self, event: ev.Moved) -> None:
        account, leaf = self.ledger.accounts.get(event.leaf), event.leaf
        if account and account.pending and not account.read_at:
            self._swapped.add(leaf)  # other weights stand in for the pass, and the trained ones are kept elsewhere
        if not account or event.digest is None or event.digest != account.first_digest or event.is_uniform:
            return
        if leaf in self._moving and leaf not in self._swapped and (update := account.last_update) and update.owner:
            resets = self._resets.get(leaf)
            if resets is None or (resets.optimizer, resets.starts) != (update.owner, update.owner.starts):
                resets = self._resets[leaf] = _Resets(update.owner, update.owner.starts, update.step, since=1)
            if resets.since:
                resets.count, resets.longest, resets.since = resets.count + 1, max(resets.longest, resets.since), 0
                resets.undone = account.updates
                if resets.count < 3:
                    self.ask_for_values(min(resets.longest, _STUCK_PATIENCE) + 1)
                if resets.count == 2:
                    self.feedback.writes.add(leaf)

    @on(ev.Overwritten)
    def overwritten(self, event: ev.Overwritten) -> None:
        resets, account = self._resets.get(event.leaf), self.ledger.accounts.get(event.leaf)
        if resets and account and event.digest == account.first_digest:
            resets.site = resets.site or event.site
            self.feedback.writes.discard(event.leaf)

    @on(Closed)
    def closed(self, fact: Closed) -> None:
        leaf = fact.account.leaf
        self._moving.discard(leaf)
        self._swapped.discard(leaf)
        if leaf in self._stuck and (self._stuck[leaf].steps < 5 or len(self._stuck) > 10_000):
            del self._stuck[leaf]
        if leaf in self._resets and (self._resets[leaf].count < 3 or len(self._resets) > 10_000):
            del self._resets[leaf]

    def verdicts(self, is_cut_short: bool) -> Iterator[Case]:
        for optimizer, (before, step) in self._rates.items():
            if before or not is_cut_short:
                yield _zero_rate(optimizer, before, step)
        for optimizer in dict.fromkeys(stuck.optimizer for stuck in self._stuck.values()):
            leaves = [leaf for leaf, stuck in self._stuck.items() if stuck.optimizer is optimizer]
            if len(leaves) < sum(not leaf.is_frozen for leaf in optimizer.leaves):
                leaves = [leaf for leaf in leaves if leaf.dtype in _HALF]
            if leaves:
                yield _rounded(leaves, self._stuck[leaves[0]])
        undone = {leaf: resets for leaf, resets in self._resets.items() if resets.since <= resets.longest + 1}
        for optimizer in dict.fromkeys(resets.optimizer for resets in undone.values()):
            leaves = [leaf for leaf, resets in undone.items() if resets.optimizer is optimizer]
            yield _undone(leaves, undone[leaves[0]])


def _zero_rate(optimizer: Optimizer, before: int, step: int) -> Case:
    steps = optimizer.steps - before
    return Case(
        optimizer.last_step,
        f"the learning rate is zero{f' from step {step} on' if before else ''}, so steps leave {TENSORS} unchanged",
        "make the schedule as long as the run, and step it as often as it expects"
        if before
        else "set a learning rate above zero",
        step,
        [
            TraceLine("optimizer", "the optimizer is created", optimizer.made_at),
            TraceLine("update", "this step has a rate of zero", optimizer.last_step, step),
        ],
        dict.fromkeys(leaf for leaf in optimizer.leaves if not leaf.is_frozen),
        count=steps,
        evidence=f"{steps} of {counted(optimizer.steps, 'step')} ran at a learning rate of zero",
        least=min(max(4, optimizer.steps // 4), PATIENCE),
        patience=PATIENCE,
    )


def _rounded(leaves: list[Leaf], stuck: _Stuck) -> Case:
    site, dtype = stuck.optimizer.last_step, leaves[0].dtype
    share = 1.0 if stuck.share is None else stuck.share
    return Case(
        site,
        f"each update of {TENSORS} is too small for {dtype}, and is rounded away",
        "keep the weights in float32, and use `torch.autocast` for speed"
        if dtype in _HALF
        else "raise the learning rate",
        stuck.first_step,
        [TraceLine("update", "there is a gradient, but the step leaves the value as it was", site, stuck.first_step)],
        dict.fromkeys(leaves),
        count=stuck.steps,
        evidence=f"{percent(share)} of the sampled elements with a gradient kept their old value in {dtype}",
        least=5,
        patience=_STUCK_PATIENCE,
    )


def _undone(leaves: list[Leaf], resets: _Resets) -> Case:
    step = resets.optimizer.last_step
    return Case(
        resets.site or step,
        f"the updates of {TENSORS} are overwritten with the starting values, again and again",
        "restore a backup before `step()`, not after it, and check which way any copy between networks goes",
        resets.first_step,
        [
            TraceLine("update", "the step changes the tensor", step, resets.first_step),
            TraceLine("overwrite", "this puts its first value back", resets.site),
        ],
        dict.fromkeys(leaves),
        count=resets.count,
        evidence=f"after {counted(resets.undone, 'update')}, the sampled elements were back at their first values",
        least=3,
        patience=50,
    )
