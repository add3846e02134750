"""This module holds the outcome of a comparison, as plain data. Each pair of values has run A's first."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FORMAT_VERSION = 1
Stage = Literal["weights", "data", "forward", "loss", "gradient", "update", "evaluation", "saved"]
"""The stages are listed in the order in which they come. An evaluation or a save belongs to the step that it
follows."""


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    source: str


@dataclass(frozen=True)
class Setting:
    """This is an attribute of a module, or an option of an optimizer, that is not the same in the two runs."""

    name: str
    values: tuple[str, str]


@dataclass(frozen=True)
class Difference:
    """This is a place at which two runs differ."""

    step: int
    """This is the step in run A, from 1."""
    stage: Stage
    names: tuple[str, ...]
    """These are tensors or modules, as run A calls them, with the most specific first."""
    what: str
    """This holds what differs, as a phrase."""
    size: float | None = None
    """This is the relative difference, estimated from the sketches (small random projections) of the two tensors."""
    tolerance: float | None = None
    """This is the largest `size` that rounding alone would explain."""
    likeness: str = ""
    """This says what the difference is like, such as a constant factor."""
    factor: float | None = None
    """Where B's value is a constant multiple of A's, this is that constant."""
    lines: tuple[SourceLine | None, SourceLine | None] = (None, None)
    settings: tuple[Setting, ...] = ()
    same_so_far: str = ""
    """This lists what still agreed in that step, as in "the weights, the gradient"."""
    help: str = ""
    rank: int | None = None
    ratio: float | None = None
    """This is the size of B's value over that of A's."""


@dataclass(frozen=True)
class Change:
    """This is a hunk that is needed to make the runs differ."""

    commit: str | None
    """`None` stands for the working tree."""
    file: str
    """The path starts at the top of the repository."""
    line: int
    """This is the line in the first version that has the change."""
    diff: str
    subject: str = ""
    """This is the first line of the commit's message."""


@dataclass(frozen=True)
class Search:
    """This holds what `--bisect` went through, and how it ended."""

    commits: int
    hunks: int
    """This counts the hunks of the first version at which the runs differ."""
    runs: int
    remains: bool | None
    """This tells whether the runs also differ without the changes. `None` where that is not known."""
    conclusion: str


@dataclass(frozen=True)
class StepDifference:
    """This is one step that both runs have. Sizes are relative and estimated; `None` stands for unknown or not
    finite."""

    step: int
    weights: float | None
    gradient: float | None
    update: float | None
    tolerance: float | None
    """This is the gradient's tolerance, or `None` where the step was not judged."""
    modules: dict[str, float | None]
    """This holds the difference of the gradient, for each module that holds a tensor with one."""


@dataclass(frozen=True)
class RunSummary:
    name: str
    script: str
    torch: str
    seed: int | None
    ranks: int
    steps: int
    start: int
    """This is its first step, from 1, that the other run has too."""
    ending: Literal["finished", "stopped", "crashed", "killed"]
    losses: list[float | None]
    """For each of its steps, this has the sum over the backward passes, averaged over the ranks."""


@dataclass(frozen=True, repr=False)
class ComparisonData:
    same: bool = field(init=False)
    """This tells whether no difference was found, and nothing was left unjudged."""
    first: Difference | None
    runs: tuple[RunSummary, RunSummary]
    unit: Literal["update", "backward pass"]
    common: int
    """How many steps both runs have."""
    judged: int
    """This is the last step of run A that could be judged."""
    precision: str
    """This is the coarsest type that either run computed in."""
    tolerance: float
    """This is the widest tolerance that was used for a gradient."""
    steps: list[StepDifference] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()
    """Why a difference could have been missed, a sentence for each reason."""
    evaluations: int | None = None
    saves: int | None = None
    """These two count the evaluations and the saves that were compared. Each is `None` where neither run has any."""
    changes: tuple[Change, ...] = ()
    search: Search | None = None
    advice: str = ""
    version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        object.__setattr__(self, "same", self.first is None and not self.unjudged)

    @property
    def status(self) -> int:
        """Give the exit status of `gradwatch compare`: 0 for the same, 3 for different, and 4 where it cannot tell."""
        return 3 if self.first else 4 if self.unjudged else 0
