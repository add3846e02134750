"""This module holds the rule `missing-grad`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradwatch.ledger.facts import FedAgain, FirstRead, Skipped
from gradwatch.ledger.records import Cohort, MissingGradStreak
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import FalseFlag, Leaf, Origin, Site
from gradwatch.model.trace import ForwardTrace, Purpose
from gradwatch.rules.common.cuts import describe_cut, mend_cut
from gradwatch.rules.common.queries import first_leaf, grouped, is_fatal_or_stops_training, leaves_in, unmoved
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streak
from gradwatch.rules.lost.find_cuts import find_cuts

_LEAST = 3
_LEAST_FOR_A_CUT = 2
"""The first step skips the tensor, and the second is seen to cut it off."""
_LATE_PATIENCE = 24
_LATE_TRACE = 8
_PASSES_PER_MODEL = 32
_OTHER_CAUSES = {
    "unused": (
        "the forward pass never uses it",
        "use it in the forward pass, or remove it or freeze it with `requires_grad_(False)`",
    ),
    "unreached": (
        "what is computed from it never enters the loss",
        "add its result to the loss, or freeze it with `requires_grad_(False)`",
    ),
    "dead end": (
        "its result is dropped inside the forward that computes it",
        "pass the result on, as was likely meant, or remove the layer",
    ),
    "choice": (
        "it runs under `no_grad`, and only gives indices or a mask, which pass no gradient in any case",
        "give it a loss of its own if it is to learn, or freeze it with `requires_grad_(False)`",
    ),
    "untraced": (
        "it is unused, or the graph is cut",
        "check that the loss depends on it, with no `detach()`, `item()` or `no_grad` on the way",
    ),
    "frozen": ("everything in the optimizer is frozen", "call `requires_grad_(True)` on what is to be trained"),
}
Cause = Origin | FalseFlag | Site | str
"""This is a cut, a flag that froze nothing, a line whose result is dropped, or a key of the table above."""


class MissingGrad(Rule):
    name = "missing-grad"
    group = "Lost"
    severity = "warning"
    summary = """
        A tensor that is being optimized never gets a gradient: the graph is cut, or the tensor is unused or frozen by
        mistake.
    """
    why = """
        Gradient flows only along operations that autograd recorded. `detach()`, `.data`, `item()`, NumPy,
        `torch.tensor([...])`, `argmax`, `sample()` and `no_grad` all give values with no record. What lies before the
        cut keeps a `.grad` of `None`, and the optimizer skips it without a word.
    """
    setup = """
        -     loss = …
        +     hidden = model[:2](x)
        +     loss = nn.functional.mse_loss(model[2](hidden), y)
    """
    mistake = """
        -     hidden = …
        +     hidden = model[:2](x).detach()
    """
    limits = """
        The cut is found by tracing the next forward pass, so not under `torch.compile` or a debugger. A layer that is
        unused, or whose output is returned and not needed, is a note. Frozen tensors among trained ones and idle
        experts are silent. Where nothing trains, it is an error.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._traces: dict[Leaf, ev.CutTraced] = {}
        self._untraced: set[Leaf] = set()
        self._intermittent: set[tuple[tuple[int, ...], str]] = set()
        """The likenesses of leaves that get a gradient on some steps and not on others."""
        self._unfed: dict[Leaf, tuple[int, Streak]] = {}
        """Hand-updated leaves that passes have stopped reaching: their updates, and the steps since."""

    @on(FedAgain)
    def fed_again(self, fact: FedAgain) -> None:
        for cohort in fact.cohorts:
            self._note_intermittent(cohort)

    def _note_intermittent(self, cohort: Cohort) -> None:
        if cohort.counts.updates < 4 or cohort.counts.updates % 64 == 0 or self._traces:
            self._intermittent.update(map(_likeness, cohort.leaves))
            if self._traces:
                for leaf in cohort.leaves:
                    self._traces.pop(leaf, None)

    @on(Skipped)
    def skipped(self, fact: Skipped) -> None:
        for cohort in fact.cohorts:
            streak = cohort.latest.streak
            if not streak or (steps := streak.steps) not in (1, _LATE_TRACE) or cohort.is_frozen:
                continue
            if steps == 1 and cohort.counts.updates and streak.steps_before:
                self._note_intermittent(cohort)
            is_due = steps == 1 if _is_never(cohort, streak) else steps == _LATE_TRACE and _is_late(cohort, streak)
            if is_due and not streak.is_by_clear:
                self._trace(leaf for leaf in cohort.leaves if not leaf.replaced_at and leaf not in self._traces)

    def _trace(self, leaves: Iterable[Leaf]) -> None:
        before = len(self._untraced)
        self._untraced.update(leaves)
        if len(self._untraced) > before:
            self._ask_for_trace()

    def _ask_for_trace(self) -> None:
        """Models may take turns, so the request has to outlast a round of all their passes."""
        models = max(sum(1 for _ in self.ledger.optimizers()), 1)
        passes = _PASSES_PER_MODEL * models if self._untraced else -1
        self.ask(Measurement.FORWARD_TRACE, self._untraced, passes, Purpose.CUTS)

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        """With no optimizer, a late cut shows as an update that goes on reading the zeros of the last clear."""
        cohort, latest = fact.cohort, self.ledger.latest
        is_unfed = cohort.grad.is_zero and not (cohort.grad.pending or cohort.grad.is_foreign or cohort.optimizers)
        if is_unfed and cohort.counts.updates and latest and cohort.latest.backward is not latest:
            updates, streak = self._unfed.get(first_leaf(cohort), (0, Streak()))
            if updates != cohort.counts.updates:
                streak = Streak()
            streak.mark_seen(latest.step)
            self._unfed.update(dict.fromkeys(cohort.leaves, (cohort.counts.updates, streak)))
            if latest.step == streak.first_step + _LATE_TRACE:
                self._trace(cohort.leaves)

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        if trace.purpose is Purpose.CUTS:
            for finding in find_cuts(trace):
                self.outbox.record(finding)

    @on(ev.CutTraced)
    def traced(self, event: ev.CutTraced) -> None:
        self._traces.update(dict.fromkeys(event.leaves, event))
        self._untraced.difference_update(event.leaves)
        self._ask_for_trace()

    @on(ev.LeavesDied)
    def died(self, event: ev.LeavesDied) -> None:
        self._untraced.difference_update(event.leaves)
        if self._traces or self._unfed:
            for leaf in event.leaves:
                self._unfed.pop(leaf, None)
                if not (cohort := self.ledger.cohort_of(leaf)) or not cohort.streak or len(self._traces) > 50_000:
                    self._traces.pop(leaf, None)

    @on(ev.NoGradient)
    def crashed(self, event: ev.NoGradient) -> None:
        draft = self.record(event.site.place, [], lambda: _crash(event, self.ledger.step))
        draft.severity = "error" if event.is_fatal else "note"
        draft.related.update(leaves_in(self.ledger.cohorts()))

    is_standing = is_fatal_or_stops_training

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        skipped = [(c, c.streak) for c in self.ledger.cohorts() if c.streak and not c.streak.is_by_clear]
        # Target networks are changed by hand while the trained ones are not.
        all_moved = skipped and all(cohort.counts.moves for cohort in self.ledger.cohorts() if cohort.counts.updates)
        skipped = [(cohort, streak) for cohort, streak in skipped if all_moved or cohort.counts.moves < 2]
        for optimizer, group in grouped(skipped, lambda pair: pair[1].optimizer).items():
            is_all = sum(len(cohort.leaves) for cohort, _ in group if cohort.is_frozen) == len(optimizer.leaves)
            is_idle = sum(len(cohort.leaves) for cohort, _ in group) == len(optimizer.leaves)
            causes: dict[Cause, dict[Leaf, Cohort]] = {}
            for cohort, streak in group:
                if cohort.is_frozen or _is_never(cohort, streak) or self._traces:
                    for leaf in cohort.leaves:
                        if cause := self._cause(leaf, cohort, streak, is_all, is_idle):
                            causes.setdefault(cause, {})[leaf] = cohort
            for cause, leaves in causes.items():
                draft = self._draft(cause, leaves)
                if is_idle and not any(
                    cohort.counts.updates or cohort.counts.moves > 1 for cohort in self.ledger.cohorts()
                ):
                    draft.severity, draft.message = "error", f"nothing trains: {draft.message}"
                elif is_idle and optimizer.first_pass == optimizer.last_pass < self.ledger.backwards:
                    continue  # it was stepped with no backward pass in between, as to plot a schedule
                elif isinstance(cause, str) and (not is_idle or cause in ("unused", "frozen")):
                    draft.severity = "note"
                yield draft
        unfed = (
            leaf for leaf, (n, _) in self._unfed.items() if (c := self.ledger.cohort_of(leaf)) and c.counts.updates == n
        )
        for cut, cut_off in grouped(unfed, lambda leaf: leaf in self._traces and self._traces[leaf].cut).items():
            if isinstance(cut, Origin):
                yield self._draft_by_hand(cut, cut_off)

    def _draft_by_hand(self, cut: Origin, leaves: list[Leaf]) -> Draft:
        (reason, advice), (_, streak) = _about(cut), self._unfed[leaves[0]]
        first, latest = streak.first_step, streak.last_step
        read = TraceLine("read", "the update finds only zeros", self.ledger.cohorts_of(leaves)[0].latest.read, first)
        return Draft(
            cut.site,
            f"no gradient reaches {TENSORS} any more: {reason}",
            advice,
            first,
            [TraceLine("cut", reason, cut.site, None, cut.is_inferred), read],
            dict.fromkeys(leaves),
            count=latest - first + 1,
            evidence=unmoved(leaves, self.ledger, latest - first + 1),
            fix=_mended(cut),
            least=_LATE_PATIENCE,
            patience=_LATE_PATIENCE,
        )

    def _cause(
        self, leaf: Leaf, cohort: Cohort, streak: MissingGradStreak, is_all_frozen: bool, is_idle: bool
    ) -> Cause | None:
        trace = self._traces.get(leaf)
        if leaf.replaced_at:
            return None
        if cohort.is_frozen:
            if leaf.false_flag and leaf.false_flag.value:
                return leaf.false_flag._replace(holder=leaf.false_flag.holder if leaf.false_flag.on_module else "")
            return "frozen" if is_all_frozen and not streak.steps_before else None
        if trace and trace.is_only_a_choice and not is_idle:
            return "choice" if _is_never(cohort, streak) else None
        if trace and trace.cut and (_is_never(cohort, streak) or _is_late(cohort, streak)):
            return Origin("", Site(*trace.cut.site.place))
        is_waiting_its_turn = not is_idle and (leaf.is_alternative or _likeness(leaf) in self._intermittent)
        if not _is_never(cohort, streak) or not leaf.size or is_waiting_its_turn:
            return None
        if trace and trace.dead_end and not trace.dead_end.library:
            return Site(*trace.dead_end.place)
        return "untraced" if trace is None or trace.is_used is None else "unreached" if trace.is_used else "unused"

    def _draft(self, cause: Cause, leaves: dict[Leaf, Cohort]) -> Draft:
        leaf = min(leaves, key=lambda leaf: leaf.order)
        first, streak = leaves[leaf], leaves[leaf].streak
        assert streak
        optimizer, trace = streak.optimizer, self._traces.get(leaf)
        site = optimizer.made_at or optimizer.last_step
        fix: fixes.Fix | None = None
        if isinstance(cause, Origin):
            cut = trace.cut if trace and trace.cut else cause
            site, (reason, advice), fix = cut.site, _about(cut), _mended(cut)
            middle = TraceLine("cut", reason, cut.site, None, cut.is_inferred)
        elif isinstance(cause, FalseFlag):
            site, reason, fix = cause.site, "it is still frozen", fixes.CallRequiresGrad(cause.site)
            middle = TraceLine(
                "flag", f"this only sets an attribute `{cause.attribute}`, which autograd never reads", site
            )
            advice = f"call `requires_grad_(True)` on {f'`{cause.holder}`' if cause.holder else 'the tensors'}"
        elif isinstance(cause, Site):
            site, (reason, advice) = cause, _OTHER_CAUSES["dead end"]
            middle = TraceLine("forward", "the layer runs, and nothing keeps what it gives", site)
        else:
            reason, advice = _OTHER_CAUSES[cause]
            middle = TraceLine("made", "the tensor is made", leaf.made_at)
        lines = [
            TraceLine("optimizer", f"the optimizer is given {TENSORS}", optimizer.made_at),
            middle,
            TraceLine("update", "the step finds no gradient, and skips it", optimizer.last_step, streak.first_step),
        ]
        is_late = not _is_never(first, streak) and not first.is_frozen
        return Draft(
            site,
            f"no gradient reaches {TENSORS}{' any more' if is_late else ''}: {reason}",
            advice,
            streak.first_step,
            lines,
            dict.fromkeys(leaves),
            count=streak.steps,
            evidence=unmoved(leaves, self.ledger, streak.steps),
            fix=fix,
            least=_LATE_PATIENCE if is_late else _LEAST_FOR_A_CUT if isinstance(cause, Origin) else _LEAST,
            patience=_LATE_PATIENCE if is_late else PATIENCE,
        )


def _is_never(cohort: Cohort, streak: MissingGradStreak) -> bool:
    return not streak.steps_before or not cohort.counts.updates


def _is_late(cohort: Cohort, streak: MissingGradStreak) -> bool:
    """Did it get a gradient on nearly every step before it got none?"""
    return cohort.counts.updates >= 0.95 * streak.steps_before


def _likeness(leaf: Leaf) -> tuple[tuple[int, ...], str]:
    return leaf.shape, leaf.name.rpartition(".")[2]


def _about(cut: Origin) -> tuple[str, str]:
    return describe_cut(cut.operation), mend_cut(cut.operation)


def _mended(cut: Origin, has_failed: bool = False) -> fixes.Fix | None:
    if "no_grad" in cut.operation:
        # Unless the backward pass has failed, the block may be a way to freeze, and the optimizer the mistake.
        return fixes.RemoveNoGrad(cut.site) if has_failed else None
    return fixes.RemoveCut(cut.site, cut.operation) if cut.operation in ("detach", "data", "item", "sample") else None


def _crash(event: ev.NoGradient, step: int) -> Draft:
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
    lines = [
        TraceLine("cut", reason, event.cut.site if event.cut and is_located else None, None, True),
        TraceLine("harm", harm, event.site),
    ]
    message = f"no gradient reaches {TENSORS if event.names else 'any tensor'}: {reason}"
    fix = _mended(event.cut, has_failed=True) if event.cut and is_located else None
    return Draft(event.cut.site if event.cut else event.site, message, advice, step, lines, names=event.names, fix=fix)
