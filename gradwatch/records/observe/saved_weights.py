"""This module finds the weights in an object that the program saves, and sketches them for its record.

`compare` can then tell that two runs saved different weights. A *sketch* is a few numbers that stand for a tensor's
values (see `sketches.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from torch import Tensor, nn

from gradwatch.observe import private
from gradwatch.observe.containers import items_of, members_of
from gradwatch.records import format as fmt
from gradwatch.records.observe.models import Member, saved_buffers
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
    """Sketch the weights among what is being saved. `trained` has the shapes of the tensors that were updated.

    A program may save samples too, and a small tensor can be read back from its sketch. So a tensor counts only if it
    has a weight's shape, and a small one only if it also has a weight's name, or is itself being trained.
    """
    shapes = {tuple(member.tensor.shape) for member in members if not nn.parameter.is_lazy(member.tensor)}
    shapes.update(trained)
    names: dict[str, str] = {}
    for member in members:
        parts = member.name.split(".")
        for start in range(len(parts)):
            names.setdefault(".".join(parts[start:]), member.name if start <= 1 else ".".join(parts[start:]))
    found = []
    for key, tensor in islice(_items("", content, _DEEPEST), _MOST_ITEMS):
        if not issubclass(type(tensor), Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_nested:
            continue
        shape, parts = tuple(tensor.shape), key.split(".")
        name = next(filter(None, (names.get(".".join(parts[start:])) for start in range(len(parts)))), "")
        is_trained = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf and shape in trained)
        is_weight = shape in shapes and (name or is_trained or tensor.numel() >= FEWEST_IN_A_LEAF)
        if is_weight and (made := sketch(tensor)) is not None:
            found.append(fmt.Saved(name, shape, str(tensor.dtype).removeprefix("torch."), packed([made])))
    return found


def _items(key: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield all that a saved object holds, each with its key in a dict or else "". An optimizer's state is left out."""
    yield key, value
    kind = type(value)
    if issubclass(kind, nn.Module):
        for module in private.submodules(value):
            yield from private.own_parameters(module).items()
            yield from saved_buffers(module)
    elif depth and issubclass(kind, dict) and not dict.__contains__(value, "param_groups"):
        for name, member in list(islice(items_of(value) or (), _MOST_ITEMS)):
            yield from _items(name if type(name) is str else "", member, depth - 1)
    elif depth and issubclass(kind, list | tuple):
        for member in members_of(value, _MOST_ITEMS):
            yield from _items("", member, depth - 1)
