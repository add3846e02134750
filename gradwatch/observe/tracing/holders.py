"""This module records which variables hold the scalar tensors of a *forward trace*, the list of operations that a rule
has asked for, and how often their function reads them.

The rule `unused-loss` uses that to tell a loss that no code can reach from a metric that is kept for a log.
`probes/unused.py` calls it as each traced function returns, and for the user's frames at each `backward()`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FrameType
from typing import Literal

from gradwatch.model.trace import Held, TensorId
from gradwatch.observe import containers
from gradwatch.observe.naming.sites import Author, author
from gradwatch.observe.tracing.recorder import Recorder
from gradwatch.observe.tracking.bytecode import count_loads

_MOST_ITEMS = 64


def record_holders(recorder: Recorder, frame: FrameType, names: Mapping[str, object], result: object = None) -> None:
    """Add a `Held` record for each variable, or attribute of one, that holds traced scalars with a `grad_fn`.

    `names` are the frame's variables, and `result` is what it returns.
    """
    if recorder.is_full:
        return
    returned = frozenset(_scalars_in(recorder, result))
    # Such is a logging function whose body is `pass` on all ranks but one.
    is_empty_function = not frame.f_code.co_names and not returned
    for name, value in list(names.items()):
        for attribute, inner in list(islice(_attributes(value).items(), _MOST_ITEMS)):
            if scalars := tuple(_scalars_in(recorder, inner, depth=0)):
                recorder.add(Held(scalars, "attribute", attribute))
        if scalars := tuple(_scalars_in(recorder, value)):
            loads = count_loads(frame.f_code, name)
            recorder.add(Held(scalars, _kind_of_holder(recorder, value), name, loads, returned, is_empty_function))


def _kind_of_holder(recorder: Recorder, value: object) -> Literal["variable", "dict", "sequence"]:
    if recorder.tensors.find(value) is not None:
        return "variable"
    return "dict" if issubclass(type(value), dict) else "sequence"


def _scalars_in(recorder: Recorder, value: object, depth: int = 2) -> Iterator[TensorId]:
    """Yield the traced scalars with a `grad_fn` that the value is, or holds in small containers up to this depth."""
    if traced := recorder.tensors.find(value):
        if traced.size == 1 and traced.node:
            yield traced.id
    elif depth and issubclass(type(value), dict | list | tuple):
        items = containers.members_of(value, _MOST_ITEMS + 1)
        if len(items) <= _MOST_ITEMS:
            for item in items:
                yield from _scalars_in(recorder, item, depth - 1)


def _attributes(value: object) -> dict[str, object]:
    """Return the attributes of an object of one of the program's own classes, and none for any other."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_users = type(value).__module__ != "builtins" and (not file or author(file) is Author.USER)
    return object.__getattribute__(value, "__dict__") if is_users and type(value).__dictoffset__ else {}
