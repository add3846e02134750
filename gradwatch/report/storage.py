"""Reports as JSON files: atomic writes, and a loader that trusts nothing."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache
from itertools import accumulate
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from gradwatch.model.errors import ReportError
from gradwatch.model.report import FORMAT_VERSION, ReportData

MAX_BYTES = 128 * 2**20
MAX_DEPTH = 32

FilePath = str | os.PathLike[str]
_Decoder = Callable[[Any], Any]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord('"'): 0}


def save(report: ReportData, path: FilePath) -> None:
    """Write `report` as strict JSON. A reader sees the old file or the new one, never a part."""
    encode = json.JSONEncoder(default=vars, allow_nan=False).encode
    members = []
    for key, value in {"version": report.version, **vars(report)}.items():
        if isinstance(value, list) and value:  # a line for each finding and cohort
            members.append(f'  "{key}": [\n' + ",\n".join(f"    {encode(item)}" for item in value) + "\n  ]")
        else:
            members.append(f'  "{key}": {encode(value)}')
    write_atomically(path, "{\n" + ",\n".join(members) + "\n}\n")


def is_stream(path: FilePath) -> bool:
    """Is this a device or a pipe, which is written to and must never be replaced?"""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def write_atomically(path: FilePath, text: str) -> None:
    """Replace the file with `text` in UTF-8. A device or a pipe is written to."""
    if is_stream(path):
        Path(path).write_bytes(text.encode())
    else:
        replace_files({os.fspath(path): text.encode()})


def replace_files(contents: Mapping[str, bytes]) -> None:
    """Give each file, or the file that it links to, its new bytes. It keeps its mode and, if permitted, its owner.

    No file is replaced before all are on the disk, so a full disk changes none of them.
    """
    drafts = {path: Path(os.path.realpath(path)).with_name(f".gradwatch-{os.urandom(8).hex()}") for path in contents}
    try:
        for path, draft in drafts.items():
            with open(draft, "xb") as file:
                with suppress(OSError, AttributeError):  # Windows has no `chown`
                    os.chown(draft, os.stat(path).st_uid, os.stat(path).st_gid)
                with suppress(OSError):  # a new file, or a file system without modes
                    shutil.copymode(path, draft)
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(os.path.realpath(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def read(path: FilePath) -> ReportData:
    """Whatever is wrong with the file, the only exception is `ReportError`."""
    try:
        data = bytearray()
        with open(path, "rb") as file:
            while len(data) <= MAX_BYTES and (piece := file.read(2**16)):  # `read(n)` reserves all n bytes at once
                data += piece
        return _parse(data)
    except (OSError, ValueError) as error:
        raise ReportError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', error)}") from None
    except MemoryError as error:
        raise ReportError(f"cannot read {os.fspath(path)}: out of memory") from error.with_traceback(None)


def _parse(data: bytearray) -> ReportData:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    if _is_too_deep(data):
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
    try:
        document = json.loads(data.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except ValueError as error:
        raise ValueError(f"it is truncated, or not JSON ({error})") from None
    if not isinstance(document, dict) or type(document.get("version")) is not int or "findings" not in document:
        raise ValueError("it is not a gradwatch report")
    if document["version"] > FORMAT_VERSION:
        raise ValueError(f"its format is newer than version {FORMAT_VERSION}; upgrade gradwatch")
    if document["version"] < 1 or "tensors" not in document:
        raise ValueError("it is not a gradwatch report")
    try:
        report: ReportData = _record_decoder(ReportData)(document)
    except _Mismatch as error:
        raise ValueError(f"it is damaged: {error.where.lstrip('.')} {error}") from None
    return report


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON number")


def _is_too_deep(data: bytearray) -> bool:
    """Count brackets outside strings, in linear time, before the recursive parser sees them."""
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"?', b"", structure.replace(b'""', b""))
    return MAX_DEPTH + 1 in accumulate(map(_DEPTH_CHANGE.__getitem__, brackets))


class _Mismatch(Exception):
    """A value of the wrong type. `where` grows into its path on the way out."""

    where = ""


def _decoder(hint: Any) -> _Decoder:
    """A function that checks parsed JSON against one of the model's annotations, and builds the value."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        return _sequence_decoder(origin, _decoder(arguments[0]))
    if origin is Literal:
        return _choice_decoder(arguments)
    scalars: dict[type, _Decoder] = {str: _text, int: _integer, float: _number, bool: _flag}
    # A record's decoder is looked up late, as a Location holds a Location.
    return scalars.get(hint) or (lambda value: _record_decoder(hint)(value))


@cache
def _record_decoder(cls: Any) -> _Decoder:
    decoders = {name: _decoder(hint) for name, hint in get_type_hints(cls).items()}
    required = {f.name for f in fields(cls) if f.default is MISSING and f.default_factory is MISSING}

    def decode(value: Any) -> Any:
        if type(value) is not dict:
            raise _Mismatch("should be an object")
        if not value.keys() >= required:
            raise _Mismatch(f"has no {min(required - value.keys())!r}")
        members = {}
        try:
            for name, member in value.items():
                if name in decoders:  # other names are left for later versions to add
                    members[name] = decoders[name](member)
        except _Mismatch as error:
            error.where = f".{name}{error.where}"
            raise
        return cls(**members)

    return decode


def _sequence_decoder(kind: Any, item: _Decoder) -> _Decoder:
    def decode(value: Any) -> Any:
        if type(value) is not list:
            raise _Mismatch("should be a list")
        items: list[Any] = []
        try:
            for member in value:
                items.append(item(member))
        except _Mismatch as error:
            error.where = f"[{len(items)}]{error.where}"
            raise
        return kind(items)

    return decode


def _choice_decoder(choices: tuple[str, ...]) -> _Decoder:
    def decode(value: Any) -> Any:
        if value not in choices:
            raise _Mismatch(f"should be one of {', '.join(map(repr, choices))}")
        return value

    return decode


def _text(value: Any) -> str:
    if type(value) is not str:
        raise _Mismatch("should be a string")
    return value


def _integer(value: Any) -> int:
    if type(value) is not int or not -(2**63) <= value < 2**64:
        raise _Mismatch("should be a 64-bit integer")
    return value


def _number(value: Any) -> float:
    if type(value) is int:
        return float(_integer(value))
    if type(value) is not float or not math.isfinite(value):
        raise _Mismatch("should be a finite number")
    return value


def _flag(value: Any) -> bool:
    if type(value) is not bool:
        raise _Mismatch("should be true or false")
    return value
