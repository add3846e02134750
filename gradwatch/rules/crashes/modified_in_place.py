"""This module holds the rule `modified-in-place`."""

from __future__ import annotations

from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.values import Value
from gradwatch.rules.common.queries import is_fatal_or_stops_training, leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine, on


class ModifiedInPlace(Rule):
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
    setup = """
        -     loss = …
        +     activation = model(x).exp()
        +     activation = activation + 1
        +     loss = nn.functional.mse_loss(activation, y)
    """
    mistake = """
        -     activation = activation + 1
        +     activation += 1
    """
    limits = """
        Outside the first steps, the lines are inferred from a traced pass with a like graph. For a tensor without a
        gradient, the changing line is inferred from the source. A crash that the program catches is a note, and only
        if nothing trains.
    """
    evidence = """
        None: PyTorch stops the pass, so no wrong value is applied.
    """

    is_standing = is_fatal_or_stops_training

    @on(ev.ChangedInPlace)
    def crashed(self, event: ev.ChangedInPlace) -> None:
        draft = self.record(event.site.place, [], lambda: self._draft(event))
        draft.severity = "error" if event.is_fatal else "note"
        draft.related.update(leaves_in(self.ledger.cohorts()))

    def _draft(self, event: ev.ChangedInPlace) -> Draft:
        subject, step = TENSORS if event.names else "a tensor", self.ledger.step
        if event.saved is None:
            lines = [TraceLine("change", "autograd refuses to change a leaf in place while it is tracking", event.site)]
            message = f"{subject} is a leaf, and is changed in place while gradients are tracked"
            return Draft(
                event.site,
                message,
                "put the change under `with torch.no_grad():`",
                step,
                lines,
                names=event.names,
                fix=fixes.AddNoGrad(event.site),
            )
        cohort = self.ledger.cohort_of(event.leaf) if event.leaf else None
        if cohort and cohort.latest.update:
            changed_at, how = cohort.latest.update.site, "an update changes it in place"
            fix: fixes.Fix = fixes.ComputeAfterStep(event.saved.site, changed_at, event.site)
            advice = (
                "run each `backward()` before this update, or compute the later loss after it; "
                "detach any state carried between steps"
            )
        else:
            changed_at, how = event.changed.site, "it is changed in place"
            fix = fixes.MakeOutOfPlace(changed_at, event.saved.site)
            advice = (
                "make a new tensor instead: `x = x + y` for `x += y`, `inplace=False` in a layer, "
                "or `.clone()` before assigning to elements"
            )
        lines = [
            TraceLine(
                "saved",
                f"`{event.saved.operation}` saves {subject} for its backward pass",
                event.saved.site,
                None,
                event.saved.is_inferred,
            ),
            TraceLine("change", how, changed_at, None, changed_at == event.changed.site and event.changed.is_inferred),
            TraceLine(
                "harm",
                "backward needs the old value, and fails"
                + ("; where it was changed is not known" if not changed_at.line else ""),
                event.site,
            ),
        ]
        values = [Value("_version", str(event.versions[1]), str(event.versions[0]))] if event.versions else []
        site = next((site for site in (changed_at, event.saved.site) if site.line), event.site)
        message = f"{subject} is changed in place between the forward and the backward pass"
        return Draft(site, message, advice, step, lines, names=event.names, values=values, fix=fix)
