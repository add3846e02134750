"""This *probe*, a check that runs on only some steps, compares some elements of the weights before and after an update.

It runs on the few steps that are *sampled* for slow checks, and on any other for which the option `log` keeps it
active. For an optimizer's step it sends `StepChecked`, which tells `lost-update` and `ghost-update` which *leaves*
(trained tensors) moved and which were stuck. On some of those steps it also sends `UpdateMeasured` with the *sizes*:
each gradient's norm, and each tensor's relative change. Those go to the report, `log`, `vanishing-grad` and
`exploding-grad`.

An update *by hand*, without an optimizer, has no hook and gets only the sizes. There the weights are sampled after a
backward pass, and compared when the observer calls `compare_by_hand` before the next. The norms are sent at once, and
again with the changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gradwatch.model import events as ev
from gradwatch.model.measures import UpdateMeasured
from gradwatch.model.probe_events import StepChecked
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Optimizer
from gradwatch.observe import private, reading
from gradwatch.observe.probes.probe import Probe, StepRound, Trigger
from gradwatch.observe.probes.weight_sample import Moved, WeightSample, change_of
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.batched_reads import ReadShare, digests_of
from gradwatch.observe.tracking.leaves import NO_GRAD, LeafGroup, TrackedLeaf, leaves_of, set_all
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, lr_of_each_tensor
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_FIRST_STEPS = 16
_FIRST_BUDGET = 400
"""The sizes of the `_FIRST_STEPS` are all measured, until that has added up to this many leaves."""
_SMALLEST_GAP = 4
_GAP_DIVISOR = 16
"""Later measurements are `_SMALLEST_GAP` steps apart, or the number of steps so far divided by this if that is more."""


class _BeforeStep(NamedTuple):
    sample: WeightSample
    lrs: Mapping[Leaf, float]
    scale: Pending[list[Any]]
    """With `fused=True`, a `GradScaler` does not unscale `.grad`; it sets `optimizer.grad_scale`."""


class _BeforeUpdateByHand(NamedTuple):
    sample: WeightSample
    moment: ev.Moment
    update: int
    """This is its number by the observer's own count."""


class Weights(Probe):
    active_on = (Trigger.SAMPLED_STEP,)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.by_hand: _BeforeUpdateByHand | None = None
        """This is a sample of the latest pass's leaves that no optimizer steps, whose update may come at any time."""
        self._before: dict[TrackedOptimizer, _BeforeStep] = {}
        self._measured_at = 0
        """This is the latest update by hand whose sizes were measured."""

    def _are_sizes_due(self, step: int, last: int, group: LeafGroup) -> bool:
        """Return whether to measure this step's sizes, when they were last measured at the step `last`.

        They are always due while some leaf with a gradient is not `is_settled`, that is, has not yet been seen to
        train.
        """
        if self.observer.measures_every_sample or step - last >= max(_SMALLEST_GAP, step // _GAP_DIVISOR):
            return True
        is_unsettled = [not tracked.is_settled for tracked in group.tracked if tracked.grad_state != NO_GRAD]
        return any(is_unsettled) or (step <= _FIRST_STEPS and step * len(is_unsettled) <= _FIRST_BUDGET)

    def before_step(self, step: StepRound) -> None:
        record, group = step.record, step.group
        self._before.pop(record, None)
        if private.is_intercepted():  # a dispatch mode or a transform would see our operations
            return
        lrs = {}
        with_sizes = step.round == 1 and self._are_sizes_due(record.steps, record.measured_at, group)
        if with_sizes:
            record.measured_at = record.steps
            lr_by_id = lr_of_each_tensor(step.optimizer)
            lrs = {tracked.leaf: lr_by_id[id(tensor)] for tracked, tensor in group.items() if id(tensor) in lr_by_id}
        sample = WeightSample(group, with_norms=with_sizes, may_wait=self.observer.schedule.is_early)
        self._before[record] = _BeforeStep(sample, lrs, reading.scalars(vars(step.optimizer).get("grad_scale")))

    def after_step(self, step: StepRound) -> None:
        if (before := self._before.pop(step.record, None)) is None:
            return
        schedule = self.observer.schedule
        moved = before.sample.sample_again(step.group)
        # A digest is a hash of the sample. `tracking/changes.py` compares it with a later one, to see hidden writes.
        digests = moved.after.then(digests_of)
        for index, tracked in enumerate(before.sample.tracked):
            tracked.digest, tracked.digest_run = ReadShare(index, digests), schedule.sampled
        asked = schedule.wanted.get(Measurement.VALUES, frozenset())
        self.observer.queue.later(moved, self._emit_step, step.record.subject, before, moved, digests, asked)

    def _emit_step(
        self,
        optimizer: Optimizer,
        before: _BeforeStep,
        moved: Moved,
        digests: Pending[list[Any]],
        asked: frozenset[Leaf],
    ) -> None:
        """Report what an optimizer's step did, once the samples have arrived. A rule has `asked` for details of some
        leaves."""
        sample = before.sample
        if sample.norms:
            scale = before.scale.value()[0] or 1.0
            step = max(self.observer.now().updates, 1)
            norms = {tracked: norm / scale for tracked, norm in sample.grad_norms().items()}
            self._emit_sizes(step, optimizer, sample, norms, sample.relative_changes(moved), before.lrs)
        new_digests, changes = {}, {}
        changed, stuck = set(), set()
        for tracked, old, new, digest in zip(
            sample.tracked, sample.before.value(), moved.after.value(), digests.value()
        ):
            if old is None or new is None:
                continue
            leaf = tracked.leaf
            new_digests[leaf] = digest
            if reading.digest_of(old) != digest:
                changed.add(leaf)
            elif (grad := sample.aligned_grad(tracked)) is not None and grad.any():
                stuck.add(leaf)  # without a gradient on the sampled elements, the others may well have moved
            if leaf in asked and tracked in sample.grads.value():
                changes[leaf] = change_of(old, sample.aligned_grad(tracked), new)
        self.observer.emit(StepChecked(optimizer, new_digests, frozenset(changed), frozenset(stuck), changes))

    def _emit_sizes(
        self,
        step: int,
        optimizer: Optimizer | None,
        sample: WeightSample,
        norms: Mapping[TrackedLeaf, float],
        changes: Mapping[TrackedLeaf, float],
        lrs: Mapping[Leaf, float],
    ) -> None:
        sample.note_sparse_grads()
        # Once a leaf has been seen to train, not every sampled step needs to measure it.
        set_all((tracked for tracked, norm in norms.items() if norm and changes.get(tracked)), "is_settled", True)
        self.observer.emit(
            UpdateMeasured(step, optimizer, leaves_of(norms), list(norms.values()), list(map(changes.get, norms)), lrs)
        )

    def after_backward(self, running: RunningPass) -> None:
        """If the sizes are due, sample the leaves that no optimizer has stepped, since an update by hand may follow."""
        observer, update = self.observer, self.observer.update_count + 1
        if running.has_failed or not (observer.schedule.sampled or self.is_kept_active) or private.is_intercepted():
            return
        is_waiting = update == 1 and observer.pass_count > 1  # an optimizer's first step may be a long accumulation
        group = running.group.where(
            not (tracked.is_stepped or (tracked.owner and is_waiting)) for tracked in running.group.tracked
        )
        if group.tracked and self._are_sizes_due(update, self._measured_at, group):
            sample = WeightSample(group, with_norms=True, may_wait=observer.schedule.is_early)
            moment = observer.now()
            self.by_hand = _BeforeUpdateByHand(sample, moment, update)
            if update > 2:  # a leaf without an optimizer may never move, and is not to be measured for ever
                set_all((tracked for tracked in group.tracked if not tracked.owner), "is_settled", True)
            observer.queue.later(
                [sample.grads, *filter(None, [sample.norms])],
                lambda: self._emit_sizes(moment.updates + 1, None, sample, sample.grad_norms(), changes={}, lrs={}),
            )

    def before_report(self) -> None:
        self.compare_by_hand(is_over=False)

    def compare_by_hand(self, is_over: bool) -> None:
        """Report what the program itself has done to the weights since the latest pass.

        With `is_over`, the next pass is beginning, and the sample is dropped. Otherwise it is kept for another look.
        """
        before = self.by_hand
        if is_over:
            self.by_hand = None
        if before is None or private.is_intercepted():
            return
        group = self.observer.registry.living(tracked for tracked in before.sample.tracked if not tracked.is_stepped)
        if group.tracked:
            moved = before.sample.sample_again(group)
            self.observer.queue.later(moved, self._emit_by_hand, before, moved)

    def _emit_by_hand(self, before: _BeforeUpdateByHand, moved: Moved) -> None:
        sample, step = before.sample, before.moment.updates + 1
        changes = sample.relative_changes(moved)
        if norms := {tracked: norm for tracked, norm in sample.grad_norms().items() if tracked in changes}:
            self._emit_sizes(step, None, sample, norms, changes, lrs={})
        if self.observer.now().updates >= step or any(changes.values()):
            self._measured_at = before.update
