"""Observes optimizer steps: the outermost one counts, and it is judged after its closure has run."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Optimizer, Site
from gradwatch.observe import private, values
from gradwatch.observe.bindings import Bindings
from gradwatch.observe.context import Context
from gradwatch.observe.passes import Passes
from gradwatch.observe.probes import Probes
from gradwatch.observe.registry import Held, parameters_of
from gradwatch.observe.sites import site_of, stack
from gradwatch.observe.tracking import Tracked


@dataclass(eq=False)
class Open:
    """A call of `step` that has not returned. It holds no tensor, since an exception can leave it behind."""

    record: Optimizer
    site: Site
    frame_id: int
    done: set[Tracked]
    """The leaves that this round has judged, shared with the steps around it."""
    rounds: int = 0
    members: list[Tracked] = field(default_factory=list)
    is_running: bool = False
    """Whether the optimizer's own code is at work on the gradients."""
    is_active: bool = False
    withheld: ev.Step | None = None
    before: dict[Leaf, tuple[ev.Sample, ev.Sample]] = field(default_factory=dict)


class Steps:
    def __init__(self, context: Context, passes: Passes, bindings: Bindings, probes: Probes) -> None:
        self.began_unseen = 0, 0
        """The counts of updates and of observed passes when a step with a closure last began in a settled loop."""
        self._context = context
        self._passes = passes
        self._bindings = bindings
        self._probes = probes
        self._open: dict[int, list[Open]] = {}

    def forget(self) -> None:
        self._open.clear()

    def is_running(self) -> bool:
        """Is this access to `.grad` an optimizer's own?"""
        steps = self._open.get(threading.get_ident())
        if steps and steps[-1].is_running:
            steps[-1].is_active = True
            return True
        return False

    def enter(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> Open:
        steps = self._unfinished(frame.f_back)
        record = self._context.registry.record_of(optimizer)
        step = Open(record, site_of(frame), id(frame), steps[0].done if steps else set())
        self._open[threading.get_ident()] = [*steps, step]
        return step

    def innermost(self) -> Open | None:
        steps = self._open.get(threading.get_ident())
        return steps[-1] if steps else None

    def _unfinished(self, frame: FrameType | None) -> list[Open]:
        """No hook runs after a step that raises, so only the stack tells which steps are still open."""
        steps = self._open.pop(threading.get_ident(), [])
        frames = set(map(id, stack(frame))) if steps else ()
        if steps := [step for step in steps if step.frame_id in frames]:
            self._open[threading.get_ident()] = steps
        return steps

    def gather(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> Held:
        """The optimizer's leaves, with the books brought up to date for them."""
        context, registry, step = self._context, self._context.registry, self.innermost()
        registry.bury()
        fresh: Held = {}
        held = registry.members(optimizer, context.closely, fresh)
        context.claim(parameters_of(optimizer))
        record = registry.record_of(optimizer)
        if (fresh and context.closely) or (
            not record.steps and not record.name and len(registry.optimizers) < 8 and context.closely
        ):
            registry.name(stack(frame), fresh)
        held = {tracked: tensor for tracked, tensor in held.items() if not step or tracked not in step.done}
        if running := self._passes.running:
            self._passes.deposit(running, list(held))
        for tracked, tensor in held.items():
            tracked.leaf.is_frozen = not tensor.requires_grad
            if tracked not in fresh:
                tracked.catch_up(tensor, context.emit, context.closely)
        return held

    def judge(self, step: Open, optimizer: torch.optim.Optimizer, held: Held, frame: FrameType) -> None:
        context, feedback = self._context, self._context.feedback
        grads = {tracked: grad for tracked, t in held.items() if (grad := private.get_grad(t)) is not None}
        starved = [tracked for tracked in held if tracked not in grads]
        is_guarded = hasattr(optimizer, "found_inf")  # a fused kernel that skips the step itself
        event = ev.Step(
            step.record,
            step.site,
            tuple(tracked.leaf for tracked in grads),
            () if step.rounds else tuple(tracked.leaf for tracked in starved),
            context.closely and not is_guarded,
            is_repeat=step.rounds > 0,
            has_zero_rate=all(_is_zero(group.get("lr")) for group in optimizer.param_groups),
            nonfinite={
                t.leaf: values.nonfinite_share(g) for t, g in grads.items() if t.is_nonfinite and not is_guarded
            },
            norm=values.total_norm(grads.values()) if feedback.norm else None,
        )
        step.before = {
            t.leaf: (values.listed(held[t]), values.listed(g)) for t, g in grads.items() if t.leaf in feedback.changes
        }
        step.members, step.is_running, step.is_active = list(held), True, False
        step.rounds += 1
        self._bindings.starved((tracked for tracked in starved if not tracked.leaf.is_frozen), step.site, frame)
        self._probes.before_step(step.record)
        context.loop.post_sentinel(step.record, grads)
        if not held and step.done:
            return
        if type(optimizer).__module__.startswith("torch.optim."):
            self._apply(step, event)
        else:  # others may skip the update, or run backward themselves, so they are judged by what they did
            step.withheld = event

    def _apply(self, step: Open, event: ev.Step) -> None:
        step.done.update(step.members)
        for tracked in step.members:
            tracked.is_consumed = True
        self._context.emit(event)

    def pause(self, frame: FrameType, by_closure: bool) -> None:
        """The optimizers' own work stops, because a closure or a backward pass begins."""
        for step in reversed(self._unfinished(frame)):
            if step.is_running and step.withheld and not by_closure:
                for leaf in step.withheld.leaves if step.is_active else ():
                    self._context.emit(ev.Read(leaf, step.site, by_torch=True))
                step.withheld, step.is_running, step.rounds = None, False, step.rounds - 1
            self._finish_round(step)
            step.done.clear()

    def leave(self, optimizer: torch.optim.Optimizer, frame: FrameType, look_again: Callable[[], Held]) -> None:
        steps = self._unfinished(frame)
        step = steps[-1] if steps and steps[-1].frame_id == id(frame) else None
        if step is None:  # it began while the loop was settled
            step, (updates, passes) = self.enter(optimizer, frame), self.began_unseen
            is_uncounted = self._context.feedback.updates == updates and self._context.passes > passes
            step.rounds, self.began_unseen = int(not is_uncounted), (0, 0)
        if not step.is_running and (held := look_again()):
            self.judge(step, optimizer, held, frame)
            step.is_active = True
        self._finish_round(step)
        self._open[threading.get_ident()].pop()
        if outer := self.innermost():
            outer.is_active = True
        else:
            del self._open[threading.get_ident()]

    def _finish_round(self, step: Open) -> None:
        if not step.is_running:
            return
        context, step.is_running = self._context, False
        held = context.registry.living(step.members)
        digests = {tracked: tracked.digest for tracked in held}
        is_moved = [tracked.note_value(tensor, context.closely) for tracked, tensor in held.items()]
        seen = [tracked for tracked in held if tracked.digest is not None and digests[tracked] is not None]
        if (event := step.withheld) and (step.is_active or any(is_moved)):
            left = {tracked.leaf: tensor for tracked, tensor in held.items() if tracked not in step.done}
            if left:
                nonfinite = {
                    leaf: share
                    for leaf, share in event.nonfinite.items()
                    if leaf in left and values.is_nonfinite(left[leaf])
                }
                leaves, starved = (
                    tuple(leaf for leaf in group if leaf in left) for group in (event.leaves, event.starved)
                )
                self._apply(step, dataclasses.replace(event, leaves=leaves, starved=starved, nonfinite=nonfinite))
        step.withheld = None
        moved = frozenset(tracked.leaf for tracked in seen if tracked.digest != digests[tracked])
        context.emit(
            ev.Stepped(
                step.record,
                {tracked.leaf: tracked.digest for tracked in seen if tracked.digest is not None},
                moved,
                frozenset(t.leaf for t in seen if t.leaf not in moved and t.peak and _has_sampled_gradient(held[t])),
                {
                    t.leaf: _change(*step.before[t.leaf], values.listed(x))
                    for t, x in held.items()
                    if t.leaf in step.before
                },
            )
        )
        for tracked, tensor in held.items():
            had_grad, peak = tracked.grad is not None, tracked.peak
            if tracked.has_new_grad(tensor) or (context.closely and tracked.has_new_grad_values(tensor)):
                tracked.note_grad(tensor, context.closely)
                if had_grad and (tracked.grad is None or (tracked.peak == 0 and peak != 0)):
                    context.emit(ev.Cleared(tracked.leaf, step.site, tracked.grad is None))


def _is_zero(rate: object) -> bool:
    if isinstance(rate, Tensor):
        return rate.is_cpu and values.scalar(rate) == 0
    return isinstance(rate, int | float) and rate == 0


def _has_sampled_gradient(tensor: Tensor) -> bool:
    """A digest sees only a sample, so it proves nothing where the gradient touches other elements only."""
    grad = private.get_grad(tensor)
    return grad is not None and any(values.listed(grad, values.digest_size(grad)))


def _change(before: ev.Sample, grad: ev.Sample, after: ev.Sample) -> ev.Change:
    pushed = [old == new for old, slope, new in zip(before, grad, after) if slope]
    distance = math.dist(before, after) if len(before) == len(after) else 0.0
    return ev.Change(sum(pushed) / len(pushed) if pushed else 1.0, distance / (math.hypot(*before) or 1.0))
