"""This module holds the rule `freed-graph`, for PyTorch's "Trying to backward through the graph a second time".

`observe/crashes.py` finds the tensor and the earlier `backward()` that freed its graph, and sends `GraphFreed`. This
rule words that, and chooses among three repairs: for a loss that is used twice, for state that is carried between
steps, and for two losses that share a part.

A *draft* is a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. A *site*
is a line of the program, and its `library` is set if a package made the call. `NOWHERE`, whose `line` is 0, stands for
an unknown one.
"""

from __future__ import annotations

from gradwatch.model import fixes
from gradwatch.model.crash_events import GraphFreed
from gradwatch.model.subjects import NOWHERE
from gradwatch.rules.common.queries import is_fatal_or_stops_training, leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine, on


class FreedGraph(Rule):
    """This rule turns each such error into a finding. It is a note while the program has caught the error."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        + model, state = nn.RNNCell(4, 1), torch.zeros(16, 1)
        -     loss = …
        +     state = model(x, state)
        +     loss = nn.functional.mse_loss(state, y)
              optimizer.step()
        +     state = state.detach()
    """
    wrong_example_diff = """
        -     state = state.detach()
    """
    limits = """
        Outside the first steps, the line that made the tensor is inferred from a traced pass with a similar graph. A
        crash that the program catches is a note, and only if nothing trains.
    """
    evidence = """
        None: PyTorch stops the pass, so no wrong value is applied.
    """

    is_standing = is_fatal_or_stops_training  # a caught error is not reported if the tensors train anyway

    @on(GraphFreed)
    def crashed(self, event: GraphFreed) -> None:
        """Count the error. The event is sent once more, with `is_fatal`, if the program does not catch the
        exception."""
        draft = self.count_fault(event.site.file_line, [], lambda: self._draft(event), self.ledger.backwards)
        draft.severity = "error" if event.is_fatal else "note"
        draft.related.update(leaves_in(self.ledger.cohorts()))  # so that findings of missing updates are hidden

    def _draft(self, event: GraphFreed) -> Draft:
        """Describe the error, with the repair that suits the way in which the graph came to be used twice."""
        made_at = event.origin.site if event.origin else NOWHERE
        subject = TENSOR_NAMES if event.names else "a tensor"
        site = made_at if made_at.line else event.site
        fix: fixes.Fix | None = None
        if event.is_same_loss:
            # Where a trainer makes the second call, the program's own is the one to remove.
            is_first_the_users = event.site.library and event.freed_at.line and not event.freed_at.library
            site = event.freed_at if is_first_the_users else event.site
            advice = (
                "call `backward()` once for each forward pass; for a second call, give the first `retain_graph=True`"
            )
        elif event.freed_at.file_line == event.site.file_line and self._has_just_updated():
            advice = f"detach {subject} before carrying it into the next step, or compute it anew in each step"
            fix = fixes.DetachState(made_at, event.site)
        else:
            advice = "add the losses and call `backward()` once, or detach what the second one should not train"
            fix = fixes.ShareGraph(event.freed_at, event.site)
        failure = "this one reaches the freed graph, and fails"
        if not made_at.line:
            failure += "; where the tensor was made is not known"
        is_inferred = bool(event.origin and event.origin.is_inferred)
        lines = [
            TraceLine("made", f"{subject} is made", made_at, is_inferred=is_inferred),
            TraceLine("backward", "this backward pass frees its graph", event.freed_at),
            TraceLine("used", "it is used again", None if event.is_same_loss else event.used_at),
            TraceLine("harm", failure, event.site),
        ]
        message = f"backward reaches the graph of {subject}, which an earlier backward pass has freed"
        step = self.ledger.step_of_running_pass(self.ledger.backwards, event.reached) or self.ledger.step
        return Draft(site, message, advice, step, lines, names=event.names, fix=fix)

    def _has_just_updated(self) -> bool:
        """Return whether some tensor was updated in the step of its latest backward pass, or in the step before.

        That tells a loop of training steps from a loop over several losses, which also calls `backward()` on one line.
        """
        latest = (cohort.latest for cohort in self.ledger.cohorts())
        return any(last.update and last.backward and last.update.step >= last.backward.step - 1 for last in latest)
