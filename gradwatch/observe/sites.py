"""From a stack to the user's line."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, TracebackType
from typing import Any

import torch

from gradwatch.blame import source
from gradwatch.model.subjects import NOWHERE, Line, Site
from gradwatch.observe.patching import STAND_IN

_MOST_CALLERS = 6
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_SYSTEM = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")), "<frozen ", "<eval_with_key>")


class Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    SYSTEM = enum.auto()
    RUNNER = enum.auto()
    """Our command line, above which nothing belongs to the program."""


@functools.lru_cache(maxsize=4096)
def author(file: str) -> Author:
    if file.startswith(_OURS):
        return Author.RUNNER if file.startswith(_OURS + "cli") else Author.SYSTEM
    if file.startswith(_TORCH):
        return Author.TORCH
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return Author.LIBRARY
    return Author.SYSTEM if file.startswith(_SYSTEM) else Author.USER


def stack(frame: FrameType | None, most: int | None = None) -> list[FrameType]:
    """The program's frames, innermost first."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) != most and author(frame.f_code.co_filename) is not Author.RUNNER:
        if frame.f_code.co_name != STAND_IN:
            frames.append(frame)
        frame = frame.f_back
    return frames


def site_of(frame: FrameType | None) -> Site:
    user: list[tuple[str, int]] = []
    library = None
    while frame is not None and len(user) <= _MOST_CALLERS:
        code = frame.f_code
        who = author(code.co_filename)
        if who is Author.USER:
            if code.co_name != STAND_IN:
                user.append((code.co_filename, frame.f_lineno or 0))
        elif who is Author.LIBRARY and not user and not library:
            library = code.co_filename, frame.f_lineno or 0
        elif who is Author.RUNNER:
            break
        frame = frame.f_back
    return _site(tuple(user), library)


@functools.lru_cache(maxsize=8192)
def _site(user: tuple[tuple[str, int], ...], library: tuple[str, int] | None) -> Site:
    if not user:
        return Site(*library) if library else NOWHERE
    source.lines(user[0][0])  # now, since the file may be edited or deleted before the report is made
    return Site(*user[0], library and Line(*library), tuple(Line(*caller) for caller in user[1:]))


def unwound(traceback: TracebackType | None) -> tuple[Site, list[FrameType]]:
    """Where an exception was raised, and the frames that it passed through, innermost first."""
    entries = []
    while traceback:
        entries.append((traceback.tb_frame, (traceback.tb_frame.f_code.co_filename, traceback.tb_lineno)))
        traceback = traceback.tb_next
    entries.reverse()
    places = [place for _, place in entries]
    user = tuple(place for place in places if author(place[0]) is Author.USER)
    inner = places[: places.index(user[0])] if user else places
    library = next((place for place in inner if author(place[0]) is Author.LIBRARY), None)
    frames = [frame for frame, place in entries if author(place[0]) is not Author.RUNNER]
    return _site(user[: _MOST_CALLERS + 1], library), frames


def user_files(frames: Iterable[FrameType]) -> list[str]:
    files = dict.fromkeys(frame.f_code.co_filename for frame in frames)
    return [file for file in files if author(file) is Author.USER]


@contextlib.contextmanager
def variables(frame: FrameType) -> Iterator[Mapping[str, Any]]:
    """A frame's locals. Before Python 3.13, reading them leaves a snapshot behind that keeps every one alive."""
    snapshot = frame.f_locals
    is_shared = sys.getrefcount(snapshot) > 3  # the program holds it too, from `locals()`
    try:
        yield dict(snapshot)
    finally:
        code = frame.f_code
        # A debugger writes the snapshot back into the frame, so there it has to stay whole.
        if sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED and not is_shared and not frame.f_trace:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)
