"""This module compares what two recorded runs do between their updates: their evaluations, and the weights they save.

`judge.py` calls it at each step of `gradwatch compare`. An *evaluation* is the calls of one model from one line,
without autograd or in eval mode, with each output added up into a `Total`. Tensors are compared by their *sketches*,
which are short random projections. `ours` and `side` 0 are run A, and `theirs` and `side` 1 are run B.

An evaluation or a save that only one run makes is a note, and no difference. So is one that differs between runs with
unequal numbers of ranks, since ranks may share the work out.
"""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from gradwatch.records import format as fmt
from gradwatch.records.difference_fields import MOST_NAMES, and_others, finite, lines_of
from gradwatch.records.matching import pair_up
from gradwatch.records.result import Difference, Setting
from gradwatch.records.runs import Floats, norms, sketches
from gradwatch.records.step_pair import StepPair
from gradwatch.records.tolerance import DRIFT_GAIN, GRADIENT, LIMIT, distances, overall, sizes, stored_rounding
from gradwatch.report.wording import plural

_PAIRING_FIELDS = ("module", "kind")
_Evaluations = tuple[fmt.Evaluation, fmt.Evaluation]


class EvaluationAndSaveJudge:
    """Pass each step to `track_drift` before `judge`, so that the tolerance grows as the weights drift apart."""

    def __init__(self, labels: tuple[str, str], are_ranks_alike: bool) -> None:
        self.compared: Counter[str] = Counter()
        """This counts the evaluations and the saves that agreed, under the names of their stages."""
        self.are_tensors_matched = True
        """The caller sets this to false if both runs train tensors that have no counterpart in the other."""
        self._labels = labels
        self._are_ranks_alike = are_ranks_alike
        self._left_out: dict[str, list[int]] = {}
        """For each thing that was not compared, these are the steps after which that happened."""
        self._tolerance = 0.0
        """This relative allowance stays 0 while the weights are all matched and agree exactly."""
        self._drift = 0.0
        self._largest_distance: dict[int, float] = {}
        """This holds the largest distance so far between two weights, by their number of elements."""

    def track_drift(self, pair: StepPair, tolerance: float, *, with_changes: bool) -> None:
        """Note how far apart the runs' weights are: before this step's update, or after it with `with_changes`."""
        a, b = pair.a, pair.b
        ours, theirs = (a.weights + a.changes, b.weights + b.changes) if with_changes else (a.weights, b.weights)
        distance = np.nan_to_num(distances(ours, theirs), posinf=0.0)
        distance[np.array([info.kind == "leaf" for info in a.infos], bool) & ~a.is_updated] = 0.0
        for row in np.flatnonzero(distance):
            count = math.prod(a.infos[row].shape)
            self._largest_distance[count] = max(self._largest_distance.get(count, 0.0), float(distance[row]))
        self._drift = max(self._drift, overall(distance[a.is_updated], sizes(ours, theirs)[a.is_updated]))
        if self._largest_distance or not self.are_tensors_matched:
            self._tolerance = max(self._tolerance, tolerance, DRIFT_GAIN * self._drift)

    def judge(self, step: int, ours: fmt.EvaluationsAndSaves, theirs: fmt.EvaluationsAndSaves) -> Difference | None:
        """Return the first difference in what the runs evaluated and saved after run A's `step`, which is 0 at the
        start.
        """
        difference = self._judge_evaluations(step, ours.evaluations, theirs.evaluations)
        difference = difference or self._judge_saves(step, ours.saves, theirs.saves)
        if difference and not self._are_ranks_alike:
            self._leave_out(step, "evaluations or saves were not compared, as the ranks may share them out")
            return None
        return difference

    def notes(self) -> list[str]:
        """Return a sentence for each thing that was left out of the comparison, with when that happened."""
        notes = []
        for what, steps in self._left_out.items():
            when = f"after step {steps[0]}" if steps[0] else "before the first step"
            notes.append(f"{what}, {when}" + (f" and {plural(len(steps) - 1, 'later time')}" if steps[1:] else ""))
        return notes

    def _leave_out(self, step: int, what: str) -> None:
        steps = self._left_out.setdefault(what, [])
        if not steps or steps[-1] != step:
            steps.append(step)

    # Evaluations.

    def _judge_evaluations(
        self, step: int, ours: list[fmt.Evaluation], theirs: list[fmt.Evaluation]
    ) -> Difference | None:
        """Compare the evaluations.

        Those that agree are paired off first, so that an extra one is not taken for another.
        """
        our_rest = []
        their_rest = list(theirs)
        for evaluation in ours:
            agreeing = [other for other in their_rest if self._agree((evaluation, other))]
            if agreeing:
                their_rest.remove(agreeing[0])
                self.compared["evaluation"] += 1
            else:
                our_rest.append(evaluation)
        keys = [
            ([getattr(item, key) for item in our_rest], [getattr(item, key) for item in their_rest])
            for key in _PAIRING_FIELDS
        ]
        pairs = pair_up(keys)
        for index, other_index in sorted(pairs.items()):
            if difference := self._difference(step, (our_rest[index], their_rest[other_index])):
                return difference
            reason = "its outputs are laid out otherwise, or rounding could hide a difference"
            self._leave_out(step, f"an evaluation of `{our_rest[index].module}` was not compared, as {reason}")
        for label, items, paired in zip(self._labels, (our_rest, their_rest), (set(pairs), set(pairs.values()))):
            for index in sorted(set(range(len(items))) - paired):
                self._leave_out(
                    step, f"only `{label}` evaluates `{items[index].module}` at {_location(items[index].line)}"
                )
        return None

    def _allowed(self, both: _Evaluations) -> float:
        return max(self._tolerance, *(GRADIENT[evaluation.precision] for evaluation in both))

    def _compared_outputs(self, both: _Evaluations) -> list[tuple[float, fmt.Total, fmt.Total]]:
        """Return the relative difference of each output that can be compared, with its two totals.

        Unequal numbers of samples of one shape give infinity, and outputs of otherwise unequal size are left out.
        Nothing can be compared once the allowance has passed `LIMIT`.
        """
        ours, theirs = (evaluation.outputs for evaluation in both)
        if self._allowed(both) > LIMIT:
            return []
        compared = []
        for index, other_index in pair_up([([x.width for x in ours], [x.width for x in theirs])]).items():
            a, b = ours[index], theirs[other_index]
            if a.elements != b.elements:
                if a.sample is not None and a.sample == b.sample:  # else the batches may only be padded otherwise
                    compared.append((math.inf, a, b))
            elif a.norm is not None and b.norm is not None:
                # Rounding can change a chosen token or class, and with it the whole of a generated text.
                is_chaotic = a.is_integer or a.sample is None
                size = _relative(a, b)
                if not (is_chaotic and self._tolerance and size > self._allowed(both)):
                    compared.append((size, a, b))
        return compared

    def _agree(self, both: _Evaluations) -> bool:
        compared = self._compared_outputs(both)
        return bool(compared) and all(size <= self._allowed(both) for size, _, _ in compared)

    def _difference(self, step: int, both: _Evaluations) -> Difference | None:
        """Describe the first output in which two evaluations differ, if any does."""
        allowed = self._allowed(both)
        differing = [(size, a, b) for size, a, b in self._compared_outputs(both) if size > allowed]
        if not differing:
            return None
        size, a, b = differing[0]
        ours, theirs = both
        settings = []
        likeness = ""
        if a.elements != b.elements:
            counts = [f"{total.elements // math.prod(total.sample or ()):,}" for total in (a, b)]
            settings.append(Setting("rows", (counts[0], counts[1])))
        elif size == math.inf:
            likeness = "in one run it is NaN or infinite"
        if ours.is_training != theirs.is_training:
            settings.append(Setting("training", (str(ours.is_training), str(theirs.is_training))))
        if ours.module != theirs.module:
            settings.append(Setting("module", (ours.module, theirs.module)))
        return Difference(
            step,
            "evaluation",
            (ours.module,),
            f"the outputs of `{ours.module}`",
            finite(size),
            allowed,
            likeness,
            lines=lines_of(ours.line, theirs.line),
            settings=tuple(settings),
        )

    # Saves.

    def _judge_saves(self, step: int, ours: list[fmt.Save], theirs: list[fmt.Save]) -> Difference | None:
        """Compare the saves. Each saved tensor must be in one of the other run's files, under any name."""
        runs = ours, theirs
        if not self.are_tensors_matched and all(any(save.tensors for save in saves) for saves in runs):
            self._leave_out(step, "saved weights were not compared, as the runs' tensors cannot be matched")
            return None
        lacking = [[self._lacking(save, runs[1 - side]) for save in saves] for side, saves in enumerate(runs)]
        for side, saves in enumerate(runs):
            others = runs[1 - side]
            for save, tensors in zip(saves, lacking[side]):
                if not tensors:
                    if side == 0 and save.tensors:
                        self.compared["saved"] += 1
                    continue
                # Its counterpart is a file of the same name, or one with unmatched tensors too, or the only one.
                candidates = [other for other in others if other.file == save.file]
                candidates += [other for other, unmatched in zip(others, lacking[1 - side]) if unmatched]
                if len(saves) == len(others) == 1 and others[0].tensors:
                    candidates += others
                if candidates:
                    return self._in_saved(step, side, save, candidates[0], tensors)
                self._leave_out(step, f"only `{self._labels[side]}` saves the weights at {_location(save.line)}")
        return None

    def _lacking(self, save: fmt.Save, others: list[fmt.Save]) -> list[fmt.Saved]:
        """Return the tensors of a save that have no equal, within rounding, in any of the other run's saves."""
        by_shape: dict[tuple[int, ...], list[fmt.Saved]] = {}
        for other in others:
            for tensor in other.tensors:
                by_shape.setdefault(tensor.shape, []).append(tensor)
        stacked = {shape: sketches(b"".join(x.sketch for x in tensors)) for shape, tensors in by_shape.items()}
        lacking = []
        for tensor in save.tensors:
            if (theirs := stacked.get(tensor.shape)) is not None:
                ours = np.broadcast_to(sketches(tensor.sketch), theirs.shape)
                rounding = max(stored_rounding(x.dtype) for x in (tensor, *by_shape[tensor.shape]))
                allowed = (rounding + self._tolerance) * sizes(ours, theirs)
                if (
                    distances(ours, theirs) <= allowed + 2 * self._largest_distance.get(math.prod(tensor.shape), 0.0)
                ).any():
                    continue
            lacking.append(tensor)
        return lacking

    def _in_saved(self, step: int, side: int, save: fmt.Save, other: fmt.Save, tensors: list[fmt.Saved]) -> Difference:
        """Describe `tensors`, which the run at `side` has in `save` and the other run lacks in `other`."""
        names = [tensor.name or "x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors]
        what = f"the saved `{names[0]}`" if tensors[0].name else f"a saved tensor ({names[0]})"
        what += and_others(len(names))
        both = (other, save) if side else (save, other)
        likeness = f"`{self._labels[1 - side]}` saves other values"
        settings = []
        if len(other.tensors) < len(save.tensors):
            likeness = f"`{self._labels[1 - side]}` saves " + ("fewer weights" if other.tensors else "no weights")
            settings.append(Setting("tensors", (str(len(both[0].tensors)), str(len(both[1].tensors)))))
        lines = lines_of(both[0].line, both[1].line)
        return Difference(
            step, "saved", tuple(names[:MOST_NAMES]), what, likeness=likeness, lines=lines, settings=tuple(settings)
        )


def _location(line: fmt.Line) -> str:
    return f"{line.file}:{line.line}" if line.file else "an unknown line"


def _relative(a: fmt.Total, b: fmt.Total) -> float:
    """Return the relative difference of one output in two evaluations, by its norm and by its sketch if it has one."""
    rows: list[Floats] = [np.array([total.norm], float) for total in (a, b)]
    if a.sketch and b.sketch:
        rows = [np.append(norm, sketches(total.sketch, fmt.CALL_BUCKETS)) for norm, total in zip(rows, (a, b))]
    distance = float(distances(*rows))
    return distance / max(float(norms(row)) for row in rows) if 0 < distance < math.inf else distance
