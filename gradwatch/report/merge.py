"""This module makes one report from those of several ranks or processes."""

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

Identity = tuple[str, str, int, tuple[str, ...]]


def identity(finding: Finding, root: str) -> Identity:
    """Give a key that is equal for the same finding in two processes, even if they run in different folders."""
    return finding.rule, relative(finding.location.file, root), finding.location.line, tuple(sorted(finding.tensors))


def _total(counts: Iterable[tuple[int, Report]]) -> int:
    """Ranks take the same steps side by side, so the largest count stands for all. Other processes add up."""
    pairs = list(counts)
    ranked = [count for count, report in pairs if report.ranks]
    return max(ranked, default=0) + sum(count for count, report in pairs if not report.ranks)


def _joined(copies: list[tuple[Finding, Report]]) -> Finding:
    """Give one finding, as seen by any number of processes. It is exact only if it was exact in each."""
    found = [finding for finding, _ in copies]
    is_exact = all(f.last_well is None for f in found)
    return replace(
        min(found, key=lambda f: (SEVERITIES.index(f.severity), f.provisional, f.first_step)),
        count=_total((finding.count, report) for finding, report in copies),
        ranks=tuple(sorted({rank for finding, report in copies for rank in finding.ranks or report.ranks})),
        last_well=None if is_exact else min(f.first_step - 1 if f.last_well is None else f.last_well for f in found),
    )


def merge(reports: Iterable[Report], *, name_missing: bool = True) -> Report:
    """Give each finding once, with its ranks. The ledger keeps one copy of each cohort, a faulty one if there is any.

    Reports are consumed one at a time, so a generator keeps memory flat.
    """
    findings: dict[tuple[Identity, int], list[tuple[Finding, Report]]] = {}
    cohorts: dict[tuple[str, int], Cohort] = {}
    parameters: dict[tuple[str, int], Parameter] = {}
    parts: list[Report] = []  # each report, less its findings and its tables
    history = History()
    for report in reports:
        parts.append(replace(report, findings=[], tensors=[], parameters=[], history=History()))
        history = _histories(history, report.history, are_ranks=bool(report.ranks))
        # The counters keep apart the look-alikes within one report.
        repeats: Counter[object] = Counter()
        for finding in report.findings:
            key = identity(finding, report.root)
            repeats[key] += 1
            findings.setdefault((key, repeats[key]), []).append((finding, parts[-1]))
        for cohort in report.tensors:
            repeats[cohort.name] += 1
            slot = cohort.name, repeats[cohort.name]
            if slot not in cohorts or (not _is_faulty(cohorts[slot]) and _is_faulty(cohort)):
                cohorts[slot] = cohort
        repeats.clear()
        for row in report.parameters:
            repeats[row.name] += 1
            slot = row.name, repeats[row.name]
            parameters[slot] = max(parameters.get(slot, row), row, key=_progress)

    ranks = sorted({rank for part in parts for rank in part.ranks})
    world_size = max((part.world_size or 0 for part in parts), default=0)
    unchecked = [sentence for part in parts for sentence in part.unchecked if not sentence.startswith(_MISSING)]
    if name_missing and (gaps := _gaps(ranks, world_size)):
        unchecked.append(_MISSING + rank_phrase(gaps))
    first = min(parts, key=lambda part: (not part.backwards, part.ranks), default=Report())
    unmatched = set(first.unmatched).intersection(*(part.unmatched for part in parts))
    return replace(
        first,
        findings=[*map(_joined, findings.values()), *_agreed(parts)],
        if_ranks_agree=[finding for part in parts for finding in part.if_ranks_agree] if len(ranks) < 2 else [],
        tensors=list(cohorts.values()),
        parameters=list(parameters.values())[:MOST_PARAMETERS],
        too_short=tuple(sorted({rule for part in parts for rule in part.too_short} - {key[0][0] for key in findings})),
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
    """Ranks take the same steps side by side, so their series are joined. Those of other processes stay apart."""
    kinds = []
    for known, new in ((ours.loss, theirs.loss), (ours.grad_norm, theirs.grad_norm), (ours.lr, theirs.lr)):
        merged, unmatched = list(known), list(range(len(known))) if are_ranks else []
        for series in new:
            alike = (at for at in unmatched if (known[at].name, known[at].group) == (series.name, series.group))
            if (at := next((at for at in alike if known[at].location.line == series.location.line), None)) is None:
                merged.append(series)
            else:
                unmatched.remove(at)
                merged[at] = _side_by_side(known[at], series)
        kinds.append(tuple(merged))
    omitted = ours.omitted + theirs.omitted + sum(len(kind[MOST_SERIES:]) for kind in kinds[:2])
    loss, norm, rate = (kind[:MOST_SERIES] for kind in kinds)
    return History(loss, norm, rate, omitted)


def _side_by_side(ours: Series, theirs: Series) -> Series:
    """Where the ranks' buckets do not line up, the series that went further stands for both."""
    if [bucket[:2] for bucket in ours.buckets] != [bucket[:2] for bucket in theirs.buckets]:
        return max(ours, theirs, key=lambda series: series.buckets[-1].last_step if series.buckets else 0)
    return replace(
        ours,
        buckets=tuple(map(Bucket.joined, ours.buckets, theirs.buckets)),
        last=None if theirs.last is None else ours.last,
        clipped=None if ours.clipped is None else ours.clipped + (theirs.clipped or 0),
    )


def _agreed(parts: list[Report]) -> list[Finding]:
    ranked = [part for part in parts if part.ranks and part.backwards]
    ranks = tuple(sorted(rank for part in ranked for rank in part.ranks))
    return [
        replace(finding, ranks=ranks, values=())
        for finding in (ranked[0].if_ranks_agree if len(ranked) > 1 else ())
        if all(any(other.values == finding.values for other in part.if_ranks_agree) for part in ranked)
    ]


def _incidents(parts: list[Report]) -> list[Incident]:
    """A bad gradient reaches every rank at the same step. The one whose own loss showed it speaks for all."""
    found: dict[object, Incident] = {}
    for number, part in enumerate(parts):
        for incident in part.incidents:
            incident = replace(incident, ranks=incident.ranks or part.ranks)
            known = found.get(key := (incident.step, incident.model, (part.ranks and "ranks") or number), incident)
            best = max(known, incident, key=lambda candidate: (candidate.quantity == "loss", candidate.stands_out))
            is_tie = (known.quantity, known.stands_out) == (incident.quantity, incident.stands_out)
            shared = tuple(sorted({*known.ranks, *incident.ranks}))
            found[key] = replace(best, ranks=shared) if is_tie and not best.stands_out else best
    return sorted(found.values(), key=lambda incident: incident.step)


def _experiments(parts: list[Report]) -> list[Experiment]:
    """A failure in one process stands before a pass in another, and a pass before a skip."""
    found: dict[tuple[str, str, int, int], Experiment] = {}
    for part in parts:
        repeats: Counter[object] = Counter()
        for experiment in part.experiments:
            place = experiment.rule, relative(experiment.location.file, part.root), experiment.location.line
            repeats[place] += 1
            known = found.get(key := (*place, repeats[place]), experiment)
            found[key] = max(
                known, experiment, key=lambda candidate: ("skipped", "passed", "failed").index(candidate.outcome)
            )
    tried = {experiment.rule for experiment in found.values() if experiment.location.file}
    return [experiment for experiment in found.values() if experiment.location.file or experiment.rule not in tried]


def _progress(row: Parameter) -> tuple[bool, ...]:
    """A shard or an expert may train on one rank only, and a NaN on any rank must show."""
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
    """Processes may hold different tensors, as pipeline stages do, but no more than all of theirs together."""
    return min(sum(cohort.count for cohort in cohorts), sum(part.tensor_count for part in parts))


def _gaps(ranks: list[int], world_size: int) -> list[tuple[int, int]]:
    gaps, expected = [], 0
    for first, last in [*spans(rank for rank in ranks if 0 <= rank < world_size), (world_size, world_size)]:
        if first > expected:
            gaps.append((expected, first - 1))
        expected = last + 1
    return gaps
