"""This module holds the rule `freed-graph`."""

from __future__ import annotations

from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.subjects import NOWHERE
from gradwatch.rules.common.queries import is_fatal_or_stops_training, leaves_in
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine, on


class FreedGraph(Rule):
    name = "freed-graph"
    group = "Crashes"
    severity = "error"
    summary = """
        Backward reached a part of the graph that an earlier backward pass had freed.
    """
    why = """
        To save memory, `backward()` frees what each operation kept for it. A tensor that outlives that call, such as
        a carried hidden state, a stored log-probability or a trunk shared by two losses, still points into the freed
        graph.
    """
    setup = """
        - model = …
        + model, state = nn.RNNCell(4, 1), torch.zeros(16, 1)
        -     loss = …
        +     state = model(x, state)
        +     loss = nn.functional.mse_loss(state, y)
              optimizer.step()
        +     state = state.detach()
    """
    mistake = """
        -     state = state.detach()
    """
    limits = """
        Outside the first steps, the line that made the tensor is inferred from a traced pass with a like graph. A
        crash that the program catches is a note, and only if nothing trains.
    """
    evidence = """
        None: PyTorch stops the pass, so no wrong value is applied.
    """

    is_standing = is_fatal_or_stops_training

    @on(ev.GraphFreed)
    def crashed(self, event: ev.GraphFreed) -> None:
        draft = self.record(event.site.place, [], lambda: self._draft(event))
        draft.severity = "error" if event.is_fatal else "note"
        draft.related.update(leaves_in(self.ledger.cohorts()))

    def _draft(self, event: ev.GraphFreed) -> Draft:
        made = event.made.site if event.made else NOWHERE
        subject = TENSORS if event.names else "a tensor"
        is_repeat = event.freed_at.place == event.site.place
        is_carried = any(
            a.latest.update and a.latest.backward and a.latest.update.step >= a.latest.backward.step - 1
            for a in self.ledger.cohorts()
        )
        site = made if made.line else event.site
        fix: fixes.Fix | None
        if event.is_same_loss:
            site = (
                event.freed_at
                if event.site.library and event.freed_at.line and not event.freed_at.library
                else event.site
            )
            advice, fix = (
                "call `backward()` once for each forward pass; for a second call, give the first `retain_graph=True`",
                None,
            )
        elif is_repeat and is_carried:
            advice, fix = (
                f"detach {subject} before carrying it into the next step, or compute it anew in each step",
                fixes.DetachState(made, event.site),
            )
        else:
            advice, fix = (
                "add the losses and call `backward()` once, or detach what the second one should not train",
                fixes.ShareGraph(event.freed_at, event.site),
            )
        lines = [
            TraceLine(
                "made",
                f"{subject} is made" if made.line else "",
                made,
                None,
                bool(event.made and event.made.is_inferred),
            ),
            TraceLine("backward", "this backward pass frees its graph", event.freed_at),
            TraceLine("used", "it is used again", event.used_at if not event.is_same_loss else None),
            TraceLine(
                "harm",
                "this one reaches the freed graph, and fails"
                + ("; where the tensor was made is not known" if not made.line else ""),
                event.site,
            ),
        ]
        message = f"backward reaches the graph of {subject}, which an earlier backward pass has freed"
        return Draft(site, message, advice, self.ledger.step, lines, names=event.names, fix=fix)
