"""Adds the experiments to a watch, and lists what came of each for the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gradwatch.experiments.events import ON_THE_GRAPH, WRONG_BACKWARD, Rerun
from gradwatch.experiments.rules import EXPERIMENT_RULES
from gradwatch.experiments.rules.outcomes import Outcomes
from gradwatch.model.report import Experiment, Location
from gradwatch.report.report import Report
from gradwatch.rules.engine.rule import Rule
from gradwatch.run.compose import locate
from gradwatch.run.extension import Extension

if TYPE_CHECKING:
    from gradwatch.experiments.observe.backwards import CustomBackwards
    from gradwatch.experiments.observe.dependence import Dependence
    from gradwatch.observe.observer import Observer


class Experiments(Extension):
    def __init__(self, rerun: Rerun = Rerun.NEVER) -> None:
        self._rerun = rerun
        self._probes: tuple[CustomBackwards, Dependence] | None = None

    def rules(self, others: Sequence[type[Rule]]) -> Sequence[type[Rule]]:
        if self._rerun is Rerun.AT_ONCE:  # the first run has judged all the rest
            return [rule for rule in EXPERIMENT_RULES if rule.name in ON_THE_GRAPH]
        return (*others, *EXPERIMENT_RULES)

    def attach(self, observer: Observer) -> None:
        from gradwatch.experiments.observe.backwards import CustomBackwards
        from gradwatch.experiments.observe.dependence import Dependence

        add = observer.probes.add
        self._probes = add(CustomBackwards(observer, self._rerun)), add(Dependence(observer, self._rerun))

    def resume(self) -> None:
        if self._probes:
            self._probes[0].start()  # no probe hears of the first forward pass

    def late_work(self) -> list[Callable[[], None]]:
        """Custom backwards come first, since their work is on copies, and so less likely to crash."""
        probes, self._probes = self._probes, None
        return [work for probe in probes or () for work in probe.late_work()]

    def completed(self, report: Report, rules: Sequence[Rule], is_final: bool) -> Report:
        found = []
        for rule in rules:
            if isinstance(outcomes := getattr(rule, "outcomes", None), Outcomes):
                trials = outcomes.by_place.values()
                found += [Experiment(rule.name, trial.outcome, trial.detail, locate(trial.site)) for trial in trials]
                if not trials and is_final:
                    what = "custom Function" if rule.name == WRONG_BACKWARD else "backward pass"
                    found.append(Experiment(rule.name, "skipped", f"no {what} was seen", Location()))
        return replace(report, experiments=found)
