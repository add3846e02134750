"""`missing-grad`"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.accounts import Account, Applied, Closed, Consulted, Hunger
from gradwatch.ledger.books import Ledger
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.subjects import FalseFlag, Leaf, Origin, Site
from gradwatch.rules.common.cuts import describe_cut, mend_cut
from gradwatch.rules.common.queries import grouped, unmoved
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Case, Rule, TraceLine, on

_LEAST = 3
_LATE_PATIENCE = 24
_ESTABLISHED = 100
_OTHER_CAUSES = {
    "unused": (
        "the forward pass never uses it",
        "use it in the forward pass, or remove it or freeze it with `requires_grad_(False)`",
    ),
    "unreached": (
        "what is computed from it never enters the loss",
        "add its result to the loss, or freeze it with `requires_grad_(False)`",
    ),
    "untraced": (
        "it is unused, or the graph is cut",
        "check that the loss depends on it, with no `detach()`, `item()` or `no_grad` on the way",
    ),
    "frozen": ("everything in the optimizer is frozen", "call `requires_grad_(True)` on what is to be trained"),
}


class MissingGrad(Rule):
    name = "missing-grad"
    group = "Lost"
    severity = "warning"
    explains = ("constant-term", "discarded-grad", "misplaced-clip")
    is_per_tensor = True
    summary = """
        A tensor that is being optimized never gets a gradient: the graph is cut, or the tensor is unused or frozen by
        mistake.
    """
    why = """
        Gradient flows only along operations that autograd recorded. `detach()`, `.data`, `item()`, NumPy,
        `torch.tensor([...])`, `argmax`, `sample()` and `no_grad` all give values with no record. What lies before the
        cut keeps a `.grad` of `None`, and the optimizer skips it without a word.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            hidden = model[:2](x).detach()
            nn.functional.mse_loss(model[2](hidden), y).backward()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            hidden = model[:2](x)
            nn.functional.mse_loss(model[2](hidden), y).backward()
            optimizer.step()
    """
    limits = """
        The cut is found by tracing the next forward pass, which is not done once the program uses `torch.compile`.
        Where the very first `backward()` fails, the cut is inferred from the source, and the finding is an error.

        It stays silent on frozen tensors among trained ones, on unused entries of a `ModuleDict`, and on idle experts
        whose like come and go. A tensor that was trained for 100 steps and is then cut off is reported after 24 more.
        If it is updated by hand, that takes a `.grad` that is cleared to zeros, not to `None`.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._traces: dict[Leaf, ev.Traced | None] = {}
        self._intermittent: set[tuple[tuple[int, ...], str]] = set()
        self._unfed: dict[Account, list[int]] = {}
        """Hand-updated leaves that passes have stopped reaching, with the first and the latest step since."""

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        for fed in fact.accounts:
            if fed.starving and not fed.starving.is_frozen:
                self._intermittent.add(_likeness(fed.leaf))
        for leaf in fact.step.starved if fact.step else ():
            account = self.ledger.accounts.get(leaf)
            if not account or not (hunger := account.hunger) or leaf.is_frozen:
                continue
            if account.updates and hunger.steps_before:
                self._intermittent.add(_likeness(leaf))
            is_due = _is_never(account, hunger) or (_is_late(account, hunger) and hunger.steps >= 3)
            if (
                is_due
                and not hunger.is_by_clear
                and leaf not in self._traces
                and not leaf.replaced_at
                and hunger.optimizer.is_alive
                and len(self._traces) < 50_000
            ):
                self._traces[leaf] = None
                self.feedback.cuts.add(leaf)

    @on(Consulted)
    def consulted(self, fact: Consulted) -> None:
        """With no optimizer, a late cut shows as an update that goes on reading the zeros of the last clear."""
        account, step = fact.account, self.ledger.step
        if account.pending or account.is_foreign or not account.is_zero or account.leaf.optimizers:
            self._unfed.pop(account, None)
        elif account.updates >= _ESTABLISHED and account.last_pass is not self.ledger.latest:
            steps = self._unfed.setdefault(account, [step, step])
            steps[1] = step
            if step >= steps[0] + 3 and account.leaf not in self._traces:
                self._traces[account.leaf] = None
                self.feedback.cuts.add(account.leaf)

    @on(ev.Traced)
    def traced(self, event: ev.Traced) -> None:
        self._traces.update(dict.fromkeys(event.leaves, event))

    @on(Closed)
    def closed(self, fact: Closed) -> None:
        self._unfed.pop(fact.account, None)
        if not fact.account.hunger or fact.account.hunger.steps < _LEAST:
            self._traces.pop(fact.account.leaf, None)

    @on(ev.NoGradient)
    def crashed(self, event: ev.NoGradient) -> None:
        case = self.record(event.site.place, [], lambda: _crash(event, self.ledger.step))
        case.severity = "error" if event.is_fatal else "note"
        case.related.update(self.ledger.accounts)

    def verdicts(self, is_cut_short: bool) -> Iterator[Case]:
        accounts = list(self.ledger.all_accounts())
        # Target networks are changed by hand while the trained ones are not.
        all_moved = all(account.moves for account in accounts if account.updates)
        hungry = [a for a in accounts if a.hunger and (all_moved or a.moves < 2) and not a.hunger.is_by_clear]
        for optimizer, group in grouped(
            hungry, lambda account: account.hunger.optimizer if account.hunger else None
        ).items():
            is_all = (
                optimizer is not None and len(group) == len(optimizer.leaves) and all(a.leaf.is_frozen for a in group)
            )
            for cause, starved in grouped(group, lambda account, is_all=is_all: self._cause(account, is_all)).items():  # type: ignore[misc]
                if cause is not None:
                    yield self._case(cause, starved)
        for cut, unfed in grouped(self._unfed, self._cut_of).items():
            if cut is not None:
                yield self._case_by_hand(cut, unfed)

    def _cut_of(self, account: Account) -> Origin | None:
        trace = self._traces.get(account.leaf)
        return trace.cut if trace else None

    def _case_by_hand(self, cut: Origin, accounts: list[Account]) -> Case:
        (reason, advice), (first, latest) = _about(cut), self._unfed[accounts[0]]
        return Case(
            cut.site,
            f"no gradient reaches {TENSORS} any more: {reason}",
            advice,
            first,
            [
                TraceLine("cut", reason, cut.site),
                TraceLine("read", "the update finds only zeros", accounts[0].last_read, first),
            ],
            dict.fromkeys(account.leaf for account in accounts),
            count=latest - first + 1,
            evidence=unmoved(accounts, self.ledger, latest - first + 1),
            fix=_mended(cut),
            least=_LATE_PATIENCE,
            patience=_LATE_PATIENCE,
        )

    def _cause(self, account: Account, is_all_frozen: bool) -> Origin | FalseFlag | str | None:
        leaf, hunger, trace = account.leaf, account.hunger, self._traces.get(account.leaf)
        if hunger is None or leaf.replaced_at:
            return None
        if leaf.is_frozen:
            if leaf.false_flag and leaf.false_flag.value:
                return leaf.false_flag._replace(holder=leaf.false_flag.holder if leaf.false_flag.on_module else "")
            return "frozen" if is_all_frozen and not hunger.steps_before else None
        if trace and trace.cut and (_is_never(account, hunger) or _is_late(account, hunger)):
            return Origin("", Site(*trace.cut.site.place))
        if not _is_never(account, hunger) or leaf.is_alternative or not leaf.size:
            return None
        if _likeness(leaf) in self._intermittent:
            return None
        return "untraced" if trace is None else "unreached" if trace.is_used else "unused"

    def _case(self, cause: Origin | FalseFlag | str, accounts: list[Account]) -> Case:
        first, hunger = accounts[0], accounts[0].hunger
        assert hunger
        optimizer, trace = hunger.optimizer, self._traces.get(first.leaf)
        site = optimizer.made_at or optimizer.last_step
        fix: fixes.Fix | None = None
        if isinstance(cause, Origin):
            cut = trace.cut if trace and trace.cut else cause
            site, (reason, advice), fix = cut.site, _about(cut), _mended(cut)
            middle = TraceLine(
                "cut", reason + " (inferred from the source)" * bool(trace and trace.is_inferred), cut.site
            )
        elif isinstance(cause, FalseFlag):
            site, reason, fix = cause.site, "it is still frozen", fixes.CallRequiresGrad(cause.site)
            middle = TraceLine(
                "flag", f"this only sets an attribute `{cause.attribute}`, which autograd never reads", site
            )
            advice = f"call `requires_grad_(True)` on {f'`{cause.holder}`' if cause.holder else 'the tensors'}"
        else:
            reason, advice = _OTHER_CAUSES[cause]
            middle = TraceLine("made", "the tensor is made", first.leaf.made_at)
        story = [
            TraceLine("optimizer", f"the optimizer is given {TENSORS}", optimizer.made_at),
            middle,
            TraceLine("update", "the step finds no gradient, and skips it", optimizer.last_step, hunger.first_step),
        ]
        is_late = not _is_never(first, hunger) and not first.leaf.is_frozen
        return Case(
            site,
            f"no gradient reaches {TENSORS}{' any more' * is_late}: {reason}",
            advice,
            hunger.first_step,
            story,
            dict.fromkeys(account.leaf for account in accounts),
            count=hunger.steps,
            evidence=unmoved(accounts, self.ledger, hunger.steps),
            fix=fix,
            least=_LATE_PATIENCE if is_late else _LEAST,
            patience=_LATE_PATIENCE if is_late else PATIENCE,
        )


def _is_never(account: Account, hunger: Hunger) -> bool:
    return not hunger.steps_before or not account.updates


def _is_late(account: Account, hunger: Hunger) -> bool:
    """Did it get a gradient on nearly every step, for long, before it got none?"""
    return hunger.steps_before >= _ESTABLISHED and account.updates >= 0.95 * hunger.steps_before


def _likeness(leaf: Leaf) -> tuple[tuple[int, ...], str]:
    return leaf.shape, leaf.name.rpartition(".")[2]


def _about(cut: Origin) -> tuple[str, str]:
    return describe_cut(cut.operation), mend_cut(cut.operation)


def _mended(cut: Origin, has_failed: bool = False) -> fixes.Fix | None:
    if "no_grad" in cut.operation:
        # Unless the backward pass has failed, the block may be a way to freeze, and the optimizer the mistake.
        return fixes.RemoveNoGrad(cut.site) if has_failed else None
    return fixes.RemoveCut(cut.site, cut.operation) if cut.operation in ("detach", "data", "item", "sample") else None


def _crash(event: ev.NoGradient, step: int) -> Case:
    harm = "its `.grad` is `None` here" if event.is_read else "backward fails, because the loss has no graph"
    if event.cut is None:
        reason, advice = _OTHER_CAUSES["untraced"]
    elif event.cut.operation == "frozen":
        reason, advice = (
            "no tensor here requires one",
            "create the tensors with `requires_grad=True`, or call `requires_grad_(True)`",
        )
    else:
        reason, advice = _about(event.cut)
    is_located = event.cut is not None and event.cut.site != event.site
    story = [
        TraceLine("cut", f"{reason} (inferred from the source)", event.cut.site if event.cut and is_located else None),
        TraceLine("harm", harm, event.site),
    ]
    message = f"no gradient reaches {TENSORS if event.names else 'any tensor'}: {reason}"
    fix = _mended(event.cut, has_failed=True) if event.cut and is_located else None
    return Case(event.cut.site if event.cut else event.site, message, advice, step, story, names=event.names, fix=fix)
