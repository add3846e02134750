"""This module redirects library functions that open a path in native code, such as `torch.save`, in a dry run.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
The program's *view* of the files is the real disk with a scratch folder laid over it, which takes most writes (see
`view.py`).

Native code does not call Python's `open`, so it would miss the view. Each such function is wrapped to get the path that
the view chooses, often one in the scratch folder, in place of the one that the program gave. Some keep their real path,
since other processes may use it: a socket, a `FileStore`, and an SQLite database that exists. Changes to such a
database do reach the user's file.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradwatch.dry import real
from gradwatch.dry.functions import Original, is_path
from gradwatch.dry.importing import AfterImport
from gradwatch.dry.lookup import Entry
from gradwatch.dry.patching import MethodStandIn, StandIn, replace_everywhere
from gradwatch.dry.view import View

PathChooser = Callable[[Entry], str]
"""Such a function returns the real path that a library is to use for an entry of the view."""
_NOT_PATHS = ("\0", ":memory:", "file:")
"""These prefixes mark an abstract socket, an SQLite database in memory and an SQLite URI."""
_SQLITE_SIDE_FILES = ("-journal", "-wal", "-shm")


class Natives:
    """`install` has the functions of each known library wrapped once the program imports that library."""

    def __init__(self, view: View) -> None:
        self.view = view

    def install(self) -> None:
        """Have each library in the table patched as soon as it is imported."""
        reads, writes, shares = self._for_reading, self._for_writing, self._for_sharing
        # By module: the function, the position of its path argument (`self` counts), that argument's keyword or "",
        # and what the function does with the file.
        table: dict[str, list[tuple[str, int, str, PathChooser]]] = {
            "torch": [
                ("_C.PyTorchFileWriter.__init__", 1, "", writes),
                ("_C.PyTorchFileReader.__init__", 1, "", reads),
                ("_C.ScriptModule.save", 1, "filename", writes),
                ("_C.ScriptModule._save_for_mobile", 1, "filename", writes),
                ("_C.ScriptFunction.save", 1, "filename", writes),
                ("_C.import_ir_module", 1, "", reads),
                ("_C._load_for_lite_interpreter", 0, "", reads),
                ("_C._autograd._ProfilerResult.save", 1, "", writes),
                ("_C._distributed_c10d.FileStore.__init__", 1, "file_name", shares),
            ],
            "safetensors": [("serialize_file", 1, "filename", writes), ("safe_open", 0, "filename", reads)],
            "tokenizers": [("Tokenizer.save", 1, "path", writes), ("Tokenizer.from_file", 0, "path", reads)],
            "sqlite3": [("connect", 0, "database", self._for_database)],
            "socket": [("socket.bind", 1, "", shares)],
        }
        for name, functions in table.items():
            AfterImport(name, functools.partial(self._patch, name, functions))

    def _patch(self, package: str, functions: list[tuple[str, int, str, PathChooser]]) -> None:
        """Wrap the listed functions of a package that has just been imported."""
        for dotted, position, keyword, choose_path in functions:
            *owners, name = dotted.split(".")
            replacement = functools.partial(self._call, position, keyword, choose_path)
            with suppress(AttributeError, TypeError):  # This version or build does not have it.
                owner = functools.reduce(getattr, owners, sys.modules[package])
                original = getattr(owner, name)
                if not isinstance(owner, type):
                    stand_in = StandIn(original, replacement)
                    setattr(owner, name, stand_in)
                    if not owners:  # the package's submodules may have the function too
                        replace_everywhere({original: stand_in}, package)
                elif position == 0:  # a static method, as no `self` comes before the path
                    setattr(owner, name, StandIn(original, replacement))
                else:
                    setattr(owner, name, MethodStandIn(original, replacement))
        if package == "torch":
            torch: Any = sys.modules["torch"]
            torch.UntypedStorage.from_file = StandIn(torch.UntypedStorage.from_file, self._map_file)
            torch.from_file = StandIn(torch.from_file, self._map_file)

    def _call(
        self, position: int, keyword: str, choose_path: PathChooser, original: Original, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a library's function with its path redirected. An error message gets the program's own path back."""
        path: Any = args[position] if position < len(args) else kwargs.get(keyword)
        name = os.fsdecode(path) if is_path(path) else ""
        if not name or name.startswith(_NOT_PATHS):
            return original(*args, **kwargs)
        disk_path = self._redirected(name, choose_path)
        if disk_path is not None and position < len(args):
            args = (*args[:position], disk_path, *args[position + 1 :])
        elif disk_path is not None:
            kwargs[keyword] = disk_path
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if disk_path is not None:
                error.args = tuple(text.replace(disk_path, name) if type(text) is str else text for text in error.args)
            raise

    def _redirected(self, name: str, choose_path: PathChooser) -> str | None:
        """Return the path to give the library, or `None` if the program's own will do."""
        try:
            entry = self.view.locate(name)
        except OSError:
            # The folder is missing in the view. If the disk still has it, give a path at which the library fails too.
            if not self.view.is_surely_unchanged(name) and _is_on_disk(os.path.dirname(name)):
                return self.view.scratch.scratch_path(os.path.abspath(name))
            return None
        try:
            disk_path = choose_path(entry)
        except PermissionError:  # The library will say so in its own words.
            return None
        is_same_path = os.path.abspath(name) == disk_path
        # If the real working folder is in the scratch folder, a relative path would lead the library there.
        if is_same_path and self.view.scratch.files_root not in real.getcwd():
            return None
        return None if entry.is_system or self.view.is_surely_unchanged(name) else disk_path

    def _map_file(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Replace `from_file`, which writes to the file only if the mapping is shared."""
        is_shared = args[1] if len(args) > 1 else kwargs.get("shared")
        choose_path = self.view.path_for_writing if is_shared else self._for_reading
        return self._call(0, "filename", choose_path, original, *args, **kwargs)

    def _for_reading(self, entry: Entry) -> str:
        return entry.disk_path

    def _for_writing(self, entry: Entry) -> str:
        return self.view.path_for_writing(entry, keeps_content=False)

    def _for_sharing(self, entry: Entry) -> str:
        """Keep a socket or a `FileStore` at its real path, since processes outside the view may look for it there."""
        if entry.status is None and not entry.is_original_hidden:
            self.view.remove_at_end(entry)
        return entry.disk_path

    def _for_database(self, entry: Entry) -> str:
        """Leave a database that exists where it is: others may have it open, and a copy could catch half a commit."""
        if entry.status and not entry.is_in_scratch:
            return entry.disk_path
        disk_path = self.view.path_for_writing(entry)
        if disk_path == entry.path:
            for ending in _SQLITE_SIDE_FILES:
                self._for_sharing(self.view.locate(disk_path + ending))
        return disk_path


def _is_on_disk(folder: str) -> bool:
    return real.access(folder or os.curdir, os.F_OK)
