"""This module decides what each change to a file does in a dry run, so that the user's files stay as they were.

`check`, `fix` and `compare --rev` run the user's program in this way. The program has a *view* of the files, which is
the real disk with a scratch folder laid over it (see `scratch.py`). The replaced file functions in `functions.py` and
`natives.py` call `View`, which follows these rules:

- A write to an existing file goes to a copy in the scratch folder, and so does a new file in an existing folder.
- Removing an existing file only hides it from the program.
- A new folder is real, with all that goes into it, so that native code can use it. It is removed at the end.
- Caches and gradwatch's own outputs are written for real (see `exemptions.py`).

Native code, such as a C extension, goes around Python's file functions and sees only the real disk. So a new file that
is not too large also gets a real copy when it is closed. A new file is made on the real disk from the start if other
programs may look for it: when `os.open` creates it with `O_EXCL`, as for temporary files and some locks, or when this
process is one rank among several. All these real files are removed at the end.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from contextlib import suppress
from typing import Any

from gradwatch.dry import lookup, real
from gradwatch.dry.exemptions import Exemptions
from gradwatch.dry.lookup import Entry, os_error
from gradwatch.dry.scratch import Scratch

_LARGEST_REAL_COPY = 64 * 2**20
"""A new file of up to this many bytes gets a real copy when it is closed, for native readers."""


class View:
    """Each process of a dry run has one view, and all of them share one scratch folder.

    Most methods take an `Entry`, which is a path that `locate` has looked up. Its `path` is the one that the program
    knows, `disk_path` is where the file really is, and `status` is `None` if nothing is there. `is_original_hidden`
    means that the program has removed or replaced the real file, or a folder above it.
    """

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        settings = scratch.settings()
        self.substituted = frozenset(settings["substituted"])
        """Before the run, these paths were given other content, such as that of a patch or of an old commit."""
        self.exemptions = Exemptions(scratch, settings["outputs"], settings["working_folders"])
        # Ranks that each start gradwatch have a view each, and read what another rank has just saved.
        self._makes_real_files = bool(settings["is_one_of_many_ranks"])
        prefixes = {os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)}
        prefixes |= {folder for folder in sys.path if folder.endswith("site-packages")}
        self._libraries = [(folder + os.sep, scratch.scratch_path(os.path.realpath(folder))) for folder in prefixes]
        """This has each folder of installed libraries, with its counterpart in the scratch folder."""

    def locate(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        return lookup.locate(self.scratch, path, dir_fd, follow=follow)

    def is_surely_unchanged(self, path: Any) -> bool:
        """Can the path be read from the real disk, without the slower `locate`?

        It can while the scratch folder has no changes at all, or, for a library's file, none among those libraries.
        """
        if type(path) is str and os.pardir not in path:
            for folder, scratch_folder in self._libraries:
                if path.startswith(folder):
                    return not real.access(scratch_folder, os.F_OK)
        return not real.access(self.scratch.files_root, os.F_OK)

    def is_in_new_folder(self, path: str) -> bool:
        """Does the path lie below a real folder that the program has made during this run?"""
        while (folder := os.path.dirname(path)) != path:
            if self.scratch.is_made_by_program(folder):
                return True
            path = folder
        return False

    def may_change_disk(self, entry: Entry) -> bool:
        """May the real disk be changed at this path?

        That holds for devices, exempt paths and what this run has made.
        """
        if entry.is_system:
            return True
        if entry.is_original_hidden:
            return False
        if entry.status and stat.S_IFMT(entry.status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return True
        path = entry.path
        return self.exemptions.is_exempt(path) or self.scratch.is_made_by_program(path) or self.is_in_new_folder(path)

    def remove_at_end(self, entry: Entry) -> None:
        """Have a real path that the program is about to make removed at the end, unless it is exempt."""
        if not entry.is_system and not self.exemptions.is_exempt(entry.path):
            self.scratch.remove_at_end(entry.path)

    def names(self, folder: Entry) -> list[str]:
        """List a folder as the program sees it: without the hidden names, and with those in the scratch folder."""
        on_disk = real.listdir(folder.disk_path)
        if folder.is_original_hidden or not folder.has_scratch_folder:
            return on_disk
        hidden = self.scratch.hidden_names(folder.path)
        in_scratch = real.names(self.scratch.scratch_path(folder.path))
        return list(dict.fromkeys([name for name in on_disk if name not in hidden] + in_scratch))

    def path_for_writing(self, entry: Entry, *, keeps_content: bool = True) -> str:
        """Return the real path at which the program may write a file, which it may also have to create."""
        if entry.status is None:
            return self.path_for_creating(entry)
        if entry.is_folder or self.may_change_disk(entry):
            return entry.disk_path
        if not real.access(entry.disk_path, os.W_OK):
            raise os_error(errno.EACCES)
        return self.path_for_changing(entry, keeps_content=keeps_content)

    def path_for_changing(self, entry: Entry, *, keeps_content: bool = True) -> str:
        """Return the scratch copy of an existing file whose original must not change, making the copy if need be."""
        disk_path = self._prepare_scratch_path(entry)
        if not entry.is_in_scratch:
            temporary = self.scratch.temporary_path()
            real.copy(entry.disk_path, temporary, is_empty=not keeps_content)
            try:  # unlike a rename, a link cannot replace the copy that another process has begun to write
                real.link(temporary, disk_path)
            except FileExistsError:
                pass
            except OSError:  # a file system without hard links
                real.replace(temporary, disk_path)
            with suppress(FileNotFoundError):
                real.unlink(temporary)
        return disk_path

    def path_for_creating(self, entry: Entry, *, prefers_real: bool = False) -> str:
        """Return the path on the disk at which to make a new file or link, which by default is in the scratch folder.

        It is the program's own path where the real disk may be changed. It is also that path with `prefers_real` or on
        one rank among several, unless the original is hidden. Such a file is removed at the end, unless it is exempt.
        """
        wants_real = prefers_real or self._makes_real_files
        if self.may_change_disk(entry) or (wants_real and not entry.is_original_hidden):
            self.remove_at_end(entry)
            return entry.disk_path
        self._require_writable_folder(entry)
        return self._prepare_scratch_path(entry)

    def copy_to_real_path(self, path: str, largest: float = _LARGEST_REAL_COPY) -> None:
        """Copy a new file from the scratch folder to its real path, where native code and shell commands look for it.

        Nothing is copied if it has over `largest` bytes, or if the real path is taken. The copy is removed at the end.
        The program never writes to it, so if it has changed by then, it is someone else's, and stays.
        """
        with suppress(OSError):
            disk_path = self.scratch.scratch_path(path)
            status = real.lstat(disk_path)
            self._remove_real_copy(path)
            if status.st_size > largest or real.is_folder(status) or real.status(path) or path in self.substituted:
                return
            temporary = os.path.join(os.path.dirname(path), f".gradwatch-{os.urandom(8).hex()}")
            self.scratch.remove_at_end(temporary)
            try:
                real.copy(disk_path, temporary)
                self.scratch.remove_at_end(path, real.signature(temporary))
                real.link(temporary, path)
            finally:
                with suppress(OSError):
                    real.unlink(temporary)
                self.scratch.cancel_removal(temporary)

    def make_folder(self, entry: Entry, mode: int = 0o777) -> None:
        """Do the work of `os.mkdir` in the view."""
        if entry.status:
            raise os_error(errno.EEXIST)
        if not entry.is_original_hidden:
            real.mkdir(entry.disk_path, mode)
            self.remove_at_end(entry)
        elif self.locate(os.path.dirname(entry.path)).is_original_hidden or not real.is_folder(real.status(entry.path)):
            real.mkdir(self._prepare_scratch_path(entry), mode)
        else:  # The removed folder comes back empty, so that the program sees what native writers put there.
            for name in real.listdir(entry.path):
                self.scratch.hide(os.path.join(entry.path, name))
            self.scratch.unhide(entry.path)

    def remove_folder(self, entry: Entry) -> None:
        """Do the work of `os.rmdir` in the view."""
        if not entry.is_system:
            if not entry.is_folder:
                raise os_error(errno.ENOTDIR if entry.status else errno.ENOENT)
            if self.names(entry):
                raise os_error(errno.ENOTEMPTY)
        if self.may_change_disk(entry) and not entry.has_scratch_folder:
            real.rmdir(entry.disk_path)
            self.scratch.cancel_removal(entry.path)
            return
        self._hide(entry)
        if entry.has_scratch_folder:
            real.rmdir(self.scratch.scratch_path(entry.path))

    def remove_file(self, entry: Entry) -> None:
        """Do the work of `os.unlink` in the view."""
        if self.may_change_disk(entry):
            real.unlink(entry.disk_path)
            self.scratch.cancel_removal(entry.path)
        elif entry.status is None:
            raise os_error(errno.ENOENT)
        elif entry.is_folder:
            raise os_error(errno.EISDIR if sys.platform == "linux" else errno.EPERM)
        else:
            self._hide(entry)
            if entry.is_in_scratch:
                real.unlink(entry.disk_path)

    def rename(self, source: Entry, target: Entry) -> None:
        """Do the work of `os.replace` in the view, with the errors that the system would raise."""
        if source.is_system or target.is_system:
            raise os_error(errno.EXDEV)
        if source.status is None:
            raise os_error(errno.ENOENT)
        if source.path == target.path:
            return
        if source.is_folder and real.is_within(target.path, source.path):
            raise os_error(errno.EINVAL)
        if target.status and target.is_folder != source.is_folder:
            raise os_error(errno.EISDIR if target.is_folder else errno.ENOTDIR)
        if target.is_folder and self.names(target):
            raise os_error(errno.ENOTEMPTY)
        if source.is_folder:
            self._rename_folder(source, target)
        else:
            self._rename_file(source, target)

    def _rename_file(self, source: Entry, target: Entry) -> None:
        """Move the file if this run made it. Otherwise copy it, and hide the original."""
        self._require_writable_folder(source)
        if target.status is None:
            disk_path = self.path_for_creating(target)
        elif self.may_change_disk(target):
            disk_path = target.disk_path
        else:
            self._require_writable_folder(target)
            disk_path = self._prepare_scratch_path(target)
        is_in_scratch = disk_path != target.path
        if not self._move(source, disk_path):
            temporary = (
                self.scratch.temporary_path() if is_in_scratch else f"{disk_path}.gradwatch-{os.urandom(4).hex()}"
            )
            real.copy(source.disk_path, temporary)
            real.replace(temporary, disk_path)
            self.remove_file(source)
        if is_in_scratch:
            self.copy_to_real_path(target.path)

    def _move(self, source: Entry, disk_path: str) -> bool:
        """Move a file that this run has made, so that it stays open for whoever writes it.

        Return whether that worked.
        """
        if not source.is_in_scratch and not self.may_change_disk(source):
            return False
        try:
            real.replace(source.disk_path, disk_path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        if source.is_in_scratch:
            self._hide(source)
        else:
            self.scratch.cancel_removal(source.path)
        return True

    def _rename_folder(self, source: Entry, target: Entry) -> None:
        """Rename a new folder for real. For any other, move what it holds piece by piece."""
        may_change_target = self.may_change_disk(target) or (target.status is None and not target.is_original_hidden)
        has_scratch_folder = source.has_scratch_folder or target.has_scratch_folder
        if self.may_change_disk(source) and may_change_target and not has_scratch_folder:
            real.replace(source.disk_path, target.disk_path)
            self._move_removals(source.path, target.path)
            return
        self._require_writable_folder(source)
        if target.status is None:
            self.make_folder(target)
        for name in self.names(source):
            old, new = (self.locate(os.path.join(entry.path, name), follow=False) for entry in (source, target))
            self.rename(old, new)
        self.remove_folder(self.locate(source.path))

    def _move_removals(self, source: str, target: str) -> None:
        """Mark all that a renamed folder holds for removal: the program has put it there, whoever wrote it."""
        self.scratch.cancel_removal(source)
        entry = Entry(target, target, real.status(target))
        self.remove_at_end(entry)
        if entry.is_folder:
            for name in real.names(target):
                self._move_removals(os.path.join(source, name), os.path.join(target, name))

    def _prepare_scratch_path(self, entry: Entry) -> str:
        """Note that the entry is changing, make the folders for its scratch copy, and return the path of that copy."""
        self._remove_real_copy(entry.path)
        self.scratch.make_scratch_folder(os.path.dirname(entry.path))
        self.scratch.note("changed", entry.path)
        if entry.path.endswith(".py"):  # Imports list a folder again only when its time changes, and this one's won't.
            sys.path_importer_cache.clear()
        return self.scratch.scratch_path(entry.path)

    def _hide(self, entry: Entry) -> None:
        self._require_writable_folder(entry)
        self._prepare_scratch_path(entry)
        if real.status(entry.path):
            self.scratch.hide(entry.path)

    def _remove_real_copy(self, path: str) -> None:
        """Remove the copy that `copy_to_real_path` made, which is about to be out of date."""
        if (signature := self.scratch.removal_signature(path)) and signature == real.signature(path):
            with suppress(FileNotFoundError):
                real.unlink(path)
            self.scratch.cancel_removal(path)

    def _require_writable_folder(self, entry: Entry) -> None:
        """Raise `PermissionError` if the real folder is read-only, as it would be for the program on its own."""
        folder = os.path.dirname(entry.path)
        if real.is_folder(real.status(folder)) and not real.access(folder, os.W_OK):
            raise os_error(errno.EACCES)
