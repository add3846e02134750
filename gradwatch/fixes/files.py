"""This module holds a source file's exact text, so that an edit keeps its encoding and its line endings."""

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
    data: bytes
    encoding: str
    text: str

    @classmethod
    def read(cls, path: str) -> File | None:
        """Read the file, or give `None` for what is not a user's own Python file: an installed package's, or a
        notebook's cell."""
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
        return hashlib.sha256(self.data).hexdigest()

    def rewritten(self, text: str) -> bytes | None:
        """Give `text` in this file's encoding, or `None` if that would not compile."""
        with suppress(UnicodeError):
            if compiled(data := text.encode(self.encoding)):
                return data
        return None


def split(text: str) -> list[str]:
    """Give the lines as Python counts them, with their endings. `str.splitlines` would also break at a form feed."""
    return io.StringIO(text, newline="").readlines()
