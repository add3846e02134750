"""This module holds the folder in which all processes of a dry run keep the state of their view, and the clean-up that
reads it."""

from __future__ import annotations

import json
import os
import stat
import sys
from contextlib import suppress
from hashlib import blake2b

from gradwatch.dry import real


class Link(str):
    """This is a symbolic link with this target, in place of a file's content."""


class Scratch:
    """All state is in files, so every process sees the same, and a killed one loses none of it.

    `held` mirrors the file system, with the files that differ. `hidden` marks the originals that are removed in the
    view. `made` marks what the program has really made, and `journal` lists what the closing line tells of.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.held = os.path.join(root, "held")
        self._hidden = os.path.join(root, "hidden")
        self._made = os.path.join(root, "made")
        self._journal = os.path.join(root, "journal")
        self._settings = os.path.join(root, "settings.json")
        self._noted: set[tuple[str, ...]] = set()

    def create(self, **settings: object) -> None:
        for folder in (self.root, self._hidden, self._made):
            real.mkdir(folder)
        real.write(self._settings, json.dumps(settings).encode())

    def settings(self) -> dict[str, list[str]]:
        return dict(json.loads(real.read(self._settings) or b"{}"))

    def created_ns(self) -> int:
        return real.stat(self._settings).st_mtime_ns

    def held_path(self, path: str) -> str:
        if sys.platform == "win32":
            drive, rest = os.path.splitdrive(path)
            return os.path.join(self.held, drive.lower().encode().hex()) + rest.rstrip(os.sep)
        return self.held + path.rstrip(os.sep)

    def seen_path(self, path: str) -> str:
        """Undo `held_path`. Any other path is returned as it is."""
        if not (path + os.sep).startswith(self.held + os.sep):
            return path
        rest = path[len(self.held) :]
        if sys.platform == "win32":
            drive, _, rest = rest[1:].partition(os.sep)
            return bytes.fromhex(drive).decode() + os.sep + rest
        return rest or os.sep

    def hold_folder(self, path: str) -> None:
        """Mirror a folder and those above it. Only inside mirrored folders does the view differ from the disk."""
        missing = []
        place = self.held_path(path)
        while place != self.root and real.status(place) is None:
            missing.append(place)
            place = os.path.dirname(place)
        for place in reversed(missing):
            with suppress(FileExistsError):
                real.mkdir(place)

    def draft(self) -> str:
        """Return a free name, for a file that the other processes must not see half written."""
        return os.path.join(self.root, f"draft-{os.urandom(8).hex()}")

    def serve(self, path: str, content: bytes | Link | None) -> None:
        """Before the run, give a path other content than it has on the disk. `None` hides it."""
        if content is None:
            self.hide(path)
            return
        self.hold_folder(os.path.dirname(path))
        if isinstance(content, Link):
            real.symlink(content, self.held_path(path))
            return
        real.write(self.held_path(path), content)
        if (found := real.status(path)) and stat.S_ISREG(found.st_mode):
            real.chmod(self.held_path(path), stat.S_IMODE(found.st_mode))

    def hide(self, path: str) -> None:
        folder, name = os.path.split(path)
        self.hold_folder(folder)
        with suppress(FileExistsError):
            real.mkdir(marks := os.path.join(self._hidden, _digest(folder)))
        real.write(os.path.join(marks, name), real.signature(path).encode())

    def unhide(self, path: str) -> None:
        with suppress(FileNotFoundError):
            real.unlink(self._hidden_mark(path))

    def is_hidden(self, path: str) -> bool:
        """Is the original removed in the view? It is back once a native writer has written it again."""
        mark = self._hidden_mark(path)
        return real.access(mark, os.F_OK) and real.read(mark) == real.signature(path).encode()

    def hidden_names(self, folder: str) -> set[str]:
        marked = real.names(os.path.join(self._hidden, _digest(folder)))
        return {name for name in marked if self.is_hidden(os.path.join(folder, name))}

    def _hidden_mark(self, path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(self._hidden, _digest(folder), name)

    def claim(self, path: str, signature: str = "") -> None:
        """Have a real path removed at the end. With a signature, it goes only if nobody has changed it since."""
        real.write(draft := self.draft(), json.dumps([path, signature]).encode())
        real.replace(draft, os.path.join(self._made, _digest(path)))

    def unclaim(self, path: str) -> None:
        with suppress(FileNotFoundError):
            real.unlink(os.path.join(self._made, _digest(path)))

    def claim_on(self, path: str) -> str | None:
        """Return the signature with which the path was claimed, or `None` if it was not."""
        mark = real.read(os.path.join(self._made, _digest(path)))
        return None if mark is None else str(json.loads(mark)[1])

    def claims(self) -> dict[str, str]:
        marks = (real.read(os.path.join(self._made, name)) for name in real.names(self._made))
        return dict(json.loads(mark) for mark in marks if mark)

    def note(self, *fields: str) -> None:
        if fields not in self._noted:
            self._noted.add(fields)
            with suppress(OSError):
                real.write(self._journal, json.dumps(fields).encode() + b"\n", append=True)

    def notes(self, kind: str) -> list[tuple[str, ...]]:
        lines = (real.read(self._journal) or b"").split(b"\n")[:-1]
        return list(dict.fromkeys(tuple(fields[1:]) for fields in map(json.loads, lines) if fields[0] == kind))

    def remove_made(self) -> list[str]:
        """Remove what the program has really made, and return the paths that have to stay.

        A file that nobody has claimed may be another job's, so it stays, and so do the folders around it.
        """
        left = []
        for path, signature in sorted(self.claims().items(), reverse=True):
            with suppress(OSError):
                found = real.status(path)
                if found is None or os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
                    continue
                left.append(path)
                if real.is_folder(found):
                    real.rmdir(path)
                elif signature in ("", real.signature(path)):
                    real.unlink(path)
                else:
                    continue
                left.pop()
        return left


def _digest(path: str) -> str:
    return blake2b(os.fsencode(os.path.normcase(path)), digest_size=16).hexdigest()
