"""This module defines one training step as seen in both of the runs, A and B, that `gradwatch compare` compares.

`judge.py` builds a `StepPair` for each step that the runs share, and passes it to the modules that check and describe
it.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradwatch.records.difference_fields import lines_of
from gradwatch.records.result import SourceLine
from gradwatch.records.runs import Tensors, Update


@dataclass
class StepPair:
    """`a` and `b` hold the tensors that both runs have, ordered so that row `i` of each is the same tensor."""

    step: int
    """This is the step's number in run A, from 1."""
    labels: tuple[str, str]
    """These are the names of the two runs in messages."""
    updates: tuple[Update, Update]
    """These hold all that each run recorded of the step, including tensors that the other run lacks."""
    a: Tensors
    b: Tensors

    @property
    def renamed(self) -> dict[str, str]:
        """Map the name of each module of A that holds a matched tensor to that module's name in B."""
        names: dict[str, str] = {}
        for ours, other in zip(self.a.infos, self.b.infos):
            names.setdefault(module_of(ours.name), module_of(other.name))
        return names

    @property
    def backward_lines(self) -> tuple[SourceLine | None, SourceLine | None]:
        return lines_of(*(update.backward_line for update in self.updates))


def module_of(name: str) -> str:
    """Return the name of the module that directly holds this tensor, or the tensor's name if it has no dot."""
    return name.rpartition(".")[0] or name
