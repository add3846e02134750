"""This module writes the files of a record, and checks that a folder can take one.

A *record* is what `gradwatch run --record DIR` writes, for `gradwatch compare` to read. It has a file such as
`rank0.gwrec` for each rank, with a further suffix for each child process or thread (*worker*) that trains. A file is a
sequence of *frames*, which are the checksummed messages of `format.py`: a header, the steps, and an end.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from gradwatch.model.errors import UsageError
from gradwatch.records.format import FORMAT_VERSION, FRAME, MAGIC, SUFFIX, WORD, Frame, Header

_NAME = re.compile(r"rank(\d+)(?:-[\w-]+)?" + re.escape(SUFFIX))
_MOST_IN_MEMORY = 16 * 2**20


def checked_folder(name: object) -> str:
    """Return the folder as an absolute path, made if need be. Raise `UsageError` if no record can be written there."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise UsageError(f"a record needs a folder's name, not {name!r}")
    folder = Path(name).absolute()
    try:
        if os.path.lexists(folder) and not folder.is_dir():
            raise UsageError(f"cannot record in {name}: it is not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for path in files_in(folder):
            if not is_replaceable(path):
                raise UsageError(f"cannot record in {name}: its {path.name} is not a record, and would be overwritten")
    except OSError as error:
        raise UsageError(f"cannot record in {name}: {error.strerror}") from None
    return str(folder)


def files_in(folder: Path) -> list[Path]:
    """List the files in a folder that are named like those of a record."""
    return sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))


def rank_of(path: Path) -> int:
    return int(_NAME.findall(path.name)[0])


def is_replaceable(path: Path) -> bool:
    """Is this a record's file, and so safe to replace? A link or a user's file of the same name is not.

    A file that is gone, or that a full disk cut short within its first bytes, is replaceable too.
    """
    if path.is_symlink() or (path.exists() and not path.is_file()):
        return False
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return MAGIC.startswith(file.read(len(MAGIC)))
    return True


def storable(text: str) -> str:
    """Escape the lone surrogates that stand for the undecodable bytes of a path, which MessagePack refuses."""
    return text.encode("utf-8", "backslashreplace").decode()


class Writer:
    """A writer appends frames to one file.

    Until `publish` is called they go to a temporary file, and an earlier record in the folder stays whole. After that,
    each is written out at once, so a killed run keeps all that it has recorded.
    """

    def __init__(self, folder: str, header: Header) -> None:
        worker = re.sub(r"[^\w-]", "_", header.worker, flags=re.ASCII)[:100]
        stem = f"rank{header.rank}-{worker}" if worker else f"rank{header.rank}"
        self._path = Path(folder, stem + SUFFIX)
        self._pending: IO[bytes] | None = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY, buffering=0)  # noqa: SIM115
        self._pending.write(MAGIC + WORD.pack(FORMAT_VERSION) + _framed(header))

    @property
    def is_published(self) -> bool:
        return self._pending is None

    def publish(self) -> None:
        """Create the file with the frames so far. It replaces an earlier record's, and no other file."""
        if self._pending is not None:
            if is_replaceable(self._path):
                self._path.unlink(missing_ok=True)
            with self._pending as pending, open(self._path, "xb") as file:
                pending.seek(0)
                shutil.copyfileobj(pending, file)
            self._pending = None

    def discard(self) -> None:
        """Let go of the frames that were never published."""
        if self._pending is not None:
            self._pending.close()

    def append(self, frame: Frame) -> None:
        """Add a frame. The file is opened anew each time, so that the program's children do not inherit it."""
        if self._pending is not None:
            self._pending.write(_framed(frame))
            return
        with open(self._path, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(_framed(frame))


def _framed(frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return FRAME.pack(len(body), zlib.crc32(WORD.pack(len(body))), zlib.crc32(body)) + body
