"""This module measures the gradient that an `optimizer.step()` is about to apply, and sends the step's event with it.

The gradient's norm gives the report its curve, and is also the check for NaN. `steps.py` calls `measure` just before
the optimizer's own code runs. On an accelerator the numbers arrive later, as `Pending` values, so `steps.py` has the
observer's queue call `emit_step` once they are here. The program does not wait for them.

`measure` also has `unseen_writes.py` look for gradients that no observed backward pass accounts for.
"""

from __future__ import annotations

import math
from itertools import repeat
from operator import is_not
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from gradwatch.model import events as ev
from gradwatch.observe import reading
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking import unseen_writes
from gradwatch.observe.tracking.leaves import GradStatus, LeafGroup, status_of
from gradwatch.observe.tracking.norms import Clip, before_clipping
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, has_tensor_lr, highest_lr
from gradwatch.observe.watch import OUT_OF_MEMORY

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer


class StepReads(Struct, frozen=True):
    """This holds the numbers that a step's event waits for."""

    squares: Pending[list[Any]] | None = None
    """These add up to the gradient's squared norm. It is `None` if no tensor has a gradient, or memory ran out."""
    clip: Clip | None = None
    """This is the clip that the gradient has had since the latest backward pass, if any."""
    scaler: Pending[list[Any]] | None = None
    """This holds `found_inf` and `grad_scale`, which a `GradScaler` sets on an optimizer with `fused=True`. The kernel
    then skips the update or unscales the gradient by itself. For other steps it is `None`."""


def measure(
    observer: Observer,
    record: TrackedOptimizer,
    optimizer: torch.optim.Optimizer,
    members: LeafGroup,
    with_grad: LeafGroup,
    grads: list[Any],
    *,
    is_repeat: bool,
) -> StepReads:
    """Start reading the numbers for a step's event, and keep its squares in `record.squares` for the check for NaN.

    `members` are the tensors being stepped, and `grads` are the gradients of those `with_grad`. `is_repeat` is true if
    the step has run its closure again, as L-BFGS does, in which case clips are not looked at.
    """
    try:
        squares = reading.squares(grads) if grads else None
    except (MemoryError, torch.OutOfMemoryError):
        squares = None
        observer.watch.unchecked(OUT_OF_MEMORY)
    is_clipped = observer.norms.clipped_at == observer.pass_count and not is_repeat
    clip = observer.norms.clip_of(members.tracked) if is_clipped else None
    attributes = vars(optimizer)
    if "found_inf" in attributes:
        reads = StepReads(squares, clip, reading.scalars(attributes["found_inf"], attributes.get("grad_scale")))
        squares = None  # the fused kernel skips a gradient that is not finite, so there is nothing to check
    else:
        reads = StepReads(squares, clip)

    if observer.schedule.sampled:  # one of the few steps on which slow checks run
        unseen_writes.check_cleared(observer, record, with_grad)
        if not record.steps and highest_lr(optimizer) is None and has_tensor_lr(optimizer):
            observer.watch.unchecked("a learning rate that lives on an accelerator was not followed")
    has_no_new_pass = record.passes == observer.pass_count
    has_no_unused_grad = GradStatus.FRESH not in map(status_of, with_grad.tracked)
    if has_no_new_pass or has_no_unused_grad or record.has_unseen_writes:
        unseen_writes.check_step(observer, record, with_grad, squares)
    record.passes = observer.pass_count
    record.squares = squares
    return reads


def emit_step(observer: Observer, event: ev.Step, reads: StepReads) -> None:
    """Send the event with the gradient's norm filled in. Send nothing if a `GradScaler` had the kernel skip the
    step."""
    found_inf, scale = reads.scaler.value() if reads.scaler else (None, None)
    if found_inf:
        return
    squares = reads.squares.value() if reads.squares else []
    if None in squares:
        observer.watch.unchecked("some gradients could not be read, and were not checked for NaN")
    if any(map(is_not, squares, repeat(None))):
        norm = math.sqrt(sum(filter(None, squares))) / (scale or 1.0)
        unclipped, is_clipped = before_clipping(norm, reads.clip) if reads.clip else (norm, None)
        event = replace(event, norm=norm, unclipped=unclipped, is_clipped=is_clipped, squares=squares)
    observer.emit(event)
