"""What a record holds.

A record is a folder with one file for each thread of each process that trained. A file is `MAGIC`, the format's
version, and then frames: a `Header`, a `Step` for each update, and an `End` unless the run was cut off. Each frame is
MessagePack behind its length and checksums. Sketches are rows of little-endian float32.
"""

from __future__ import annotations

import struct
from typing import Literal

import msgspec

FORMAT_VERSION = 2
MAGIC = b"gradwatch record\n"
SUFFIX = ".gwrec"
WORD = struct.Struct("<I")
FRAME = struct.Struct("<III")
"""The body's length, the CRC-32 of that length, and the CRC-32 of the body."""

BUCKETS = 64
"""The numbers in the sketch of a weight, a gradient or a change."""
CALL_BUCKETS = 16
VALUE_WIDTH = 2 * CALL_BUCKETS + 1
"""A module's input or output has a sketch of its elements, a sketch of the sum of its rows, and its norm."""
DIGESTS = 2**16
"""How many values a tensor's digest can take: enough to tell two batches apart, and too few to single one out."""

Plain = bool | int | float | str | None
Precision = Literal["float32", "tf32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = ("float32", "tf32", "float16", "bfloat16")
"""From the finest to the coarsest."""
Ending = Literal["finished", "stopped", "crashed", "killed"]


class Line(msgspec.Struct, frozen=True, array_like=True):
    file: str
    line: int
    source: str


class TensorInfo(msgspec.Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: Literal["parameter", "buffer", "leaf"]
    is_shard: bool = False
    """Whether the ranks' sketches add up to that of the whole tensor."""


class ModuleInfo(msgspec.Struct, frozen=True, array_like=True):
    name: str
    kind: str
    attributes: tuple[tuple[str, Plain], ...]


class Value(msgspec.Struct, frozen=True, array_like=True):
    """A tensor that went into a module or came out."""

    row: int
    """In `Calls.sketches`."""
    shape: tuple[int, ...]
    kind: Literal["integer", "float", "graph"]
    """`graph` is a result that autograd tracks."""
    form: Literal["own", "summed", "hidden"] = "own"
    """A `summed` row is an equal share of all that passed this place in the step, and a `hidden` one is blank."""
    digests: tuple[int, int] | None = None
    """With and without the order of the rows. Only their sum over the step's calls has a meaning."""


class Call(msgspec.Struct, array_like=True):
    module: int
    line: int
    parent: int
    """The index of the call that made this one, or -1."""
    tracks: bool
    """Whether autograd was on for the outermost call."""
    began: int
    ended: int
    """These two put the entries and exits of one step in order."""
    inputs: list[Value]
    outputs: list[Value]


class Calls(msgspec.Struct, array_like=True):
    calls: list[Call]
    sketches: bytes


class Pass(msgspec.Struct, array_like=True):
    loss: float | None
    line: int
    precision: Precision
    has_kinks: bool
    """Whether the graph has an operation, such as ReLU, whose derivative can jump on a rounding error."""


class Group(msgspec.Struct, array_like=True):
    """An optimizer's parameter group, as it stepped."""

    optimizer: str
    line: int
    options: dict[str, Plain]
    rows: list[int]


class Header(msgspec.Struct, tag="header"):
    worker: str
    """Empty for the main thread of the first process or of a rank."""
    rank: int
    world_size: int
    script: str
    torch: str
    seed: int | None


class Step(msgspec.Struct, tag="step"):
    """An update, or one of the backward passes before the first update.

    The three `new_` lists extend the file's tables, to which `tensors` and each `line` and `module` refer.
    A row is a position in `tensors`.
    """

    is_update: bool
    new_tensors: list[TensorInfo]
    new_modules: list[ModuleInfo]
    new_lines: list[Line]
    tensors: list[int]
    weights: bytes
    grad_rows: list[int]
    grads: bytes
    updated_rows: list[int]
    changes: bytes
    are_changes_known: bool
    """False where the run ended before the tensors that replaced the updated ones were seen."""
    groups: list[Group]
    """An updated row that is in none of them was updated by hand."""
    passes: list[Pass]
    age: int | None
    """How many steps the optimizer's state had seen before, where it counts them."""
    calls: bytes
    """An encoded `Calls`, which is read only where the gradients differ."""
    notes: list[str]
    """What could not be recorded."""


class End(msgspec.Struct, tag="end"):
    ending: Ending
    error: str = ""
    """The exception's type, with its text only where a rule explains it."""
    line: Line | None = None


Frame = Header | Step | End
