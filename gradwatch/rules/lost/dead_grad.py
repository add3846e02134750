"""This module holds the rule `dead-grad`: a tensor gets a gradient, and it is exactly zero every time.

On each *sampled* step, one of the few at which values are read, the observer says which gradients are all zeros. Asking
for `Measurement.VALUES` makes the next steps sampled ones. Once a tensor's gradient has stayed zero for two updates,
the rule asks for a *probe*: a pass in which each autograd node is checked. `find_zeros.py` then names the operation
that made the zeros, as a `Zeroing`.

The tensor is reported if that operation will never pass a gradient, as `round` does not, and not if the zeros may be
right for now, as behind a mask. A tensor that had a gradient at first is reported only behind a step function or a
layer of dead ReLUs. Weights that are idle because their input is a constant of zeros get a note. If no weight of the
run has ever had a gradient, the finding is an error.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A *draft* is
a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. A `Streak` counts the
checks in a row that saw zeros, and its `last_ok_step` is 0 if none ever saw anything else.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gradwatch.ledger.records import Cohort
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model.labels import counted
from gradwatch.model.probe_events import GradsChecked
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import NOWHERE, Leaf, Origin
from gradwatch.model.trace import ForwardTrace, Purpose
from gradwatch.model.values import Severity
from gradwatch.model.zeros import ZerosChecked
from gradwatch.rules.common import curves
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streak, Streaks
from gradwatch.rules.lost.find_zeros import Zeroing, find_computed_zeros, find_zeroings

_GATES = (
    *("Where", "Masked", "Index", "Select", "Slice", "Cat", "Stack", "Unbind", "Split", "Gather", "Scatter", "Copy"),
    *("Max", "Min", "Amax", "Amin", "Topk", "Sort", "Relu", "Clamp", "Threshold", "Hardtanh", "Embedding", "Dropout"),
    *("MultiMargin", "Margin", "Hinge", "Triplet", "Abs", "Pow", "Norm", "LinalgVectorNorm"),
)
"""These operations pass gradient for some inputs and not for others, so that a zero may be the right answer for now.
Each is the beginning of a name.
"""
_STEP_FUNCTIONS = ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn")
_SATURATING = ("Sigmoid", "Tanh", "Erf", "Softsign", "Softplus", "Hardsigmoid", "LogSigmoid", "Elu", "Gelu", "Silu")
_SOFTMAXES = ("Softmax", "LogSoftmax", "SafeSoftmax")
_LEAST_CHECKS = 6
"""A finding needs this many sampled passes in a row with zeros, and as many updates."""
_LEAST_UPDATES_DEAD = 20
"""A layer that has died must stay so for this many updates."""
_SMALL_SHARE = 0.1
"""A dead layer with less than this share of the model's weights is a note."""
_MOST_PROBES = 4
"""A leaf gets this many probes, and one more for every `PROVISIONAL_AFTER` steps."""
_UPDATES_BEFORE_PROBE = 2
_LONGEST_TURN = 24
"""A request waits at most this many passes of other models for the next of its own."""
_MOST_LEAVES = 100_000
_MOST_KEPT = 10_000
"""While more leaves than this have zeros, a freed one is forgotten even if it has a cause."""
_DEAD_RELU_ADVICE = "lower the learning rate, or normalise the layer's inputs; `leaky_relu` and `gelu` do not die"
_DEFAULT_ADVICE = (
    "this operation is flat for the inputs that it gets: check their scale, and what it is meant to pass on"
)
_ADVICE = (
    (_SATURATING, "its input is so far from zero that it has saturated: scale or normalise what goes into it"),
    (
        _STEP_FUNCTIONS,
        "pass the gradient straight through: `x + (f(x) - x).detach()`",
    ),
    (("Relu",), "a ReLU passes no gradient at or below zero: start above zero, or use `softplus` or `leaky_relu`"),
    (("Clamp", "ClampMin", "ClampMax", "Hardtanh"), "start inside the range, or clamp in place after each step"),
    (_SOFTMAXES, "check `dim`: a softmax over an axis of length one is always 1"),
    (
        ("Linear", "Bmm", "Mul", "Convolution"),
        "the other factor is all zeros: start at least one of the two from random values",
    ),
)
"""Each row has some operations and the advice for them."""
_BY_KIND = {
    "factor": (
        "this multiplies by zero, and nothing else has a gradient",
        "check the weight or mask that is used here",
    ),
    "constant input": ("this is given an input of zeros", "nothing, if the zeros are meant: the weights are only idle"),
    "computed input": ("this gives a layer an input of all zeros", "check this computation, and the data that it gets"),
}
"""For these kinds of `Zeroing`, the reason and the advice do not depend on the operation.

The other kinds are "flat", where the operation's derivative is zero, and "dead input", where a ReLU's whole output is.
"""


@dataclass
class _Zeros:
    """This holds the sampled steps in a row that have found a leaf's gradient all zeros."""

    streak: Streak
    updates_before: int
    """This is the leaf's count of updates when the zeros began."""
    cause: Zeroing | None = None
    """This is set only for a cause that deserves a finding."""
    is_probed: bool = False


class DeadGrad(Rule):
    """This rule follows each leaf whose gradient is all zeros, and reports it once the cause is known to be lasting."""

    name = "dead-grad"
    group = "Lost"
    severity = "warning"
    summary = """
        A tensor's gradient is exactly zero every time, from the start or since its layer died.
    """
    why = """
        `round`, `sign` and a softmax over one element are flat, so their slope is zero, and so is the gradient of
        everything before them. Two factors that both start at zero hold each other there. A long step can push every
        input of a ReLU below zero, and no gradient brings them back. Autograd reports no error, since zero is the right
        answer.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - for step in …
        + for step in range(10):
        -     loss = …
        +     hidden = model[:2](x)
        +     hidden = hidden + (hidden.round() - hidden).detach()
        +     loss = nn.functional.mse_loss(model[2](hidden), y)
    """
    wrong_example_diff = """
        -     hidden = hidden + …
        +     hidden = hidden.round()
    """
    limits = """
        It is silent where the zero comes from a mask, a selection, a weight of zero or a satisfied margin. Convergence
        gives zeros too, so a gradient that turns zero later is reported only behind a step function or a dead ReLU. It
        does not look inside `torch.compile`.
    """
    evidence = """
        The number of passes whose gradient was checked and found zero, and the share of the weights concerned.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._zeros: dict[Leaf, _Zeros] = {}
        self._streaks = Streaks[Leaf](most=_MOST_LEAVES)
        self._probes: Counter[Leaf] = Counter()
        """This counts the probes that each leaf has had, since they are costly."""
        self._has_seen_a_gradient = False
        """This tells whether any weight of the run has had a gradient other than zero."""
        self._zeroed_by: dict[Leaf, Zeroing] = {}
        """These are the causes of the zeros in the pass whose gradients are about to be checked."""

    @on(ZerosChecked)
    def measured(self, check: ZerosChecked) -> None:
        """Keep the results of a probe for `checked`, which follows it."""
        self._zeroed_by = find_zeroings(check)

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        """Where a layer's input is all zeros because the forward pass computed it so, blame the line that did."""
        if trace.purpose is not Purpose.ZEROS:
            return
        computed = find_computed_zeros(trace)
        for zeros in self._zeros.values():
            if zeros.cause is None:
                continue
            sites = (computed[tensor] for tensor in zeros.cause.inputs if tensor in computed)
            if site := next(sites, None):
                zeros.cause = zeros.cause._replace(origin=Origin("", site), kind="computed input")

    @on(GradsChecked)
    def checked(self, event: GradsChecked) -> None:
        """Count a sampled pass for each leaf, and ask for probes and further samples while any is undecided."""
        step = self.ledger.step
        nonzero = set(event.leaves) - event.zero if event.zero else event.leaves
        for leaf in nonzero:
            self._streaks[leaf].mark_ok(step)
            self._zeros.pop(leaf, None)
        if not self._has_seen_a_gradient:
            self._has_seen_a_gradient = any(leaf.is_parameter or leaf.is_named for leaf in nonzero)
        cohorts = {leaf: cohort for leaf in event.zero if (cohort := self.ledger.cohort_of(leaf))}
        for leaf, cohort in cohorts.items():
            zeros = self._zeros.setdefault(leaf, _Zeros(self._streaks[leaf], cohort.counts.updates))
            zeros.streak.mark_seen(step)
        self._take_causes(event.zero, is_all_zero=not nonzero)
        to_probe = set()
        is_undecided = False
        for leaf, cohort in cohorts.items():
            zeros = self._zeros[leaf]
            may_probe = not zeros.is_probed and self._probes[leaf] < _MOST_PROBES + step // PROVISIONAL_AFTER
            if may_probe and cohort.counts.updates >= zeros.updates_before + _UPDATES_BEFORE_PROBE:
                zeros.is_probed = True
                to_probe.add(leaf)
            is_undecided |= zeros.streak.count < _LEAST_CHECKS and (may_probe or zeros.cause is not None)
        if not (is_undecided or to_probe):
            return
        wait = max(map(self._passes_until_turn, set(cohorts.values())))
        if to_probe:
            self._probe(to_probe, wait)
        self.ask(Measurement.VALUES, passes=4 + wait)

    def _passes_until_turn(self, cohort: Cohort) -> int:
        """Estimate how many passes of other models may come before this one's next.

        It allows for twice the usual number, since the models may change their order or step at different rates.
        """
        usual = max(self.ledger.count_models() - 1, 0)
        if usual and cohort.optimizers and (optimizer := cohort.optimizers[-1]).steps > 1:
            usual = max(usual, (optimizer.last_pass - optimizer.first_pass) // (optimizer.steps - 1) - 1)
        return min(2 * usual, _LONGEST_TURN)

    def _take_causes(self, zero: frozenset[Leaf], is_all_zero: bool) -> None:
        """Keep those causes from the latest probe that deserve a finding."""
        causes, self._zeroed_by = self._zeroed_by, {}
        dead_relus = {cause.origin for cause in causes.values() if cause.kind == "dead input"}
        is_loss_nonzero = bool(self.ledger.latest and self.ledger.latest.loss)
        for leaf, cause in causes.items():
            if leaf not in zero or (zeros := self._zeros.get(leaf)) is None:
                continue
            is_dead_relu = cause.origin in dead_relus
            if zeros.streak.last_ok_step:  # it had a gradient once, so it may simply have converged
                is_fault = is_dead_relu or cause.origin.operation in _STEP_FUNCTIONS
            else:
                # `is_direct` means that the operation acts on the leaf itself, so no other weight can change its input.
                is_stuck = cause.is_direct or is_dead_relu or (is_all_zero and is_loss_nonzero)
                is_fault = _is_fault(cause, is_stuck)
            if is_fault:
                zeros.cause = cause

    def _probe(self, leaves: set[Leaf], wait: int) -> None:
        """Have the passes of the next update traced, to find what makes these leaves' gradients zero.

        Up to `wait` passes of other models may come first.
        """
        self._probes.update(leaves)
        passes_per_update = self.ledger.backwards // max(self.ledger.updates, 1)
        passes = max(2, passes_per_update) + wait
        self.ask(Measurement.FORWARD_TRACE, leaves, passes, Purpose.ZEROS)
        self.ask(Measurement.VALUES, passes=passes, purpose=Purpose.ZEROS)

    @on(ev.LeavesDied)
    def died(self, event: ev.LeavesDied) -> None:
        """Forget freed leaves, except those with a cause, which are still to be reported."""
        for leaf in event.leaves:
            self._probes.pop(leaf, None)
            self._streaks.pop(leaf, None)
            if leaf in self._zeros and (not self._zeros[leaf].cause or len(self._zeros) > _MOST_KEPT):
                del self._zeros[leaf]

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield a draft for each line that makes zeros.

        Leaves are left out if the program writes to their `.grad` more often than it clears it.
        """
        causes = {leaf: zeros.cause for leaf, zeros in self._zeros.items() if zeros.cause}
        if self._has_seen_a_gradient:  # then a weight or mask of zero is a choice
            causes = {leaf: cause for leaf, cause in causes.items() if cause.kind != "factor"}
        if not causes:
            return
        cohorts = (cohort for cohort in self.ledger.cohorts() if cohort.counts.writes <= cohort.counts.clears)
        dead = {leaf: cohort for cohort in cohorts for leaf in cohort.leaves if leaf in causes}
        for leaves in grouped(dead, lambda leaf: causes[leaf].origin.site.file_line).values():
            leaves.sort(key=lambda leaf: leaf.order)
            cohort = dead[leaves[0]]
            zeros = self._zeros[leaves[0]]
            cause = causes[leaves[0]]
            draft = self._draft(leaves, cohort, cause)
            if not zeros.streak.last_ok_step or cause.origin.operation in _STEP_FUNCTIONS:
                yield draft
            elif cohort.counts.updates - zeros.updates_before >= _LEAST_UPDATES_DEAD:
                yield self._as_dead_layer(draft, cohort)

    def _as_dead_layer(self, draft: Draft, first: Cohort) -> Draft:
        """Reword the draft for a layer that trained at first and then died, and add what changed at that time.

        It is only a note if the layer is a small part of its model, or if other trials of a sweep have trained.
        """
        draft.message = f"a layer of ReLUs has died, so the gradient of {TENSOR_NAMES} is exactly zero"
        draft.help = _DEAD_RELU_ADVICE
        models = first.optimizers or [first.hand_model]  # the second stands for weights that are updated by hand
        curve = next((loss for loss in reversed(self.ledger.losses()) if loss.model in models), None)
        if curve:
            began = curves.onset(self.ledger, curve, draft.first_step, draft.last_ok_step)
            draft.lines = began.lines + draft.lines
            draft.values = began.values
            is_small = sum(leaf.size for leaf in draft.leaves) < _SMALL_SHARE * sum(leaf.size for leaf in curve.leaves)
            draft.severity = "note" if is_small or curves.is_one_trial(self.ledger, curve) else None
        return draft

    def _draft(self, leaves: list[Leaf], first: Cohort, cause: Zeroing) -> Draft:
        """Describe the leaves that one line leaves without a gradient. `first` is the cohort of the first of them."""
        zeros = self._zeros[leaves[0]]
        streak = zeros.streak
        origin = cause.origin
        updates = first.counts.updates - zeros.updates_before
        backward = first.latest.backward.site if first.latest.backward else NOWHERE
        flat = f"the backward of `{origin.operation}` turns the gradient into zeros"
        advice = next((text for kinds, text in _ADVICE if origin.operation in kinds), _DEFAULT_ADVICE)
        reason, advice = _BY_KIND.get(cause.kind, (flat, advice))
        lines = [
            TraceLine("made", reason, origin.site, is_inferred=origin.is_inferred),
            TraceLine("backward", "so this pass leaves zeros in `.grad`", backward, streak.first_step),
        ]
        weights = counted(sum(leaf.size for leaf in leaves), "weight")
        message = f"the gradient of {TENSOR_NAMES} is exactly zero every time" + (" now" if streak.last_ok_step else "")
        severity: Severity | None = None if self._has_seen_a_gradient else "error"
        if cause.kind == "constant input" and self._has_seen_a_gradient:
            message = f"the input of {TENSOR_NAMES} is all zeros, so the gradient is too"
            severity = "note"
        elif cause.works_elsewhere and origin.operation in _SOFTMAXES:
            advice = "this line passes gradient in its other calls: freeze what this one leaves idle"
            severity = "note"
        was_always_checked = not streak.last_ok_step and streak.count >= first.counts.backwards
        return Draft(
            origin.site if origin.site.line else backward,
            message,
            advice,
            streak.first_step,
            lines,
            dict.fromkeys(leaves),
            count=min(updates, streak.count),
            evidence=f"{weights} had a zero gradient in all {counted(streak.count, 'checked pass')}",
            severity=severity,
            min_count_to_report_at_end=_LEAST_CHECKS,
            # Only sampled passes raise the count, so the wait of `PROVISIONAL_AFTER` is measured in updates.
            min_count_to_report_live=_LEAST_CHECKS if updates >= PROVISIONAL_AFTER else PROVISIONAL_AFTER,
            last_ok_step=None if was_always_checked else streak.last_ok_step,
        )


def _is_fault(cause: Zeroing, is_stuck: bool) -> bool:
    """Return whether this cause of a gradient that has always been zero deserves a finding.

    Every cause does, except one of the `_GATES` whose derivative is zero. Two of those still do: a clamp whose leaf
    starts out of range, and a ReLU that `is_stuck`, which means that nothing can move its input back above zero.
    """
    operation = cause.origin.operation
    if cause.kind != "flat" or not operation.startswith(_GATES):
        return True
    is_clamped = cause.is_direct and operation.startswith(("Clamp", "Hardtanh"))
    return is_clamped or (is_stuck and operation == "Relu")
