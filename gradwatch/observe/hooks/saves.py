"""This module wraps the functions through which `torch.save` and safetensors write, and tells `observe/saves.py`."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from gradwatch.observe import private
from gradwatch.observe.hooks.calls import noticing
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.patching import Patches

_SAFETENSORS = "safetensors.torch"
_SAFETENSORS_INNER = ("_flatten", "_flatten_as_ptr")
"""Each version's `save` and `save_file` look one of these up, so it is heard whichever way those were imported."""


def _saving(frame: FrameType, content: object, *_: Any, **__: Any) -> None:
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.saves.saving, content, frame)


def install(patches: Patches) -> None:
    for point in private.WRITE_CHECKPOINT:
        patches.wrap(*point, noticing(_saving))
    follow_safetensors(patches)


def follow_safetensors(patches: Patches) -> None:
    """Wrap safetensors if the program has imported it by now."""
    module = sys.modules.get(_SAFETENSORS)
    for name in _SAFETENSORS_INNER:
        if (function := getattr(module, name, None)) and not hasattr(function, "__wrapped__"):
            patches.wrap(module, name, noticing(_saving))
