"""This module reads one of the user's source files exactly, so that a patch keeps its encoding and its line endings.

`script.py` reads a file through it to work out a finding's edits, and `patch.py` reads it again to apply them.
"""

from __future__ import annotations

import hashlib
import io
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradwatch.blame.source import compiled


@dataclass(frozen=True)
class File:
    """A source file is kept both as its bytes and as its text, with the line endings untouched."""

    data: bytes
    encoding: str
    text: str

    @classmethod
    def read(cls, path: str) -> File | None:
        """Read a file, or return `None` unless it is the user's own.

        An installed package's file or a notebook's cell is not. A file that cannot be read or decoded gives `None` too.
        """
        real = Path(path).resolve()
        if {"site-packages", "dist-packages"} & set(real.parts):
            return None
        try:
            if not real.is_file():
                return None
            data = real.read_bytes()
            encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            return cls(data, encoding, data.decode(encoding))
        except (OSError, SyntaxError, UnicodeError):
            return None

    @property
    def sha256(self) -> str:
        """An edit stores this hash, so that it is not applied to a file that has changed since."""
        return hashlib.sha256(self.data).hexdigest()

    def rewritten(self, text: str) -> bytes | None:
        """Return `text` in this file's encoding, or `None` if it cannot be encoded or would not compile."""
        with suppress(UnicodeError):
            if compiled(data := text.encode(self.encoding)):
                return data
        return None


def split_lines(text: str) -> list[str]:
    """Return the lines as Python counts them, with their endings. `str.splitlines` would also break at a form feed."""
    return io.StringIO(text, newline="").readlines()
