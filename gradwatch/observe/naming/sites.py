"""This module gets from a Python stack to the user's line, and to a frame's variables.

A `Site` is the innermost line in the user's own files, with the user's lines that called it. Where the stack has none
of the user's, it is the innermost line of an installed library. Frames of torch, of installed libraries and of
gradwatch are told from the user's by their files' paths.
"""

from __future__ import annotations

import ctypes
import dis
import enum
import functools
import inspect
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch

import gradwatch.observe
from gradwatch.blame import source
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.subjects import NOWHERE, Line, Site
from gradwatch.observe.patching import STAND_IN

_MOST_CALLERS = 6
_MOST_SITES = 4096
_OURS = os.path.dirname(os.path.dirname(gradwatch.observe.__file__)) + os.sep
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_SYSTEM = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")), "<frozen ", "<eval_with_key>")


class Author(enum.Enum):
    """This tells whose file a piece of code is in. `SYSTEM` is the standard library, and gradwatch itself."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    SYSTEM = enum.auto()
    RUNNER = enum.auto()
    """This is our command line, above which nothing belongs to the program."""


_sites = BoundedDict[tuple[int, ...], tuple[Site, list[CodeType]]](_MOST_SITES)
"""The known sites are kept by the positions on the stack. Each holds its code, so that no other code gets the same
`id`."""
_USER, _LIBRARY, _RUNNER = Author.USER, Author.LIBRARY, Author.RUNNER


@functools.lru_cache(maxsize=8192)
def author(file: str) -> Author:
    if file.startswith(_OURS):
        return Author.RUNNER if file.startswith(_OURS + "cli") else Author.SYSTEM
    if file.startswith(TORCH_FOLDER):
        return Author.TORCH
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return Author.LIBRARY
    return Author.SYSTEM if file.startswith(_SYSTEM) else Author.USER


def stack(frame: FrameType | None) -> list[FrameType]:
    """Give this frame and its callers, innermost first, up to gradwatch's command line. Those of torch and of libraries
    are included."""
    frames: list[FrameType] = []
    while frame is not None and author(frame.f_code.co_filename) is not _RUNNER:
        if frame.f_code.co_name != STAND_IN:
            frames.append(frame)
        frame = frame.f_back
    return frames


def site_of(frame: FrameType | None, line: int = 0) -> Site:
    """Give the site at which the frame now is. `line` stands in for the frame's own line, where that has moved on."""
    positions, above = [line], frame
    while above is not None:  # working out a line, or hashing code, would cost several times as much
        positions += id(above.f_code), above.f_lasti
        above = above.f_back
    if (known := _sites.get(key := tuple(positions))) is None:
        known = _sites[key] = (
            _find_site(frame, line),
            [caller.f_code for caller, _ in traceback.walk_stack(frame)] if frame else [],
        )
    return known[0]


def forget() -> None:
    """Drop the known sites, so that a new watch reads the program's files anew."""
    _sites.clear()
    _site.cache_clear()


def _find_site(frame: FrameType | None, line: int) -> Site:
    user: tuple[tuple[str, int], ...] = ()
    library = None
    while frame is not None:
        code = frame.f_code
        who = author(code.co_filename)
        if who is _USER:
            if code.co_name != STAND_IN:
                user += ((code.co_filename, line or frame.f_lineno or 0),)
                if len(user) > _MOST_CALLERS:
                    break
        elif who is _RUNNER:
            break
        elif who is _LIBRARY and not user and not library:
            library = code.co_filename, line or frame.f_lineno or 0
        frame, line = frame.f_back, 0
    return _site(user, library)


@functools.lru_cache(maxsize=8192)
def _site(user: tuple[tuple[str, int], ...], library: tuple[str, int] | None) -> Site:
    if not user:
        return Site(*library) if library else NOWHERE
    source.lines(user[0][0])  # now, since the file may be edited or deleted before the report is made
    return Site(*user[0], library and Line(*library), tuple(Line(*caller) for caller in user[1:]))


def unwound(entry: TracebackType | None) -> tuple[Site, list[FrameType], TracebackType | None]:
    """Give the site where an exception was raised, the frames that it passed through, innermost first, and the user's
    last entry."""
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    entries.reverse()
    places = [(entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in entries]
    user = tuple(place for place in places if author(place[0]) is _USER)
    first = places.index(user[0]) if user else len(places)
    library = next((place for place in places[:first] if author(place[0]) is _LIBRARY), None)
    frames = [entry.tb_frame for entry, place in zip(entries, places) if author(place[0]) is not _RUNNER]
    return _site(user[: _MOST_CALLERS + 1], library), frames, entries[first] if user else None


def user_files(frames: Iterable[FrameType]) -> list[str]:
    files = dict.fromkeys(frame.f_code.co_filename for frame in frames)
    return [file for file in files if author(file) is _USER]


@functools.lru_cache(maxsize=1024)
def _asks_for_locals(code: CodeType) -> bool:
    if {"locals", "vars", "exec", "eval"}.isdisjoint(code.co_names):
        return False
    ops = [op for op in dis.get_instructions(code) if op.opname not in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")]
    builtins = ((op.argval, following) for op, following in itertools.pairwise(ops) if op.opname == "LOAD_GLOBAL")
    return any(name in ("locals", "exec") or (name == "vars" and op.opname.startswith("CALL")) for name, op in builtins)


def has_shared_locals(code: CodeType) -> bool:
    """Before Python 3.13, reading `f_locals` refills the very dictionary that `locals()` gave the program."""
    return sys.version_info < (3, 13) and bool(code.co_flags & inspect.CO_OPTIMIZED) and _asks_for_locals(code)


def variables(frame: FrameType) -> Mapping[str, Any]:
    """Give a copy of a frame's local variables, or none where the program would notice our reading them.

    Do not call it for the frame of a trace event that is running.
    """
    code = frame.f_code
    if has_shared_locals(code):
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the snapshot would keep every variable alive. A debugger writes it back, so needs it whole.
    is_debugged = frame.f_trace is not None and not getattr(frame.f_trace, "__module__", "").startswith("gradwatch.")
    is_snapshot = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and not is_debugged and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)  # or the next trace event would refill it
    return found


def release_snapshots(frame: FrameType | None) -> None:
    """Drop the copies of the frames' variables that trace events leave behind on Python 3.10, since those would keep
    the variables alive."""
    if sys.version_info < (3, 11):
        for above in stack(frame):
            if author(above.f_code.co_filename) in (Author.USER, Author.LIBRARY):
                variables(above)
