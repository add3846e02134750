"""The look at every leaf that a settled loop takes now and then, which never waits for a device."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.observe import private, values
from gradwatch.observe.graph import Graph, sums
from gradwatch.observe.private import Ref, get_grad, version_of
from gradwatch.observe.registry import Registry, parameters_of

AUDIT_EVERY = 64
"""Every leaf is looked at on each 64th repeat of a transition."""
Subject = torch.optim.Optimizer | Iterable[Tensor]
"""What a call is about: the optimizer that steps, or the outputs of a backward pass."""


class _Pace:
    """How far the versions of a hand-updated leaf and its gradient rise between two audits."""

    def __init__(self, tensor: Tensor) -> None:
        self.ref = Ref(tensor)
        self._versions = 0, 0
        self._rise: tuple[int, int] | None = None

    def is_kept(self) -> bool:
        if (tensor := self.ref()) is None:
            return False
        grad, before, usual = get_grad(tensor), self._versions, self._rise
        self._versions = now = version_of(tensor), 0 if grad is None else version_of(grad)
        self._rise = rise = now[0] - before[0], now[1] - before[1]
        # A gradient that only the passes have written to must have been cleared through `.data`.
        return rise == usual and (grad is None or rise[1] > AUDIT_EVERY or values.peak(grad) == 0)


class Audit:
    def __init__(self, registry: Registry, feedback: ev.Feedback) -> None:
        self.device_check: tuple[torch.cuda.Event, Tensor] | None = None
        self._registry = registry
        self._feedback = feedback
        self._paces: list[_Pace] = []
        """Of the leaves in the latest pass's census that no optimizer updates."""

    def has_bad_news(self) -> bool:
        """Has a GPU answered that its tensors are not finite?"""
        if not self.device_check or not self.device_check[0].query():
            return False
        (_, is_finite), self.device_check = self.device_check, None
        return not is_finite

    def census(self, subject: Subject) -> int:
        """A hash of which leaves have a gradient, a zero one or a broken one, and of whether new ones take part."""
        with private.without_torch_function():
            if isinstance(subject, torch.optim.Optimizer):
                grads = [get_grad(parameter) for parameter in parameters_of(subject)]
                self._start_device_check(grads)
                return hash(
                    (
                        *map(_condition, grads),
                        *(group.get("lr") == 0.0 for group in subject.param_groups if _is_number(group)),
                    )
                )
            walked = Graph(subject)
            reached = walked.leaves
            known = [(tracked, leaf) for leaf in reached if (tracked := self._registry.find(leaf))]
            trained = [(tracked.leaf, leaf) for tracked, leaf in known if tracked.leaf in self._feedback.trained]
            by_hand = [tensor for leaf, tensor in trained if not leaf.optimizers]
            paces = {id(pace.ref()): pace for pace in self._paces}
            self._paces = [paces.get(id(tensor)) or _Pace(tensor) for tensor in by_hand]
            self._start_device_check(by_hand)
            return hash(
                (
                    len(reached),
                    len(trained),
                    next(sums(walked.roots), None) is None,
                    self._registry.has_new_attributes(),
                    *(_condition(get_grad(tensor)) for _, tensor in trained),
                    *(_condition(tensor) == "broken" for tensor in by_hand),
                )
            )

    def keeps_pace(self) -> bool:
        """Has each hand-updated leaf gone on as it did before the last asking? It costs far less than a census."""
        with private.without_torch_function():
            return all([pace.is_kept() for pace in self._paces])

    def _start_device_check(self, tensors: Iterable[Tensor | None]) -> None:
        """On a GPU the answer is copied back in the background, and read once it has arrived."""
        parts = [dense for x in tensors if x is not None and x.is_cuda and (dense := values.readable(x)) is not None]
        if parts and self.device_check is None and not values.is_capturing():
            with torch.cuda.device(parts[0].device):
                is_finite = torch.nn.utils.get_total_norm(parts, math.inf).isfinite().to("cpu", non_blocking=True)
                self.device_check = torch.cuda.current_stream().record_event(), is_finite


def _is_number(group: dict[str, object]) -> bool:
    return isinstance(group.get("lr"), int | float)


def _condition(tensor: Tensor | None) -> str | None:
    if tensor is None:
        return None
    peak = values.peak(tensor, values.DIGEST_SIZE) if tensor.is_cpu else None
    return "zero" if peak == 0 else "sound" if math.isfinite(peak or 0.0) else "broken"
