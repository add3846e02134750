"""Puts every patch and hook into PyTorch, for as long as some watch runs, and holds the smaller ones.

Dynamo inlines some of them into compiled code, so those begin by asking `is_compiling`, and then do nothing.
"""

from __future__ import annotations

import os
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

from gradwatch.observe import engine_hook, private, step_hooks, values
from gradwatch.observe.grad_attribute import GradAttribute
from gradwatch.observe.hub import HUB
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import Function, Patches, drop_own_frame, uncompiled, unseen
from gradwatch.observe.sites import variables
from gradwatch.observe.stamps import STAMPER


def _noticing(notice: Callable[..., None], is_after: bool = False) -> Callable[[Function], Function]:
    """A wrapper that shows `notice` the caller's frame and the arguments, or with `is_after` the result as well."""
    notice = unseen(notice)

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
    """What `torch.utils.swap_tensors` sees of `weakref`: it refuses weakly referenced tensors, but ours do no harm."""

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
                    self._while_awake.set(Tensor, name, GradAttribute())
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
        patches.wrap(*private.RUN_BACKWARD, engine_hook.wrap_engine)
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
            optimizer_hooks.register_optimizer_step_pre_hook(step_hooks.before_step),
            optimizer_hooks.register_optimizer_step_post_hook(step_hooks.after_step),
            module_hooks.register_module_parameter_registration_hook(_registering),
            module_hooks.register_module_module_registration_hook(_registering),
        ):
            patches.on_undo(handle.remove)


_INSTALLATION = _Installation()
HUB.on_attention = _INSTALLATION.attend
if hasattr(os, "register_at_fork"):  # a child removes the patches, so no other thread may be changing them
    for lock in (STAMPER.lock, _INSTALLATION.lock):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def attach(observer: Observer) -> None:
    with _INSTALLATION.lock:
        _INSTALLATION.install()
        HUB.add(observer)


def detach(observer: Observer) -> None:
    with _INSTALLATION.lock:
        HUB.remove(observer)
