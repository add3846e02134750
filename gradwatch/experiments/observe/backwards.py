"""This module collects real inputs of the program's custom `autograd.Function`s, to test their backward on.

It copies the arguments of a few calls. Once the watch has ended, `slopes.py` runs each Function on those copies and
compares its backward with finite differences. The rule `wrong-backward` judges the result.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradwatch.experiments.events import NEEDS_DRY_RUN, WRONG_BACKWARD, BackwardTested, NotRun, Rerun
from gradwatch.experiments.observe import safety, slopes
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.model.events import Moment
from gradwatch.model.subjects import Site
from gradwatch.observe import availability, devices, private, values
from gradwatch.observe.naming.sites import Author, author, site_of
from gradwatch.observe.patching import Patches, drop_own_frame, uncompiled
from gradwatch.observe.private import Node
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_CALLS = (1, 5, 20)
"""These calls of each Function are tested. The first may have special inputs, such as a layer of zeros."""
_MOST_ELEMENTS = 1 << 22
_MOST_FUNCTIONS = 32
_PLAIN = (int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.Size, slice)


class _FunctionCall(NamedTuple):
    """One call of a Function is kept with copies of its arguments, and with where and when it was made."""

    function: Any
    arguments: list[Any]
    site: Site
    moment: Moment


class CustomBackwards(Probe):
    """This probe (see `observe/probes/probe.py`) notices the calls of custom Functions, and keeps a few to test."""

    active_on = (Trigger.NEW_GRAPH, Trigger.SAMPLED_STEP)
    needed_by_rules = (WRONG_BACKWARD,)

    def __init__(self, observer: Observer, rerun: Rerun) -> None:
        super().__init__(observer)
        self._rerun = rerun
        self._patches: Patches | None = None
        self._counts: Counter[object] = Counter()
        """This counts the calls of each Function, by the code of its backward."""
        self._calls: list[_FunctionCall] = []
        self._used: dict[object, set[int]] = {}
        """For each backward, this holds the results of its Function that a loss was seen to be made from."""
        self._listens_from: int | None = None
        """This is autograd's sequence number from when `start` was called.

        It becomes `None` once a call has been noticed.
        """

    def start(self) -> None:
        """Begin to notice the calls of custom Functions, except in a second dry run, since the first has tested them.

        `Function.apply` cannot be patched: it is written in C from torch 2.14 on, and programs take it before the watch
        begins. But every version makes the node by calling a Python class, and then looks up `forward`.
        """
        if self._patches is None and self._rerun is not Rerun.AT_ONCE:
            self._patches, notice = Patches(), self.observer.guard(self._applying)
            self._listens_from = private.next_sequence_number()

            @uncompiled
            def make_node(node: Node) -> None:
                if not torch.compiler.is_compiling():
                    notice(node, sys._getframe(1))

            self._patches.set(private.FUNCTION_NODE, "__init__", make_node)

    def before_backward(self, running: RunningPass) -> None:
        """Note which results of each Function the loss uses. If its call went unnoticed, give up the experiment."""
        if not any(map(private.is_custom_kind, running.graph.operations)):
            return
        edges = [edge for node in running.graph.nodes for edge in node.next_functions]
        edges += [(value.grad_fn, value.output_nr) for value in running.call.outputs if isinstance(value, Tensor)]
        for node, index in edges:
            if private.is_custom(node):
                if (code := slopes.backward_code(private.function_of(node))) in self._counts:
                    self._used.setdefault(code, set()).add(index)
                elif self._listens_from is not None and private.sequence_number(node) >= self._listens_from:
                    reason = availability.lacking("applies custom Functions in a way that gradwatch cannot see")
                    self.observer.watch.lose(self.needed_by_rules, reason)

    def _applying(self, node: Node, frame: FrameType) -> None:
        """Arrange to see the arguments of the call that has just made this node, if it may be one to test."""
        self._listens_from = None
        if not torch.is_grad_enabled() or private.is_in_backward() or not private.is_custom(node):
            return
        function = private.function_of(node)
        code = slopes.backward_code(function)
        if code is None or author(code.co_filename) not in (Author.USER, Author.LIBRARY) or private.is_intercepted():
            return
        if code not in self._counts and len(self._counts) >= _MOST_FUNCTIONS:
            return
        if self._counts[code] < _CALLS[-1]:
            site = site_of(frame)
            _intercept_next_forward(
                function, node, self.observer.guard(lambda given: self._applied(function, site, given))
            )

    def _applied(self, function: Any, site: Site, arguments: Sequence[Any]) -> None:
        """Count a call, and copy its arguments if it is one to test."""
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if not any(value.requires_grad for value in tensors):
            return
        code = slopes.backward_code(function)
        self._counts[code] += 1  # by its code, since a factory may make a class for each call
        if self._counts[code] in _CALLS:
            try:
                _check_testable(function, arguments, tensors)
                copies = [slopes.copy(value) if isinstance(value, Tensor) else value for value in arguments]
                self._calls.append(_FunctionCall(function, copies, site, self.observer.now()))
            except CannotRun as reason:
                self.observer.emit(NotRun(WRONG_BACKWARD, site, f"`{slopes.name_of(function)}` {reason}"))

    def late_work(self) -> list[Callable[[], None]]:
        """Give the experiments that have waited for the watch to end.

        Outside a dry run there are none while another thread runs the user's code.
        """
        calls, self._calls = self._calls, []
        for call in calls:  # each counts as skipped until the result of its test replaces that
            self.observer.emit(NotRun(WRONG_BACKWARD, call.site, NEEDS_DRY_RUN))
        if self._rerun is Rerun.NEVER and safety.has_other_threads():
            return []
        return [partial(self._test_and_emit, call) for call in calls]

    def _test_and_emit(self, call: _FunctionCall) -> None:
        with private.without_torch_function():
            self.observer.emit(_test(call, self._used.get(slopes.backward_code(call.function))))

    def close(self) -> None:
        if self._patches:
            self._patches.undo()
        self._patches = None


def _intercept_next_forward(function: Any, node: Node, notice: Callable[[Sequence[Any]], object]) -> None:
    """Wrap the Function's `forward` for one call, so that `notice` sees the arguments first."""
    original, patches, key = function.forward, Patches(), id(node)

    @wraps(original)
    @uncompiled
    def forward(*args: Any, **kwargs: Any) -> Any:
        patches.undo()
        if not kwargs:  # with a `setup_context`, `forward` is not given the node
            notice(args[1:] if args and id(args[0]) == key else args)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    patches.set(function, "forward", staticmethod(forward))


def _check_testable(function: Any, arguments: Sequence[Any], tensors: list[Tensor]) -> None:
    """Raise `CannotRun` unless the call can safely be made again on copies."""
    if safety.is_distributed():
        raise CannotRun("could wait for another rank")
    others = (
        value for given in arguments for value in private.operator_options(given) if not isinstance(value, Tensor)
    )
    flat = (item for value in others for item in (value if type(value) in (tuple, list) else (value,)))
    if safety.runs_a_pass(function) or not all(type(value) in _PLAIN for value in flat):
        raise CannotRun("takes objects that cannot be copied, or runs a backward pass of its own")
    if not all(values.is_ordinary(value) and devices.has_values(value) and not value.is_complex() for value in tensors):
        raise CannotRun("takes tensors that are not plain and real")
    if sum(value.numel() for value in tensors) > _MOST_ELEMENTS:
        raise CannotRun(f"takes more than {_MOST_ELEMENTS:,} elements")


def _test(call: _FunctionCall, used: set[int] | None) -> BackwardTested | NotRun:
    """Measure one kept call, and return the result or the reason why there is none."""
    code, name = slopes.backward_code(call.function), slopes.name_of(call.function)
    try:
        measured = slopes.measure(call.function, call.arguments, used)
    except CannotRun as reason:
        return NotRun(WRONG_BACKWARD, call.site, f"`{name}` {reason}")
    except (MemoryError, torch.OutOfMemoryError):
        return NotRun(WRONG_BACKWARD, call.site, f"`{name}` needs more memory than there is")
    last_line = max(line or 0 for *_, line in code.co_lines()) if code else 0
    return BackwardTested(
        name, call.site, Site(code.co_filename if code else "", last_line), call.moment.next_step, *measured
    )
