"""This module adds the experiments of `gradwatch check` and of the `experiments` setting to a watch, and lists their
outcomes in its report.

An *experiment* is an extra test on the first backward passes, such as whether a label leaks into the input. The tests
themselves are in `gradwatch.experiments`. The checks of the loaders' data come with them, and so does the report's
summary of that data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gradwatch.experiments.events import ON_THE_GRAPH, WRONG_BACKWARD, Rerun
from gradwatch.experiments.rules import EXPERIMENT_RULES
from gradwatch.experiments.rules.outcomes import Outcomes
from gradwatch.experiments.rules.repeated_samples import FIRST_BATCHES
from gradwatch.model.report import Experiment, Location
from gradwatch.report.report import Report
from gradwatch.report.streams import print_message
from gradwatch.rules.engine.rule import Rule
from gradwatch.run.compose import locate
from gradwatch.run.extension import Ending, Extension
from gradwatch.run.launcher import is_first_rank
from gradwatch.run.seen_data import seen_data

if TYPE_CHECKING:
    from gradwatch.experiments.observe.backwards import CustomBackwards
    from gradwatch.experiments.observe.dependence import Dependence
    from gradwatch.experiments.observe.loader_passes import LoaderPasses
    from gradwatch.observe.observer import Observer


class Experiments(Extension):
    """This extension adds the experiments' probes, which make the measurements, and the rules that judge those.

    `rerun` says when they may run the program's code again: `NEVER`, `AFTER_THE_END` of the watch, or `AT_ONCE`. The
    last is for a second run of the program, which `check` makes for those experiments alone.
    """

    def __init__(self, rerun: Rerun = Rerun.NEVER, *, quiet: bool = True) -> None:
        self._rerun, self._quiet = rerun, quiet
        self._loaders: LoaderPasses | None = None
        self._probes: tuple[CustomBackwards, Dependence] | None = None

    def rules(self, others: Sequence[type[Rule]]) -> Sequence[type[Rule]]:
        if self._rerun is Rerun.AT_ONCE:  # the first run has judged all the rest
            return [rule for rule in EXPERIMENT_RULES if rule.name in ON_THE_GRAPH]
        return (*others, *EXPERIMENT_RULES)

    def attach(self, observer: Observer) -> None:
        """Add the experiments' probes. They are imported only now, since they need torch."""
        from gradwatch.experiments.observe.backwards import CustomBackwards
        from gradwatch.experiments.observe.dependence import Dependence
        from gradwatch.experiments.observe.loader_passes import LoaderPasses

        add = observer.probes.add
        self._loaders = None if self._rerun is Rerun.AT_ONCE else add(LoaderPasses(observer))
        self._probes = add(CustomBackwards(observer, self._rerun)), add(Dependence(observer, self._rerun))

    def resume(self) -> None:
        if self._probes:
            custom_backwards, _ = self._probes
            custom_backwards.start()  # no call would reach the probe before the first forward pass

    def end(self, ending: Ending) -> str:
        """On rank 0, print one decoded training sample, if there is one. It is in no saved report."""
        if self._loaders and not self._quiet and is_first_rank():
            trained = (self._loaders.facts.get(seen.source) for seen in self._loaders.passes if seen.trains)
            facts = next(filter(None, trained), None)
            if facts and (sample := facts.decoded_sample()):
                print_message(f"a training sample, with its trained tokens in «»: {sample}")
        return ""

    def late_work(self) -> list[Callable[[], None]]:
        """Return the experiments that were put off.

        Custom backwards come first, as they work on copies and crash less.
        """
        probes, self._probes = self._probes, None
        return [work for probe in probes or () for work in probe.late_work()]

    def completed(self, report: Report, rules: Sequence[Rule], is_final: bool) -> Report:
        """Add the experiments' outcomes and the summary of the data to the report.

        A finding about a rank's first batches counts only if all ranks have the same ones, so it is set aside for the
        merge.
        """
        experiments = []
        for rule in rules:
            if isinstance(outcomes := getattr(rule, "outcomes", None), Outcomes):
                trials = outcomes.by_line.values()
                experiments += [
                    Experiment(rule.name, trial.outcome, trial.detail, locate(trial.site)) for trial in trials
                ]
                if not trials and is_final:
                    what = "custom Function" if rule.name == WRONG_BACKWARD else "backward pass"
                    experiments.append(Experiment(rule.name, "skipped", f"no {what} was seen", Location()))
        conditional = [
            finding for finding in report.findings if any(value.name == FIRST_BATCHES for value in finding.values)
        ]
        findings = [finding for finding in report.findings if finding not in conditional]
        report = replace(report, experiments=experiments, findings=findings, if_ranks_agree=conditional)
        if not (self._loaders and is_final):
            return report
        fields = {source: facts.lines() for source, facts in self._loaders.facts.items()}
        return replace(report, data=seen_data(self._loaders.passes, fields))
