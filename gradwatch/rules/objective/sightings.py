"""This module turns what a rule finds in the graphs of sampled passes into one draft for each faulty line."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from gradwatch.model.graph import Op, PassGraph
from gradwatch.model.subjects import Leaf, Line
from gradwatch.rules.engine.rule import Draft, Rule, TraceLine
from gradwatch.rules.engine.streaks import Streak, Streaks

_MOST_RELATED = 256


class Sightings:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._streaks = Streaks[tuple[Line, Leaf | None]]()

    def draft(self, graph: PassGraph, op: Op, message: str, advice: str, lines: Iterable[TraceLine] = ()) -> Draft:
        """It blames the operation. Where that has no line, it blames the backward pass."""
        step = self._rule.ledger.step
        shown = [*lines, TraceLine("backward", "backward trains on it", graph.site, step)]
        well_at = min(self._streak(graph).last_well, step - 1)
        return Draft(graph.site_of(op), message, advice, step, shown, related=set(graph.leaves), last_well=well_at)

    def add(self, graph: PassGraph, draft: Draft, kind: Hashable = None) -> Draft:
        """A draft that knows its line takes over from one that knew only the backward pass."""
        rule, vague = self._rule, (kind, graph.site.place)
        key: Hashable = kind, draft.site.place
        if key != vague and (earlier := rule.incidents.get(vague)) and earlier.message == draft.message:
            del rule.incidents[vague]
            draft.first_step, draft.count, draft.last_well = earlier.first_step, earlier.count, earlier.last_well
        elif key == vague:
            same = (known for known, other in rule.incidents.items() if other.message == draft.message)
            key = next(same, key)
        counted = rule.record(key, (), lambda: draft)
        if len(counted.related) < _MOST_RELATED:  # the line may be at fault in several models
            counted.related.update(graph.leaves)
        return counted

    def mark_ok(self, graph: PassGraph) -> None:
        self._streak(graph).mark_fine(self._rule.ledger.step)

    def _streak(self, graph: PassGraph) -> Streak:
        return self._streaks[graph.site.place, self._rule.ledger.model_id(graph.leaves)]
