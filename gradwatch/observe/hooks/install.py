"""This module puts the observer's patches and hooks into PyTorch as the first watch starts, and takes them out after
the last. A *watch* is one use of gradwatch on a program, and several may run at once.

`run/watcher.py` calls `attach` and `detach`, also around a pause. `sys.gettrace` and `sys.settrace` are patched too, to
hide our line tracer from the program. `--record` and the experiments of `gradwatch check` install further hooks of
their own.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as step_hooks

from gradwatch.observe import private
from gradwatch.observe.hooks import calls, clips, engine, loaders, loads_and_modes, optimizer_hooks, saves
from gradwatch.observe.hooks.attributes import DataAttribute, GradAttribute
from gradwatch.observe.hooks.calls import noticing
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.hooks.fetches import QUIET_GRAD
from gradwatch.observe.naming import sites
from gradwatch.observe.observer import Observer
from gradwatch.observe.patching import Patches
from gradwatch.observe.tracing import lines

_lock = threading.RLock()
_patches = Patches()
_attached: set[Observer] = set()


class _WeakrefModule:
    """This stands in for `weakref` in `torch.utils.swap_tensors`, which refuses weakly referenced tensors, though our
    references do no harm."""

    def __getattr__(self, name: str) -> Any:
        return getattr(weakref, name)

    @staticmethod
    def getweakrefs(target: object) -> list[Any]:
        return [ref for ref in weakref.getweakrefs(target) if not isinstance(ref, private.Ref)]


def _install(patches: Patches) -> None:
    patches.wrap(*private.RUN_BACKWARD, engine.wrap_engine)
    descriptor = GradAttribute()
    QUIET_GRAD.manage(descriptor)
    patches.set(Tensor, "grad", descriptor)
    patches.set(*private.GRAD_ALIAS, GradAttribute())
    patches.set(Tensor, "data", DataAttribute())
    patches.wrap(torch.optim.Optimizer, "zero_grad", calls.wrap_zero_grad)
    patches.wrap(nn.Module, "zero_grad", calls.wrap_zero_grad)
    patches.wrap(*private.OPTIMIZER_SET_UP, noticing(calls.optimizer_set_up))
    patches.wrap(*private.CLIP_BY_NORM, clips.wrap_clip_by_norm)
    patches.wrap(nn.utils, "clip_grads_with_norm_", clips.wrap_clip_by_norm)
    patches.wrap(*private.CLIP_GROUPING, clips.wrap_grouping)
    patches.wrap(*private.DDP_POST_FORWARD, noticing(calls.replica_ran))
    patches.wrap(torch.amp.GradScaler, "scale", noticing(calls.scaled, is_after=True))
    patches.wrap(torch.amp.GradScaler, "unscale_", noticing(calls.unscaling))
    patches.wrap(torch.amp.GradScaler, "step", noticing(calls.unscaling))
    patches.wrap(Tensor, "register_hook", noticing(calls.hooking))
    loads_and_modes.install(patches)
    loaders.install(patches)
    saves.install(patches)
    patches.set(torch.utils, "weakref", _WeakrefModule())
    lines.Tracer.on_failure = DISPATCHER.fail
    if lines.CAN_TRACE:
        patches.set(sys, "gettrace", lines.gettrace)
        patches.set(sys, "settrace", lines.settrace)
    for handle in (
        step_hooks.register_optimizer_step_pre_hook(optimizer_hooks.before_step),
        step_hooks.register_optimizer_step_post_hook(optimizer_hooks.after_step),
        module_hooks.register_module_parameter_registration_hook(calls.registering),
        module_hooks.register_module_module_registration_hook(calls.registering),
    ):
        patches.on_undo(handle.remove)


def attach(observer: Observer) -> None:
    with _lock:
        if not _attached:
            sites.forget()  # the program's files may have changed since the last watch
            _install(_patches)
        _attached.add(observer)
        DISPATCHER.add(observer)


def follow_safetensors() -> None:
    """Wrap safetensors, which the program has imported after the watch began."""
    with _lock:
        if _attached:
            saves.follow_safetensors(_patches)


def detach(observer: Observer) -> None:
    with _lock:
        DISPATCHER.remove(observer)
        _attached.discard(observer)
        if not _attached:
            _patches.undo()


if hasattr(os, "register_at_fork"):  # a child removes the patches, so no other thread may be changing them
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
