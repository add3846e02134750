"""This module sorts functions by what the *line tracer* has to do when one is called.

That tracer (`lines.py`) is a `sys.settrace` function that notes which line makes each autograd node. While every tensor
operation is being recorded for a rule, it also guards *our mode*, the `TorchFunctionMode` that records them. It looks
each function up in `KNOWN`, and calls `classify` for one that is not there.
"""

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
    """It imports a module, which runs untraced unless our mode is on."""
    OVERRIDABLE = enum.auto()
    """It asks whether a torch function mode is on, so ours has to be off while it runs."""
    CHANGES_MODES = enum.auto()
    """It pushes or pops torch function modes, which ends our mode's recording."""
    OTHER_TRACER = enum.auto()
    """It belongs to TorchScript, FX, export or ONNX, which must not meet our mode either."""
    COMPILED = enum.auto()
    """It runs compiled code, which a trace function would make compile again."""


KNOWN = BoundedDict[int, tuple[Kind, CodeType]](50_000)
"""This caches the results of `classify` by `id`. Each entry holds its code, so that the `id` is not reused."""


def classify(code: CodeType) -> tuple[Kind, CodeType]:
    """Return the function's kind, with its code, and store that pair in `KNOWN`."""
    who = author(code.co_filename)
    kind = Kind.OTHER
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
    elif who in (Author.USER, Author.LIBRARY) and code.co_name != STAND_IN:  # our own imitation of a user's frame
        # On Python 3.10 each trace event refills the frame's `locals()`, which code that uses them would notice.
        kind = Kind.OTHER if sys.version_info < (3, 11) and has_shared_locals(code) else Kind.LINES
    KNOWN[id(code)] = kind, code
    return kind, code
