"""This module collects real inputs of the program's custom `autograd.Function`s, to test their backward on.

It is one of the experiments of `gradwatch check`, and copies the arguments of a few calls while the program runs. Once
the watch has ended, the caller runs what `late_work` returns: `finite_differences.py` runs each Function on those
copies, and compares its backward with finite differences. The result is sent as `BackwardTested`, or as `NotRun` with a
reason, to the rule `wrong-backward`.

A *dry run* is a short run by `gradwatch check`, in which what the program computes is thrown away. `Rerun` says what
kind of run this is: `NEVER` for one whose results count, `AFTER_THE_END` for a dry run, and `AT_ONCE` for a second dry
run that is made only for other experiments.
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
from gradwatch.experiments.observe import finite_differences, safety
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

_TESTED_CALLS = (1, 5, 20)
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
    """This class notices the calls of custom Functions, and keeps a few to test.

    It is a *probe*: the observer calls its `before_backward` on sampled steps, and for each new graph.
    """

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
        self._unnoticed_since: int | None = None
        """This is autograd's sequence number at `start`, until a call has been noticed, and then `None`. A custom node
        with a later number shows that the patch does not work in this version of torch."""

    def start(self) -> None:
        """Begin to notice the calls of custom Functions, except in a second dry run, since the first has tested them.

        `Function.apply` cannot be patched: it is written in C from torch 2.14 on, and programs take it before the watch
        begins. But every version makes the node by calling a Python class, and then looks up `forward`.
        """
        if self._patches is None and self._rerun is not Rerun.AT_ONCE:
            self._patches = Patches()
            notice = self.observer.guard(self._on_node_made)  # `guard` keeps our own errors from reaching the program
            self._unnoticed_since = private.next_sequence_number()

            @uncompiled
            def make_node(node: Node) -> None:
                if not torch.compiler.is_compiling():
                    notice(node, sys._getframe(1))

            self._patches.set(private.FUNCTION_NODE, "__init__", make_node)

    def before_backward(self, running: RunningPass) -> None:
        """Note which results of each Function the loss uses. If its call went unnoticed, give up the experiment."""
        if not any(map(private.is_custom_kind, running.graph.distinct_kinds)):
            return
        edges = [edge for node in running.graph.nodes for edge in node.next_functions]
        edges += [(value.grad_fn, value.output_nr) for value in running.call.outputs if isinstance(value, Tensor)]
        for node, index in edges:
            if private.is_custom(node):
                if (code := finite_differences.backward_code(private.function_of(node))) in self._counts:
                    self._used.setdefault(code, set()).add(index)
                elif self._unnoticed_since is not None and private.sequence_number(node) >= self._unnoticed_since:
                    reason = availability.lacking("applies custom Functions in a way that gradwatch cannot see")
                    self.observer.watch.lose(self.needed_by_rules, reason)

    def _on_node_made(self, node: Node, frame: FrameType) -> None:
        """Arrange to see the arguments of the call that has just made this node, if it may be one to test."""
        self._unnoticed_since = None
        if not torch.is_grad_enabled() or private.is_in_backward() or not private.is_custom(node):
            return
        function = private.function_of(node)
        code = finite_differences.backward_code(function)
        if code is None or author(code.co_filename) not in (Author.USER, Author.LIBRARY):
            return  # PyTorch's own Functions are not tested
        if private.is_intercepted():
            return  # a dispatch mode or a tracer would see our copies
        if code not in self._counts and len(self._counts) >= _MOST_FUNCTIONS:
            return
        if self._counts[code] < _TESTED_CALLS[-1]:
            site = site_of(frame)
            _intercept_next_forward(
                function, node, self.observer.guard(lambda arguments: self._on_forward(function, site, arguments))
            )

    def _on_forward(self, function: Any, site: Site, arguments: Sequence[Any]) -> None:
        """Count a call, and copy its arguments if it is one to test."""
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if not any(value.requires_grad for value in tensors):
            return
        code = finite_differences.backward_code(function)
        self._counts[code] += 1  # by its code, since a factory may make a class for each call
        if self._counts[code] in _TESTED_CALLS:
            try:
                _check_testable(function, arguments, tensors)
                copies = [finite_differences.copy(value) if isinstance(value, Tensor) else value for value in arguments]
                self._calls.append(_FunctionCall(function, copies, site, self.observer.now()))
            except CannotRun as reason:
                name = finite_differences.name_of(function)
                self.observer.emit(NotRun(WRONG_BACKWARD, site, f"`{name}` {reason}"))

    def late_work(self) -> list[Callable[[], None]]:
        """Return the tests of the kept calls, to be run now that the watch has ended.

        Outside a dry run there are none while another thread runs the user's code, since a test rewinds the random
        generators.
        """
        calls, self._calls = self._calls, []
        for call in calls:  # each counts as skipped until the result of its test replaces that
            self.observer.emit(NotRun(WRONG_BACKWARD, call.site, NEEDS_DRY_RUN))
        if self._rerun is Rerun.NEVER and safety.has_other_threads():
            return []
        return [partial(self._test_and_emit, call) for call in calls]

    def _test_and_emit(self, call: _FunctionCall) -> None:
        with private.without_torch_function():
            self.observer.emit(_measure_call(call, self._used.get(finite_differences.backward_code(call.function))))

    def close(self) -> None:
        if self._patches:
            self._patches.undo()
        self._patches = None


def _intercept_next_forward(function: Any, node: Node, notice: Callable[[Sequence[Any]], object]) -> None:
    """Wrap the Function's `forward` for one call, so that `notice` sees the arguments first."""
    original = function.forward
    patches = Patches()
    node_id = id(node)

    @wraps(original)
    @uncompiled
    def forward(*args: Any, **kwargs: Any) -> Any:
        patches.undo()
        if not kwargs:  # with a `setup_context`, `forward` is not given the node
            notice(args[1:] if args and id(args[0]) == node_id else args)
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
        value for argument in arguments for value in private.operator_options(argument) if not isinstance(value, Tensor)
    )
    flat = (item for value in others for item in (value if type(value) in (tuple, list) else (value,)))
    if safety.runs_a_pass(function) or not all(type(value) in _PLAIN for value in flat):
        raise CannotRun("takes objects that cannot be copied, or runs a backward pass of its own")
    if not all(values.is_ordinary(value) and devices.has_values(value) and not value.is_complex() for value in tensors):
        raise CannotRun("takes tensors that are not plain and real")
    if sum(value.numel() for value in tensors) > _MOST_ELEMENTS:
        raise CannotRun(f"takes more than {_MOST_ELEMENTS:,} elements")


def _measure_call(call: _FunctionCall, used: set[int] | None) -> BackwardTested | NotRun:
    """Measure one kept call, and return the result or the reason why there is none."""
    code = finite_differences.backward_code(call.function)
    name = finite_differences.name_of(call.function)
    try:
        measured = finite_differences.measure(call.function, call.arguments, used)
    except CannotRun as reason:
        return NotRun(WRONG_BACKWARD, call.site, f"`{name}` {reason}")
    except (MemoryError, torch.OutOfMemoryError):
        return NotRun(WRONG_BACKWARD, call.site, f"`{name}` needs more memory than there is")
    last_line = max(line or 0 for *_, line in code.co_lines()) if code else 0
    return BackwardTested(
        name, call.site, Site(code.co_filename if code else "", last_line), call.moment.next_step, *measured
    )
