"""This module compares two *records*, the folders that `gradwatch run --record` writes, from start to end.

`gradwatch compare` and `gradwatch.compare` both call it, and so does `--bisect` for each trial. It finds the step at
which the runs, A and B, line up, since one may have been resumed from a checkpoint of the other. Then it has `judge.py`
go through the steps of each rank, and checks whether the runs ended alike. A step is *judged* if rounding was still
small enough there for a real difference to show.

A record may hold several *workers*, which are threads or child processes that trained on their own. They are compared
one by one, and the result is that of the worker, and the rank, that differs first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradwatch.model.errors import UsageError
from gradwatch.records.comparison import Comparison
from gradwatch.records.difference_fields import and_others, finite, lines_of
from gradwatch.records.judge import Judge
from gradwatch.records.matching import Start, line_up
from gradwatch.records.reader import RecordFile, read
from gradwatch.records.result import Difference, RunSummary
from gradwatch.records.runs import RecordedRun, digest_of_replicas
from gradwatch.report.wording import plural

_Labels = tuple[str, str]
"""These are the names of runs A and B in messages."""


def compare(a: str, b: str, labels: _Labels | None = None) -> Comparison:
    """Compare the records in two folders, or raise `UsageError` if they cannot be.

    `labels` name the runs in the text.
    """
    labels = labels or (a, b)
    ours, theirs = read(a), read(b)
    if len(ours) != len(theirs):
        raise UsageError(
            f"`{labels[0]}` trained in {len(ours)} and `{labels[1]}` in {len(theirs)} separate threads or processes, "
            "so their steps cannot be lined up"
        )
    with np.errstate(all="ignore"):
        results = [_compare_workers(first, other, labels) for first, other in zip(ours, theirs)]
    chosen = min(range(len(results)), key=lambda index: _earliness(results[index].first, results[index].judged))
    if len(results) == 1:
        return results[0]
    name = ours[chosen][0].header.worker or "the main thread"
    note = f"{len(results)} threads or processes were compared one by one; these figures are of {name}"
    result = results[chosen]
    reasons = [] if result.first else [reason for worker in results for reason in worker.unjudged]
    return replace(result, notes=(*result.notes, note), unjudged=tuple(dict.fromkeys(reasons)))


def _earliness(first: Difference | None, judged: int) -> tuple[bool, int]:
    """Return a sort key that puts the earliest difference first, and then the result with the fewest judged steps."""
    return first is None, first.step if first else judged


def _compare_workers(ours: list[RecordFile], theirs: list[RecordFile], labels: _Labels) -> Comparison:
    """Compare one worker of each run, given its file on each rank."""
    of_updates = any(file.updates for file in (*ours, *theirs))
    unit = "update" if of_updates else "backward pass"
    a, b = RecordedRun(ours, 0, of_updates), RecordedRun(theirs, 0, of_updates)
    start = line_up(a, b) if len(a) and len(b) and of_updates else Start(0, 0)
    judges = {}
    for rank in _distinct_ranks(ours, theirs):
        # A run with fewer ranks is represented by its rank 0.
        our_rank, their_rank = (
            RecordedRun(files, rank if rank < len(files) else 0, of_updates) for files in (ours, theirs)
        )
        judges[rank] = Judge(our_rank, their_rank, start, labels)
        judges[rank].run()
    rank = min(judges, key=lambda rank: _earliness(judges[rank].first, judges[rank].judged))
    judge = judges[rank]
    common = min(len(a) - start.a, len(b) - start.b)
    first = replace(judge.first, rank=rank) if judge.first and rank else judge.first
    is_all_judged = judge.judged == start.a + common
    if not first and (is_all_judged or "crashed" in (a.end.ending, b.end.ending)):
        first = _in_endings((a, b), start, labels, unit)
    is_resumed_too_late = first is not None and first.stage == "weights" and _are_disjoint(a, b, start)
    if is_resumed_too_late or (not common and not first):
        raise UsageError(_nothing_in_common((a, b), labels, unit))
    summaries = _summary(a, labels[0], start.a), _summary(b, labels[1], start.b)

    reasons = () if first else tuple(_unjudged((a, b), labels, judge, start.a + common, unit))
    files = [*ours, *theirs]
    is_format_1 = any(file.version == 1 for file in files)  # that old format has no evaluations or saves
    compared = judge.evaluations_and_saves.compared
    return Comparison(
        first=first,
        runs=summaries,
        unit=unit,  # type: ignore[arg-type]
        common=common,
        judged=judge.judged,
        precision=judge.precision,
        tolerance=float(f"{judge.tolerance:.3g}"),
        steps=judge.steps,
        notes=tuple(dict.fromkeys(_notes((a, b), labels, judge))),
        unjudged=reasons,
        evaluations=compared["evaluation"] if is_format_1 or any(file.has_evaluations for file in files) else None,
        saves=compared["saved"] if is_format_1 or any(file.has_saves for file in files) else None,
    )


def _notes(runs: tuple[RecordedRun, RecordedRun], labels: _Labels, judge: Judge) -> Iterator[str]:
    """Say what was left out of the comparison or judged in another way than usual, and where both runs crashed."""
    for label, run in zip(labels, runs):
        yield from (f"`{label}`: {note}" for file in run.files for note in file.notes)
    for label, names in zip(labels, judge.one_sided):
        if names:
            yield f"not compared, as only `{label}` had it at some step: `{next(iter(names))}`{and_others(len(names))}"
    if judge.unmatched:
        yield (
            f"`{judge.unmatched[0]}` of `{labels[0]}` and `{judge.unmatched[1]}` of `{labels[1]}` have no match in the "
            "other run, so such tensors were judged by the outputs and the losses"
        )
    for label, run, other in zip(labels, runs, runs[::-1]):
        if run.files[0].version == 1 and (other.files[0].has_evaluations or other.files[0].has_saves):
            yield f"`{label}` is a record of format 1, which holds no evaluations and no saved weights"
    yield from judge.evaluations_and_saves.notes()
    if all(run.end.ending == "crashed" for run in runs):
        for label, run in zip(labels, runs):
            where = f" at {run.end.line.file}:{run.end.line.line}" if run.end.line else ""
            yield f"`{label}` crashed{where}: {run.end.error}"


def _unjudged(
    runs: tuple[RecordedRun, RecordedRun], labels: _Labels, judge: Judge, last: int, unit: str
) -> Iterator[str]:
    """Yield each reason why runs in which no difference was found may still have one.

    `last` is their last common step.
    """
    if judge.has_unjudgeable_step:
        yield "the tensors that have no match, as the runs have no output or loss in common"
    if judge.suspicious_size:
        yield (
            f"the first gradients that differ do so by about {judge.suspicious_size:.1%} though the forward passes "
            f"agree exactly, which {judge.precision} can hardly explain; record in float32"
        )
    if (judged := judge.judged) < last:
        steps = f"steps {judged + 1} to {last}" if judged + 1 < last else f"step {last}"
        yield f"{steps}: rounding has grown too large, and could hide a difference; record fewer steps, or in float32"
    for label, run in zip(labels, runs):
        if run.end.ending == "killed":
            count = _count(run, unit)
            yield f"`{label}` was killed, or its record cut off, after {count}"
        if max(file.header.world_size for file in run.files) > len(run.files):
            yield f"the ranks whose files `{label}` lacks; copy them all into its folder"


def _count(run: RecordedRun, unit: str) -> str:
    """Return a run's length in words, as in "3 updates" or "2 backward passes"."""
    return plural(len(run), unit, "s" if unit == "update" else "es")


def _distinct_ranks(ours: list[RecordFile], theirs: list[RecordFile]) -> list[int]:
    """Return the ranks that need judging. One whose records repeat those of a lower rank, in both runs, does not."""
    digests = [list(map(digest_of_replicas, files)) if len(files) > 1 else [0] for files in (ours, theirs)]
    ranks: dict[tuple[int, ...], int] = {}
    for rank in range(max(len(ours), len(theirs))):
        ranks.setdefault(tuple(run[rank if rank < len(run) else 0] for run in digests), rank)
    return list(ranks.values())


def _in_endings(runs: tuple[RecordedRun, RecordedRun], start: Start, labels: _Labels, unit: str) -> Difference | None:
    """Return a difference if one run crashed or finished where the other went on, or crashed where the other finished.

    A run that was stopped or killed says nothing about what would have come. If one run was resumed from the other,
    only a crash counts, and only if they have a step in common.
    """
    steps_left = len(runs[0]) - start.a, len(runs[1]) - start.b
    for side, other in ((0, 1), (1, 0)):
        end = runs[side].end
        other_goes_on = steps_left[other] > steps_left[side]
        other_finishes_here = steps_left[other] == steps_left[side] and runs[other].end.ending == "finished"
        count = _count(runs[side], unit)
        if (
            end.ending == "crashed"
            and (other_goes_on or other_finishes_here)
            and (min(steps_left) > 0 or not start.is_resumed)
        ):
            likeness = f"`{labels[side]}` crashes after {count}: {end.error}"
        elif end.ending == "finished" and other_goes_on and not start.is_resumed:
            likeness = f"`{labels[side]}` ends after {count}, and `{labels[other]}` goes on"
        else:
            continue
        index = (start.a, start.b)[other] + steps_left[side]
        lines = {side: end.line, other: runs[other][index].step_line() if other_goes_on else None}
        what = f"whether there is {'an' if unit == 'update' else 'a'} {unit}" if other_goes_on else "how the runs end"
        step = start.a + steps_left[side] + 1
        return Difference(step, "update", (), what, likeness=likeness, lines=lines_of(lines[0], lines[1]))
    return None


def _are_disjoint(a: RecordedRun, b: RecordedRun, start: Start) -> bool:
    """Does one run's optimizer begin with the state of more steps than the other run ever reached?"""
    if start.is_resumed:
        return False
    for earlier, later in ((a, b), (b, a)):
        last_count = earlier[len(earlier) - 1].frame.age
        first_count = later[0].frame.age
        if last_count is not None and first_count is not None and 0 < last_count < first_count:
            return True
    return False


def _nothing_in_common(runs: tuple[RecordedRun, RecordedRun], labels: _Labels, unit: str) -> str:
    """Return the error message for runs that share no step."""
    if not len(runs[0]) and not len(runs[1]):
        return f"the runs have no step in common: neither `{labels[0]}` nor `{labels[1]}` has a backward pass"
    for label, run in zip(labels, runs):
        if not len(run):
            return f"the runs have no step in common: `{label}` was {run.end.ending} before its first {unit}"
    return "the runs have no step in common: one is resumed from after the other's end; record more steps of that one"


def _summary(run: RecordedRun, label: str, start: int) -> RunSummary:
    header = run.files[0].header
    losses = [finite(run.loss(index)) for index in range(len(run))]
    return RunSummary(
        label, header.script, header.torch, header.seed, len(run.files), len(run), start + 1, run.end.ending, losses
    )
