"""This module finds a running average of the weights, such as an EMA, that only one of two compared runs updates.

Such a parameter gets no gradient, so comparing gradients and updates would miss it. `judge.py` asks at each step.
"""

from __future__ import annotations

from gradwatch.records.differences import MOST_NAMES, StepPair, and_others, lines_of
from gradwatch.records.matching import Match
from gradwatch.records.result import Difference
from gradwatch.records.runs import Floats, Tensors, norms

_LEAST_MOVE = 2e-6
"""A parameter has moved once it is this far from its first value, relative to its norm.

The distance is from the first value because a slow average moves by less than rounding in one step.
"""


class Averages:
    """The parameters that do not train are followed in both runs. A plain copy of trained weights is not an average."""

    def __init__(self) -> None:
        self._first: tuple[dict[str, Floats], dict[str, Floats]] = {}, {}

    def judge(self, pair: StepPair, match: Match) -> Difference | None:
        """Return a difference if such a parameter has moved in one run, and its counterpart in the other has not."""
        moves = [self._moves(side, update.tensors) for side, update in enumerate(pair.updates)]
        for side, update in enumerate(pair.updates):
            if not (moved := [row for row, move in moves[side].items() if move > _LEAST_MOVE]):
                continue
            tensors, partners = update.tensors, dict(zip(match.rows[side].tolist(), match.rows[1 - side].tolist()))
            trained = {weights.tobytes() for weights in tensors.weights[tensors.is_updated]}
            is_elsewhere = any(moves[1 - side].get(row) for row in match.unmatched[1 - side])
            names = []
            for row in moved:
                is_still = moves[1 - side].get(partners[row]) == 0 if row in partners else not is_elsewhere
                if is_still and tensors.weights[row].tobytes() not in trained:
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
        """Return, by row, how far each parameter without a gradient has moved since it was first seen."""
        moves = {}
        for row, info in enumerate(tensors.infos):
            if tensors.is_updated[row] or tensors.has_grad[row]:
                self._first[side].pop(info.name, None)
            elif info.kind == "parameter":
                first = self._first[side].setdefault(info.name, tensors.weights[row])
                distance = norms(tensors.weights[row] - first)
                moves[row] = float(distance and distance / norms(tensors.weights[row]))
        return moves
