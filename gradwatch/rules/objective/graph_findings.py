"""This module does the bookkeeping for rules that judge the autograd graphs of sampled backward passes.

The rules in this package and in `experiments/rules/` see only some passes, and in the first of those an operation's
line may not be known yet: its `site.line` is then 0. `GraphFindings` keeps one *draft*, or finding in the making, for
each faulty line in the rule's own `drafts`, and notes in it the last step that was ok. A *leaf* stands for a parameter,
and one leaf serves to identify each model.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from gradwatch.model.bounded import BoundedDict
from gradwatch.model.graph import Op, PassGraph
from gradwatch.model.subjects import Leaf, Line
from gradwatch.rules.engine.rule import Draft, Rule, TraceLine
from gradwatch.rules.engine.streaks import Streak, Streaks

_MOST_RELATED = 256
_MOST_MODELS = 256


class GraphFindings:
    """This class makes and counts one rule's drafts. The rule calls `draft` and `add` for a fault, or else
    `mark_ok`.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._streaks = Streaks[tuple[Line, Leaf | None]]()
        """This remembers the last step that was ok, for each `backward()` line and model."""
        self._asked_for = BoundedDict[tuple[Line, Leaf | None], bool](_MOST_MODELS)
        """For these `backward()` lines and models, a trace has been requested to find the line of an operation."""

    def draft(self, graph: PassGraph, op: Op, message: str, advice: str, lines: Iterable[TraceLine] = ()) -> Draft:
        """Make a draft that blames the operation, or the `backward()` line if the operation's own is not known.

        In that case, ask once for the next forward pass to be traced, which finds the line.
        """
        if not op.site.line and (key := self._line_and_model(graph)) not in self._asked_for:
            self._asked_for[key] = True
            self._rule.ask_for_lines(graph.leaves)
        step = self._step(graph)
        shown = [*lines, TraceLine("backward", "backward trains on it", graph.site, step)]
        last_ok = min(self._streak(graph).last_ok_step, step - 1)
        return Draft(graph.site_of(op), message, advice, step, shown, related=set(graph.leaves), last_ok_step=last_ok)

    def add(self, graph: PassGraph, draft: Draft, kind: Hashable = None) -> Draft:
        """Count the draft under its line and `kind`, and return the draft that is kept, which may be an earlier one.

        `kind` keeps different findings on one line apart. A draft that has its operation's line takes over from one
        with the same message that had only the `backward()` line. A draft that has only that line joins any with the
        same message, whatever its `kind`.
        """
        rule = self._rule
        key_of_backward = kind, graph.site.file_line
        key: Hashable = kind, draft.site.file_line
        earlier = rule.drafts.get(key_of_backward)
        if key == key_of_backward:
            keys = (other_key for other_key, other in rule.drafts.items() if other.message == draft.message)
            key = next(keys, key)
        elif earlier and earlier.message == draft.message:
            del rule.drafts[key_of_backward]
            draft.first_step = earlier.first_step
            draft.count = earlier.count
            draft.last_ok_step = earlier.last_ok_step
        kept = rule.count_fault(key, (), lambda: draft)
        if len(kept.related) < _MOST_RELATED:  # the line may be at fault in several models
            kept.related.update(graph.leaves)
        return kept

    def mark_ok(self, graph: PassGraph) -> None:
        """Note that this pass's graph has no fault."""
        self._streak(graph).mark_ok(self._step(graph))

    def _step(self, graph: PassGraph) -> int:
        """Return the step of the graph's own model, while the ledger's latest step may still be another's."""
        ledger = self._rule.ledger
        return ledger.step_of_running_pass(graph.number, graph.leaves) or ledger.step

    def _streak(self, graph: PassGraph) -> Streak:
        return self._streaks[self._line_and_model(graph)]

    def _line_and_model(self, graph: PassGraph) -> tuple[Line, Leaf | None]:
        return graph.site.file_line, self._rule.ledger.model_id(graph.leaves)
