"""This module finds an average of the weights that only one run updates."""

from __future__ import annotations

from gradwatch.records.differences import MOST_NAMES, Pair, and_others, lines_of
from gradwatch.records.matching import Match
from gradwatch.records.result import Difference
from gradwatch.records.runs import Floats, Tensors, norms

_LEAST_MOVE = 2e-6
"""This is relative to the weights. A slow average moves by less than rounding in one step, so its moves are
added up."""


class Averages:
    """This class follows the parameters that do not train. A plain copy of the trained weights is not an average."""

    def __init__(self) -> None:
        self._first: tuple[dict[str, Floats], dict[str, Floats]] = {}, {}

    def judge(self, pair: Pair, match: Match) -> Difference | None:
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
        """Give how far each has moved since it was first seen, by its row."""
        moves = {}
        for row, info in enumerate(tensors.infos):
            if tensors.is_updated[row] or tensors.has_grad[row]:
                self._first[side].pop(info.name, None)
            elif info.kind == "parameter":
                first = self._first[side].setdefault(info.name, tensors.weights[row])
                distance = norms(tensors.weights[row] - first)
                moves[row] = float(distance and distance / norms(tensors.weights[row]))
        return moves
