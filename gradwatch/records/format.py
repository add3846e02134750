"""This module defines the file format of a record, which `gradwatch run --record` writes and `compare` reads.

A record is a folder with one file for each thread of each process that trained. A file is `MAGIC`, the format's
version, and then frames: a `Header`, a `Step` for each update and for each backward pass before the first, and an `End`
unless the run was cut off. Each frame is MessagePack behind its length and checksums. Sketches are rows of
little-endian float32.

A record holds no tensors, but a *sketch* of each: its elements, multiplied by fixed random signs and summed into 64
numbers, or 16 for a module's input or output. The distance between two sketches estimates that between their tensors. A
record also holds names, the source lines of calls, passes, steps and saves, optimizer options and the modules' plain
attributes. It holds no pickle. Of what may be private, it keeps only the following, where a *digest* is a short hash:

- Of a string in an attribute or an option, and of a saved file's name: a digest. Only a constructor argument of a
  `torch.nn` class, such as `padding_mode`, is kept as it is.
- Of an exception: its type, file and line number, and its text only where it is PyTorch's own and a rule explains it.
- Of micro-batches of fewer than 128 elements: two digests of 16 bits, and one sketch of their sum over the update
  unless that is still so small. Padding and repeated rows do not count as elements. This holds for labels, and for
  every input or output of a module that autograd did not compute.
- Of an evaluation: the norm of the model's outputs, and from 128 elements on a sketch of the sum of their rows.
- Of a leaf of fewer than 256 elements that is never updated: the sketch of its gradient, and nothing of its values.
- Of a save: the sketches of the tensors that have a weight's shape. A small one must also have a weight's name, or
  be a parameter or a trained leaf itself.

A digest lets somebody test a guess, so it protects a token and not a short password. The sketches of weights, gradients
and the outputs that autograd computed are always kept, and one of no more elements than numbers can be read back.

Format 1 kept strings, the exception's text and small batches as they were, and has none of the fields with defaults.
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
"""Each frame begins with the length of its body, the CRC-32 of that length, and the CRC-32 of the body."""

BUCKETS = 64
"""The sketch of a weight, a gradient or a change has this many numbers."""
SKETCH_BYTES = 4 * BUCKETS
CALL_BUCKETS = 16
"""Each of the two sketches of a module's input or output has this many."""
VALUE_WIDTH = 2 * CALL_BUCKETS + 1
"""A module's input or output has a sketch of its elements, a sketch of the sum of its rows, and its norm."""
DIGESTS = 2**16
"""A tensor's digest takes this many values: enough to tell two batches apart, and too few to single one out."""

LABELS = "<labels>"
"""This is the name and kind of a call that stands for a loss function, and has its target as the only input."""

Plain = bool | int | float | str | None
Precision = Literal["float32", "tf32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = ("float32", "tf32", "float16", "bfloat16")
"""These run from the finest to the coarsest."""
Ending = Literal["finished", "stopped", "crashed", "killed"]
"""A run is `stopped` if gradwatch ended it early, as with `--steps`."""
TensorKind = Literal["parameter", "buffer", "leaf"]
ValueKind = Literal["integer", "float", "graph"]


class Line(msgspec.Struct, frozen=True, array_like=True):
    """A line of the program is stored with its text, so that a comparison needs no source files."""

    file: str
    """This is empty if the line is unknown."""
    line: int
    source: str


class TensorInfo(msgspec.Struct, frozen=True, array_like=True):
    """A tensor is described once, in the file's table. Steps refer to it by its index there."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: TensorKind
    """A `leaf` is a tensor that gets a gradient but is no parameter, such as an input."""
    is_shard: bool = False
    """This tells whether the ranks' sketches add up to that of the whole tensor."""


class ModuleInfo(msgspec.Struct, frozen=True, array_like=True):
    """A module is described by its name, its class and its plain attributes, such as `p` of a `Dropout`."""

    name: str
    kind: str
    attributes: tuple[tuple[str, Plain], ...]


class Value(msgspec.Struct, frozen=True, array_like=True):
    """This is a tensor that went into a module or came out."""

    row: int
    """This is its row in `Calls.sketches`."""
    shape: tuple[int, ...]
    kind: ValueKind
    """A `graph` value is a float tensor that autograd computed. The other two kinds have no `grad_fn`."""
    form: Literal["own", "summed", "hidden"] = "own"
    """An `own` sketch is this tensor's. A small batch is concealed: its sketch is `summed`, which is the mean over the
    step's calls of this module for the same input or output, or it is `hidden`, which is all zeros.
    """
    digests: tuple[int, int] | None = None
    """These are its digests with and without the order of the rows. Only their sum over the step's calls has a
    meaning. A large tensor, or one that autograd computed, has none."""


class Call(msgspec.Struct, array_like=True):
    """One call of a module is stored with its inputs and outputs. `module` and `line` index the file's tables."""

    module: int
    line: int
    parent: int
    """This is the index of the call that made this one, or -1."""
    grad_enabled: bool
    """This tells whether autograd was on for the outermost call."""
    began: int
    ended: int
    """These two number the entries and exits of the calls in order, from 1 again after each backward pass."""
    inputs: list[Value]
    outputs: list[Value]
    keywords: list[str] = []
    """This holds the names of the last inputs, which were given by keyword."""


class Calls(msgspec.Struct, array_like=True):
    """These are the module calls of one step.

    `sketches` has a row of `VALUE_WIDTH` numbers for each distinct tensor.
    """

    calls: list[Call]
    sketches: bytes


class Term(msgspec.Struct, array_like=True):
    """This is one of the scalars that a loss is a weighted sum of."""

    operation: str
    line: int
    norm: float | None
    """This is the norm of the gradient that it sends into the model. It is not measured for a loss of one term."""


class Pass(msgspec.Struct, array_like=True):
    """One backward pass is stored with its loss, its line, and the coarsest type that its graph computed in."""

    loss: float | None
    """This is without a `GradScaler`'s factor. It is `None` where no scalar could be read."""
    line: int
    precision: Precision
    has_kinks: bool
    """This tells whether the graph has an operation, such as ReLU, whose derivative can jump on a rounding error."""
    terms: list[Term] = []


class Total(msgspec.Struct, array_like=True):
    """One output of a model is added up over all the calls of an evaluation. `width` is the size of its last axis."""

    elements: int
    width: int
    sample: tuple[int, ...] | None
    """This holds the shape without its first axis, or `None` where that changed from call to call."""
    is_integer: bool
    norm: float | None
    """This is `None` for a small output of integers, which its norm could give away."""
    sketch: bytes
    """This is the sketch of the sum of its rows. It is empty where they have few elements."""


class Evaluation(msgspec.Struct, array_like=True):
    """An evaluation is all calls of one model from one line, between two updates, that ran without autograd or in eval
    mode, and led to no backward pass."""

    module: str
    kind: str
    line: Line
    is_training: bool
    precision: Precision
    outputs: list[Total]


class Saved(msgspec.Struct, array_like=True):
    """One weight in a saved file is stored as a sketch."""

    name: str
    """This is empty where its key is not the name of any model's tensor."""
    shape: tuple[int, ...]
    dtype: str
    sketch: bytes


class Save(msgspec.Struct, array_like=True):
    """One call of `torch.save` or of safetensors is stored with the weights that it wrote."""

    file: str
    """This is the digest of its name."""
    line: Line
    tensors: list[Saved]


class EvaluationsAndSaves(msgspec.Struct, array_like=True):
    """These are the evaluations that a run made, and the files that it saved, between two updates."""

    evaluations: list[Evaluation] = []
    saves: list[Save] = []


class Group(msgspec.Struct, array_like=True):
    """This is an optimizer's parameter group at the time of a step. `optimizer` is the name of the class."""

    optimizer: str
    line: int
    options: dict[str, Plain]
    rows: list[int]
    """These are its tensors, as positions in `Step.tensors`."""


class Header(msgspec.Struct, tag="header"):
    """Each file begins with this frame, which says whose file it is."""

    worker: str
    """This names the child process or thread that trained. It is empty for the main thread of a rank."""
    rank: int
    world_size: int
    script: str
    torch: str
    seed: int | None
    """This is the seed that `--seed` gave."""
    torch_seed: int | None = None
    """This is the seed of torch's generator as training began, if anyone had seeded it."""


class Step(msgspec.Struct, tag="step"):
    """This frame holds one update, or one of the backward passes before the first update.

    A file has three tables, of tensors, modules and source lines, and the `new_` lists extend them. `tensors` and each
    `line` and `module` are indices into those. A *row* is a position in `tensors`. `weights` has a sketch for every
    row, `grads` for each of `grad_rows`, and `changes` for each of `updated_rows`.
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
    """This is false for the last update of a run that writes `w = w - lr * w.grad`, as no pass shows the new `w`."""
    groups: list[Group]
    """An updated row that is in none of them was updated by hand."""
    passes: list[Pass]
    age: int | None
    """This is the `step` count in the optimizer's state before the update, where it keeps one."""
    calls: bytes
    """This is an encoded `Calls`, which is read only where the gradients or the losses differ, or some tensors have no
    counterpart in the other run."""
    notes: list[str]
    """Each of these sentences tells of something that could not be recorded."""
    evaluations_and_saves: EvaluationsAndSaves = msgspec.field(default_factory=EvaluationsAndSaves, name="products")
    """These are the evaluations and saves since the update before. In the file, their key is `products`."""


class End(msgspec.Struct, tag="end"):
    """This frame closes a file. Its ending is `killed` after Ctrl-C or SIGTERM, and a file without it is read as killed
    too."""

    ending: Ending
    error: str = ""
    """This is the exception's type, with its text only where a rule explains it."""
    line: Line | None = None
    evaluations_and_saves: EvaluationsAndSaves = msgspec.field(default_factory=EvaluationsAndSaves, name="products")
    """These are the evaluations and saves after the last update."""


Frame = Header | Step | End
