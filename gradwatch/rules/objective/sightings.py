"""Turns what a rule finds in the graphs of sampled passes into one draft for each faulty line."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from gradwatch.model.graph import Op, PassGraph
from gradwatch.model.subjects import Line
from gradwatch.rules.engine.rule import Draft, Rule, TraceLine


class Sightings:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._well_at: dict[Line, int] = {}

    def draft(self, graph: PassGraph, op: Op, message: str, advice: str, lines: Iterable[TraceLine] = ()) -> Draft:
        """It blames the operation. Where that has no line, it blames the backward pass."""
        step = self._rule.ledger.step
        shown = [*lines, TraceLine("backward", "backward trains on it", graph.site, step)]
        well_at = min(self._well_at.get(graph.site.place, 0), step - 1)
        return Draft(graph.site_of(op), message, advice, step, shown, related=set(graph.leaves), last_well=well_at)

    def add(self, graph: PassGraph, draft: Draft, kind: Hashable = None) -> Draft:
        """A draft that knows its line takes over from one that knew only the backward pass."""
        rule, key, vague = self._rule, (kind, draft.site.place), (kind, graph.site.place)
        if key != vague and (earlier := rule.incidents.get(vague)) and earlier.message == draft.message:
            del rule.incidents[vague]
            draft.first_step, draft.count, draft.last_well = earlier.first_step, earlier.count, earlier.last_well
        elif key == vague:
            same = (known for known, other in rule.incidents.items() if other.message == draft.message)
            return rule.record(next(same, key), (), lambda: draft)
        return rule.record(key, (), lambda: draft)

    def all_well(self, graph: PassGraph) -> None:
        self._well_at[graph.site.place] = self._rule.ledger.step
