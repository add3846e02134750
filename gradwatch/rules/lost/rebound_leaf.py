"""This module holds the rule `rebound-leaf`: `w = w - lr * w.grad` binds `w` to a new tensor that is never trained.

Usually that soon does visible harm, as when the new tensor's `.grad` is `None`, and the observer sends `Rebound`. In a
loop such as `for p in parameters: p = p - ...` nothing fails, and `find_dropped_updates.py` finds it in a trace of the
program's operations.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A *draft* is
a finding in the making. Its `fix` is the patch that `gradwatch fix` offers. A *cohort* is the ledger's record of leaf
tensors that share one history.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.probe_events import Rebound, UpdateDropped
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import ForwardTrace, Purpose
from gradwatch.model.values import Value
from gradwatch.rules.common.queries import leaves_in, read_in_vain, unmoved
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.lost.find_dropped_updates import find_dropped_updates

_HARM = {
    "read": "its `.grad` is `None` here",
    "backward": "the loss no longer depends on any leaf, so backward fails",
    "step": "the optimizer still holds the old tensor, which has no gradient",
}
"""This words each kind of harm that the new tensor can do."""
_MOST_LINES = 12
"""A finding that shows this many lines gets no further assignments."""
_MOST_DROPPED_SITES = 64
_MIN_READS_AT_END = 2
_MIN_READS_LIVE = 8
"""A dropped update is reported after this many reads of the gradient: at the end of the run, and while it goes on."""


class ReboundLeaf(Rule):
    """This rule reports assignments that replace a leaf tensor where they were meant to update it."""

    name = "rebound-leaf"
    group = "Lost"
    severity = "error"
    summary = """
        An update made a new tensor (`w = w - lr * w.grad`), so the name no longer refers to the leaf.
    """
    why = """
        `w - lr * w.grad` is a new tensor, and `w =` only moves the name to it. Under `no_grad` the new tensor has no
        gradient at all. With tracking on it is the result of an operation, and PyTorch fills `.grad` only for leaves.
        Either way `w.grad` is `None` from then on, and an optimizer goes on holding the old tensor.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        + w = torch.zeros(4, 1, requires_grad=True)
        - optimizer = …
        -     optimizer.zero_grad()
        -     loss = …
        +     loss = nn.functional.mse_loss(x @ w, y)
        -     optimizer.step()
        +     with torch.no_grad():
        +         w -= 0.1 * w.grad
        +     w.grad.zero_()
    """
    wrong_example_diff = """
        -         w -= …
        +         w = w - 0.1 * w.grad
    """
    limits = """
        It reports once the program trips over the new tensor, since making it a trainable leaf again is a correct
        functional update. It follows a few dozen leaves that variables, attributes, lists or dicts hold.
    """
    evidence = """
        How many updates the leaf got before its name moved on. There is no size to measure, as training of that
        tensor stops.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._dropped: dict[Site, tuple[str, dict[Leaf, None]]] = {}
        """For each line that only rebinds a loop's variable, this has the variable's name and the leaves."""

    @on(Rebound)
    def rebound(self, event: Rebound) -> None:
        """Count the assignment, and add its line to the draft and its patch if that is a new one."""
        draft = self.count_fault(self._key(event), [event.leaf], lambda: self._draft(event))
        if not any(line.site == event.site for line in draft.lines) and len(draft.lines) < _MOST_LINES:
            draft.lines.insert(-1, _assignment(event))
            if isinstance(draft.fix, fixes.UpdateInPlace):
                draft.fix = dataclasses.replace(draft.fix, others=(*draft.fix.others, event.site))

    def _key(self, event: Rebound) -> Hashable:
        """Return the key of the draft that has this leaf, or else of one counted in this step, or else the assignment's
        line.

        So the assignments to `w` and to `b` in one loop make one finding.
        """
        now = self.ledger.backwards, self.ledger.step
        with_leaf = [key for key, draft in self.drafts.items() if event.leaf in draft.leaves]
        of_this_step = [key for key, draft in self.drafts.items() if draft.streak.has_counted(now)]
        return next(iter(with_leaf + of_this_step), event.site.file_line)

    def _draft(self, event: Rebound) -> Draft:
        """Describe the assignment, with the properties of the tensor before it and after it."""
        cohort = next((other for other in self.ledger.cohorts() if event.leaf in other.leaves), None)
        backward = cohort.latest.backward if cohort else None
        lines = [
            TraceLine("backward", "backward fills the leaf's `.grad`", backward.site if backward else None),
            _assignment(event),
            TraceLine("harm", _HARM[event.harm], event.harm_site),
        ]
        before, after = event.before, event.after
        values = [
            Value("id()", hex(after.id), hex(before.id)),
            Value("_version", str(after.version), str(before.version)),
            Value("is_leaf", str(after.is_leaf), str(before.is_leaf)),
            Value("requires_grad", str(after.requires_grad), str(before.requires_grad)),
        ]
        how = f"`{event.name}.copy_(…)`" if event.harm == "step" else f"`{event.name} -= …`"
        advice = f"change the tensor in place, under `torch.no_grad()`: write {how} instead of `{event.name} = …`"
        message = f"an assignment replaces {TENSOR_NAMES} with a new tensor, which is never trained"
        evidence = None
        if cohort:
            evidence = f"the leaf had {counted(cohort.counts.updates, 'update')} in place before its name moved on"
        return Draft(
            event.site,
            message,
            advice,
            backward.step if backward else self.ledger.step,
            lines,
            values=values,
            evidence=evidence,
            fix=fixes.UpdateInPlace(event.site, is_in_optimizer=event.harm == "step"),
        )

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        """Find the dropped updates in a trace that `missing-step` has asked for, and send them to that rule and to
        this one."""
        if trace.purpose is Purpose.DROPPED_UPDATES:
            for event in find_dropped_updates(trace):
                self.outbox.dispatch(event)

    @on(UpdateDropped)
    def dropped(self, event: UpdateDropped) -> None:
        """Note an update that went to the leaf's own variable and was then freed, as a loop's variable is."""
        if event.variable and len(self._dropped) < _MOST_DROPPED_SITES:
            _, leaves = self._dropped.setdefault(event.site, (event.variable, {}))
            leaves[event.leaf] = None

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Report the dropped updates whose leaves have still never changed, unless their line has a finding already."""
        for site, (name, leaves) in self._dropped.items():
            if site.file_line not in self.drafts and (cohorts := read_in_vain(self.ledger, leaves)):
                yield Draft(
                    site,
                    f"the update makes a new tensor and leaves {TENSOR_NAMES} unchanged",
                    f"change the tensor in place, under `torch.no_grad()`: write `{name} -= …` instead of `{name} = …`",
                    cohorts[0].first_step,
                    [TraceLine("rebind", f"the result goes to the loop's variable `{name}`, and is dropped", site)],
                    dict.fromkeys(leaves_in(cohorts)),
                    count=cohorts[0].counts.reads,
                    evidence=unmoved(leaves_in(cohorts), self.ledger, cohorts[0].counts.reads),
                    fix=fixes.UpdateInPlace(site),
                    min_count_to_report_at_end=_MIN_READS_AT_END,
                    min_count_to_report_live=_MIN_READS_LIVE,
                )


def _assignment(event: Rebound) -> TraceLine:
    return TraceLine("rebind", f"`{event.name}` now names a new tensor", event.site, is_inferred=event.is_inferred)
