"""This module saves reports as JSON and loads them again, and replaces any file atomically.

Baselines, comparisons and `gradwatch fix --write` are written through it too. A report that is being loaded may be
damaged or hostile, so its size, depth and numbers are checked first, and then msgspec checks its types.
"""

import hashlib
import json  # msgspec can neither write nor parse the lone surrogates that stand for the undecodable bytes of a path
import math
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec

from gradwatch.model.errors import ReportError
from gradwatch.model.report import FORMAT_VERSION, ReportData

MAX_BYTES = 128 * 2**20
MAX_DEPTH = 32

FilePath = str | os.PathLike[str]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord('"'): 0}


def as_json(report: ReportData) -> str:
    """Return the text of a saved report, with a line for each finding and for each row of its tables."""
    fields = {"version": report.version, **vars(report)}
    return json_by_lines(fields, [key for key, value in fields.items() if isinstance(value, list)])


def json_by_lines(fields: Mapping[str, Any], listed: Collection[str]) -> str:
    """Return a JSON object with a line for each field. The fields named in `listed` get a line for each item."""
    encode = json.JSONEncoder(default=vars, allow_nan=False).encode
    members = []
    for key, value in fields.items():
        if key in listed and value:
            members.append(f'  "{key}": [\n' + ",\n".join(f"    {encode(item)}" for item in value) + "\n  ]")
        else:
            members.append(f'  "{key}": {encode(value)}')
    return "{\n" + ",\n".join(members) + "\n}\n"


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
    temporaries = {
        path: Path(os.path.realpath(path)).with_name(f".gradwatch-{os.urandom(8).hex()}") for path in contents
    }
    try:
        for path, temporary in temporaries.items():
            _write_replacement(path, temporary, contents[path])
        for path, temporary in temporaries.items():
            temporary.replace(os.path.realpath(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                temporary.unlink()


def write_interim(path: FilePath, text: str, is_running: Callable[[], bool]) -> None:
    """Replace the file atomically while `is_running()`, but never after `write_final`, in whatever process that is.

    `is_running()` must be false for good before `write_final` is called. It is asked once the temporary file exists.
    If it is still true then, `write_final` will find that file and remove it, unless it has been renamed by then.
    So nobody waits for anybody, and a writer may be stopped or killed. `path` must not be a device or a pipe.
    """
    if not is_running():
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(_interim_prefix(target) + os.urandom(8).hex())
    try:
        _write_replacement(path, temporary, text.encode())
        # Windows cannot remove an open file, so this is asked only after it has been closed.
        if is_running():
            with suppress(FileNotFoundError):  # `write_final` has removed it
                temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_final(path: FilePath, text: str) -> None:
    """Cancel each `write_interim` of this file that is under way, and then write it as `write_atomically` does."""
    target = Path(os.path.realpath(path))
    for temporary in target.parent.glob(f"{_interim_prefix(target)}*"):
        with suppress(OSError):
            temporary.unlink()
    write_atomically(path, text)


def _interim_prefix(target: Path) -> str:
    """Return how the names of this file's temporary files begin. A digest keeps them short, however long its own is."""
    return f".gradwatch-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"


def _write_replacement(path: FilePath, temporary: Path, content: bytes) -> None:
    """Create the file `temporary` on the disk, with the mode of `path` and, if permitted, its owner."""
    with open(temporary, "xb") as file:
        with suppress(OSError, AttributeError):  # Windows has no `chown`
            os.chown(temporary, os.stat(path).st_uid, os.stat(path).st_gid)
        with suppress(OSError):  # a new file, or a file system without modes
            shutil.copymode(path, temporary)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def read(path: FilePath) -> ReportData:
    """Load a saved report. Whatever is wrong with the file, the only exception is `ReportError`."""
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
    """Turn a file's bytes into a report, or raise `ValueError` with the reason for the user."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    if _is_too_deep(data):
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
    try:
        text = data.decode("utf-8-sig")
        document = json.loads(text, parse_int=_integer, parse_float=_finite, parse_constant=_finite)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is truncated, or not JSON ({error})") from None
    if not isinstance(document, dict) or type(document.get("version")) is not int or "findings" not in document:
        raise ValueError("it is not a gradwatch report")
    if document["version"] > FORMAT_VERSION:
        raise ValueError(f"its format is newer than version {FORMAT_VERSION}; upgrade gradwatch")
    if document["version"] < 1 or "tensors" not in document:
        raise ValueError("it is not a gradwatch report")
    try:
        return msgspec.convert(document, ReportData)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is damaged: {error}") from None


def _integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**64:
        raise ValueError(f"it is damaged: {text[:30]} is not a 64-bit integer")
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it is damaged: {text[:30]} is not a finite number")
    return number


def _is_too_deep(data: bytearray) -> bool:
    """Count brackets outside strings, in linear time, before the recursive parser sees them."""
    # Drop the escapes that could hide a string's end, then all but quotes and brackets, and then the strings.
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"?', b"", structure.replace(b'""', b""))
    depths = accumulate(map(_DEPTH_CHANGE.__getitem__, brackets))
    return MAX_DEPTH + 1 in depths
