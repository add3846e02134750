"""This module finds the weights in an object that the program saves, for `gradwatch run --record`.

`thread_recorder.py` calls it for `torch.save` and safetensors, so that `gradwatch compare` can tell that two runs saved
different weights. Each is stored as a *sketch*, a short random projection of its values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from torch import Tensor, nn

from gradwatch.observe import private
from gradwatch.observe.containers import items_of, members_of
from gradwatch.records import format as fmt
from gradwatch.records.observe.models import Member, persistent_buffers
from gradwatch.records.observe.sketches import Sketch, packed
from gradwatch.records.secrets import FEWEST_IN_A_LEAF

_MOST_ITEMS = 100_000
_DEEPEST = 6


def saved_weights(
    content: object,
    members: Collection[Member],
    trained: Collection[tuple[int, ...]],
    sketch: Callable[[Tensor], Sketch | None],
) -> list[fmt.Saved]:
    """Sketch the weights in `content`. `members` are the models' tensors, and `trained` the shapes of those updated.

    A program may save samples too, and a small tensor can be read back from its sketch. So a tensor counts only if it
    has a weight's shape, and a small one only if it also has a weight's name, or is a parameter or a trained leaf.
    """
    shapes = {tuple(member.tensor.shape) for member in members if not nn.parameter.is_lazy(member.tensor)}
    shapes.update(trained)
    names = _names_by_suffix(members)
    weights = []
    for key, tensor in islice(_items("", content, _DEEPEST), _MOST_ITEMS):
        if not issubclass(type(tensor), Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_nested:
            continue
        shape = tuple(tensor.shape)
        name = next(filter(None, map(names.get, _suffixes(key))), "")
        is_trained = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf and shape in trained)
        is_weight = shape in shapes and (name or is_trained or tensor.numel() >= FEWEST_IN_A_LEAF)
        if is_weight and (sketched := sketch(tensor)) is not None:
            weights.append(fmt.Saved(name, shape, str(tensor.dtype).removeprefix("torch."), packed([sketched])))
    return weights


def _suffixes(name: str) -> list[str]:
    """Return the endings of a dotted name, the longest first: `a.b.c`, `b.c` and `c`."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _names_by_suffix(members: Collection[Member]) -> dict[str, str]:
    """Map each ending of a weight's name to the name under which a saved tensor with such a key is recorded.

    A `state_dict` key lacks only the model's variable, and gets the full name. A shorter ending stands for itself.
    """
    names: dict[str, str] = {}
    for member in members:
        for dropped_parts, suffix in enumerate(_suffixes(member.name)):
            names.setdefault(suffix, member.name if dropped_parts <= 1 else suffix)
    return names


def _items(key: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield all that a saved object holds, each with its key in a dict or else "". An optimizer's state is left out."""
    yield key, value
    kind = type(value)
    if issubclass(kind, nn.Module):
        for module in private.submodules(value):
            yield from private.own_parameters(module).items()
            yield from persistent_buffers(module)
    elif depth and issubclass(kind, dict) and not dict.__contains__(value, "param_groups"):
        for name, member in list(islice(items_of(value) or (), _MOST_ITEMS)):
            yield from _items(name if type(name) is str else "", member, depth - 1)
    elif depth and issubclass(kind, list | tuple):
        for member in members_of(value, _MOST_ITEMS):
            yield from _items("", member, depth - 1)
