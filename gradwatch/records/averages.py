"""This module finds a running average of the weights, such as an EMA, that only one of two recorded runs updates.

Such a parameter gets no gradient, so `gradwatch compare` would miss it by comparing gradients and updates. `judge.py`
asks at each step. `side` is 0 for run A and 1 for run B, a *row* is a tensor's index in one run, and `weights` are
short random projections of the tensors' values.
"""

from __future__ import annotations

from gradwatch.records.difference_fields import MOST_NAMES, and_others, lines_of
from gradwatch.records.matching import Match
from gradwatch.records.result import Difference
from gradwatch.records.runs import Floats, Tensors, norms
from gradwatch.records.step_pair import StepPair

_LEAST_MOVE = 2e-6
"""A parameter has moved once it is this far from its first value, relative to its norm.

The distance is from the first value because a slow average moves by less than rounding in one step.
"""


class Averages:
    """The parameters that do not train are followed in both runs. A plain copy of trained weights is not an average."""

    def __init__(self) -> None:
        self._first_values: tuple[dict[str, Floats], dict[str, Floats]] = {}, {}

    def judge(self, pair: StepPair, match: Match) -> Difference | None:
        """Return a difference if such a parameter has moved in one run, and its counterpart in the other has not.

        One without a counterpart counts too, unless some unmatched parameter of the other run has moved.
        """
        moves = [self._moves(side, update.tensors) for side, update in enumerate(pair.updates)]
        for side, update in enumerate(pair.updates):
            moved = [row for row, move in moves[side].items() if move > _LEAST_MOVE]
            if not moved:
                continue
            tensors = update.tensors
            other_side = 1 - side
            other_moves = moves[other_side]
            counterparts = dict(zip(match.rows[side].tolist(), match.rows[other_side].tolist()))
            has_unmatched_average = any(other_moves.get(row) for row in match.unmatched[other_side])
            trained = {weights.tobytes() for weights in tensors.weights[tensors.is_updated]}
            names = []
            for row in moved:
                if row in counterparts:
                    is_one_sided = other_moves.get(counterparts[row]) == 0
                else:
                    is_one_sided = not has_unmatched_average
                is_copy = tensors.weights[row].tobytes() in trained
                if is_one_sided and not is_copy:
                    names.append(tensors.infos[row].name)
            if names:
                return Difference(
                    pair.step,
                    "weights",
                    tuple(names[:MOST_NAMES]),
                    f"the values of `{names[0]}`{and_others(len(names))}",
                    likeness=f"an average that only `{pair.labels[side]}` updates",
                    lines=lines_of(*(update.step_line() for update in pair.updates)),
                )
        return None

    def _moves(self, side: int, tensors: Tensors) -> dict[int, float]:
        """Return, by row, how far each parameter without a gradient or an update has moved, relative to its norm.

        The move is counted from when it was first seen, or last trained.
        """
        moves = {}
        for row, info in enumerate(tensors.infos):
            if tensors.is_updated[row] or tensors.has_grad[row]:
                self._first_values[side].pop(info.name, None)
            elif info.kind == "parameter":
                first = self._first_values[side].setdefault(info.name, tensors.weights[row])
                distance = norms(tensors.weights[row] - first)
                moves[row] = float(distance and distance / norms(tensors.weights[row]))
        return moves
