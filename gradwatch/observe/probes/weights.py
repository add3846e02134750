"""This probe compares a sample of the weights before and after each sampled update.

That tells the rules which tensors moved and which were stuck. Now and then it also measures the *sizes*: each
gradient's norm, and each tensor's relative change. Those go to the report, `log`, `vanishing-grad` and
`exploding-grad`. For `log` it also runs on updates that are not sampled. An update by hand has no hook, so there the
weights are compared from one pass to the next.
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

_FIRST_STEPS, _FIRST_BUDGET = 16, 400
"""The sizes of the first steps are all measured, until that has added up to this many leaves."""
_SMALLEST_GAP, _PARTS = 4, 16
"""Later ones are a few steps apart, and at least one part in so many of the run."""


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

    def _are_sizes_due(self, step: int, last: int, group: LeafGroup) -> bool:
        """Return whether to measure this step's sizes, when they were last measured at the step `last`."""
        if self.observer.measures_every_sample or step - last >= max(_SMALLEST_GAP, step // _PARTS):
            return True
        is_open = [not tracked.is_settled for tracked in group.tracked if tracked.grad_state != NO_GRAD]
        return any(is_open) or (step <= _FIRST_STEPS and step * len(is_open) <= _FIRST_BUDGET)

    def before_step(self, step: StepRound) -> None:
        record, group, lrs = step.record, step.group, {}
        self._before.pop(record, None)
        if private.is_intercepted():
            return
        if with_sizes := step.round == 1 and self._are_sizes_due(record.steps, record.measured_at, group):
            record.measured_at, by_id = record.steps, lr_of_each_tensor(step.optimizer)
            lrs = {tracked.leaf: by_id[id(x)] for tracked, x in group.items() if id(x) in by_id}
        sample = WeightSample(group, with_sizes, self.observer.schedule.is_early)
        self._before[record] = _BeforeStep(sample, lrs, reading.scalars(vars(step.optimizer).get("grad_scale")))

    def after_step(self, step: StepRound) -> None:
        if (before := self._before.pop(step.record, None)) is None:
            return
        schedule, moved = self.observer.schedule, before.sample.sample_again(step.group)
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
        """Tell the rules what an optimizer's step did, once the samples have arrived."""
        sample = before.sample
        if sample.norms:
            scale, step = before.scale.value()[0] or 1.0, max(self.observer.now().updates, 1)
            norms = {tracked: norm / scale for tracked, norm in sample.grad_norms().items()}
            self._emit_sizes(step, optimizer, sample, norms, sample.relative_changes(moved), before.lrs)
        known, changed, stuck, changes = {}, set(), set(), {}
        for tracked, old, new, digest in zip(
            sample.tracked, sample.before.value(), moved.after.value(), digests.value()
        ):
            if old is None or new is None:
                continue
            leaf, known[tracked.leaf] = tracked.leaf, digest
            if reading.digest_of(old) != digest:
                changed.add(leaf)
            elif (grad := sample.aligned_grad(tracked)) is not None and grad.any():  # or it touched other elements
                stuck.add(leaf)
            if leaf in asked and tracked in sample.grads.value():
                changes[leaf] = change_of(old, sample.aligned_grad(tracked), new)
        self.observer.emit(StepChecked(optimizer, known, frozenset(changed), frozenset(stuck), changes))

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
        sizes = list(norms.values()), list(map(changes.get, norms))
        self.observer.emit(UpdateMeasured(step, optimizer, leaves_of(norms), *sizes, lrs))

    def after_backward(self, running: RunningPass) -> None:
        observer, update = self.observer, self.observer.update_count + 1
        if running.has_failed or not (observer.schedule.sampled or self.is_kept_active) or private.is_intercepted():
            return
        is_waiting = update == 1 and observer.pass_count > 1  # an optimizer's first step may be a long accumulation
        group = running.group.where(
            not (tracked.is_stepped or (tracked.owner and is_waiting)) for tracked in running.group.tracked
        )
        if group.tracked and self._are_sizes_due(update, self._measured_at, group):
            sample, moment = WeightSample(group, True, observer.schedule.is_early), observer.now()
            self.by_hand = _BeforeUpdateByHand(sample, moment, update)
            set_all((tracked for tracked in group.tracked if not tracked.owner and update > 2), "is_settled", True)
            observer.queue.later(
                [sample.grads, *filter(None, [sample.norms])],
                lambda: self._emit_sizes(moment.updates + 1, None, sample, sample.grad_norms(), {}, {}),
            )

    def before_report(self) -> None:
        self.compare(is_over=False)

    def compare(self, is_over: bool) -> None:
        """See what the program itself has done to the weights since the latest pass."""
        before, self.by_hand = self.by_hand, None if is_over else self.by_hand
        if before is None or private.is_intercepted():
            return
        if (
            group := self.observer.registry.living(
                tracked for tracked in before.sample.tracked if not tracked.is_stepped
            )
        ).tracked:
            moved = before.sample.sample_again(group)
            self.observer.queue.later(moved, self._emit_by_hand, before, moved)

    def _emit_by_hand(self, before: _BeforeUpdateByHand, moved: Moved) -> None:
        sample, step = before.sample, before.moment.updates + 1
        changes = sample.relative_changes(moved)
        if norms := {tracked: norm for tracked, norm in sample.grad_norms().items() if tracked in changes}:
            self._emit_sizes(step, None, sample, norms, changes, {})
        if self.observer.now().updates >= step or any(changes.values()):
            self._measured_at = before.update
