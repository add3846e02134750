"""This module implements `gradwatch check`, which tests a script with every rule and with the experiments.

The script runs in a child process, as a dry run whose writes are thrown away (see `dry_run.py`). An *experiment* is an
extra test of the model or its data, usually a further backward pass (see `gradwatch.experiments`). One that would run
the program's own code again, as through a custom Function, has to wait until the program has been stopped. If some are
still undecided then, as when the script ends before the step limit, it is run a second time for those. This process
writes the output files and prints the report, so that a crash in an experiment does not lose them.
"""

from __future__ import annotations

import argparse
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradwatch.cli import run
from gradwatch.cli.dry_run import DryRun
from gradwatch.cli.handover import Handover
from gradwatch.cli.plan import Plan, plan_from
from gradwatch.cli.program import Program, exit_as
from gradwatch.experiments import events as ex
from gradwatch.model.report import Experiment, Location
from gradwatch.report.announce import Announcer
from gradwatch.report.report import Report
from gradwatch.report.streams import print_message
from gradwatch.report.wording import by_severity

_WITHOUT_STREAMS: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
_STOPPED_BY_USER = {-getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)}
"""These return codes mean that somebody ended the run with a signal, and not that it crashed."""


@dataclass(frozen=True)
class _Result:
    """One dry run leaves this behind. `report` is `None` if the program never began."""

    report: Report | None
    status: int
    """This is the program's own status, whatever happened to its process afterwards."""
    return_code: int
    """This is the status of the process. It differs from `status` if an experiment crashed after the program's end."""
    held_back: str
    """This is the line that tells the user which writes were thrown away, or ""."""

    @property
    def ending(self) -> str:
        """Say how the process ended, such as "SIGSEGV" or "status 1"."""
        return signal.Signals(-self.return_code).name if self.return_code < 0 else f"status {self.return_code}"


def main(arguments: argparse.Namespace) -> int:
    """Make the dry runs and report on them. In the child process, which has `--handover`, run the script itself."""
    if arguments.handover is not None:
        return run.main(arguments)
    plan = plan_from(arguments, Program.from_words(arguments.program, arguments.is_module))
    first = _dry_run(arguments.words, exempt=_own_outputs(plan))
    if first.report is None:  # the child has printed what is wrong
        return exit_as(first.status)
    report = first.report
    status = first.status
    if first.return_code in _STOPPED_BY_USER:
        status = first.return_code
    elif first.return_code != status:
        report = _with_reason(report, f"an extra pass crashed, with {first.ending}")
    if status not in _STOPPED_BY_USER and (sites := _unfinished_sites(report)):
        if not plan.settings.quiet:
            print_message(
                "running the script a second time, with its output dropped, for experiments that run its own code"
            )
        second = _dry_run(["--second-run", str(len(sites)), *arguments.words], **_WITHOUT_STREAMS)
        report = _with_second_run(report, second, sites)
        if second.return_code in _STOPPED_BY_USER:
            status = second.return_code
    report = _with_reason(report, "it would run the program's own code again, and the check ended before it could")
    return _conclude(plan, report, status, first.held_back)


def _conclude(plan: Plan, report: Report, status: int, held_back: str) -> int:
    """Write the output files and print the report. Return the exit status, or die of the signal that it stands for."""
    settings = plan.settings
    failures = plan.outputs.write(report)
    Announcer(quiet=settings.quiet).final(report, **plan.tables)
    if held_back and not settings.quiet:
        print_message(held_back)
    for failure in failures:
        print_message(failure)
    return exit_as(plan.outputs.conclude(report, settings.fail_on, status, is_check=True, quiet=settings.quiet))


def _own_outputs(plan: Plan) -> list[str]:
    """Return the files and folders that gradwatch was asked to write, which the dry run must let through."""
    folders = [plan.tensorboard, plan.settings.capture, plan.recording.folder if plan.recording else None]
    return [*map(str, plan.outputs.paths.values()), *filter(None, folders)]


def _dry_run(words: list[str], **options: Any) -> _Result:
    """Run `gradwatch check` with these words in a child process, and collect what it hands over."""
    with DryRun() as dry:
        handover = Handover(Path(dry.folder))
        code = dry.run(["check", "--handover", str(handover.folder), *words], **options)
        status = handover.status()
        if status is None:  # the process died before the program had ended
            status = code
        return _Result(handover.report(), status, return_code=code, held_back=dry.held_back())


def _unfinished_sites(report: Report) -> set[Location]:
    """Return the `backward()` lines whose experiments were put off because they run the program's code again.

    Only the experiments on leaked labels, mixed samples and unused samples count, which `ex.ON_THE_GRAPH` lists.
    """
    on_the_graph = (experiment for experiment in report.experiments if experiment.rule in ex.ON_THE_GRAPH)
    return {experiment.location for experiment in on_the_graph if experiment.detail == ex.NEEDS_DRY_RUN}


def _with_reason(report: Report, reason: str) -> Report:
    """Return the report with `reason` as the explanation for each experiment that is still put off."""
    experiments = [
        replace(experiment, detail=reason) if experiment.detail == ex.NEEDS_DRY_RUN else experiment
        for experiment in report.experiments
    ]
    return replace(report, experiments=experiments)


def _with_second_run(report: Report, second: _Result, sites: set[Location]) -> Report:
    """Add what the second run found at these sites. It runs no rule but those of the experiments.

    An ignore or a baseline entry stays `unmatched` only if it dropped no finding in either run.
    """
    extra = second.report or Report()
    results = {(experiment.rule, experiment.location): experiment for experiment in extra.experiments}
    ending = f"crashed, with {second.ending}" if second.return_code else "did not reach it"

    def updated(experiment: Experiment) -> Experiment:
        if experiment.location not in sites or experiment.detail != ex.NEEDS_DRY_RUN:
            return experiment
        result = results.get((experiment.rule, experiment.location))
        return result or replace(experiment, detail=f"the second run, for an extra pass, {ending}")

    reported = {(finding.rule, finding.location) for finding in report.findings}
    new = [finding for finding in extra.findings if (finding.rule, finding.location) not in reported]
    return replace(
        report,
        findings=by_severity([*report.findings, *new]),
        experiments=list(map(updated, report.experiments)),
        ignored=max(report.ignored, extra.ignored),
        unmatched=tuple(entry for entry in report.unmatched if second.report is None or entry in extra.unmatched),
    )
