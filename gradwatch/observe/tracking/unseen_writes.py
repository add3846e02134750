"""This module finds values that have reached `.grad` with no backward pass in sight, or with no rise in its version.

That happens through shared memory or a replayed CUDA graph. Without this check, the rules would take the update that
follows to apply an old gradient again, or none. `GradWritten` tells them that it is new. `step_reads.py` calls both
functions before an optimizer's step, with the optimizer's `record` and the `group` of its tensors that have a gradient.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE
from gradwatch.observe import reading
from gradwatch.observe.private import get_grad
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.leaves import GradStatus, LeafGroup, TrackedLeaf, leaves_of, set_all, status_of
from gradwatch.observe.tracking.optimizers import TrackedOptimizer

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

UNSEEN_PASSES = (
    "some updates ran with no backward pass in sight, so where their gradients came from was not checked "
    "(as with `autograd.grad`, zero-bubble pipelines, graph replays, or a replaced entry to autograd's engine)"
)


def check_cleared(observer: Observer, record: TrackedOptimizer, group: LeafGroup) -> None:
    """Test whether gradients that were cleared to zeros have since been filled through tensors that share their memory.

    Those that have are marked `is_captured`, and count as newly written at every later step.
    """
    cleared = group.where(status is GradStatus.ZEROED for status in map(status_of, group.tracked))
    if cleared.tracked:
        peaks = reading.peaks(list(map(get_grad, cleared.tensors)))  # type: ignore[arg-type]
        observer.queue.later([peaks], _note_filled, observer, record, cleared.tracked, peaks)


def _note_filled(
    observer: Observer, record: TrackedOptimizer, cleared: list[TrackedLeaf], peaks: Pending[list[Any]]
) -> None:
    if filled := [tracked for tracked, peak in zip(cleared, peaks.value()) if peak and not tracked.is_captured]:
        set_all(filled, "is_captured", True)
        record.has_unseen_writes = True
        observer.emit(ev.GradWritten(leaves_of(filled), NOWHERE))


def check_step(
    observer: Observer, record: TrackedOptimizer, group: LeafGroup, squares: Pending[list[Any]] | None
) -> None:
    """Look at a step that seems to have no new gradient, or whose gradients are known to be written unseen.

    Tensors that are `is_captured` are reported as written. If there are none, no pass has run since the optimizer's
    last step, and all gradients have been used, then they count as written if their squared norm, the sum of `squares`,
    differs from that step's. If a new gradient has come without a pass, the report says that this was not checked.
    """
    statuses = set(map(status_of, group.tracked))
    has_no_pass = record.passes == observer.pass_count
    if written := [tracked for tracked in group.tracked if tracked.is_captured]:
        observer.emit(ev.GradWritten(leaves_of(written), NOWHERE))
    elif has_no_pass and record.squares and squares and statuses <= {GradStatus.READ, GradStatus.APPLIED}:
        observer.queue.later([squares], _compare_squares, observer, group.tracked, record.squares, squares)
    if has_no_pass and (written or GradStatus.FRESH in statuses):
        observer.watch.unchecked(UNSEEN_PASSES)


def _compare_squares(
    observer: Observer, tracked: list[TrackedLeaf], then: Pending[list[Any]], now: Pending[list[Any]]
) -> None:
    if abs(sum(filter(None, then.value())) - sum(filter(None, now.value()))) > 0:  # false for NaN
        observer.emit(ev.GradWritten(leaves_of(tracked), NOWHERE))
        observer.watch.unchecked(UNSEEN_PASSES)
