"""This module builds the fields of a watch's report, whenever `coordinator.py` needs one.

They come from the rules' results, from the ledger (the record of each tensor's passes, clears and updates), and from
what is known of the process. The `Runner` holds the rules and the ledger. The `Observer`, which knows the tensors'
names, is `None` until the program has imported torch. While the program runs, the coordinator also calls `review`
alone, to learn which findings stand.
"""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gradwatch.model.labels import summarise
from gradwatch.model.report import MOST_PARAMETERS, Finding
from gradwatch.model.trace import Purpose
from gradwatch.report.report import Report
from gradwatch.report.wording import SEVERITIES
from gradwatch.rules.engine.runner import Runner
from gradwatch.run import compose, history, ignoring, short_runs
from gradwatch.run.launcher import given_rank
from gradwatch.run.settings import Settings

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_PASSES_FOR_CONSTANT_TERM = 3
"""The rule `constant-term` examines the first passes, so a run with fewer than this many may end before it has."""
_RENEWED = (
    "a loop makes {names} anew for each backward pass: its steps count those passes, through any restart, and a "
    "replacement is not counted as an update"
)


class Stage(NamedTuple):
    """These flags say how far the run has got when it is judged."""

    is_final: bool = False
    """The run is to be judged as if it ended here, so rules may conclude that something never happened."""
    is_cut_short: bool = False
    """This tells whether it was stopped from outside, so that its next step might have come."""
    is_complete: bool = False
    """This tells whether it has really ended."""


@dataclass
class Circumstances:
    """These facts about the process and the watch go into the report beside the findings."""

    root: str = field(default_factory=os.getcwd)
    script: str = ""
    rank: tuple[int, int] | None = None
    """This is the process's rank and the world size, or `None` outside a distributed job."""
    exception: str = ""
    """This names the exception that ended the program, if one did."""
    has_failed: bool = False
    """This is true if some part of gradwatch itself failed, be it one rule or the whole watch."""
    unchecked: dict[str, None] = field(default_factory=dict)
    """Each key is a sentence about something that could not be checked."""

    def note_process(self) -> None:
        """Look up the script and the rank, which may have become known since the last call."""
        main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        is_tool = main.endswith("__main__.py") or "-packages" in main  # such as pytest, and not the user's script
        if not self.script and not is_tool:
            self.script = main
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.rank = distributed.get_rank(), distributed.get_world_size()
        elif not self.rank:
            self.rank = given_rank()


class Review(NamedTuple):
    """A review gives the findings that stand, the number that were ignored, and the filter that dropped those."""

    findings: list[Finding]
    ignored: int
    ignores: ignoring.Filter


def review(runner: Runner, observer: Observer | None, settings: Settings, stage: Stage) -> Review:
    """Ask the rules what they have found, and drop what the user has asked to ignore."""
    results = runner.review(stage.is_final, stage.is_cut_short)
    ignores = ignoring.Filter(settings, observer.names.aliases if observer else {})
    all_names = observer.registry.names() if observer and results else set()
    findings = []
    for result in results:
        if finding := compose.finding(result, ignores, all_names, stage.is_complete):
            findings.append(finding)
    findings.sort(key=lambda finding: (SEVERITIES.index(finding.severity), finding.first_step))
    return Review(findings, len(results) - len(findings), ignores)


def counts(runner: Runner, circumstances: Circumstances, stage: Stage) -> Report:
    """Return the part of the report that needs no rule, and so cannot fail with one."""
    ledger = runner.ledger
    rank, world_size = circumstances.rank or (None, None)
    return Report(
        tensor_count=ledger.cohorts.tensor_count,
        backwards=ledger.backwards,
        updates=ledger.updates.count,
        complete=stage.is_complete,
        unchecked=tuple(circumstances.unchecked),
        first_loss=_finite(ledger.first_loss),
        last_loss=_finite(ledger.latest.loss) if ledger.latest else None,
        ranks=() if rank is None else (rank,),
        world_size=world_size,
        root=circumstances.root,
        failed=circumstances.has_failed,
        script=circumstances.script,
        crashed=bool(circumstances.exception),
        exception=circumstances.exception,
        incidents_omitted=ledger.incidents.omitted,
    )


def details(
    runner: Runner, observer: Observer | None, settings: Settings, circumstances: Circumstances, stage: Stage
) -> dict[str, object]:
    """Return the report's other fields by name: the findings, the curves and the tables."""
    ledger = runner.ledger
    findings, ignored, ignores = review(runner, observer, settings, stage)
    concerned = {name for finding in findings for name in finding.tensors}
    if len(parameters := ledger.parameters.rows()) > MOST_PARAMETERS:
        circumstances.unchecked[f"only the first {MOST_PARAMETERS:,} parameters are listed and counted"] = None
    for source in ledger.sites.values():
        if source.renewed:
            circumstances.unchecked[_RENEWED.format(names=summarise([leaf.name for leaf in source.renewed]))] = None
    too_short = short_runs.unjudged(ledger, parameters, runner.undecided) if stage.is_final else set()
    is_tracing_loss_terms = stage.is_final and observer and Purpose.TERMS in observer.tracing.wanted()
    if is_tracing_loss_terms and ledger.backwards < _PASSES_FOR_CONSTANT_TERM:
        too_short.add("constant-term")
    return {
        "findings": findings,
        "ignored": ignored,
        "unmatched": ignores.unmatched(),
        "history": history.history(ledger.curves, findings),
        "tensors": compose.cohorts(ledger, concerned, observer.registry.names() if observer else set()),
        "parameters": parameters[:MOST_PARAMETERS],
        "too_short": tuple(sorted(too_short.difference(settings.ignore, (finding.rule for finding in findings)))),
    }


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None
