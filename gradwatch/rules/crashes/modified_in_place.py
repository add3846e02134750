"""This module holds the rule `modified-in-place`, which explains PyTorch's two errors about in-place operations.

One is raised by `backward()`, when a tensor that it needs "has been modified by an inplace operation". The other is
raised at once, when a leaf that requires a gradient is changed in place. `observe/crashes.py` finds the lines and sends
`ChangedInPlace`, which has a `saved` operation only for the first error. This rule words them.

A *draft* is a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. A *site*
is a line of the program, whose `line` is 0 if it is not known.
"""

from __future__ import annotations

from gradwatch.model import fixes
from gradwatch.model.crash_events import ChangedInPlace
from gradwatch.model.subjects import Origin
from gradwatch.model.values import Value
from gradwatch.rules.common.queries import is_fatal_or_stops_training, leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine, on


class ModifiedInPlace(Rule):
    """This rule turns each such error into a finding. It is a note while the program has caught the error."""

    name = "modified-in-place"
    group = "Crashes"
    severity = "error"
    summary = """
        A tensor that was saved for backward, or a leaf, was changed in place.
    """
    why = """
        Operations keep their inputs or results for the backward pass, without copying them. If one is changed in
        place, by `+=` or by an optimizer's step, the gradient would be wrong, so PyTorch raises. It also refuses to
        change a leaf in place while tracking is on.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        -     loss = …
        +     activation = model(x).exp()
        +     activation = activation + 1
        +     loss = nn.functional.mse_loss(activation, y)
    """
    wrong_example_diff = """
        -     activation = activation + 1
        +     activation += 1
    """
    limits = """
        Outside the first steps, the lines are inferred from a traced pass with a similar graph. For a tensor without a
        gradient, the changing line is inferred from the source. A crash that the program catches is a note, and only
        if nothing trains.
    """
    evidence = """
        None: PyTorch stops the pass, so no wrong value is applied.
    """

    is_standing = is_fatal_or_stops_training  # a caught error is not reported if the tensors train anyway

    @on(ChangedInPlace)
    def crashed(self, event: ChangedInPlace) -> None:
        """Count the error. The event is sent once more, with `is_fatal`, if the program does not catch the
        exception."""
        draft = self.count_fault(event.site.file_line, [], lambda: self._draft(event), self.ledger.backwards)
        draft.severity = "error" if event.is_fatal else "note"
        draft.related.update(leaves_in(self.ledger.cohorts()))  # so that findings of missing updates are hidden

    def _draft(self, event: ChangedInPlace) -> Draft:
        subject = TENSOR_NAMES if event.names else "a tensor"
        if event.saved:
            return self._saved_tensor_changed(event, event.saved, subject)
        lines = [TraceLine("change", "autograd refuses to change a leaf in place while it is tracking", event.site)]
        message = f"{subject} is a leaf, and is changed in place while gradients are tracked"
        advice = "put the change under `with torch.no_grad():`"
        fix = fixes.AddNoGrad(event.site)
        return Draft(event.site, message, advice, self.ledger.step, lines, names=event.names, fix=fix)

    def _saved_tensor_changed(self, event: ChangedInPlace, saved: Origin, subject: str) -> Draft:
        """Describe a change between the forward and the backward pass. For a trained weight, blame its latest
        update."""
        cohort = self.ledger.cohort_of(event.leaf) if event.leaf else None
        if cohort and cohort.latest.update:
            changed_at, how = cohort.latest.update.site, "an update changes it in place"
            fix: fixes.Fix = fixes.ComputeAfterStep(saved.site, changed_at, event.site)
            advice = (
                "run each `backward()` before this update, or compute the later loss after it; "
                "detach any state carried between steps"
            )
        else:
            changed_at, how = event.changed.site, "it is changed in place"
            fix = fixes.MakeOutOfPlace(changed_at, saved.site)
            advice = (
                "make a new tensor instead: `x = x + y` for `x += y`, `inplace=False` in a layer, "
                "or `.clone()` before assigning to elements"
            )
        saving = f"`{saved.operation}` saves {subject} for its backward pass"
        failure = "backward needs the old value, and fails"
        if not changed_at.line:
            failure += "; where it was changed is not known"
        is_change_inferred = changed_at == event.changed.site and event.changed.is_inferred
        lines = [
            TraceLine("saved", saving, saved.site, is_inferred=saved.is_inferred),
            TraceLine("change", how, changed_at, is_inferred=is_change_inferred),
            TraceLine("harm", failure, event.site),
        ]
        values = []
        if event.versions:
            expected, actual = event.versions
            values.append(Value("_version", str(actual), str(expected)))
        site = next((site for site in (changed_at, saved.site) if site.line), event.site)
        message = f"{subject} is changed in place between the forward and the backward pass"
        step = self.ledger.step_of_running_pass(self.ledger.backwards, event.reached) or self.ledger.step
        return Draft(site, message, advice, step, lines, names=event.names, values=values, fix=fix)
