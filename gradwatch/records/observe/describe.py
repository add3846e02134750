"""This module reads what `gradwatch run --record` stores beside the tensors, for `gradwatch compare` to use.

A module's attributes and an optimizer's options and step count can explain why two runs differ. Only *plain* values are
kept: numbers, booleans, strings and `None`. Strings may be secrets, so nearly all are stored as short hashes
(*digests*). A backward pass's precision, and whether it has a derivative that jumps, tell how much rounding to allow
for. Its loss scale is read so that the loss can be stored without it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.observe import private, reading
from gradwatch.observe.graph import Graph, operation_of
from gradwatch.records.format import Plain, Precision
from gradwatch.records.secrets import digest
from gradwatch.records.writer import storable

_LONGEST_TEXT = 80
_MOST_ITEMS = 8
_KINKS = re.compile(
    "Relu|Rrelu|Threshold|Hard|Clamp|Abs|L1|Max|Min|Amax|Amin|Topk|Sort|Median|Kthvalue|Margin|Hinge|Selu|Where"
    "|GridSampler|Prelu|(Compiled|Checkpoint)Function"
)
"""These operations have a derivative that jumps. A compiled or checkpointed function may hide any of them."""


def _is_plain(value: object) -> bool:
    return value is None or issubclass(type(value), int | float | str)


def _plain(value: Any, is_public: bool) -> Plain:
    """Convert a value to a built-in type, without running a subclass's code.

    A string that is not public becomes a digest.
    """
    if value is None or type(value) is bool:
        return value
    if isinstance(value, str):
        text = storable(str.__str__(value)[:_LONGEST_TEXT])
        return text if is_public else digest(text)
    if isinstance(value, int):
        return int.__int__(value) if int.bit_length(value) < 64 else "a very large number"
    return float.__float__(value)


def _entries(items: Iterable[tuple[object, Any]], public: Collection[str] = ()) -> dict[str, Plain]:
    """Return the items whose values are plain, or short lists of such, except those whose key starts with `_`.

    Only the keys in `public` keep their strings.
    """
    entries: dict[str, Plain] = {}
    for key, value in items:
        if type(key) is not str or key.startswith("_") or not key.isascii():
            continue
        if _is_plain(value):
            entries[key] = _plain(value, key in public)
        elif type(value) in (tuple, list) and len(value) <= _MOST_ITEMS and all(map(_is_plain, value)):
            entries |= {f"{key}[{index}]": _plain(item, key in public) for index, item in enumerate(value)}
    return entries


@functools.lru_cache(maxsize=256)
def _arguments_of(kind: type) -> frozenset[str]:
    """Give the names of the constructor's arguments, for a class of `torch.nn`."""
    if (code := getattr(vars(kind).get("__init__"), "__code__", None)) is None:
        return frozenset()
    names = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return names | {"nonlinearity"} if kind is nn.RNN else names  # it takes this one out of its `kwargs`


def attributes_of(module: nn.Module) -> tuple[tuple[str, Plain], ...]:
    """Return a module's plain attributes. Only the constructor arguments of `torch.nn` classes keep their strings."""
    bases = [base for base in type(module).__mro__ if base.__module__.startswith("torch.nn.modules.")]
    return tuple(_entries(list(vars(module).items()), frozenset().union(*map(_arguments_of, bases))).items())


def options_of(group: Mapping[str, Any]) -> dict[str, Plain]:
    """Return the plain options of an optimizer's parameter group, such as `lr`."""
    options = ((key, value) for key, value in group.items() if key not in ("params", "param_names"))
    return _entries((key, reading.scalar(value) if isinstance(value, Tensor) else value) for key, value in options)


def step_count_of(optimizer: torch.optim.Optimizer, tensor: Tensor) -> int | None:
    """Return the `step` count in the optimizer's state for this tensor: 0 if that state is empty, and `None` if it has
    no count."""
    # The state is a `defaultdict`, and may be a subclass. `dict.get` neither adds to it nor runs the program's code.
    state = vars(optimizer).get("state")
    entry = dict.get(state, tensor, {}) if isinstance(state, dict) else None
    if not isinstance(entry, dict):
        return None
    count = dict.get(entry, "step") if entry else 0
    count = reading.scalar(count) if isinstance(count, Tensor) else count
    return int(count) if isinstance(count, int | float) and 0 <= count < 2**62 else None


def has_kinks(graph: Graph) -> bool:
    """Does the graph have an operation, such as ReLU, whose derivative can jump on a rounding error?"""
    return any(_KINKS.search(operation_of(kind)) for kind in set(graph.kinds))


def coarsest(dtypes: Collection[torch.dtype], is_on_cuda: bool = False) -> Precision:
    """Return the least precise of these types. On CUDA, float32 counts as TF32 if the program allows that."""
    if torch.bfloat16 in dtypes:
        return "bfloat16"
    if torch.float16 in dtypes:
        return "float16"
    may_use_tf32 = is_on_cuda and (_allows_tf32(torch.backends.cuda.matmul) or _allows_tf32(torch.backends.cudnn))
    return "tf32" if may_use_tf32 else "float32"


def precision_of(graph: Graph, dtypes: Collection[torch.dtype]) -> Precision:
    """Return the least precise type that a backward pass computes in.

    `dtypes` are those of the module outputs, which also cover what a checkpoint hides from the graph.
    """
    if (precision := coarsest(private.result_types(graph.nodes).union(dtypes))) != "float32":
        return precision
    if any(leaf.is_cuda for leaf in graph.leaves):
        uses_cudnn = any(operation_of(kind) in ("Convolution", "Recurrent") for kind in set(graph.kinds))
        if _allows_tf32(torch.backends.cuda.matmul) or (uses_cudnn and _allows_tf32(torch.backends.cudnn)):
            return "tf32"
    return "float32"


def _allows_tf32(backend: Any) -> bool:
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # the program has set it through `fp32_precision`, which it would do to allow it
        return True


def loss_scale(graph: Graph, scaled: Collection[int]) -> float:
    """Return the factor by which a `GradScaler` has multiplied the loss, or 1.

    `scaled` has the sequence numbers of the nodes that a `GradScaler` made.
    """
    if len(graph.roots) == 1 and private.sequence_number(graph.roots[0]) in scaled:
        try:
            return reading.scalar(private.plain_saved(graph.roots[0], "other")) or 1.0
        except RuntimeError:  # freed, which the pass itself is about to report
            pass
    return 1.0
