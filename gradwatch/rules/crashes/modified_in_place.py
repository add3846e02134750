"""`modified-in-place`"""

from __future__ import annotations

from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.values import Value
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, on


class ModifiedInPlace(Rule):
    name = "modified-in-place"
    group = "Crashes"
    severity = "error"
    explains = ("missing-step", "discarded-grad", "misplaced-clip")
    summary = """
        A tensor that was saved for backward, or a leaf, was changed in place.
    """
    why = """
        Operations keep their inputs or results for the backward pass, without copying them. If one is changed in
        place, by `+=` or by an optimizer's step, the gradient would be wrong, so PyTorch raises. It also refuses to
        change a leaf in place while tracking is on.
    """
    wrong = """
        import torch

        w = torch.ones(3, requires_grad=True)
        activation = w.exp()
        activation += 1
        activation.sum().backward()
    """
    right = """
        import torch

        w = torch.ones(3, requires_grad=True)
        activation = w.exp()
        activation = activation + 1
        activation.sum().backward()
    """
    limits = """
        The lines are known only for forward passes that ran while the loop was watched closely. For a tensor without
        a gradient, the changing line is inferred from the source. A crash that the program catches is a note.
    """
    evidence = """
        None: PyTorch stops the pass, so no wrong value is applied.
    """

    @on(ev.ChangedInPlace)
    def crashed(self, event: ev.ChangedInPlace) -> None:
        case = self.record(event.site.place, [], lambda: self._case(event))
        case.severity = "error" if event.is_fatal else "note"
        case.related.update(self.ledger.accounts)

    def _case(self, event: ev.ChangedInPlace) -> Case:
        subject, step = TENSORS if event.names else "a tensor", self.ledger.step
        if event.saved is None:
            story = [TraceLine("change", "autograd refuses to change a leaf in place while it is tracking", event.site)]
            message = f"{subject} is a leaf, and is changed in place while gradients are tracked"
            return Case(
                event.site,
                message,
                "put the change under `with torch.no_grad():`",
                step,
                story,
                names=event.names,
                fix=fixes.AddNoGrad(event.site),
            )
        account = self.ledger.accounts.get(event.leaf) if event.leaf else None
        if account and account.last_update:
            changed_at, how = account.last_update.site, "an update changes it in place"
            fix: fixes.Fix = fixes.ComputeAfterStep(event.saved.site, changed_at, event.site)
            advice = (
                "run each `backward()` before this update, or compute the later loss after it; "
                "detach any state carried between steps"
            )
        else:
            changed_at, how = event.changed_at, "it is changed in place"
            fix = fixes.MakeOutOfPlace(changed_at, event.saved.site)
            advice = (
                "make a new tensor instead: `x = x + y` for `x += y`, `inplace=False` in a layer, "
                "or `.clone()` before assigning to elements"
            )
        story = [
            TraceLine("saved", f"`{event.saved.operation}` saves {subject} for its backward pass", event.saved.site),
            TraceLine("change", how, changed_at),
            TraceLine(
                "harm",
                "backward needs the old value, and fails"
                + "; where it was changed is not known" * (not changed_at.line),
                event.site,
            ),
        ]
        values = [Value("_version", str(event.versions[1]), str(event.versions[0]))] if event.versions else []
        site = next((site for site in (changed_at, event.saved.site) if site.line), event.site)
        message = f"{subject} is changed in place between the forward and the backward pass"
        return Case(site, message, advice, step, story, names=event.names, values=values, fix=fix)
