"""This module makes one report from those of several ranks or processes, at the end of a job and for `gradwatch show`.

Ranks take the same steps side by side, so their counts are not added up. Those of other processes are. A finding that
holds only if all ranks agree, as on equal batches, is decided here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from gradwatch.model.errors import ReportError
from gradwatch.model.report import (
    MOST_PARAMETERS,
    MOST_SERIES,
    Bucket,
    Cohort,
    Experiment,
    Finding,
    History,
    Incident,
    Parameter,
    Series,
)
from gradwatch.report.report import Report, load
from gradwatch.report.storage import FilePath
from gradwatch.report.wording import SEVERITIES, rank_phrase, relative, spans

_MISSING = "there is no report from "
_OUTCOMES = ("skipped", "passed", "failed")

Identity = tuple[str, str, int, tuple[str, ...]]


def identity(finding: Finding, root: str) -> Identity:
    """Return a key that is equal for the same finding in two processes, even if they run in different folders."""
    return finding.rule, relative(finding.location.file, root), finding.location.line, tuple(sorted(finding.tensors))


def _total(counts: Iterable[tuple[int, Report]]) -> int:
    """Combine a count over reports: the largest among the ranks, plus the sum over all other processes."""
    pairs = list(counts)
    ranked = [count for count, report in pairs if report.ranks]
    return max(ranked, default=0) + sum(count for count, report in pairs if not report.ranks)


def _joined(copies: list[tuple[Finding, Report]]) -> Finding:
    """Make one finding from its copies in several processes. Its first step is exact only if it was exact in each.

    `last_well` is `None` for an exact first step. Otherwise it is the last step that is known to be free of the fault.
    """
    findings = [finding for finding, _ in copies]
    last_well = None
    if any(copy.last_well is not None for copy in findings):
        last_well = min(copy.first_step - 1 if copy.last_well is None else copy.last_well for copy in findings)
    return replace(
        min(findings, key=lambda copy: (SEVERITIES.index(copy.severity), copy.provisional, copy.first_step)),
        count=_total((finding.count, report) for finding, report in copies),
        ranks=tuple(sorted({rank for finding, report in copies for rank in finding.ranks or report.ranks})),
        last_well=last_well,
    )


class _Tables:
    """The findings, cohorts and parameters of all reports are gathered here.

    Each key ends in a count, which keeps apart the items of one report that have the same name.
    """

    def __init__(self) -> None:
        self.findings: dict[tuple[Identity, int], list[tuple[Finding, Report]]] = {}
        self.cohorts: dict[tuple[str, int], Cohort] = {}
        self.parameters: dict[tuple[str, int], Parameter] = {}

    def add(self, report: Report, summary: Report) -> None:
        """Take in one report. Only `summary`, which is that report without its tables, is kept with its findings."""
        repeats: Counter[object] = Counter()
        for finding in report.findings:
            key = identity(finding, report.root)
            repeats[key] += 1
            self.findings.setdefault((key, repeats[key]), []).append((finding, summary))
        for cohort in report.tensors:
            repeats[cohort.name] += 1
            slot = cohort.name, repeats[cohort.name]
            if slot not in self.cohorts or (not _is_faulty(self.cohorts[slot]) and _is_faulty(cohort)):
                self.cohorts[slot] = cohort
        repeats.clear()
        for row in report.parameters:
            repeats[row.name] += 1
            slot = row.name, repeats[row.name]
            self.parameters[slot] = max(self.parameters.get(slot, row), row, key=_progress)


def merge(reports: Iterable[Report], *, name_missing: bool = True) -> Report:
    """Merge reports, so that each finding appears once with its ranks. `name_missing` notes the ranks without a report.

    Of each cohort (a group of tensors with one history) one copy is kept, a faulty one if there is any. Reports are
    consumed one at a time, so a generator keeps memory flat.
    """
    tables = _Tables()
    findings, cohorts, parameters = tables.findings, tables.cohorts, tables.parameters
    parts: list[Report] = []  # each report, less its findings and its tables
    history = History()
    for report in reports:
        parts.append(replace(report, findings=[], tensors=[], parameters=[], history=History()))
        history = _histories(history, report.history, are_ranks=bool(report.ranks))
        tables.add(report, parts[-1])

    ranks = sorted({rank for part in parts for rank in part.ranks})
    world_size = max((part.world_size or 0 for part in parts), default=0)
    unchecked = [sentence for part in parts for sentence in part.unchecked if not sentence.startswith(_MISSING)]
    if name_missing and (gaps := _gaps(ranks, world_size)):
        unchecked.append(_MISSING + rank_phrase(gaps))
    # Fields that are not merged come from the first part that trained, by rank.
    first = min(parts, key=lambda part: (not part.backwards, part.ranks), default=Report())
    unmatched = set(first.unmatched).intersection(*(part.unmatched for part in parts))
    reported_rules = {rule for (rule, *_), _ in findings}
    return replace(
        first,
        findings=[*map(_joined, findings.values()), *_agreed(parts)],
        if_ranks_agree=[finding for part in parts for finding in part.if_ranks_agree] if len(ranks) < 2 else [],
        tensors=list(cohorts.values()),
        parameters=list(parameters.values())[:MOST_PARAMETERS],
        too_short=tuple(sorted({rule for part in parts for rule in part.too_short} - reported_rules)),
        experiments=_experiments(parts),
        tensor_count=max([part.tensor_count for part in parts] + [_count_tensors(cohorts.values(), parts)]),
        backwards=_total((part.backwards, part) for part in parts),
        updates=_total((part.updates, part) for part in parts),
        ignored=_total((part.ignored, part) for part in parts),
        complete=all(part.complete for part in parts),
        failed=any(part.failed for part in parts),
        crashed=any(part.crashed for part in parts),
        exception=next((part.exception for part in [first, *parts] if part.exception), ""),
        history=history,
        incidents=_incidents(parts),
        incidents_omitted=_total((part.incidents_omitted, part) for part in parts),
        written_at=max((part.written_at for part in parts), default=""),
        script=next((part.script for part in [first, *parts] if part.script), ""),
        unchecked=tuple(dict.fromkeys(unchecked)),
        unmatched=tuple(entry for entry in first.unmatched if entry in unmatched),
        ranks=tuple(ranks),
        world_size=world_size or None,
    )


def merge_files(paths: Sequence[FilePath], on_read: Callable[[Report], Report] = lambda report: report) -> Report:
    """Merge saved reports. A damaged one is named under `unchecked`; if none can be read, raise `ReportError`."""
    failures: list[ReportError] = []

    def readable() -> Iterator[Report]:
        for path in paths:
            try:
                yield on_read(load(path))
            except ReportError as error:
                if isinstance(error.__cause__, MemoryError):  # the file may be sound, so its findings must not be lost
                    raise
                failures.append(error)

    merged = merge(readable())
    if failures and len(failures) == len(paths):
        raise failures[0]
    return replace(merged, unchecked=(*merged.unchecked, *map(str, failures)))


def _histories(ours: History, theirs: History, are_ranks: bool) -> History:
    """Merge two reports' curves. The like curves of ranks are joined, and those of other processes stay apart."""
    loss = _merged_series(ours.loss, theirs.loss, are_ranks)
    norm = _merged_series(ours.grad_norm, theirs.grad_norm, are_ranks)
    lr = _merged_series(ours.lr, theirs.lr, are_ranks)
    omitted = ours.omitted + theirs.omitted + len(loss[MOST_SERIES:]) + len(norm[MOST_SERIES:])
    return History(loss[:MOST_SERIES], norm[:MOST_SERIES], lr[:MOST_SERIES], omitted)


def _merged_series(ours: Sequence[Series], theirs: Sequence[Series], are_ranks: bool) -> tuple[Series, ...]:
    """Merge the curves of one quantity. Two ranks' curves are alike if their name, group and line number are equal."""
    if not are_ranks:
        return (*ours, *theirs)

    def key(series: Series) -> tuple[str, str, int]:
        return series.name, series.group, series.location.line

    merged = list(ours)
    unmatched = list(range(len(ours)))
    for series in theirs:
        match = next((index for index in unmatched if key(ours[index]) == key(series)), None)
        if match is None:
            merged.append(series)
        else:
            unmatched.remove(match)
            merged[match] = _side_by_side(ours[match], series)
    return tuple(merged)


def _side_by_side(ours: Series, theirs: Series) -> Series:
    """Join one curve of two ranks. If their buckets of steps do not line up, the longer curve stands for both."""
    our_steps = [(bucket.first_step, bucket.last_step) for bucket in ours.buckets]
    their_steps = [(bucket.first_step, bucket.last_step) for bucket in theirs.buckets]
    if our_steps != their_steps:
        return max(ours, theirs, key=lambda series: series.buckets[-1].last_step if series.buckets else 0)
    return replace(
        ours,
        buckets=tuple(map(Bucket.joined, ours.buckets, theirs.buckets)),
        last=None if theirs.last is None else ours.last,
        clipped=None if ours.clipped is None else ours.clipped + (theirs.clipped or 0),
    )


def _agreed(parts: list[Report]) -> list[Finding]:
    """Return the findings that count only if every rank has them with the same values, such as equal first batches."""
    ranked = [part for part in parts if part.ranks and part.backwards]
    ranks = tuple(sorted(rank for part in ranked for rank in part.ranks))
    return [
        replace(finding, ranks=ranks, values=())
        for finding in (ranked[0].if_ranks_agree if len(ranked) > 1 else ())
        if all(any(other.values == finding.values for other in part.if_ranks_agree) for part in ranked)
    ]


def _incidents(parts: list[Report]) -> list[Incident]:
    """Merge the spikes and NaNs.

    A bad gradient reaches every rank at once, so ranks share one incident for a step and a model. The copy that is kept
    is one that showed in the loss, and then one with a clear suspect among its samples. If nothing singles out a rank,
    all are named. The incidents of other processes stay apart.
    """
    kept: dict[object, Incident] = {}
    for number, part in enumerate(parts):
        for incident in part.incidents:
            incident = replace(incident, ranks=incident.ranks or part.ranks)
            key = incident.step, incident.model, "ranks" if part.ranks else number
            earlier = kept.get(key, incident)
            best = max(earlier, incident, key=lambda candidate: (candidate.quantity == "loss", candidate.stands_out))
            is_tie = (earlier.quantity, earlier.stands_out) == (incident.quantity, incident.stands_out)
            if is_tie and not best.stands_out:
                best = replace(best, ranks=tuple(sorted({*earlier.ranks, *incident.ranks})))
            kept[key] = best
    return sorted(kept.values(), key=lambda incident: incident.step)


def _experiments(parts: list[Report]) -> list[Experiment]:
    """Keep one outcome for each experiment and line: a failure before a pass, and a pass before a skip.

    An outcome without a line says that the experiment found nothing to test, and goes if another process did.
    """
    kept: dict[tuple[str, str, int, int], Experiment] = {}
    for part in parts:
        repeats: Counter[object] = Counter()
        for experiment in part.experiments:
            rule_and_line = experiment.rule, relative(experiment.location.file, part.root), experiment.location.line
            repeats[rule_and_line] += 1
            key = (*rule_and_line, repeats[rule_and_line])
            earlier = kept.get(key, experiment)
            kept[key] = max(earlier, experiment, key=lambda candidate: _OUTCOMES.index(candidate.outcome))
    tried = {experiment.rule for experiment in kept.values() if experiment.location.file}
    return [experiment for experiment in kept.values() if experiment.location.file or experiment.rule not in tried]


def _progress(row: Parameter) -> tuple[bool, ...]:
    """Return a key that picks the most telling copy of a parameter: one with a NaN, or else one that trained."""
    return (
        row.status == "nonfinite",
        row.status == "trained",
        bool(row.change),
        bool(row.grad_norm),
        row.optimizer is not None,
    )


def _is_faulty(cohort: Cohort) -> bool:
    return any(mark.fault for mark in cohort.marks)


def _count_tensors(cohorts: Iterable[Cohort], parts: list[Report]) -> int:
    """Count the distinct tensors. Processes may hold different ones, as the stages of a pipeline do."""
    return min(sum(cohort.count for cohort in cohorts), sum(part.tensor_count for part in parts))


def _gaps(ranks: list[int], world_size: int) -> list[tuple[int, int]]:
    """Return the first and last of each range of ranks that is missing."""
    gaps, expected = [], 0
    for first, last in [*spans(rank for rank in ranks if 0 <= rank < world_size), (world_size, world_size)]:
        if first > expected:
            gaps.append((expected, first - 1))
        expected = last + 1
    return gaps
