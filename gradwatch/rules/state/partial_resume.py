"""This module holds the rule `partial-resume`: a run gets only part of its training state back from a checkpoint.

At the first backward pass after a load, the observer sends `LoadsChecked`, with the state of the weights, and of the
optimizers that have yet to step and their schedulers. Lost weights, which `find_lost_weights.py` finds, are reported at
once. If there are none, each loaded optimizer is checked against its schedulers, and one that was not loaded is checked
for signs that the rest of its run was. Those findings wait until the optimizer or the scheduler really steps.

The engine calls the `@on` methods as the program runs, and `verdicts` whenever it collects the findings. A *draft* is a
finding in the making, and a `severity` of `None` makes it a warning. A *leaf* stands for a parameter, and a *cohort* is
the ledger's record of leaves with one history. A scheduler's `position` is its `last_epoch`, and its `first_lr` is the
`lr` that its constructor left. `loaded_at` is the line of a `load_state_dict`, or `None` if there was none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.labels import counted
from gradwatch.model.load_events import LoadsChecked, OptimizerState, SchedulerState
from gradwatch.model.subjects import Leaves, Optimizer, Site
from gradwatch.model.values import Severity
from gradwatch.rules.common.queries import steps_done
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_lost_weights import LostWeights, find_lost_weights, were_saved_with_an_optimizer
from gradwatch.rules.state.schedule_history import ScheduleChecked, ScheduleHistory

_MOST_WAITING = 64
_FINISHED_SHARE = 0.02
"""A schedule that has fallen to this share of its initial `lr` is over, and the next is a new stage."""
_BY_POSITION = ("LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts", "SequentialLR")
"""These work the `lr` out from their position. The others multiply the `lr` that they find."""
_MOST_REPLACED = 0.75
"""Replacing a head, or a few last layers, is an idiom. Losing this share of the weight matrices is not."""
_LOST = {
    "unmatched": (
        f"loading left {TENSOR_NAMES} as they were: the checkpoint's keys do not match",
        "rename the keys to those of the module, and load with `strict=True`",
    ),
    "overwritten": (
        f"{TENSOR_NAMES} were loaded, and were overwritten before training began",
        "initialise the weights before loading them, not after",
    ),
    "replaced": (
        f"training starts from new weights in {TENSOR_NAMES}: the loaded ones were replaced",
        "go on with the tensors that were loaded, or load after building the new ones",
    ),
    "not loaded": (
        f"the optimizer's state was loaded, but {TENSOR_NAMES} do not have the checkpoint's values",
        "load the model's weights from the same checkpoint, into the model that is trained",
    ),
}
"""For each kind of `LostWeights`, this has the message and the advice."""


class PartialResume(Rule):
    """This rule judges the state in which training starts after each load."""

    name = "partial-resume"
    group = "State"
    severity = "warning"
    summary = """
        A run got part of its training state back from a checkpoint and not the rest, or lost it again before use.
    """
    why = """
        Weights, optimizer and scheduler each have a state of their own. A scheduler that is left out starts again from
        its warm-up, and an optimizer from empty moments. With `strict=False`, keys that match nothing load nothing.
        The run goes on, and ends elsewhere than an unbroken one.
    """
    # `gradwatch explain` shows this example program, changed by the diff below it.
    program = """
        import torch
        from torch import nn

        x, y = torch.randn(16, 4), torch.randn(16, 1)


        def train(saved=None):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 12)
            if saved:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
                schedule.load_state_dict(saved[2])
            for step in range(6):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                schedule.step()
            return model.state_dict(), optimizer.state_dict(), schedule.state_dict()


        train(train())
    """
    wrong_example_diff = """
        -         schedule.load_state_dict(…
    """
    limits = """
        It judges the loads that the watch saw, and knows only schedulers that derive from PyTorch's. A schedule that
        starts again is a warning if the learning rate jumps. Training from weights alone is at most a note. Random
        states, loaders, scalers and averaged weights are not checked.
    """
    evidence = """
        The learning rate that was loaded against the schedule's own, or how many tensors lack the checkpoint's values.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._waiting: dict[Optimizer, tuple[Draft, Optimizer | None]] = {}
        """Each draft is reported once its optimizer has stepped. The second item is an earlier optimizer that this one
        seemed to replace, if any: the draft is withdrawn if that steps too."""
        self._restarts: dict[Optimizer, Draft] = {}
        """These drafts hold once the optimizer's scheduler has stepped from its start."""
        self._stepped: set[Optimizer] = set()
        self._schedules = BoundedDict[int, ScheduleHistory](_MOST_WAITING)
        """These are the latest schedulers that have stepped, by their numbers."""

    @on(LoadsChecked)
    def checked(self, event: LoadsChecked) -> None:
        """Report the weights that were lost. Only if there are none, check the optimizers."""
        all_lost = list(filter(_is_more_than_fine_tuning, find_lost_weights(event)))
        # Any other kind says more exactly why the weights are "not loaded".
        more_exact = [lost for lost in all_lost if lost.kind != "not loaded"]
        for lost in more_exact or all_lost:
            self._report(self._draft_for_lost(lost), lost.leaves)
        if all_lost or len(self._waiting) + len(self._restarts) >= _MOST_WAITING:
            return
        for state in event.optimizers:
            if state.loaded_at:
                self._check_schedule(state, state.loaded_at)
            elif _has_loaded_weights(event, state) or not state.has_trained_weights:
                self._check_unloaded(state, event)

    def _report(self, draft: Draft, leaves: Leaves = ()) -> None:
        self.count_fault((draft.site.file_line, draft.message), leaves, lambda: draft)

    def _draft(self, leaves: Leaves, site: Site, message: str, advice: str, evidence: str, *lines: TraceLine) -> Draft:
        """Describe a fault that begins at the next step of these leaves' model."""
        return Draft(site, message, advice, steps_done(self.ledger, leaves) + 1, list(lines), evidence=evidence)

    def _draft_for_lost(self, lost: LostWeights) -> Draft:
        """Describe weights that lack the checkpoint's values."""
        what = "the optimizer's state is" if lost.kind == "not loaded" else "the weights are"
        step = steps_done(self.ledger, lost.leaves) + 1
        lines = [
            TraceLine("load", f"{what} loaded here", lost.loaded_at),
            TraceLine("replaced", "new tensors take their place", lost.replaced_at),
            TraceLine("backward", "training starts without the saved values", self._latest_backward_site(), step),
        ]
        evidence = f"{len(lost.leaves)} of {counted(max(lost.total, len(lost.leaves)), 'tensor')} lack the saved values"
        if lost.keys:
            evidence += f"; the checkpoint has `{lost.keys[0]}`, and the module wants `{lost.keys[1]}`"
        return self._draft(lost.leaves, lost.replaced_at or lost.loaded_at, *_LOST[lost.kind], evidence, *lines)

    def _latest_backward_site(self) -> Site | None:
        return self.ledger.latest.site if self.ledger.latest else None

    def _check_schedule(self, state: OptimizerState, loaded_at: Site) -> None:
        """Check the schedulers of an optimizer whose state was loaded."""
        if state.loaded_lr is None or state.lr is None or state.is_lr_rewritten or not state.schedulers:
            return
        load = TraceLine("load", "the optimizer's state is loaded here", loaded_at)
        may_be_resumed = any(
            schedule.loaded_at or schedule.position > 1 or not schedule.scheduler.made_at
            for schedule in state.schedulers
        )
        if may_be_resumed:
            for schedule in state.schedulers:
                self._check_made_too_late(state, schedule, state.loaded_lr, load)
        else:
            self._check_restart(state, state.loaded_lr, loaded_at, load)

    def _check_made_too_late(
        self, state: OptimizerState, schedule: SchedulerState, saved_lr: float, load: TraceLine
    ) -> None:
        """Report a scheduler whose constructor has overwritten the loaded `lr`, which loading it does not put back."""
        scheduler = schedule.scheduler
        is_lost = (
            schedule.is_made_after_load and scheduler.first_lr == state.lr and not _is_close(saved_lr, state.lr or 0)
        )
        if is_lost and schedule.loaded_at and scheduler.made_at and schedule.lr == saved_lr:
            message = f"the loaded learning rate is overwritten: the `{scheduler.kind}` is made after the load"
            advice = "make the scheduler before loading the optimizer's state"
            evidence = f"training resumes at a learning rate of {state.lr:.3g}, and the checkpoint has {saved_lr:.3g}"
            creation = TraceLine("created", "making the scheduler sets the learning rate afresh", scheduler.made_at)
            self._wait(state, self._draft(state.leaves, scheduler.made_at, message, advice, evidence, load, creation))

    def _check_restart(self, state: OptimizerState, saved_lr: float, loaded_at: Site, load: TraceLine) -> None:
        """Prepare a draft for a scheduler that is back at its start, though its optimizer is resumed."""
        schedule = state.schedulers[-1]
        initial_lr = state.loaded_initial_lr
        scheduler = schedule.scheduler
        if initial_lr is None or scheduler.kind in ("ExponentialLR", "MultiplicativeLR"):
            return  # a schedule begins only now, or goes on from the loaded `lr` wherever it stands
        keeps_lr = scheduler.first_lr is not None and _is_close(saved_lr, scheduler.first_lr)
        if keeps_lr and scheduler.kind == "LambdaLR":
            return
        # If this very run wrote the checkpoint, the scheduler of that time is known.
        earlier = [old for old in self._schedules.values() if old.scheduler.number < scheduler.number]
        old = next((old for old in reversed(earlier) if _is_close(old.steps.lr, saved_lr)), None)
        is_over = saved_lr < _FINISHED_SHARE * initial_lr
        is_same_line = False
        if old:
            length, period, made_at = old.scheduler.length, old.scheduler.period, old.scheduler.made_at
            is_new_stage = (old.scheduler.kind, old.scheduler.settings) != (scheduler.kind, scheduler.settings)
            # After a whole number of periods, such as `StepLR`'s `step_size`, a new scheduler is like the old.
            if is_new_stage or (period and old.steps.position % period == 0):
                return
            is_over = is_over or bool(length and old.steps.position >= length)
            is_same_line = bool(made_at and scheduler.made_at and made_at.file_line == scheduler.made_at.file_line)
        if scheduler.kind in _BY_POSITION:
            is_certain = not keeps_lr and (not schedule.is_made_after_load or is_same_line)
        else:
            is_certain = old is not None and scheduler.kind != "ReduceLROnPlateau"
        message = f"the optimizer's state is loaded, but its `{scheduler.kind}` starts again from the beginning"
        advice = "save the scheduler's `state_dict()` with the optimizer's, and load both"
        evidence = (
            f"the checkpoint was saved at a learning rate of {saved_lr:.3g}, and the schedule is back at position 0"
        )
        creation = TraceLine("created", "the scheduler is made here, and is never loaded", scheduler.made_at)
        draft = self._draft(state.leaves, loaded_at, message, advice, evidence, creation, load)
        self._restarts[state.optimizer] = draft
        draft.related = set(state.leaves)
        draft.severity = None if is_certain and not (is_over or state.has_trained_weights) else "note"

    @on(ScheduleChecked)
    def schedule_checked(self, event: ScheduleChecked) -> None:
        """Report a prepared restart, once the scheduler has really stepped on from position 0."""
        scheduler, steps = event.history.scheduler, event.history.steps
        if not steps.count:
            return
        self._schedules[scheduler.number] = event.history
        if draft := self._restarts.pop(scheduler.optimizer, None):
            is_passed_the_epoch = steps.has_argument and scheduler.kind != "ReduceLROnPlateau"
            has_counted_from_zero = steps.position <= steps.count + steps.early
            if not is_passed_the_epoch and has_counted_from_zero:
                draft.lines.append(TraceLine("schedule", "it steps from its start", scheduler.stepped_at))
                self._report(draft)

    def _check_unloaded(self, state: OptimizerState, event: LoadsChecked) -> None:
        """Check an optimizer whose state was not loaded, for signs that the rest of its run was."""
        if not state.is_blank:  # it needs no state such as momentum, or has got some in another way
            self._check_lr(state)
            return
        loaded = [other for other in event.optimizers if other.loaded_at]
        sharing = (other for other in loaded if not set(other.leaves).isdisjoint(state.leaves))
        freed = (other for other in loaded if other.lr is None and not other.leaves)
        predecessor = next(sharing, None) or next(freed, None)
        schedule = next((schedule for schedule in state.schedulers if schedule.position > 1), None)
        has_weights = _has_loaded_weights(event, state)
        # This is the line that read a checkpoint with the state of an optimizer of as many tensors.
        saved_at = event.checkpoints.optimizers.get(len(state.leaves))
        advice = "save the optimizer's `state_dict()` with the rest, and load it"
        severity: Severity | None = None
        if predecessor and state.optimizer.made_at:
            site = predecessor.loaded_at
            text = "an earlier optimizer's state is loaded here"
            message = "the optimizer whose state was loaded is replaced by a new one, which starts empty"
            advice = "load the state into the optimizer that makes the updates"
        elif schedule and (schedule.loaded_at or has_weights):
            site = schedule.loaded_at or schedule.scheduler.made_at
            text = f"the schedule resumes at {schedule.position:,}"
            message = "the schedule is resumed, but the optimizer's state is not loaded"
            severity = "note" if state.optimizer.kind == "SGD" else None  # momentum alone is back within a few updates
        elif loaded and has_weights:
            site = loaded[0].loaded_at
            text = "another optimizer's state is loaded here"
            message = "one optimizer's state is loaded, and another's is not, though its weights are"
            has_trained = were_saved_with_an_optimizer(event, state.leaves) or self._has_trained_before(state.optimizer)
            severity = None if has_trained else "note"
        elif saved_at and has_weights:
            site = saved_at
            text = "the checkpoint is read here"
            severity = "note"
            message = "the checkpoint holds an optimizer's state, and only its weights are loaded"
            advice = "to resume the run, load that state too; to fine-tune, leave it"
        else:
            return
        creation = TraceLine("created", "the optimizer is made here, and is never loaded", state.optimizer.made_at)
        evidence = f"its first update has no momentum or moments for {counted(len(state.leaves), 'tensor')}"
        blamed = site if severity == "note" else state.optimizer.made_at
        if blamed:
            draft = self._draft(
                state.leaves, blamed, message, advice, evidence, creation, TraceLine("load", text, site)
            )
            draft.severity = severity
            self._wait(state, draft, predecessor.optimizer if predecessor else None)

    def _has_trained_before(self, optimizer: Optimizer) -> bool:
        """Return whether another optimizer that the same line made has already stepped."""
        sites = (owner.made_at for cohort in self.ledger.cohorts() for owner in cohort.optimizers if owner.steps)
        return any(site and optimizer.made_at and site.file_line == optimizer.made_at.file_line for site in sites)

    def _check_lr(self, state: OptimizerState) -> None:
        """Check an optimizer with no state but its `lr`, which most schedulers only multiply, and so do not restore."""
        for schedule in state.schedulers:
            scheduler = schedule.scheduler
            is_fresh = state.lr == scheduler.first_lr and scheduler.kind != "LambdaLR"
            differs = schedule.lr and state.lr and not _is_close(schedule.lr, state.lr)
            if schedule.loaded_at and is_fresh and differs:
                message = f"the `{scheduler.kind}` is loaded, but the optimizer's learning rate is not"
                advice = "save the optimizer's `state_dict()` with the scheduler's, and load both"
                evidence = (
                    f"training resumes at a learning rate of {state.lr:.3g}, and the schedule was at {schedule.lr:.3g}"
                )
                load = TraceLine(
                    "load", "loading the scheduler does not set the optimizer's learning rate", schedule.loaded_at
                )
                self._wait(state, self._draft(state.leaves, schedule.loaded_at, message, advice, evidence, load))

    def _wait(self, state: OptimizerState, draft: Draft, unless: Optimizer | None = None) -> None:
        """Hold a draft back until the optimizer has stepped."""
        draft.count = 1
        self._waiting[state.optimizer] = draft, unless

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield the waiting drafts whose optimizer has stepped."""
        if not self._waiting:
            return
        records = (record for cohort in self.ledger.cohorts() for record in cohort.optimizers)
        self._stepped.update(
            record.optimizer for record in records if record.steps and self._is_awaited(record.optimizer)
        )
        drafts = (
            draft
            for own, (draft, other) in self._waiting.items()
            if own in self._stepped and other not in self._stepped
        )
        yield from {(draft.site.file_line, draft.message): draft for draft in drafts}.values()

    def _is_awaited(self, optimizer: Optimizer) -> bool:
        return optimizer in self._waiting or any(other is optimizer for _, other in self._waiting.values())


def _has_loaded_weights(event: LoadsChecked, state: OptimizerState) -> bool:
    return bool(state.leaves) and all(leaf in event.loaded for leaf in state.leaves)


def _is_close(value: float, other: float) -> bool:
    return math.isclose(value, other, rel_tol=0.02)


def _is_more_than_fine_tuning(lost: LostWeights) -> bool:
    """Return whether the lost weights are worth reporting. Fine-tuning overwrites or replaces a head or a few
    layers."""
    if lost.kind not in ("overwritten", "replaced"):
        return True
    count = min(len(lost.leaves), lost.gone or len(lost.leaves))
    return count >= max(2, _MOST_REPLACED * lost.total)
