"""`LoadsChecked` tells the rules what a program has loaded from checkpoints, and what it then starts to train with.

`observe/probes/loads.py` sends it just before the first backward pass after a load. The other classes are its parts.
`partial-resume` compares the two sides, to report weights, optimizer state or a schedule that a resumed run has lost.
`wrong-schedule` learns from it that the run was resumed.

Tensors appear only as *samples*: a few evenly spaced elements of each, or an empty list where a tensor could not be
read. A *leaf* stands for one parameter. `loaded_at` is the line of a `load_state_dict`, or `None` if there was none.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwatch.model.events import Sample
from gradwatch.model.graph import Size
from gradwatch.model.schedule_events import Scheduler
from gradwatch.model.subjects import Leaf, Leaves, Optimizer, Site

SamplesByShape = dict[Size, list[Sample]]


class LoadedWeight(NamedTuple):
    """This is a parameter just after the `load_state_dict` at `site` has filled it."""

    site: Site
    shape: Size
    sample: Sample


class CurrentWeight(NamedTuple):
    """This is a living parameter just before the backward pass."""

    shape: Size
    sample: Sample
    is_stepped: bool
    """This tells whether some optimizer has already updated it."""


class PartialLoad(NamedTuple):
    """This is a call of `load_state_dict` that left some of its module's parameters as they were."""

    site: Site
    skipped: Mapping[str, tuple[Leaf, Size]]
    """These are the parameters that it did not load, by name."""
    parameter_count: int
    """The module has this many parameters in all."""
    first_keys: tuple[str, str] | None
    """These are the first unexpected and the first missing key, where PyTorch reported both kinds."""
    unused_keys: Mapping[str, Size]
    """These are the unexpected keys, or where there are none, the keys of any checkpoint that no module had taken."""
    unused_samples: SamplesByShape
    """These are samples of the tensors under the unexpected keys, or where there are none, of all the checkpoints."""


@dataclass
class Checkpoints:
    """This sums up what `torch.load` has read since the last backward pass."""

    samples: SamplesByShape = field(default_factory=dict)
    """These are samples of all the tensors, except those in an optimizer's state."""
    samples_beside_optimizer: SamplesByShape = field(default_factory=dict)
    """These are those of the samples that come from a file with an optimizer's state in it."""
    optimizers: dict[int, Site] = field(default_factory=dict)
    """For each saved optimizer, this maps its number of tensors to the line that read it."""
    is_complete: bool = True
    """This is false where weights may have been read that were not sampled, as through safetensors. It is always false
    after the run's first check."""


class SchedulerState(NamedTuple):
    """This is one of the schedulers of an optimizer that has yet to make its first update."""

    scheduler: Scheduler
    loaded_at: Site | None
    position: int
    """This is the scheduler's `last_epoch`."""
    lr: float | None
    """This is the learning rate that it last set, or that its loaded state says it last set."""
    is_made_after_load: bool
    """This tells whether it was made after its optimizer's state was loaded."""


class OptimizerState(NamedTuple):
    """This is an optimizer that has yet to make its first update."""

    optimizer: Optimizer
    leaves: Leaves
    loaded_at: Site | None
    loaded_lr: float | None
    """This is its learning rate just after the load, and `lr` is the one that it has now."""
    loaded_initial_lr: float | None
    """This is the `initial_lr` in the loaded groups, or `None` where the saved optimizer had no scheduler."""
    is_lr_rewritten: bool
    """This tells whether the program itself has set another `lr` since the load."""
    lr: float | None
    is_blank: bool
    """This tells whether it is known to need state of its own, such as momentum, and to have none."""
    has_trained_weights: bool
    """This tells whether another optimizer has updated its tensors."""
    schedulers: tuple[SchedulerState, ...]


class LoadsChecked(NamedTuple):
    """The first backward pass since something was loaded is about to run."""

    checkpoints: Checkpoints
    loaded: Mapping[Leaf, LoadedWeight]
    """These are the parameters that a `load_state_dict` has filled."""
    partial_loads: Sequence[PartialLoad]
    current: Mapping[Leaf, CurrentWeight]
    """This has every living parameter that the other fields name."""
    reached: Leaves
    """These are the leaves that the backward pass reaches."""
    optimizers: tuple[OptimizerState, ...]
