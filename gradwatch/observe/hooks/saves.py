"""This module wraps the functions through which `torch.save` and safetensors write.

Just before each save, it hands what is being saved to `observe/saves.py`. That serves the rule `unsaved-param`, which
reports trained parameters that no checkpoint holds, and `--record`.
"""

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
"""In each version of safetensors, `save` and `save_file` call one of these. Wrapping these catches a save even where
the program imported `save_file` by name before the wrapping."""


def _saving(frame: FrameType, content: object, *_: Any, **__: Any) -> None:
    """Tell each observer that the function running in `frame` is about to write `content`."""
    for observer in DISPATCHER.observers:
        DISPATCHER.call(observer, observer.saves.saving, content, frame)


def install(patches: Patches) -> None:
    """Wrap the inner functions with which `torch.save` writes its two formats, and those of safetensors."""
    for point in private.WRITE_CHECKPOINT:
        patches.wrap(*point, noticing(_saving))
    follow_safetensors(patches)


def follow_safetensors(patches: Patches) -> None:
    """Wrap safetensors if the program has imported it by now. `run/watcher.py` has it called again after a later
    import."""
    module = sys.modules.get(_SAFETENSORS)
    for name in _SAFETENSORS_INNER:
        if (function := getattr(module, name, None)) and not hasattr(function, "__wrapped__"):
            patches.wrap(module, name, noticing(_saving))
