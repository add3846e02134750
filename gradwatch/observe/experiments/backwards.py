"""Copies the real inputs of custom `autograd.Function`s, and has their slopes measured when the run ends."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwatch.model.experiments import WRONG_BACKWARD, BackwardTested, NotRun
from gradwatch.model.subjects import Site
from gradwatch.observe import devices, private, values
from gradwatch.observe.experiments import preserving, slopes
from gradwatch.observe.experiments.preserving import CannotRun
from gradwatch.observe.naming.sites import Author, author, site_of
from gradwatch.observe.patching import Function, Patches
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.tracking.running import Running

_CALLS = (1, 5, 20)
"""Of each Function. Its first input may be special, as a symmetric matrix or a layer of zeros is."""
_MOST_ELEMENTS = 1 << 22
_MOST_FUNCTIONS = 32
_PLAIN = (int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.Size, slice)


class _Call(NamedTuple):
    function: Any
    arguments: list[Any]
    site: Site
    step: int


class CustomBackwards(Probe):
    triggers = (Trigger.NEW_GRAPH, Trigger.SAMPLED_STEP)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._patches: Patches | None = None
        self._counts: Counter[object] = Counter()
        self._calls: list[_Call] = []
        self._used: dict[object, set[int]] = {}
        """For each backward: the results of its Function that a loss was seen to be made from."""

    def start(self) -> None:
        """Listen from now on."""
        if self._patches is None:
            self._patches, notice = Patches(), self.context.guard(self._applied)

            def wrap(original: Function) -> Function:
                def unwrap(arguments: Any) -> Any:
                    notice(arguments, sys._getframe(1))
                    return original(arguments)

                return unwrap

            self._patches.wrap(*private.FUNCTION_ARGUMENTS, wrap)

    def before_backward(self, running: Running) -> None:
        if not self.context.runs_experiments:
            return
        self.start()  # a pause ends the listening
        if self._counts and any(map(private.is_custom_kind, running.graph.operations)):
            edges = [edge for node in running.graph.nodes for edge in node.next_functions]
            edges += [(one.grad_fn, one.output_nr) for one in running.call.outputs if isinstance(one, Tensor)]
            for node, index in edges:
                if (
                    private.is_custom(node)
                    and (code := slopes.backward_code(private.function_of(node))) in self._counts
                ):
                    self._used.setdefault(code, set()).add(index)

    def _applied(self, arguments: Sequence[Any], frame: FrameType) -> None:
        function = private.applied_function(frame)
        if self._patches is None or function is None or not torch.is_grad_enabled() or private.is_in_backward():
            return
        code = slopes.backward_code(function)
        tensors = [one for one in arguments if isinstance(one, Tensor)]
        if code is None or author(code.co_filename) not in (Author.USER, Author.LIBRARY):
            return
        if not any(one.requires_grad for one in tensors) or private.is_intercepted():
            return
        if code not in self._counts and len(self._counts) >= _MOST_FUNCTIONS:
            return
        self._counts[code] += 1  # by its code, since a factory may make a class for each call
        if self._counts[code] in _CALLS:
            site = site_of(frame)
            try:
                _check(function, arguments, tensors)
                copies = [slopes.copy(one) if isinstance(one, Tensor) else one for one in arguments]
                self._calls.append(_Call(function, copies, site, self.context.listener.next_step()))
            except CannotRun as reason:
                self.context.emit(NotRun(WRONG_BACKWARD, site, f"`{function.__name__}` {reason}"))

    def finish(self) -> None:
        calls, self._calls = self._calls, []
        patches, self._patches = self._patches, None  # so that a Function inside one of these is not copied
        try:
            for call in calls:
                self.context.emit(_test(call, self._used.get(slopes.backward_code(call.function))))
        finally:
            self._patches = patches

    def close(self) -> None:
        if self._patches:
            self._patches.undo()
        self._patches, self._calls = None, []


def _check(function: Any, arguments: Sequence[Any], tensors: list[Tensor]) -> None:
    if preserving.is_distributed():
        raise CannotRun("could wait for another rank")
    others = (one for one in arguments if not isinstance(one, Tensor))
    flat = (item for one in others for item in (one if type(one) in (tuple, list) else (one,)))
    if preserving.runs_a_pass(function) or not all(type(one) in _PLAIN for one in flat):
        raise CannotRun("takes objects that cannot be copied, or runs a backward pass of its own")
    if not all(values.is_ordinary(one) and devices.has_values(one) and not one.is_complex() for one in tensors):
        raise CannotRun("takes tensors that are not plain and real")
    if sum(one.numel() for one in tensors) > _MOST_ELEMENTS:
        raise CannotRun(f"takes more than {_MOST_ELEMENTS:,} elements")


def _test(call: _Call, used: set[int] | None) -> BackwardTested | NotRun:
    code, name = slopes.backward_code(call.function), call.function.__name__
    try:
        measured = slopes.measure(call.function, call.arguments, used)
    except CannotRun as reason:
        return NotRun(WRONG_BACKWARD, call.site, f"`{name}` {reason}")
    last_line = max(line or 0 for *_, line in code.co_lines()) if code else 0
    return BackwardTested(name, call.site, Site(code.co_filename if code else "", last_line), call.step, *measured)
