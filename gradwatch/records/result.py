"""This module defines the result of comparing two recorded runs, as plain data. Its fields are those of `compare
--json`.

The runs are called A and B, in the order in which the user named them, and each pair of values has A's first. A step is
*judged* if rounding errors were still small enough there for a real difference to show. Sizes are estimates, since a
record holds only a small random projection of each tensor.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FORMAT_VERSION = 1
Stage = Literal["weights", "data", "forward", "loss", "gradient", "update", "evaluation", "saved"]
"""The stages are listed in the order in which they come. An evaluation or a save belongs to the step that it
follows."""


@dataclass(frozen=True)
class SourceLine:
    """A line of the program is given with its text as it was in that run."""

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
    """The first place at which two runs differ is described by its step, its stage and what differs there."""

    step: int
    """This is the step in run A, from 1. It is 0 for an evaluation or a save before the first step."""
    stage: Stage
    names: tuple[str, ...]
    """These are tensors or modules, as run A calls them, with the most specific first."""
    what: str
    """This phrase says what differs, as in "the gradient of `model.bias`"."""
    size: float | None = None
    """This is the distance between the two values, relative to the larger. It is `None` if unknown or infinite."""
    tolerance: float | None = None
    """This is the largest `size` that rounding alone would explain."""
    likeness: str = ""
    """This says what the difference is like, such as a constant factor."""
    factor: float | None = None
    """Where B's value is a constant multiple of A's, this is that constant."""
    lines: tuple[SourceLine | None, SourceLine | None] = (None, None)
    """These are the source lines at which the difference shows, in each run."""
    settings: tuple[Setting, ...] = ()
    same_so_far: str = ""
    """This lists what still agreed in that step, as in "the weights, the gradient"."""
    help: str = ""
    """This suggests what to check, or is empty."""
    rank: int | None = None
    """This is the rank on which the runs differ first, unless it is rank 0."""
    ratio: float | None = None
    """This is the norm of B's value over that of A's.

    Unlike `factor`, it does not imply that they point the same way.
    """


@dataclass(frozen=True)
class Change:
    """This is a hunk of a diff that `--bisect` found to be needed to make the runs differ."""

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
    """These figures tell what `--bisect` went through, and `conclusion` says how it ended."""

    commits: int
    hunks: int
    """This counts the hunks of the first version at which the runs differ."""
    runs: int
    """This counts the times that the script was run."""
    remains: bool | None
    """This tells whether the runs also differ without the changes. `None` where that is not known."""
    conclusion: str


@dataclass(frozen=True)
class StepDifference:
    """The relative differences are measured at each step that both runs have. `None` means unknown or not finite."""

    step: int
    weights: float | None
    gradient: float | None
    update: float | None
    tolerance: float | None
    """This is the gradient's tolerance, or `None` where the step was not judged."""
    modules: dict[str, float | None]
    """This has the difference of the gradient for each module that directly holds a trained tensor."""


@dataclass(frozen=True)
class RunSummary:
    """One of the two runs is summed up by how it was made, how long it was and how it ended."""

    name: str
    script: str
    torch: str
    seed: int | None
    ranks: int
    steps: int
    start: int
    """This is its first step, from 1, that the other run has too. It is above 1 if the other run was resumed there."""
    ending: Literal["finished", "stopped", "crashed", "killed"]
    """`stopped` means that gradwatch ended it early, and `killed` that a signal did, or that its record breaks off."""
    losses: list[float | None]
    """For each of its steps, this has the sum over the backward passes, averaged over the ranks."""


@dataclass(frozen=True, repr=False)
class ComparisonData:
    """A comparison has the first difference, if there is one, and says how much of the runs could be judged."""

    same: bool = field(init=False)
    """This tells whether no difference was found, and nothing was left unjudged."""
    first: Difference | None
    runs: tuple[RunSummary, RunSummary]
    unit: Literal["update", "backward pass"]
    """This is what counts as a step. It is a backward pass only if neither run has an update."""
    common: int
    """This counts the steps that both runs have."""
    judged: int
    """This is the last step of run A that could be judged."""
    precision: str
    """This is the coarsest type that either run computed in."""
    tolerance: float
    """This is the widest tolerance that was used for a gradient."""
    steps: list[StepDifference] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()
    """Each of these sentences gives a reason why a difference could have been missed."""
    evaluations: int | None = None
    saves: int | None = None
    """These two count the evaluations and the saves that were compared. Each is `None` where neither run has any."""
    changes: tuple[Change, ...] = ()
    """These are the hunks that `--bisect` blames."""
    search: Search | None = None
    advice: str = ""
    """The command line may add this hint, which is shown like `Difference.help`."""
    version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        object.__setattr__(self, "same", self.first is None and not self.unjudged)

    @property
    def status(self) -> int:
        """Give the exit status of `gradwatch compare`: 0 for the same, 3 for different, and 4 where it cannot tell."""
        if self.first:
            return 3
        return 4 if self.unjudged else 0
