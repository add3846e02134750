"""This module records what goes into each module call and what comes out, through PyTorch's global forward hooks.

`CallHooks` owns the hooks, and passes each call to the `CallLog` of its thread. Of a tensor only a *sketch* is kept, a
few numbers that stand for its values (see `sketches.py`). `recorder.py` takes the log at each backward pass. It runs
under `gradwatch run --record`, whose record `gradwatch compare` reads.

The log also takes the labels of the loss, sketches a model's buffers before its forward pass changes them, and hands
the calls that may be an evaluation to `evaluations.py`. No call is recorded once `torch.compile` has been used.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks

from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.containers import members_of
from gradwatch.observe.graph import node_of
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.patching import Function, Patches, drop_own_frame, uncompiled
from gradwatch.records.format import LABELS, Plain, ValueKind
from gradwatch.records.observe.batches import SketchedValue
from gradwatch.records.observe.describe import attributes_of, coarsest
from gradwatch.records.observe.evaluations import EvaluationAndSaveLog
from gradwatch.records.observe.models import persistent_buffers
from gradwatch.records.observe.sketches import Sketch, fingerprint_of, sketch, sketch_value

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_T = TypeVar("_T")
MOST_CALLS = 20_000
_MOST_WITHOUT_GRAD = 1_000
"""At most this many calls under `no_grad` are kept between two backward passes.

That is enough for the teacher model in distillation, but not for a whole validation loop.
"""
_MOST_TENSORS = 8
"""This many tensors are sketched of a call's positional arguments, of its keyword arguments, and of its result."""
_MOST_ITEMS = 32
_DEEPEST = 3
"""Tensors are looked for in containers that nest this deep."""

OnImport = Callable[[str, Callable[[], None]], Any]
"""Given a module's name, this calls back once that is imported, unless `cancel` is called on its result first."""


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of a module is kept like this until it is written. `kind` is the name of the module's class."""

    module: Callable[[], nn.Module | None]
    """This is a weak reference. For the labels of a loss, it returns `None`."""
    kind: str
    attributes: tuple[tuple[str, Plain], ...]
    site: Site
    parent: ModuleCall | None
    grad_enabled: bool
    began: int
    inputs: list[SketchedValue]
    outputs: list[SketchedValue] = field(default_factory=list)
    ended: int = 0
    """`began` and `ended` number the log's entries and exits in order, from 1. This stays 0 if the call raised."""
    keywords: list[str] = field(default_factory=list)
    """These are the names of the last inputs, which were passed by keyword."""


class _RunningCall(NamedTuple):
    module_id: int
    grad_enabled: bool
    call: ModuleCall | None
    """This is `None` if the log had no room for the call."""


class CallLog:
    """One thread's module calls are collected here, from one backward pass to the next."""

    def __init__(self, evaluations: EvaluationAndSaveLog) -> None:
        self._evaluations = evaluations
        self._evaluation_site: Site | None = None
        """This is the line of the outermost running call, if it may be part of an evaluation."""
        self._evaluation_dtypes: set[torch.dtype] = set()
        self.calls: list[ModuleCall] = []
        self.dtypes: set[torch.dtype] = set()
        """These are the types of the inputs and outputs of the calls with autograd on."""
        self.buffers: dict[tuple[int, str], Sketch | None] = {}
        """These are sketches of a model's buffers from before its first call with autograd on, which may change them.
        """
        self.ran_out_of_memory = False
        """This tells whether some tensor was left out for want of memory."""
        self._roots_with_buffers: set[int] = set()
        """These are the `id`s of the outermost modules whose buffers have been sketched."""
        self._running: list[_RunningCall] = []
        """This is the stack of the calls that have not returned, with the outermost first."""
        self._calls_without_grad = 0
        self._clock = count(1)
        self._sketch_cache: dict[int, tuple[private.Ref, int, SketchedValue]] = {}
        """The sketches are cached by the tensor's `id` and version, since one module's output is the next one's input.
        """

    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        """Record the start of a call, with its positional inputs.

        A nested call counts as having the grad mode of the outermost one.
        """
        if self._running and not _is_nested(frame):  # the last outermost call has raised
            self._running.clear()
        if self._running:
            _, grad_enabled, parent = self._running[-1]
        else:
            grad_enabled = torch.is_grad_enabled()
            parent = None
            self._enter_outermost(module, grad_enabled, frame)
        if not grad_enabled:
            self._calls_without_grad += 1
        call = None
        if len(self.calls) < MOST_CALLS and (grad_enabled or self._calls_without_grad <= _MOST_WITHOUT_GRAD):
            call = ModuleCall(
                module=weakref.ref(module),
                kind=type(module).__name__,
                attributes=attributes_of(module),
                site=site_of(frame),
                parent=parent,
                grad_enabled=grad_enabled,
                began=next(self._clock),
                inputs=self._values(args, grad_enabled),
            )
            self.calls.append(call)
        self._running.append(_RunningCall(id(module), grad_enabled, call))

    def _enter_outermost(self, module: nn.Module, grad_enabled: bool, frame: FrameType) -> None:
        """Sketch the model's buffers at its first call with autograd on, and note whether this may be an evaluation."""
        if grad_enabled and id(module) not in self._roots_with_buffers:
            self._roots_with_buffers.add(id(module))
            for child in private.submodules(module):
                for name, buffer in persistent_buffers(child):
                    self.buffers.setdefault((id(child), name), self._unless_out_of_memory(sketch, buffer))
        is_evaluation = not grad_enabled or vars(module).get("training") is False
        self._evaluation_site = site_of(frame) if is_evaluation else None
        self._evaluation_dtypes = set()

    def leave(self, module: nn.Module, kwargs: dict[str, Any], result: object) -> None:
        """Record the end of a call, with its keyword inputs and its outputs.

        A call that raised never comes here, so it is closed along with its caller, or by the next outermost call.
        """
        if id(module) not in [entry.module_id for entry in self._running]:
            return
        entry = self._running.pop()
        while entry.module_id != id(module):
            entry = self._running.pop()
        if call := entry.call:
            for key in sorted(kwargs)[:_MOST_ITEMS]:
                values = self._values([kwargs[key]], call.grad_enabled)[: _MOST_TENSORS - len(call.keywords)]
                call.inputs += values
                call.keywords += [key if key.isidentifier() else ""] * len(values)
            call.outputs = self._values(result, call.grad_enabled)
            call.ended = next(self._clock)
        if self._evaluation_site is not None:
            tensors = list(islice(_tensors_in(result, _DEEPEST), _MOST_TENSORS))
            self._evaluation_dtypes.update(tensor.dtype for tensor in tensors)
            if not self._running:
                precision = coarsest(self._evaluation_dtypes, any(tensor.is_cuda for tensor in tensors))
                node = next((private.sequence_number(node) for node in map(node_of, tensors) if node is not None), None)
                outputs = call.outputs if call else self._values(result, grad_enabled=False)
                self._evaluations.add_call(module, self._evaluation_site, outputs, precision, node)
        if not self._running:
            self._sketch_cache = {}

    def add_labels(self, labels: Tensor, site: Site) -> None:
        """Record the target of a loss function, as if it were the input of a module call."""
        if len(self.calls) < MOST_CALLS and (value := self._unless_out_of_memory(_value_of, labels)):
            call = ModuleCall(
                module=lambda: None,
                kind=LABELS,
                attributes=(),
                site=site,
                parent=None,
                grad_enabled=True,
                began=next(self._clock),
                inputs=[value],
                ended=next(self._clock),
            )
            self.calls.append(call)

    def _values(self, holder: object, grad_enabled: bool) -> list[SketchedValue]:
        """Sketch the first few tensors in a call's arguments or result."""
        values = []
        for tensor in islice(_tensors_in(holder, _DEEPEST), _MOST_TENSORS):
            ref, version, value = self._sketch_cache.get(id(tensor), (None, 0, None))
            is_same_tensor = ref is not None and ref.tensor() is tensor
            if not is_same_tensor or version == private.NO_VERSION or version != private.version(tensor):
                if (value := self._unless_out_of_memory(_value_of, tensor)) is None:
                    continue
                self._sketch_cache[id(tensor)] = private.Ref(tensor), private.version(tensor), value
            if grad_enabled:
                self.dtypes.add(tensor.dtype)
            if value:
                values.append(value)
        return values

    def _unless_out_of_memory(self, measure: Callable[[Tensor], _T], tensor: Tensor) -> _T | None:
        try:
            return measure(tensor)
        except (MemoryError, torch.OutOfMemoryError):
            self.ran_out_of_memory = True
            return None


def _is_nested(frame: FrameType) -> bool:
    """Tell whether the module call that runs in this frame was made from inside another."""
    calls = (caller for caller, _ in traceback.walk_stack(frame) if caller.f_code is private.MODULE_CALL)
    return private.MODULE_CALL is None or len(list(islice(calls, 2))) == 2


def _value_of(tensor: Tensor) -> SketchedValue | None:
    """Sketch a tensor, and hash it too unless autograd computed it. Return `None` if it is empty or unreadable."""
    if (sketched := sketch_value(tensor)) is None:
        return None
    kind: ValueKind = "integer"
    if tensor.is_floating_point() or tensor.is_complex():
        kind = "float" if node_of(tensor) is None else "graph"
    return SketchedValue(sketched, tuple(tensor.shape), kind, None if kind == "graph" else fingerprint_of(tensor))


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    """Yield the tensors in nested lists, tuples and dicts. Other objects, such as a cache, are not part of a record."""
    if issubclass(type(value), Tensor):
        yield value
    elif depth and issubclass(type(value), dict | tuple | list):
        for member in members_of(value, _MOST_ITEMS):
            yield from _tensors_in(member, depth - 1)


class CallHooks:
    """The global forward hooks are put on and taken off here. `log` returns the current thread's `CallLog`.

    Global hooks change what `torch.compile` builds, and make it warn, so they come off for good once it is used. A
    strict export fails under any global hook, so they also come off while a model is exported.
    """

    def __init__(self, observer: Observer, log: Callable[[], CallLog], on_import: OnImport) -> None:
        self.has_met_compiler = False
        self._observer = observer
        self._log = log
        self._on_import = on_import
        self._patches = Patches()
        """This undoes the wrappers of `torch.compile` and of the exporter, and `_hooks` undoes the forward hooks."""
        self._hooks = Patches()
        self._is_on = False

    def install(self) -> None:
        """Put the hooks on, unless `torch.compile` has been used, and watch for its use and for exports."""
        self.has_met_compiler |= private.has_compiled()
        if self._is_on or self.has_met_compiler:
            return
        self._is_on = True
        self._add_hooks()
        self._patches.wrap(torch, "compile", self._wrap_compile)
        self._patches.on_undo(self._on_import(private.EXPORTER, self._patch_export).cancel)

    def _add_hooks(self) -> None:
        """Register the global hooks that run before and after every module's `forward`."""
        self._hooks.undo()
        enter, leave = self._observer.guard(self._enter), self._observer.guard(self._leave)

        @uncompiled
        def before(module: nn.Module, args: tuple[Any, ...]) -> None:
            if not is_compiling():
                enter(module, args, sys._getframe(1))

        @uncompiled
        def after(module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
            # `rest` is the keyword arguments and the result. PyTorch leaves out the former if another thread has just
            # removed this hook.
            if not is_compiling() and len(rest) == 2:
                leave(module, *rest)

        self._hooks.on_undo(module_hooks.register_module_forward_pre_hook(before).remove)
        handle = module_hooks.register_module_forward_hook(after, with_kwargs=True)
        self._hooks.on_undo(lambda: private.remove_global_forward_hook(handle))

    def remove(self) -> None:
        self._is_on = False
        self._hooks.undo()
        self._patches.undo()

    def _patch_export(self) -> None:
        """Wrap `_export`, which every way to export calls, even through a name that was imported before the watch
        began.
        """
        if hasattr(exporter := sys.modules.get(private.EXPORTER), "_export"):
            self._patches.wrap(exporter, "_export", self._wrap_export)

    def _wrap_export(self, original: Function) -> Function:
        """Wrap `_export` so that the hooks are off while it runs."""

        def export(*args: Any, **kwargs: Any) -> Any:
            self._hooks.undo()
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise
            finally:
                if self._is_on:
                    self._add_hooks()

        return export

    def _wrap_compile(self, original: Function) -> Function:
        """Wrap `torch.compile` so that its first use takes the hooks off for good."""

        def compile(*args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("disable"):
                self.has_met_compiler = True
                self.remove()
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise

        return compile

    def _enter(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        # A module that is called during backward is being recomputed by activation checkpointing. A dispatch mode,
        # `torch.jit.trace` or a `torch.func` transform would intercept the operations that make a sketch.
        if not private.is_in_backward() and not private.is_intercepted():
            self._log().enter(module, args, frame)

    def _leave(self, module: nn.Module, kwargs: dict[str, Any], result: object) -> None:
        if not private.is_in_backward() and not private.is_intercepted():
            self._log().leave(module, kwargs, result)
