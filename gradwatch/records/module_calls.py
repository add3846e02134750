"""This module loads the module calls that two runs, A and B, recorded in one step, and pairs up their modules.

`forward.py` uses it when `gradwatch compare` looks for the first module whose input or output differs. A refactor may
have renamed or wrapped a module, so names alone do not settle which is which. Of each input and output, a record holds
only a *sketch*: a short random projection of its values.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradwatch.records import format as fmt
from gradwatch.records.matching import pair_up, within_model
from gradwatch.records.runs import Floats, Update, sketches

Side = Literal["inputs", "outputs"]
_MODULE_KEYS: tuple[Callable[[fmt.ModuleInfo], Hashable], ...] = (
    lambda info: (info.name, info.kind),
    lambda info: (within_model(info.name), info.kind),
    lambda info: within_model(info.name) or info.name,
    lambda info: info.kind,
)
"""Modules are paired by each of these keys in turn, the strictest first. `kind` is the name of the class."""


@dataclass
class LoadedCall:
    """A recorded module call is kept here with its indices looked up. `rows` has the sketches of its whole step."""

    info: fmt.ModuleInfo
    line: fmt.Line
    raw: fmt.Call
    rows: Floats
    parent: LoadedCall | None = None
    """This is the call that made this one. It is `None` for an outermost call. DDP and DataParallel do not count."""
    times: dict[Side, int] = field(default_factory=dict)
    """These numbers put its entry (`inputs`) and its exit (`outputs`) in order among its rank's calls in the step."""


class LoadedValue(NamedTuple):
    """This is one tensor among the inputs or the outputs of a call."""

    shape: tuple[int, ...]
    kind: str
    """This is `integer`, `graph` for a float tensor that autograd computed, or `float` for any other."""
    sketch: Floats
    form: str
    """This is `own`, unless a small batch was concealed: `summed` with the step's other calls, or wholly `hidden`."""
    digests: tuple[int, int] | None
    """A small batch has these two hashes, with and without the order of its samples."""


def _calls_by_module(update: Update) -> dict[tuple[str, bool], list[LoadedCall]]:
    """Group the calls by the module's name and whether autograd was on, with the ranks one after another."""
    by_module: dict[tuple[str, bool], list[LoadedCall]] = {}
    for file, step in update.rank_steps:
        stored = file.calls(step)
        rows = sketches(stored.sketches, fmt.VALUE_WIDTH)
        calls = [LoadedCall(file.modules[raw.module], file.lines[raw.line], raw, rows) for raw in stored.calls]
        start = latest = 0
        for call in calls:
            call.parent = calls[call.raw.parent] if call.raw.parent >= 0 else None
            if call.raw.began == 1:  # the numbering starts again after each backward pass
                start = latest
            call.times = {"inputs": start + call.raw.began, "outputs": start + call.raw.ended}
            latest = max(latest, call.times["outputs"])
            by_module.setdefault((call.info.name, call.raw.grad_enabled), []).append(call)
    for calls in by_module.values():  # a wrapper, such as DDP, is no part of the model
        for call in calls:
            if call.parent and call.parent.info.kind in ("DistributedDataParallel", "DataParallel"):
                call.parent = call.parent.parent
    return by_module


def values_of(call: LoadedCall, side: Side) -> list[LoadedValue]:
    return [
        LoadedValue(value.shape, value.kind, call.rows[value.row], value.form, value.digests)
        for value in getattr(call.raw, side)
    ]


def paired_modules(
    a: Update, b: Update, renamed: dict[str, str]
) -> Iterator[tuple[list[LoadedCall], list[LoadedCall]]]:
    """Yield the calls of each module of run A, with those of its counterpart in run B.

    `renamed` gives B's name for each of A's modules that holds a matched tensor, and that settles it. The others are
    paired by name and class, then by less and less of those. Modules that no key tells apart are paired last, by class
    and in the order of their calls.
    """
    ours, theirs = _calls_by_module(a), _calls_by_module(b)
    # Modules without a matched tensor get keys that start with 0 in A and 1 in B, which leaves them to later rounds.
    our_keys = [(renamed[name], enabled) if name in renamed else (0, name, enabled) for name, enabled in ours]
    our_key_set = set(our_keys)
    keys: list[tuple[Sequence[Hashable], Sequence[Hashable]]] = [
        (our_keys, [key if key in our_key_set else (1, *key) for key in theirs])
    ]
    left, right = list(ours.values()), list(theirs.values())
    for key_of in _MODULE_KEYS:
        keys.append(
            ([_module_key(calls[0], key_of) for calls in left], [_module_key(calls[0], key_of) for calls in right])
        )
    for index, other_index in pair_up(keys).items():
        yield left[index], right[other_index]


def _module_key(call: LoadedCall, key_of: Callable[[fmt.ModuleInfo], Hashable]) -> Hashable:
    """Add to one of the `_MODULE_KEYS` what must agree too: the grad mode, and the last axis of the first output."""
    return key_of(call.info), call.raw.grad_enabled, tuple(last_axis(value.shape) for value in call.raw.outputs[:1])


def last_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the size of the last axis in a tuple, which is empty if there is no axis beside the batch's."""
    return shape[1:][-1:]
