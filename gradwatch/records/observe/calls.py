"""This module sketches what goes into each module call and what comes out, through PyTorch's global forward hooks."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks

from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.graph import node_of
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.patching import Function, Patches, drop_own_frame, uncompiled
from gradwatch.records.format import LABELS, Plain
from gradwatch.records.observe.batches import Value
from gradwatch.records.observe.describe import attributes_of, coarsest
from gradwatch.records.observe.models import saved_buffers
from gradwatch.records.observe.products import Products
from gradwatch.records.observe.sketches import Sketch, fingerprint_of, sketch, sketch_value

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_T = TypeVar("_T")
MOST_CALLS = 20_000
_MOST_UNTRACKED = 1_000
"""At most this many calls without autograd are kept in one update. Beyond a teacher's or a target network's, those are
validation or a rollout."""
_MOST_TENSORS = 8
_MOST_ITEMS = 32
_DEEPEST = 3
"""Every way to export calls its `_export`, also through a name that was imported before the watch began."""

OnImport = Callable[[str, Callable[[], None]], Any]
"""It calls back once the module is imported, unless the `cancel` of its result is called first."""


@dataclass(eq=False, slots=True)
class ModuleCall:
    module: Callable[[], nn.Module | None]
    kind: str
    attributes: tuple[tuple[str, Plain], ...]
    site: Site
    parent: ModuleCall | None
    tracks: bool
    began: int
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    ended: int = 0
    keywords: list[str] = field(default_factory=list)


class CallLog:
    """This holds one thread's calls since its last backward pass."""

    def __init__(self, products: Products) -> None:
        self._products = products
        self._evaluation: Site | None = None
        """Where the outermost open call was made, if it may be part of an evaluation."""
        self._evaluated_in: set[torch.dtype] = set()
        self.calls: list[ModuleCall] = []
        self.dtypes: set[torch.dtype] = set()
        self.buffers: dict[tuple[int, str], Sketch | None] = {}
        """These are the buffers as the first tracked call of their model found them, since that call may change
        them."""
        self.has_run_out = False
        """This tells whether some tensor was left out for want of memory."""
        self._roots: set[int] = set()
        self._open: list[tuple[int, bool, ModuleCall | None]] = []
        self._untracked = 0
        self._clock = count(1)
        self._latest: dict[int, tuple[private.Ref, int, Value]] = {}

    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        _, tracks, parent = self._open[-1] if self._open else (0, torch.is_grad_enabled(), None)
        call = None
        if tracks and not self._open and id(module) not in self._roots:
            self._roots.add(id(module))
            for child in private.submodules(module):
                for name, buffer in saved_buffers(child):
                    self.buffers.setdefault((id(child), name), self._unless_out_of_memory(sketch, buffer))
        if not self._open:
            is_evaluation = not tracks or vars(module).get("training") is False
            self._evaluation, self._evaluated_in = site_of(frame) if is_evaluation else None, set()
        self._untracked += not tracks
        if len(self.calls) < MOST_CALLS and (tracks or self._untracked <= _MOST_UNTRACKED):
            about = weakref.ref(module), type(module).__name__, attributes_of(module), site_of(frame)
            call = ModuleCall(*about, parent, tracks, next(self._clock), self._values(args, tracks))
            self.calls.append(call)
        self._open.append((id(module), tracks, call))

    def leave(self, module: nn.Module, kwargs: dict[str, Any], result: object) -> None:
        """A call that raised never comes here, so it is dropped when its caller does."""
        if id(module) not in [entry[0] for entry in self._open]:
            return
        while (entry := self._open.pop())[0] != id(module):
            pass
        if call := entry[2]:
            for key in sorted(kwargs)[:_MOST_ITEMS]:
                values = self._values([kwargs[key]], call.tracks)[: _MOST_TENSORS - len(call.keywords)]
                call.inputs += values
                call.keywords += [key if key.isidentifier() else ""] * len(values)
            call.outputs, call.ended = self._values(result, call.tracks), next(self._clock)
        if self._evaluation is not None:
            tensors = list(islice(_tensors_in(result, _DEEPEST), _MOST_TENSORS))
            self._evaluated_in.update(tensor.dtype for tensor in tensors)
            if not self._open:
                precision = coarsest(self._evaluated_in, any(tensor.is_cuda for tensor in tensors))
                node = next((private.sequence_number(node) for node in map(node_of, tensors) if node is not None), None)
                outputs = call.outputs if call else self._values(result, False)
                self._products.add_call(module, self._evaluation, outputs, precision, node)
        if not self._open:
            self._latest = {}

    def add_labels(self, labels: Tensor, site: Site) -> None:
        if len(self.calls) < MOST_CALLS and (value := self._unless_out_of_memory(_value_of, labels)):
            began, ended = next(self._clock), next(self._clock)
            self.calls.append(ModuleCall(lambda: None, LABELS, (), site, None, True, began, [value], ended=ended))

    def _values(self, holder: object, tracks: bool) -> list[Value]:
        found = []
        for tensor in islice(_tensors_in(holder, _DEEPEST), _MOST_TENSORS):
            ref, version, value = self._latest.get(id(tensor), (None, 0, None))
            if (
                ref is None
                or ref.tensor() is not tensor
                or not private.NO_VERSION != version == private.version(tensor)
            ):
                if (value := self._unless_out_of_memory(_value_of, tensor)) is None:
                    continue
                self._latest[id(tensor)] = private.Ref(tensor), private.version(tensor), value
            if tracks:
                self.dtypes.add(tensor.dtype)
            found += [value] if value else []
        return found

    def _unless_out_of_memory(self, measure: Callable[[Tensor], _T], tensor: Tensor) -> _T | None:
        try:
            return measure(tensor)
        except (MemoryError, torch.OutOfMemoryError):
            self.has_run_out = True
            return None


def _value_of(tensor: Tensor) -> Value | None:
    if (made := sketch_value(tensor)) is None:
        return None
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    kind: Any = "integer" if is_whole else "float" if node_of(tensor) is None else "graph"
    return Value(made, tuple(tensor.shape), kind, None if kind == "graph" else fingerprint_of(tensor))


def _tensors_in(holder: Any, depth: int) -> Iterator[Tensor]:
    """It runs none of the program's code, so it asks no object for its class or its items."""
    kind = type(holder)
    if issubclass(kind, Tensor):
        yield holder
    elif depth and issubclass(kind, dict | tuple | list):
        base: Any = tuple if issubclass(kind, tuple) else list
        for item in list(islice(dict.values(holder) if issubclass(kind, dict) else base.__iter__(holder), _MOST_ITEMS)):
            yield from _tensors_in(item, depth - 1)


class CallHooks:
    """Global hooks change what `torch.compile` builds, and make it warn, so they come off once it is used.

    A strict export fails under any global hook, so they also come off while a model is exported.
    """

    def __init__(self, observer: Observer, log: Callable[[], CallLog], on_import: OnImport) -> None:
        self.has_met_compiler = False
        self._observer = observer
        self._log = log
        self._on_import = on_import
        self._patches, self._hooks = Patches(), Patches()
        self._is_on = False

    def install(self) -> None:
        self.has_met_compiler |= private.has_compiled()
        if self._is_on or self.has_met_compiler:
            return
        self._is_on = True
        self._add_hooks()
        self._patches.wrap(torch, "compile", self._wrap_compile)
        self._patches.on_undo(self._on_import(private.EXPORTER, self._patch_export).cancel)

    def _add_hooks(self) -> None:
        self._hooks.undo()
        enter, leave = self._observer.guard(self._enter), self._observer.guard(self._leave)

        @uncompiled
        def before(module: nn.Module, args: tuple[Any, ...]) -> None:
            if not is_compiling():
                enter(module, args, sys._getframe(1))

        @uncompiled
        def after(module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
            if not is_compiling() and len(rest) == 2:  # without the keywords, another thread has just removed it
                leave(module, *rest)

        self._hooks.on_undo(module_hooks.register_module_forward_pre_hook(before).remove)
        handle = module_hooks.register_module_forward_hook(after, with_kwargs=True)
        self._hooks.on_undo(lambda: private.remove_global_forward_hook(handle))

    def remove(self) -> None:
        self._is_on = False
        self._hooks.undo()
        self._patches.undo()

    def _patch_export(self) -> None:
        if hasattr(exporter := sys.modules.get(private.EXPORTER), "_export"):
            self._patches.wrap(exporter, "_export", self._wrap_export)

    def _wrap_export(self, original: Function) -> Function:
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
        if not private.is_in_backward() and not private.is_intercepted():  # the first is a checkpoint's second run
            self._log().enter(module, args, frame)

    def _leave(self, module: nn.Module, kwargs: dict[str, Any], result: object) -> None:
        if not private.is_in_backward() and not private.is_intercepted():
            self._log().leave(module, kwargs, result)
