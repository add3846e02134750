"""This module sorts functions by what the line tracer in `lines.py` has to do when one is called."""

from __future__ import annotations

import enum
import sys
from types import CodeType

from gradwatch.model.bounded import BoundedDict
from gradwatch.observe import private
from gradwatch.observe.naming.sites import TORCH_FOLDER, Author, author, has_shared_locals
from gradwatch.observe.patching import STAND_IN

_OTHER_TRACERS = tuple(TORCH_FOLDER + name for name in ("jit/_trace", "fx/_symbolic_trace", "export/", "onnx/"))


class Kind(enum.Enum):
    OTHER = enum.auto()
    """Nothing needs to be done for it."""
    LINES = enum.auto()
    """It is the user's or a library's, so its lines are followed."""
    MODULE_CALL = enum.auto()
    """It is the call of an `nn.Module`."""
    IMPORT = enum.auto()
    """It imports a module, which runs untraced."""
    OVERRIDABLE = enum.auto()
    """It asks whether a torch function mode is on, so ours has to be off while it runs."""
    CHANGES_MODES = enum.auto()
    """It pushes or pops torch function modes, so ours has to go for good."""
    OTHER_TRACER = enum.auto()
    """It belongs to TorchScript, FX, export or ONNX, which must not meet our mode either."""
    COMPILED = enum.auto()
    """It runs compiled code, which a trace function would make compile again."""


KNOWN = BoundedDict[int, tuple[Kind, CodeType]](50_000)
"""The kind of each code object is kept by its `id`. Each entry holds its code, so that no other gets the same."""


def classify(code: CodeType) -> tuple[Kind, CodeType]:
    who, kind = author(code.co_filename), Kind.OTHER
    if code is private.MODULE_CALL:
        kind = Kind.MODULE_CALL
    elif code.co_name == "_find_and_load":
        kind = Kind.IMPORT
    elif who is Author.TORCH and private.runs_compiled_code(code):
        kind = Kind.COMPILED
    elif who is Author.TORCH and code.co_name.startswith("is_") and code.co_filename.startswith(_OTHER_TRACERS):
        pass  # only a question, such as `torch.jit.is_tracing`
    elif code.co_filename.startswith(_OTHER_TRACERS):
        kind = Kind.OTHER_TRACER
    elif who is not Author.SYSTEM and private.changes_function_modes(code):
        kind = Kind.CHANGES_MODES
    elif who is not Author.SYSTEM and private.asks_for_torch_function(code):
        kind = Kind.OVERRIDABLE
    elif code.co_filename == "<string>" and code.co_name in ("<lambda>", "__init__", "__eq__"):
        pass  # generated for a named tuple or a dataclass
    elif who in (Author.USER, Author.LIBRARY) and code.co_name != STAND_IN:
        # On Python 3.10 each event refills the frame's `locals()`.
        kind = Kind.OTHER if sys.version_info < (3, 11) and has_shared_locals(code) else Kind.LINES
    KNOWN[id(code)] = kind, code
    return kind, code
