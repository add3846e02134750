"""Every patch and hook that gradwatch puts into PyTorch. They are there only while some watch runs.

Dynamo inlines some of them into compiled code, so those begin by asking `is_compiling`, and then do nothing.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from gradwatch.observe import private, values
from gradwatch.observe.context import Escape
from gradwatch.observe.hub import Hub
from gradwatch.observe.observer import Observer
from gradwatch.observe.passes import Call, Running
from gradwatch.observe.patching import Patches, drop_own_frame, stand_in, uncompiled, unseen
from gradwatch.observe.sites import variables
from gradwatch.observe.stamps import STAMPER

Function = Callable[..., Any]
_CALL_DEPTH = 8


class _GradAttribute:
    """Stands in for `Tensor.grad` while an observer is awake."""

    @uncompiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return private.GRAD  # tensor subclasses dispatch on the identity of `Tensor.grad.__get__`
        frame = sys._getframe(1)
        is_plain_leaf = type(tensor) is nn.Parameter or (type(tensor) is Tensor and tensor.is_leaf)
        grad = private.get_grad(tensor) if is_plain_leaf else stand_in(frame)(private.get_grad, (tensor,), {})
        _fetched(tensor, grad is None, frame)
        return grad

    @uncompiled
    def __set__(self, tensor: Tensor, grad: Tensor | None) -> None:
        setting = _before_set(tensor)
        try:
            private.GRAD.__set__(tensor, grad)
        except BaseException as error:
            drop_own_frame(error)
            raise
        _after_set(setting, tensor, sys._getframe(1))

    @uncompiled
    def __delete__(self, tensor: Tensor) -> None:
        setting = _before_set(tensor)
        private.GRAD.__delete__(tensor)
        _after_set(setting, tensor, sys._getframe(1))


@unseen
def _fetched(tensor: Tensor, is_none: bool, frame: FrameType) -> None:
    for observer in HUB.awake:
        if not observer.steps.is_running() and not values.is_capturing():
            HUB.call(observer, observer.fetched, tensor, is_none, frame)


@unseen
def _before_set(tensor: Tensor) -> list[tuple[Observer, Any]]:
    awake = (observer for observer in HUB.awake if not observer.steps.is_running() and not values.is_capturing())
    setting = [(observer, tracked) for observer in awake if (tracked := observer.registry.find(tensor))]
    for observer, tracked in setting:
        HUB.call(observer, observer.gradients.catch_up, tracked, tensor)
    return setting


@unseen
def _after_set(setting: list[tuple[Observer, Any]], tensor: Tensor, frame: FrameType) -> None:
    for observer, tracked in setting:
        HUB.call(observer, observer.gradients.assigned, tracked, tensor, frame)


@unseen
def _is_usual(observer: Observer, frame: FrameType | None, subject: Any, is_backward: bool) -> bool:
    """The whole cost of a settled loop. A call is known by where each of the nearest frames stands."""
    key = []
    for _ in range(_CALL_DEPTH):
        if frame is None:
            break
        key.append(frame.f_lasti)
        frame = frame.f_back
    try:
        return observer.follows(key, subject, is_backward)
    except Escape as escape:
        raise escape.error from None
    except Exception as error:
        HUB.give_up(observer, error)
        return True


def _call(outputs: Any, args: tuple[Any, ...], is_compiled: bool, frame: FrameType) -> Call:
    _, retains, creates, inputs = (*args, None, None, None, None)[:4]
    return Call(outputs, inputs or (), bool(retains or creates), frame, is_compiled)


@unseen
def _before_backward(
    outputs: Any, args: tuple[Any, ...], accumulates: bool, is_compiled: bool, frame: FrameType
) -> list[tuple[Observer, Running, Call]]:
    started = []
    is_nested = private.is_in_backward()
    if is_nested or not accumulates or values.is_capturing():
        for observer in () if values.is_capturing() or private.is_in_transform() else HUB.awake:
            action = observer.nested_backward if accumulates else observer.passes.differentiated
            HUB.call(observer, action, _call(outputs, args, is_compiled, frame))
        return []
    for observer in HUB.observers:
        if not _is_usual(observer, frame.f_back, outputs, True):
            call = _call(outputs, args, is_compiled, frame)
            if running := HUB.call(observer, observer.before_backward, call):
                started.append((observer, running, call))
                continue
        if outputs and type(loss := outputs[0]) is Tensor and not loss.ndim:
            observer.last_loss = loss.data
    return started


@unseen
def _after_backward(started: list[tuple[Observer, Running, Call]], has_failed: bool) -> None:
    STAMPER.next_generation(is_kept_on_purpose=started[0][2].keeps_graph)
    for observer, running, call in started:
        HUB.call(observer, observer.after_backward, running, call, has_failed)


def _run_backward(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates, is_compiled = kwargs.get("accumulate_grad", False), private.in_compiled_region() is not None
        started = _before_backward(outputs, args, accumulates, is_compiled, sys._getframe(1))
        if is_paused := STAMPER.is_on:
            STAMPER.pause()
        try:
            result = original(outputs, *args, **kwargs)
        except BaseException as error:
            for observer in HUB.observers if isinstance(error, RuntimeError) and not private.is_in_backward() else ():
                HUB.call(observer, observer.backward_failed, error, outputs, sys._getframe(1))
            if started:
                _after_backward(started, has_failed=True)
            drop_own_frame(error)
            raise
        finally:
            if is_paused:
                STAMPER.resume()
        if started:
            _after_backward(started, has_failed=False)
        return result

    return run_backward


class _Closure:
    """A step's closure, which tells the observers when it runs."""

    def __init__(self, closure: Function) -> None:
        self.__wrapped__ = closure

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for observer in HUB.awake:
            HUB.call(observer, observer.before_closure, sys._getframe(1))
        try:
            result = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        for observer in HUB.awake:
            HUB.call(observer, observer.after_closure, sys._getframe(1))
        return result


@functools.lru_cache(maxsize=256)
def _takes_closure_first(kind: type[torch.optim.Optimizer]) -> bool:
    return list(inspect.signature(kind.step).parameters)[1:2] == ["closure"]


def _closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and callable(args[1]) and _takes_closure_first(type(args[0])):
        return args[1]
    return kwargs.get("closure")


@uncompiled
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    return None if is_compiling() else _step_begins(optimizer, args, kwargs, sys._getframe(1))


@unseen
def _step_begins(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any, frame: FrameType) -> Any:
    if values.is_capturing():
        return None
    closure = _closure_of(args, kwargs)
    for observer in HUB.observers if closure is None else HUB.awake:
        if closure is not None or not _is_usual(observer, frame.f_back, optimizer, False):
            HUB.call(observer, observer.before_step, optimizer, frame, closure is not None)
    if closure is None or not HUB.awake or type(closure) is _Closure:
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _Closure(closure)}
    return (args[0], _Closure(closure), *args[2:]), kwargs


@uncompiled
def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not is_compiling() and (HUB.awake or kwargs or len(args) > 1):
        _step_ends(optimizer, _closure_of(args, kwargs) is not None, sys._getframe(1))


@unseen
def _step_ends(optimizer: torch.optim.Optimizer, has_closure: bool, frame: FrameType) -> None:
    for observer in () if values.is_capturing() else HUB.observers if has_closure else HUB.awake:
        if not has_closure or not _is_usual(observer, frame.f_back, optimizer, False):
            HUB.call(observer, observer.after_step, optimizer, frame, has_closure)


def _noticing(notice: Callable[..., None], is_after: bool = False) -> Callable[[Function], Function]:
    """A wrapper that shows `notice` the caller's frame and the arguments, or with `is_after` the result as well."""
    unseen(notice)

    def make(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            if not is_after:
                notice(sys._getframe(1), *args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise
            if is_after:
                notice(result, *args, **kwargs)
            return result

        return wrapper

    return make


def _optimizer_made(frame: FrameType, optimizer: torch.optim.Optimizer) -> None:
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_back.f_code.co_name == "__init__":
        with variables(frame.f_back) as found:
            if found.get("self") is not optimizer:
                break
        frame = frame.f_back  # past the constructors of a subclass, to the line that calls it
    for observer in HUB.observers:
        HUB.call(observer, observer.optimizer_made, optimizer, frame.f_back or frame)


def _clipping_by_norm(frame: FrameType, parameters: Any, max_norm: Any, total_norm: Any, *_: Any, **__: Any) -> None:
    if HUB.awake and isinstance(parameters, list | tuple | Tensor):
        _clipping(frame, parameters, max_norm, total_norm)


def _grouping(frame: FrameType, *_: Any, **__: Any) -> None:
    if HUB.awake and frame.f_code.co_name == "clip_grad_value_":
        with variables(frame) as found:
            _clipping(frame, found["grads"], found["clip_value"], None)


def _clipping(frame: FrameType, parameters: Any, limit: float, norm: Tensor | None) -> None:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    for observer in () if values.is_capturing() else HUB.awake:
        if not observer.steps.is_running():
            HUB.call(observer, observer.gradients.clipping, listed, limit, norm, frame)


def _scaled(result: Any, scaler: torch.amp.GradScaler, *_: Any, **__: Any) -> None:
    for observer in HUB.observers if scaler.is_enabled() else ():
        HUB.call(observer, observer.gradients.scaled, scaler, result)


def _unscaling(_: object, scaler: torch.amp.GradScaler, optimizer: Any = None, *__: Any, **___: Any) -> None:
    for observer in HUB.awake if scaler.is_enabled() and not values.is_capturing() else ():
        HUB.call(observer, observer.gradients.unscaled, optimizer)


def _hooking(*_: Any, **__: Any) -> None:
    for observer in HUB.awake:
        observer.passes.is_hooked = True


def _replica_ran(_: FrameType, ddp: nn.parallel.DistributedDataParallel, *__: Any, **___: Any) -> None:
    for observer in HUB.observers:
        HUB.call(observer, observer.replicas.forward, ddp)


@uncompiled
def _registering(module: nn.Module, name: str, new: Any) -> None:
    if not is_compiling():
        parameters, children, _ = private.members(module)
        for observer in HUB.observers:
            HUB.call(observer, observer.registering, parameters.get(name, children.get(name)), new, sys._getframe(1))


class _WeakrefModule:
    """What `torch.utils.swap_tensors` sees of `weakref`: it refuses tensors with weak references, but ours do no harm."""

    def __getattr__(self, name: str) -> Any:
        return getattr(weakref, name)

    @staticmethod
    def getweakrefs(target: object) -> list[Any]:
        return [ref for ref in weakref.getweakrefs(target) if not isinstance(ref, private.Ref)]


class _Installation:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._always: Patches | None = None
        self._while_awake: Patches | None = None

    def attend(self, is_awake: bool) -> None:
        with self.lock:
            if is_awake and self._while_awake is None:
                self._while_awake = Patches()
                for name in private.GRAD_ATTRIBUTES:
                    self._while_awake.set(Tensor, name, _GradAttribute())
            elif not is_awake and self._while_awake:
                self._while_awake.undo()
                self._while_awake = None
            if not HUB.observers and self._always:
                self._always.undo()
                self._always = None

    def install(self) -> None:
        if self._always:
            return
        patches = self._always = Patches()
        STAMPER.install(patches)
        patches.wrap(*private.RUN_BACKWARD, _run_backward)
        patches.wrap(*private.OPTIMIZER_SET_UP, _noticing(_optimizer_made))
        patches.wrap(*private.CLIP_BY_NORM, _noticing(_clipping_by_norm))
        patches.wrap(*private.CLIP_GROUPING, _noticing(_grouping))
        patches.wrap(*private.DDP_POST_FORWARD, _noticing(_replica_ran))
        patches.wrap(torch.amp.GradScaler, "scale", _noticing(_scaled, is_after=True))
        patches.wrap(torch.amp.GradScaler, "unscale_", _noticing(_unscaling, is_after=True))
        patches.wrap(torch.amp.GradScaler, "step", _noticing(_unscaling))
        patches.wrap(Tensor, "register_hook", _noticing(_hooking))
        patches.set(torch.utils, "weakref", _WeakrefModule())
        for handle in (
            optimizer_hooks.register_optimizer_step_pre_hook(_before_step),
            optimizer_hooks.register_optimizer_step_post_hook(_after_step),
            module_hooks.register_module_parameter_registration_hook(_registering),
            module_hooks.register_module_module_registration_hook(_registering),
        ):
            patches.on_undo(handle.remove)


_INSTALLATION = _Installation()
HUB = Hub(_INSTALLATION.attend)


def attach(observer: Observer) -> None:
    with _INSTALLATION.lock:
        _INSTALLATION.install()
        HUB.add(observer)


def detach(observer: Observer) -> None:
    with _INSTALLATION.lock:
        HUB.remove(observer)
