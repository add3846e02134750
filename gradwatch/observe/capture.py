"""This module implements `--capture`: it saves a step that had a spike or a NaN, so that it can be replayed.

The file has the step's batches from a `DataLoader`, the weights and optimizer state from before its update, and torch's
random state from before its forward pass. It has no scheduler or `GradScaler`, nor Python's or NumPy's random state.

`run/flight_recorder.py` calls `request` once it has seen the spike. The file is written after that backward pass, and
again before the update if more passes have been accumulated since.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradwatch.model.bounded import BoundedDict
from gradwatch.observe import containers, private, reading
from gradwatch.observe.loaders import Batch
from gradwatch.observe.probes.probe import Probe, StepRound
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_DEEPEST = 8
_MOST_PASSES = 1024
_MOST_BATCHES = 128
_SCALARS = (bool, int, float, str, bytes, type(None))
_NUMERIC_KINDS = "biufc"


class _Request(NamedTuple):
    path: str
    step: int
    on_failure: Callable[[OSError], None]


class Capture(Probe):
    """The observer calls this probe around every backward pass and step. It keeps a copy of the step's batches until
    the update is made."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.kept_active_from = 0  # on every pass, sampled or not
        self._data = BoundedDict[Batch, object](_MOST_BATCHES)
        self._random_now = _random_state()
        """This is the random state as of the latest fetch, pass or step, and so before the next forward pass."""
        self._passes: dict[int, dict[str, Tensor]] = {}
        """These are the passes since the last update, each with the random state from before its forward pass."""
        self._wanted: _Request | None = None
        """This is the file that was asked for. It is forgotten when the next step begins."""
        self._saved_after = 0
        """This is the number of the pass after which that file was last written, or 0 if it has not been."""
        observer.loaders.listeners.append(self._fetched)

    def _fetched(self, batch: Batch, data: object, iterator: object) -> None:
        self._data[batch] = plain(data, Tensor.clone)
        self._random_now = _random_state()

    def request(self, path: str, step: int, on_failure: Callable[[OSError], None]) -> None:
        """Save the step that is under way, as soon as that is safe and before its update."""
        self._wanted = _Request(path, step, on_failure)
        self._saved_after = 0

    def before_backward(self, running: RunningPass) -> None:
        observer = self.observer
        is_new_step = observer.updated_after in self._passes or observer.leaf_events.cleared_at >= running.number - 1
        if is_new_step:
            self._passes = {}
            self._wanted = None
        if len(self._passes) < _MOST_PASSES:
            self._passes[running.number] = self._random_now
        oldest = min((batch.fetched_after for batch in observer.loaders.used_by(list(self._passes))), default=0)
        for batch in [batch for batch in self._data if batch.fetched_after < oldest]:
            del self._data[batch]

    def after_backward(self, running: RunningPass) -> None:
        if self._wanted and not self._saved_after:  # an optimizer's step may never come
            self.save(running.call.frame)
        self._random_now = _random_state()

    def after_step(self, step: StepRound) -> None:
        self._random_now = _random_state()

    def save(self, frame: FrameType) -> None:
        """Write the file that was asked for, unless it holds all of the step's passes already."""
        if self._wanted is None or self._saved_after == self.observer.pass_count:
            return
        path, step, on_failure = self._wanted
        self._saved_after = self.observer.pass_count
        content = self._content(step, frame)
        partial_path = f"{path}.partial"
        try:
            with open(partial_path, "wb") as file, self.observer.saves.ignoring():
                torch.save(plain(content, reading.on_host), file)
            os.replace(partial_path, path)
        except (OSError, RuntimeError) as error:  # torch's writer turns a full disk into the latter
            self._wanted = None
            with suppress(OSError):
                os.remove(partial_path)
            on_failure(error if isinstance(error, OSError) else OSError(0, "the disk is full or failing"))

    def _content(self, step: int, frame: FrameType) -> dict[str, object]:
        """Return what to save. The models and optimizers are those that the variables on the stack lead to."""
        observer = self.observer
        survey = observer.names.survey(frame)
        roots = (survey.module_names[key] for key in survey.modules if key in survey.module_names)
        optimizers = [(observer.optimizers.unwrapped(outer), name) for outer, name in survey.optimizers.values()]
        batches = observer.loaders.used_by(list(self._passes))
        others = [batch for batch in observer.loaders.possibly_used_by(list(self._passes)) if batch not in batches]
        first_random_state = next(iter(self._passes.values()), self._random_now)
        return {
            "step": step,
            "batches": [self._data[batch] for batch in batches if batch in self._data],
            "other_batches": [self._data[batch] for batch in others if batch in self._data],
            "models": {name: state for module, name in roots if (state := _state_of(module))},
            "optimizers": {
                name or type(optimizer).__name__: plain(torch.optim.Optimizer.state_dict(optimizer))
                for optimizer, name in optimizers
            },
            **first_random_state,
        }


def plain(value: Any, convert: Callable[[Tensor], Tensor] = Tensor.detach, depth: int = 0) -> object:
    """Rebuild a value from what `torch.load(weights_only=True)` accepts, passing each tensor through `convert`.

    An array becomes a tensor, and an object a dict of its attributes. What cannot be rebuilt becomes `None`.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return plain(torch.from_numpy(np.array(value)), convert) if value.dtype.kind in _NUMERIC_KINDS else None
    if isinstance(value, Tensor):
        local = value if value.is_sparse else private.local_values(value)
        return convert(Tensor.detach(local).as_subclass(Tensor)) if private.is_plain(local) else None
    if depth >= _DEEPEST or (items := containers.items_of(value)) is None:
        return None
    members = {key: plain(member, convert, depth + 1) for key, member in items if type(key) in _SCALARS}
    return list(members.values()) if isinstance(value, list | tuple) else members


def _state_of(root: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and persistent buffers as `state_dict` does, but run none of its hooks: a sharded
    model's would wait for the other ranks."""
    state = {}
    for prefix, module in nn.Module.named_modules(root, remove_duplicate=False):
        parameters, _, buffers = private.members(module)
        for name, tensor in (*parameters.items(), *buffers.items()):
            if tensor is not None and name not in private.unsaved_buffers(module):
                state[f"{prefix}.{name}" if prefix else name] = tensor
    return state


def _random_state() -> dict[str, Tensor]:
    state = {"rng": torch.get_rng_state()}
    for api in (torch.cuda, torch.xpu):
        if api.is_initialized():
            state["device_rng"] = api.get_rng_state()
    return state
