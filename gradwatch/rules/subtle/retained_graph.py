"""This module holds the rule `retained-graph`: a variable, such as a running total of losses, keeps every step's graph
alive.

When old autograd graphs outlive their backward passes, the observer searches the program's variables for their
*holders*, and sends `GraphsHeld`. This rule reports each holder of the graphs of many passes, as a *draft*: a finding
in the making. `TENSOR_NAMES` in its message is replaced by the holder's name.
"""

from __future__ import annotations

from gradwatch.blame import inference
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.probe_events import GraphHolder, GraphsHeld
from gradwatch.model.subjects import Site
from gradwatch.rules.common.queries import steps_done
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Rule, TraceLine, on

_LEAST_PASSES = 30
"""The graphs of this many passes must be alive at once before it counts as growth."""


class RetainedGraph(Rule):
    """This rule reports, once, each line that adds a tensor with a graph to something that lasts."""

    name = "retained-graph"
    group = "Subtle"
    severity = "warning"
    summary = """
        A value that outlives its step keeps that step's graph, so memory grows.
    """
    why = """
        A tensor keeps alive the whole graph that made it. `backward()` frees the saved activations that it passes
        through, but not the nodes, nor side branches. A running total, a list of losses or a moving average therefore
        grows with every step.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - for step in …
        + total = 0
        + for step in range(60):
              optimizer.step()
        +     total += loss.detach()
    """
    wrong_example_diff = """
        -     total += …
        +     total += loss
    """
    limits = """
        It reports when a few dozen passes' graphs are alive at once, and a variable that holds them is found. Passes
        with `retain_graph=True`, deques with a maximum length, and forward passes that no `backward()` through their
        model follows are left alone. A list whose slots are seen to be overwritten is a note.
    """
    evidence = """
        The graph nodes and the bytes of saved tensors that are kept for each backward pass.
    """

    @on(GraphsHeld)
    def searched(self, event: GraphsHeld) -> None:
        """Report the holders that have grown large enough, and make a note of one that proves to be bounded."""
        blamed: set[int] = set()
        for holder in event.holders:
            if holder.passes >= _LEAST_PASSES and blamed.isdisjoint(holder.tensor_ids):
                blamed |= holder.tensor_ids  # a tensor that several variables hold is reported under the first
                draft = self._report_once(holder, self._draft(holder, event))
                if holder.is_overwritten and draft.names == (holder.name,):
                    draft.severity, draft.message = "note", f"{TENSOR_NAMES} keeps a graph alive in each of its slots"
                    draft.evidence = (
                        f"it held {holder.nodes:,} graph nodes of {counted(holder.passes, 'backward pass')}"
                    )

    def _report_once(self, holder: GraphHolder, new: Draft) -> Draft:
        """Return the draft of this line, or that of this holder if no line but its `backward()` is known this time."""
        for draft in self.drafts.values():
            is_same_holder = draft.names == new.names and holder.backward in (draft.site, new.site)
            if is_same_holder or draft.site.file_line == new.site.file_line:
                return draft
        return self.count_fault(new.site.file_line, [], lambda: new)

    def _draft(self, holder: GraphHolder, event: GraphsHeld) -> Draft:
        """Describe a holder, with the memory that it gains in each pass."""
        site, is_inferred = holder.origin.site, holder.origin.is_inferred
        # A running total is kept by the line that makes it. For a list, only the source shows the line that appends.
        is_line_known = site.line and len(holder.tensor_ids) == 1
        if not is_line_known and (line := inference.keeping_line(event.files, holder.identifier)):
            site, is_inferred = Site(*line), True
        lines = [
            TraceLine("kept", f"`{holder.name}` takes in a tensor that has a graph", site, is_inferred=is_inferred),
            TraceLine("backward", "backward is done with that graph, yet it stays alive", holder.backward),
        ]
        growth = f"{holder.nodes / holder.passes:.0f} graph nodes"
        if holder.saved_bytes is not None:
            growth += f" and {holder.saved_bytes / holder.passes:,.0f} bytes of saved tensors"
        return Draft(
            site if site.line else holder.backward,
            f"{TENSOR_NAMES} keeps the graph of every step alive, so memory grows",
            "keep only the value: use `.detach()` or `.item()` on what goes into it",
            steps_done(self.ledger, holder.leaves) + 1,
            lines,
            names=(holder.name,),
            last_ok_step=0,
            min_count_to_report_live=_LEAST_PASSES,  # provisional, since it may only be filling its slots
            fix=fixes.DetachKept(site),
            count=holder.passes - 1,  # `count_fault` adds one
            evidence=f"it grows by {growth} a pass, over {counted(holder.passes, 'backward pass')}",
        )
