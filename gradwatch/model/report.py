"""This module holds what a run found, as frozen plain data. The terminal, HTML and SARIF views render these classes,
and the saved JSON mirrors their fields, so a field's name must not change. `ReportData` is the whole, and the others
are its parts.

A *step* counts one model's updates from 1. A *sampled* step is one of the few at which more was read than the loss and
the gradient's norm. A *leaf* is a tensor that gets a `.grad`, and a *cohort* is a group of leaves that have had the
same history. `ranks` are the processes of `torch.distributed` that something was seen on, and are empty outside it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradwatch.model.incidents import RankedBy
from gradwatch.model.values import Severity, Value

FORMAT_VERSION = 2
MOST_PARAMETERS = 50_000
"""A report lists at most this many parameters."""
MOST_SERIES = 16
"""A history has at most this many series of each kind."""

Status = Literal["trained", "frozen", "not-optimized", "no-gradient", "zero-gradient", "unchanged", "nonfinite"]
"""This is the worst that applies to a parameter. One that is `not-optimized` is in no optimizer and was never updated.
One that is `unchanged` has none of the other faults, but no update was seen to move it."""
Outcome = Literal["passed", "failed", "skipped"]
Point = tuple[int, float | None, float | None]
"""This holds the number of an update among those of all models, the gradient's norm and the relative change of the
weights. `None` is unknown or not finite."""


@dataclass(frozen=True)
class Location:
    """This is a line of the user's program. `line` is 0, and `file` empty, where it is unknown."""

    file: str = ""
    line: int = 0
    source: str = ""
    """This is the line's text, stripped, as it was during the run."""
    library: Location | None = None
    """This is the line in an installed package that did the work, where the user's line only led to it."""


@dataclass(frozen=True)
class RelatedLine:
    """This is one of the lines that led to a finding."""

    kind: str
    """This is what happened there: `backward`, `clear`, `update`, `read`, `optimizer`, `made`, `cut`, `clip` and the
    like."""
    text: str
    location: Location
    step: int | None = None


@dataclass(frozen=True)
class Edit:
    """Replace `removed`, the whole lines that start at `line`, with `added`. Both keep their line endings."""

    file: str
    sha256: str
    """This is the hash of the file's bytes when the run read it."""
    line: int
    removed: tuple[str, ...]
    added: tuple[str, ...]
    above: tuple[str, ...] = ()
    below: tuple[str, ...] = ()
    """This holds the unchanged line on each side, for display, without its ending. Empty at the ends of the file."""


@dataclass(frozen=True)
class Finding:
    """A finding reports one fault, however often it has happened. The first backward pass belongs to step 1."""

    rule: str
    severity: Severity
    tensors: tuple[str, ...]
    location: Location
    message: str
    """It is in lower case, with no full stop, and has identifiers in backticks. So are `help` and `evidence`."""
    help: str
    first_step: int
    count: int
    """The fault was seen this many times, from `first_step` on."""
    events: tuple[RelatedLine, ...] = ()
    """These are the lines that led to the fault."""
    values: tuple[Value, ...] = ()
    """These are named figures that are shown with the finding, such as a learning rate."""
    evidence: str | None = None
    """This is the measured damage; `None` where it was not measured."""
    provisional: bool = False
    """This marks a finding that something never happened, in a run that has not ended. It may yet be withdrawn."""
    ranks: tuple[int, ...] = ()
    edits: tuple[Edit, ...] = ()
    """This holds the patch. It is empty where no safe one is known, for a note, and until the run has ended."""
    last_well: int | None = None
    """Where a sampled check found the fault, this is the last step at which that check passed, or 0 if none did.

    The fault then began after this step and no later than `first_step`, and `count` is a lower bound.
    """
    label: str = ""
    """This is a short form of `tensors`, with globs that cover no other tensor of the run."""


@dataclass(frozen=True)
class Mark:
    """This is a point on a cohort's timeline."""

    order: int
    """This is its position in the run, comparable across cohorts."""
    step: int
    kind: Literal["backward", "clear", "update", "read", "skip", "rebind"]
    """At a `skip`, a step found no gradient on the tensor or left it out. At a `rebind`, its variable was
    assigned another tensor."""
    line: int
    """This is an index into the cohort's `lines`."""
    depth: int
    """After it, `.grad` holds the sum of this many backward passes."""
    fault: Literal["", "stale", "lost"] = ""
    """A `stale` gradient was not meant for this step, and a `lost` one was used by no update."""
    gap: bool = False
    """This tells whether marks were left out just before this one."""


@dataclass(frozen=True)
class Cohort:
    """This is a group of leaf tensors that have had the same backward passes, clears and updates.

    `count` is their number. `id` and the versions are the `id()` and the `_version` counters of the first and its
    `.grad`.
    """

    name: str
    count: int
    names: tuple[str, ...]
    """These are the names of its first few leaves."""
    id: int
    version: int
    grad_version: int | None
    accumulated: int
    """This counts the backward passes since the last clear."""
    backwards: int
    clears: int
    updates: int
    last_backward: Location | None = None
    last_clear: Location | None = None
    last_update: Location | None = None
    lines: tuple[Location, ...] = ()
    marks: tuple[Mark, ...] = ()
    """This holds the first and the latest events, and those around each finding's first occurrence."""
    more_names: tuple[str, ...] = ()
    """These are the names of the leaves after those in `names`."""


@dataclass(frozen=True)
class Parameter:
    """This holds what became of one parameter. The figures come from sampled steps, and are `None` where none
    gave one."""

    name: str
    shape: tuple[int, ...]
    status: Status
    optimizer: str | None = None
    """This is the name of the optimizer's variable, or else of its class. It is `None` where there is no optimizer."""
    lr: float | None = None
    grad_norm: float | None = None
    change: float | None = None
    """This is ‖Δw‖/‖w‖ of the latest measured update that moved it, or 0 if none did."""
    history: tuple[Point, ...] = ()
    count: int = 1
    """This tells how many tensors followed one another under this name, and fared alike. The figures are the latest
    one's."""
    steps: tuple[int, ...] = ()
    """`history` counts the updates of all models together. For each of its points, this has the step of this model."""
    nonfinite_steps: tuple[tuple[int, int], ...] = ()
    """This is the first and last of each run of steps that applied a NaN or infinite gradient: the first few and the
    latest."""


class Bucket(NamedTuple):
    """This holds the values of consecutive steps. `low`, `mean` and `high` are of the finite ones, and `None` without
    any."""

    first_step: int
    last_step: int
    size: int
    """It holds this many values, finite or not."""
    low: float | None
    mean: float | None
    high: float | None
    nonfinite: int = 0
    """This many of them were NaN or infinite."""

    def joined(self, other: Bucket) -> Bucket:
        """Return one bucket that holds the values of both."""
        with_values = other if self.mean is None else self
        low, mean, high = with_values.low, with_values.mean, with_values.high
        own_finite = self.size - self.nonfinite
        other_finite = other.size - other.nonfinite
        if self.mean is not None and other.mean is not None and min(own_finite, other_finite) > 0:
            figures = (self.low, self.mean, self.high, other.low, other.mean, other.high)
            present = [figure for figure in figures if figure is not None]
            low, high = min(present), max(present)
            share = other_finite / (own_finite + other_finite)
            mean = min(max(self.mean * (1 - share) + other.mean * share, low), high)  # rounding may leave the range
        first_step = min(self.first_step, other.first_step)
        last_step = max(self.last_step, other.last_step)
        return Bucket(first_step, last_step, self.size + other.size, low, mean, high, self.nonfinite + other.nonfinite)


@dataclass(frozen=True)
class Series:
    """This is one quantity of one model, at every step. Steps are counted as those of findings are."""

    name: str
    """This is the optimizer's variable, or else its class. Empty where there is none, as for updates by hand."""
    location: Location
    """This is the `backward()` line of a loss, and the update's line for a norm or a learning rate."""
    buckets: tuple[Bucket, ...]
    first: float | None = None
    last: float | None = None
    """`first` and `last` are the first and the latest value, each `None` where it was not finite."""
    clipped: int | None = None
    """For a gradient's norm, this counts the updates that a clip shrank. `None` where no clip ran."""
    group: Literal["", "highest", "lowest"] = ""
    """Where an optimizer's groups have different learning rates, this tells which of them the series follows."""


@dataclass(frozen=True)
class History:
    """This holds the run's training curves. Models with a NaN or a finding come first, and the rest in the order in
    which they started."""

    loss: tuple[Series, ...] = ()
    grad_norm: tuple[Series, ...] = ()
    """This is the norm of the whole gradient, before clipping."""
    lr: tuple[Series, ...] = ()
    omitted: int = 0
    """This many series were left out of a run that had too many."""


@dataclass(frozen=True)
class Experiment:
    """This is the outcome of one of the experiments of `gradwatch check`, at one line of the program."""

    rule: str
    outcome: Outcome
    detail: str
    """This says what was shown, or why it was skipped, in lower case and with no full stop."""
    location: Location = Location()
    """This is the backward pass, or the line that applies a custom Function."""


@dataclass(frozen=True)
class Incident:
    """An incident is a run of steps, `step` to `last_step`, whose loss or gradient was not finite or was far above that
    of the steps before. It is not a finding, since a correct program can have one."""

    kind: Literal["spike", "nonfinite"]
    step: int
    samples: tuple[int, ...] = ()
    """The likeliest sample comes first. They index `dataset`, or where that is empty they count the rows of the
    batch."""
    quantity: Literal["loss", "gradient"] = "loss"
    """This is what showed it first: the loss of one backward pass, or the norm of an update's gradient before
    clipping."""
    usual: float | None = None
    """This is the median of the values before it."""
    value: float | None = None
    """This is the first unusual value, or `None` where it was not finite."""
    last_step: int = 0
    back_at: int | None = None
    """This is the step at which the value was back at its usual level, or `None` if that was not seen."""
    seen_until: int = 0
    """This is the last step to which its recovery was followed."""
    nonfinite_from: int | None = None
    """This is the first step with a value that was not finite, or `None` if all were."""
    model: str = ""
    location: Location = Location()
    layer: str = ""
    """This is the module whose gradient grew most against the sampled steps before, by the factor `growth`."""
    growth: float | None = None
    ranked_by: RankedBy = ""
    stands_out: bool = False
    """This tells whether the first sample is far ahead of the others. Otherwise their order is a guess."""
    share: float | None = None
    """This holds the first sample's share of the squared gradient at the model's output."""
    dataset: str = ""
    loaded_at: Location = Location()
    is_batch_finite: bool | None = None
    """This tells whether the batch was finite as the loader gave it; `None` where that is not known."""
    may_be_reordered: bool = False
    """This tells whether a `collate_fn` of the program's made the batch, and so may have sorted its rows."""
    capture: str = ""
    """This is the file in which the option `capture` saved the step for replay, or an empty string."""
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class SeenData:
    """This describes in phrases what `gradwatch check` saw of one loader's samples."""

    use: Literal["training", "evaluation"]
    summary: str
    fields: tuple[tuple[str, str], ...] = ()
    """This holds the name of each tensor of a batch, with what it holds."""
    location: Location = Location()


@dataclass(frozen=True)
class ReportData:
    """This holds the fields of a `gradwatch.Report`, which is all that a view needs."""

    findings: list[Finding] = field(default_factory=list)
    tensors: list[Cohort] = field(default_factory=list)
    tensor_count: int = 0
    """This many leaves were watched. `tensors` describes them by cohort."""
    backwards: int = 0
    updates: int = 0
    complete: bool = True
    """This is false for a report taken while the run was going."""
    unchecked: tuple[str, ...] = ()
    """This holds what could not be checked, a sentence each."""
    ignored: int = 0
    """This many findings were dropped on request."""
    first_loss: float | None = None
    last_loss: float | None = None
    """These are the losses of the first and the latest backward pass, or `None` where one was no finite scalar."""
    ranks: tuple[int, ...] = ()
    """This holds the ranks that it covers; empty outside `torch.distributed`."""
    world_size: int | None = None
    root: str = ""
    """This is the run's working folder. Views show paths relative to it."""
    version: int = FORMAT_VERSION
    failed: bool = False
    """This tells whether gradwatch itself failed, and so missed part of the run or all of it. `unchecked` says
    which."""
    unmatched: tuple[str, ...] = ()
    """This holds the ignores and baseline entries that dropped nothing."""
    script: str = ""
    """This is the script or module that was run; empty where there is none, as in a notebook."""
    crashed: bool = False
    """This tells whether the program ended with an exception."""
    parameters: list[Parameter] = field(default_factory=list)
    too_short: tuple[str, ...] = ()
    """This holds the rules that the run ended too soon to judge."""
    experiments: list[Experiment] = field(default_factory=list)
    """This is empty where the experiments were not asked for."""
    history: History = History()
    exception: str = ""
    """This is the type, file and line of the exception that ended the program, with its text only where a rule explains
    it."""
    incidents: list[Incident] = field(default_factory=list)
    incidents_omitted: int = 0
    """There were this many more incidents than are listed."""
    written_at: str = ""
    """This is when a job that was still running saved this report, in ISO 8601 form."""
    data: list[SeenData] = field(default_factory=list)
    if_ranks_agree: list[Finding] = field(default_factory=list)
    """These findings hold only if every rank has them with the same values, which merging their reports decides."""
