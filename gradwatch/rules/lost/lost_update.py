"""`lost-update`"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradwatch.ledger.facts import Applied, Moved
from gradwatch.ledger.records import Cohort, OptimizerRecord
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model.labels import counted
from gradwatch.model.measures import UpdateMeasured
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.rules.common.depth import has_vanished
from gradwatch.rules.common.queries import percent
from gradwatch.rules.common.setbacks import SHORTEST_PERIOD, Setbacks
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Draft, Outbox, Rule, TraceLine, on

_STUCK_PATIENCE = 24
_MOST_MISSES = 4
_HALF = ("bfloat16", "float16")


@dataclass
class _Stuck:
    optimizer: OptimizerRecord
    first_step: int
    digest: ev.Digest
    steps_before: int
    steps: int = 0
    share: float | None = None
    norm: float = 0.0
    """The largest that its gradient was measured at."""


@dataclass
class _Resets:
    optimizer: OptimizerRecord
    loads: int
    first_step: int
    last_well: int | None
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
        for 16-bit tensors that never move, and for others only if nothing in the optimizer does, or if their gradient
        has vanished: to a norm below 1e-10 for a matrix, and below 1e-14 for a float32 vector. Overwriting is
        reported when the tensor keeps returning to its first value under one optimizer. It is also reported when a
        write recurs with a fixed period and takes the weights more than half of the way back, as their average does,
        unless it interpolates in a straight line. Runs that are restarted on purpose look the same, unless they also
        build the optimizer again or reload its state.
    """
    evidence = """
        The share of the elements that were rounded back, the number of steps at a zero rate, or the number of updates
        undone.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._rates: dict[OptimizerRecord, tuple[int, int]] = {}
        """For each optimizer now at a zero rate, its steps before that, and the run's step when it began."""
        self._stuck: dict[Leaf, _Stuck] = {}
        self._moving: set[Leaf] = set()
        self._swapped: set[Leaf] = set()
        self._resets: dict[Leaf, _Resets] = {}
        self._setbacks: dict[OptimizerRecord, Setbacks] = {}
        self._checks = self._checked_at = self._checked_before = 0
        """How many steps have been sampled, and which was the latest before the last gap in the sampling."""

    @on(Applied, if_routine=("_rates", "_setbacks"))
    def applied(self, fact: Applied) -> None:
        if fact.step and (optimizer := fact.update.owner):
            if fact.step.rate == 0 and fact.cohorts and len(self._rates) < 1000:
                self._rates.setdefault(optimizer, (optimizer.steps - 1, fact.update.step))
            elif self._rates:
                self._rates.pop(optimizer, None)
            one = self._setbacks.get(optimizer) if self._setbacks else None
            if one and optimizer.steps == one.written_at + one.period and one.misses < _MOST_MISSES:
                self.ask(Measurement.VALUES, [one.leaf], passes=1, purpose="weights")
                if one.count and not one.site:
                    self.ask(Measurement.FORWARD_TRACE, [one.leaf], passes=1, purpose=Purpose.WRITES)

    @on(ev.WeightsSampled)
    def sampled(self, event: ev.WeightsSampled) -> None:
        for optimizer, one in self._setbacks.items():
            if (sample := event.samples.get(one.leaf)) and one.is_waiting and not event.is_after_step:
                one.sampled(sample, self.ledger.step)
            elif sample and event.is_after_step and optimizer.steps == one.written_at + one.period:
                one.trained = sample

    def _written(self, cohort: Cohort, optimizer: OptimizerRecord) -> None:
        """The program has written to weights that the optimizer trains."""
        one = self._setbacks.get(optimizer)
        if one is None and optimizer.steps >= SHORTEST_PERIOD and len(self._setbacks) < 2:
            one = self._setbacks[optimizer] = Setbacks(max(cohort.leaves, key=lambda leaf: leaf.size))
        if one and one.leaf in cohort.leaves and optimizer.steps > one.written_at and one.misses < _MOST_MISSES:
            one.written(optimizer.steps)
            one.misses += one.period < SHORTEST_PERIOD
            self.ask(Measurement.VALUES, [one.leaf], passes=1, purpose="weights")

    @on(UpdateMeasured)
    def measured(self, event: UpdateMeasured) -> None:
        for leaf, norm in zip(event.leaves, event.grad_norms) if self._stuck else ():
            if stuck := self._stuck.get(leaf):
                stuck.norm = max(stuck.norm, norm)

    @on(ev.StepChecked)
    def checked(self, event: ev.StepChecked) -> None:
        optimizer, step = self.ledger.record_of(event.optimizer), self.ledger.step
        self._checked_before = self._checked_at if step > self._checked_at + 1 else self._checked_before
        self._checks, self._checked_at = self._checks + 1, step
        if event.moved:
            self._rates.pop(optimizer, None)  # it sets its own rate
        self._moving.update(event.moved)
        for leaf in event.digests.keys() & self._resets.keys():
            self._resets[leaf].since += 1
        for leaf in event.digests.keys() & self._stuck.keys():
            if self._stuck[leaf].digest != event.digests[leaf]:  # perhaps in a step that was not sampled
                del self._stuck[leaf]
                self._moving.add(leaf)
        wants_values = wants_changes = False
        for leaf in () if optimizer in self._rates else event.stuck - self._moving:
            stuck = self._stuck.setdefault(leaf, _Stuck(optimizer, step, event.digests[leaf], optimizer.steps - 1))
            stuck.steps += 1
            # Compensated summation moves a 16-bit weight only now and then.
            wants_values |= stuck.steps < _STUCK_PATIENCE and (leaf.dtype in _HALF or not event.moved)
            wants_values |= stuck.steps < 5 and has_vanished(leaf, stuck.norm)
            wants_changes |= stuck.steps == 3 and leaf.dtype in _HALF
        if wants_values:
            self.ask(Measurement.VALUES, passes=self._passes_for(1))
        if wants_changes:
            self.ask(Measurement.VALUES, optimizer.leaves[:64], self._passes_for(2), purpose="changes")
        if event.changes and self._stuck:
            kept = sum(change.unchanged * leaf.size for leaf, change in event.changes.items())
            for stuck in self._stuck.values():
                if stuck.optimizer is optimizer:
                    stuck.share = kept / max(sum(leaf.size for leaf in event.changes), 1)
            self.withdraw(Measurement.VALUES, purpose="changes")

    def _passes_for(self, steps: int) -> int:
        return steps * -(-self.ledger.backwards // max(self.ledger.step, 1))

    @on(Moved)
    def moved(self, fact: Moved) -> None:
        cohort, update = fact.cohort, fact.cohort.last_update
        if cohort.pending and not cohort.read_at:
            self._swapped.update(
                cohort.leaves
            )  # other weights stand in for the pass, and the trained are kept elsewhere
        if not update or not (optimizer := update.owner):
            return
        if not fact.is_reset:
            return None if cohort.pending else self._written(cohort, optimizer)
        last_well, newest = self._checked_before or (0 if self._checks < update.step else None), None
        for leaf in (self._moving & cohort.leaves.keys()) - self._swapped:
            resets = self._resets.get(leaf)
            if resets is None or (resets.optimizer, resets.loads) != (optimizer, optimizer.loads):
                resets = self._resets[leaf] = _Resets(optimizer, optimizer.loads, update.step, last_well, since=1)
            if resets.since:
                resets.count, resets.longest, resets.since = resets.count + 1, max(resets.longest, resets.since), 0
                resets.undone, newest = cohort.updates, resets
        if newest and newest.count < 3:
            period = min(newest.longest, _STUCK_PATIENCE) if newest.count > 1 else _STUCK_PATIENCE
            self.ask(Measurement.VALUES, passes=self._passes_for(period + 1))
        if newest and newest.count == 2:
            self.ask(
                Measurement.FORWARD_TRACE,
                (leaf for leaf, resets in self._resets.items() if not resets.site),
                passes=16,
                purpose=Purpose.WRITES,
            )

    @on(ev.Overwritten)
    def overwritten(self, event: ev.Overwritten) -> None:
        for optimizer, one in self._setbacks.items():
            if one.leaf is event.leaf and event.site.place != optimizer.last_step.place:
                one.site = event.site
        if event.is_reset and (resets := self._resets.get(event.leaf)):
            resets.site = resets.site or event.site
            self.withdraw(Measurement.FORWARD_TRACE, purpose=Purpose.WRITES)

    @on(ev.LeavesDied)
    def died(self, event: ev.LeavesDied) -> None:
        self._moving.difference_update(event.leaves)
        self._swapped.difference_update(event.leaves)
        for leaf in event.leaves if self._stuck or self._resets else ():
            if leaf in self._stuck and (self._stuck[leaf].steps < 5 or len(self._stuck) > 10_000):
                del self._stuck[leaf]
            if leaf in self._resets and (self._resets[leaf].count < 3 or len(self._resets) > 10_000):
                del self._resets[leaf]

    def _trainable(self, optimizer: OptimizerRecord) -> list[Leaf]:
        return [leaf for leaf in optimizer.leaves if not ((cohort := self.ledger.cohort_of(leaf)) and cohort.is_frozen)]

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        for optimizer, (before, step) in self._rates.items():
            if before or not is_cut_short:
                yield _zero_rate(optimizer, self._trainable(optimizer), before, step, not (before or self._moving))
        for optimizer in dict.fromkeys(stuck.optimizer for stuck in self._stuck.values()):
            leaves = [leaf for leaf, stuck in self._stuck.items() if stuck.optimizer is optimizer]
            if faint := [self._stuck[leaf] for leaf in leaves if has_vanished(leaf, self._stuck[leaf].norm)]:
                yield _vanished(leaves, max(faint, key=lambda stuck: (stuck.steps, -stuck.norm)))
                continue
            if len(leaves) < len(self._trainable(optimizer)):
                leaves = [leaf for leaf in leaves if leaf.dtype in _HALF]
            if leaves:
                yield _rounded(leaves, self._stuck[leaves[0]])
        trained = [optimizer for optimizer in self.ledger.optimizers() if optimizer.steps] if self._setbacks else []
        for optimizer, one in self._setbacks.items():
            # Replicas that are averaged with each other, as in federated learning, go back in the same way.
            shapes = [leaf.shape for leaf in optimizer.leaves]
            if one.count and not any([x.shape for x in o.leaves] == shapes for o in trained if o is not optimizer):
                yield _set_back(optimizer, self._trainable(optimizer), one)
        undone = {leaf: resets for leaf, resets in self._resets.items() if resets.since <= resets.longest + 1}
        for optimizer in dict.fromkeys(resets.optimizer for resets in undone.values()):
            leaves = [leaf for leaf, resets in undone.items() if resets.optimizer is optimizer]
            yield _undone(leaves, max((undone[leaf] for leaf in leaves), key=lambda one: bool(one.site)), self._checks)


def _zero_rate(optimizer: OptimizerRecord, leaves: list[Leaf], before: int, step: int, is_total: bool) -> Draft:
    steps = optimizer.steps - before
    return Draft(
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
        dict.fromkeys(leaves),
        count=steps,
        evidence=f"{steps} of {counted(optimizer.steps, 'step')} ran at a learning rate of zero",
        severity="error" if is_total else None,  # nothing in the run has trained
        least=min(max(4, optimizer.steps // 4), PATIENCE),
        patience=PATIENCE,
    )


def _rounded(leaves: list[Leaf], stuck: _Stuck) -> Draft:
    site, dtype = stuck.optimizer.last_step, leaves[0].dtype
    share = 1.0 if stuck.share is None else stuck.share
    return Draft(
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
        last_well=0 if stuck.steps < stuck.optimizer.steps - stuck.steps_before else None,
    )


def _vanished(leaves: list[Leaf], stuck: _Stuck) -> Draft:
    draft = _rounded(leaves, stuck)
    draft.message = f"the gradient of {TENSORS} is so small that each update is rounded away"
    draft.help = "look for what shrinks the gradient on its way: a tiny factor, saturation, or depth without residuals"
    draft.evidence = f"the sampled elements stayed bit for bit the same, under a gradient as small as {stuck.norm:.0e}"
    return draft


def _undone(leaves: list[Leaf], resets: _Resets, checks: int) -> Draft:
    step = resets.optimizer.last_step
    return Draft(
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
        patience=8,
        last_well=resets.last_well or (0 if checks < resets.optimizer.steps else None),
    )


def _set_back(optimizer: OptimizerRecord, leaves: list[Leaf], one: Setbacks) -> Draft:
    return Draft(
        one.site or optimizer.last_step,
        f"every {one.period} steps, {TENSORS} are overwritten with older values, which undoes most of the training",
        "evaluate averaged weights in a copy of the model, or put the trained weights back afterwards",
        one.first_step,
        [
            TraceLine("update", "the steps change the weights", optimizer.last_step),
            TraceLine("overwrite", "this takes them most of the way back", one.site, one.first_step),
        ],
        dict.fromkeys(leaves),
        count=one.count,
        evidence=f"a sample of `{one.leaf.name}` kept {percent(one.kept)} of the distance that it had moved",
        least=2,
        patience=3,
        last_well=0,
    )
