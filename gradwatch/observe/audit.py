"""The look at every leaf that a settled loop takes now and then, which never waits for a device."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradwatch import events as ev
from gradwatch.observe import private, values
from gradwatch.observe.graph import Graph, sums
from gradwatch.observe.private import get_grad
from gradwatch.observe.registry import Registry, parameters_of

Subject = torch.optim.Optimizer | Iterable[Tensor]
"""What a call is about: the optimizer that steps, or the outputs of a backward pass."""


class Audit:
    def __init__(self, registry: Registry, feedback: ev.Feedback) -> None:
        self.device_check: tuple[torch.cuda.Event, Tensor] | None = None
        self._registry = registry
        self._feedback = feedback

    def has_bad_news(self) -> bool:
        """Has a GPU answered that its gradients are not finite?"""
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
            return hash(
                (
                    len(reached),
                    len(trained),
                    next(sums(walked.roots), None) is None,
                    self._registry.has_new_attributes(),
                    *(_condition(get_grad(tensor)) for _, tensor in trained),
                    *(_condition(tensor) == "broken" for leaf, tensor in trained if not leaf.optimizers),
                )
            )

    def _start_device_check(self, grads: list[Tensor | None]) -> None:
        """On a GPU the answer is copied back in the background, and read once it has arrived."""
        parts = [
            dense
            for grad in grads
            if grad is not None and grad.is_cuda and (dense := values.readable(grad)) is not None
        ]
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
