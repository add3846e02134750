"""This module manages the scratch folder, which holds the changes that a dry run's processes make to files.

A *dry run* runs the user's program without changing the user's files. The program's *view* of them is the real disk
with this folder laid over it, and `view.py` decides what goes there. The parent process, `cli/dry_run.py`, fills the
folder before the run, and afterwards removes the new real files that are marked in it.

A file's *signature* is its inode, size and modification time, so it changes when the file is written. A *native* writer
is compiled code or a shell command, which goes around Python's file functions and so writes to the real disk.
"""

from __future__ import annotations

# This is `json` and not msgspec for two reasons. The program's children load this module even in a Python that lacks
# our dependencies. And msgspec refuses the lone surrogates that stand for the undecodable bytes of a path.
import json
import os
import stat
import sys
from contextlib import suppress
from hashlib import blake2b

from gradwatch.dry import real


class Link(str):
    """Given in place of a file's content, this text is the target of a symbolic link."""


class Scratch:
    """All state is kept in files, so that every process sees the same, and a killed one loses none of it.

    The scratch folder has these parts:

    - `files/` repeats the layout of the file system, with only the files that differ from the real ones;
    - `hidden/` has a mark for each real path that the program has removed in its view;
    - `to-remove/` has a mark for each new path on the real disk, which is to be removed at the end;
    - `journal` has notes for the parent process, such as which files were changed;
    - `settings.json` has the settings that the parent process gave to `create`.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.files_root = os.path.join(root, "files")
        self._hidden = os.path.join(root, "hidden")
        self._to_remove = os.path.join(root, "to-remove")
        self._journal = os.path.join(root, "journal")
        self._settings = os.path.join(root, "settings.json")
        self._noted: set[tuple[str, ...]] = set()

    def create(self, **settings: object) -> None:
        """Make the folder, and store the settings that each process reads as it enters the view."""
        for folder in (self.root, self._hidden, self._to_remove):
            real.mkdir(folder)
        real.write(self._settings, json.dumps(settings).encode())

    def settings(self) -> dict[str, list[str]]:
        return dict(json.loads(real.read(self._settings) or b"{}"))

    def created_ns(self) -> int:
        """Return when the scratch folder was made, by the file system's clock."""
        return real.stat(self._settings).st_mtime_ns

    def scratch_path(self, path: str) -> str:
        """Return where the scratch copy of an absolute path is kept, whether or not there is one."""
        if sys.platform == "win32":
            drive, rest = os.path.splitdrive(path)
            return os.path.join(self.files_root, drive.lower().encode().hex()) + rest.rstrip(os.sep)
        return self.files_root + path.rstrip(os.sep)

    def program_path(self, path: str) -> str:
        """Turn the path of a scratch copy into the path that the program knows. Any other is returned as it is."""
        if not (path + os.sep).startswith(self.files_root + os.sep):
            return path
        rest = path[len(self.files_root) :]
        if sys.platform == "win32":
            drive, _, rest = rest[1:].partition(os.sep)
            return bytes.fromhex(drive).decode() + os.sep + rest
        return rest or os.sep

    def make_scratch_folder(self, path: str) -> None:
        """Make the scratch counterpart of a folder and its parents. Only inside such folders can the view differ."""
        missing = []
        disk_path = self.scratch_path(path)
        while disk_path != self.root and real.status(disk_path) is None:
            missing.append(disk_path)
            disk_path = os.path.dirname(disk_path)
        for disk_path in reversed(missing):
            with suppress(FileExistsError):
                real.mkdir(disk_path)

    def temporary_path(self) -> str:
        """Return a free name, for a file that the other processes must not see half written."""
        return os.path.join(self.root, f"draft-{os.urandom(8).hex()}")

    def substitute(self, path: str, content: bytes | Link | None) -> None:
        """Before the run, give a path other content than it has on the disk. `None` hides it."""
        if content is None:
            self.hide(path)
            return
        self.make_scratch_folder(os.path.dirname(path))
        if isinstance(content, Link):
            real.symlink(content, self.scratch_path(path))
            return
        real.write(self.scratch_path(path), content)
        if (status := real.status(path)) and stat.S_ISREG(status.st_mode):
            real.chmod(self.scratch_path(path), stat.S_IMODE(status.st_mode))

    def hide(self, path: str) -> None:
        """Make a real file or folder look removed. The mark holds its signature, which shows a later native write."""
        folder, name = os.path.split(path)
        self.make_scratch_folder(folder)
        marks = os.path.join(self._hidden, _digest(folder))
        with suppress(FileExistsError):
            real.mkdir(marks)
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

    def remove_at_end(self, path: str, signature: str = "") -> None:
        """Have a real path removed at the end. With a signature, it goes only if nobody has changed it since."""
        temporary = self.temporary_path()
        real.write(temporary, json.dumps([path, signature]).encode())
        real.replace(temporary, os.path.join(self._to_remove, _digest(path)))

    def cancel_removal(self, path: str) -> None:
        with suppress(FileNotFoundError):
            real.unlink(os.path.join(self._to_remove, _digest(path)))

    def removal_signature(self, path: str) -> str | None:
        """Return the signature that `remove_at_end` was given for this path, or `None` if it is not to be removed."""
        mark = real.read(os.path.join(self._to_remove, _digest(path)))
        if mark is None:
            return None
        _, signature = json.loads(mark)
        return str(signature)

    def is_made_by_program(self, path: str) -> bool:
        """Did the program make this real path during the run? Such a path is marked for removal without a signature."""
        return self.removal_signature(path) == ""

    def removals(self) -> dict[str, str]:
        """Return each path that is to be removed at the end, with its signature."""
        marks = (real.read(os.path.join(self._to_remove, name)) for name in real.names(self._to_remove))
        return dict(json.loads(mark) for mark in marks if mark)

    def note(self, *fields: str) -> None:
        """Add a line to the journal, unless this process has already. The first field is the kind of note."""
        if fields not in self._noted:
            self._noted.add(fields)
            with suppress(OSError):
                real.write(self._journal, json.dumps(fields).encode() + b"\n", append=True)

    def notes(self, kind: str) -> list[tuple[str, ...]]:
        """Return the distinct notes of one kind from all processes, without their first field."""
        lines = (real.read(self._journal) or b"").split(b"\n")[:-1]
        return list(dict.fromkeys(tuple(fields[1:]) for fields in map(json.loads, lines) if fields[0] == kind))

    def remove_new_files(self) -> list[str]:
        """Remove the real paths that are marked for it, and return those that have to stay.

        A file without a mark may be another job's, so it stays, and so do the folders around it. A path is skipped if a
        folder above it has become a symbolic link, since it may now lead to one of the user's files.
        """
        left = []
        for path, signature in sorted(self.removals().items(), reverse=True):  # a folder comes after its content
            with suppress(OSError):
                folder = os.path.dirname(path)
                status = real.status(path)
                if status and os.path.realpath(folder) == folder and not _try_to_remove(path, status, signature):
                    left.append(path)
        return left


def _try_to_remove(path: str, status: os.stat_result, signature: str) -> bool:
    """Remove a file or an empty folder, and return whether it is gone.

    A file stays if `signature` is not empty and no longer matches it.
    """
    with suppress(OSError):
        if real.is_folder(status):
            real.rmdir(path)
            return True
        if signature in ("", real.signature(path)):
            real.unlink(path)
            return True
    return False


def _digest(path: str) -> str:
    return blake2b(os.fsencode(os.path.normcase(path)), digest_size=16).hexdigest()
