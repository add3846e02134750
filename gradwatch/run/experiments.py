"""Lists what came of each experiment, for the report."""

from __future__ import annotations

from collections.abc import Iterable

from gradwatch.model.experiments import WRONG_BACKWARD
from gradwatch.model.report import Experiment, Location
from gradwatch.rules.engine.rule import Rule
from gradwatch.rules.experiments.outcomes import Outcomes
from gradwatch.run.compose import locate


def listed(rules: Iterable[Rule], is_final: bool) -> list[Experiment]:
    found = []
    for rule in rules:
        if isinstance(outcomes := getattr(rule, "outcomes", None), Outcomes):
            tried = outcomes.by_place.values()
            found += [Experiment(rule.name, one.outcome, one.detail, locate(one.site)) for one in tried]
            if not tried and is_final:
                what = "custom Function" if rule.name == WRONG_BACKWARD else "backward pass"
                found.append(Experiment(rule.name, "skipped", f"no {what} was seen", Location()))
    return found
