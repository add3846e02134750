"""This module decides what each change to a file does in a dry run.

A change to an original goes to a *held* copy, in a scratch folder, and so does a new file in a folder that existed. A
new folder is real, with all that goes into it, so that native code can use it. It is *claimed*, which means that it is
removed at the end. `Entry` says what a *covered* or a *mirrored* path is.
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
from gradwatch.dry.lookup import Entry, failure
from gradwatch.dry.scratch import Scratch

LARGEST_SHOWN = 64 * 2**20
"""A new file of up to this many bytes gets a real copy when it is closed, for native readers."""


class View:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        settings = scratch.settings()
        self.served = frozenset(settings["served"])
        self.exemptions = Exemptions(scratch, settings["outputs"], settings["working_folders"])
        # Ranks that each start gradwatch have a view each, and read what another rank has just saved.
        self._makes_real_files = bool(settings["is_one_of_many_ranks"])
        prefixes = {os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)}
        prefixes |= {folder for folder in sys.path if folder.endswith("site-packages")}
        self._libraries = [(folder + os.sep, scratch.held_path(os.path.realpath(folder))) for folder in prefixes]

    def locate(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        return lookup.locate(self.scratch, path, dir_fd, follow=follow)

    def is_surely_real(self, path: Any) -> bool:
        """Can the path be read as it is? This spares the look-up to most reads, and above all to imports."""
        if type(path) is str and os.pardir not in path:
            for folder, mirror in self._libraries:
                if path.startswith(folder):
                    return not real.access(mirror, os.F_OK)
        return not real.access(self.scratch.held, os.F_OK)

    def is_in_new_folder(self, path: str) -> bool:
        while (folder := os.path.dirname(path)) != path:
            if self.scratch.claim_on(folder) == "":
                return True
            path = folder
        return False

    def is_free(self, entry: Entry) -> bool:
        """May the disk be changed at this path?"""
        if entry.is_system:
            return True
        if entry.is_covered:
            return False
        if entry.status and stat.S_IFMT(entry.status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return True
        path = entry.path
        return self.exemptions.covers(path) or self.scratch.claim_on(path) == "" or self.is_in_new_folder(path)

    def claim(self, entry: Entry) -> None:
        """Have a real path that the program is about to make removed at the end, unless it is exempt."""
        if not entry.is_system and not self.exemptions.covers(entry.path):
            self.scratch.claim(entry.path)

    def names(self, folder: Entry) -> list[str]:
        found = real.listdir(folder.place)
        if folder.is_covered or not folder.is_mirrored:
            return found
        hidden = self.scratch.hidden_names(folder.path)
        held = real.names(self.scratch.held_path(folder.path))
        return list(dict.fromkeys([name for name in found if name not in hidden] + held))

    def for_writing(self, entry: Entry, *, keeps_content: bool = True) -> str:
        """Return the place at which the program may write a file, which it may also have to create."""
        if entry.status is None:
            return self.for_creating(entry)
        if entry.is_folder or self.is_free(entry):
            return entry.place
        if not real.access(entry.place, os.W_OK):
            raise failure(errno.EACCES)
        return self.for_changing(entry, keeps_content=keeps_content)

    def for_changing(self, entry: Entry, *, keeps_content: bool = True) -> str:
        """Return the held copy of a file that exists and is not free, making the copy if need be."""
        place = self._hold(entry)
        if not entry.is_held:
            real.copy(entry.place, draft := self.scratch.draft(), is_empty=not keeps_content)
            try:  # unlike a rename, a link cannot replace the copy that another process has begun to write
                real.link(draft, place)
            except FileExistsError:
                pass
            except OSError:
                real.replace(draft, place)
            with suppress(FileNotFoundError):
                real.unlink(draft)
        return place

    def for_creating(self, entry: Entry, *, prefers_real: bool = False) -> str:
        """Return the place for a file or a link that does not exist."""
        if self.is_free(entry) or ((prefers_real or self._makes_real_files) and not entry.is_covered):
            self.claim(entry)
            return entry.place
        self._check_folder_of(entry)
        return self._hold(entry)

    def show(self, path: str, largest: float = LARGEST_SHOWN) -> None:
        """Put a copy of a new, held file at its real path, where native readers and shell commands look for it.

        The program never writes to the copy. So if it has changed by the end, it is someone else's, and stays.
        """
        with suppress(OSError):
            found = real.lstat(place := self.scratch.held_path(path))
            self._withdraw(path)
            if found.st_size > largest or real.is_folder(found) or real.status(path) or path in self.served:
                return
            draft = os.path.join(os.path.dirname(path), f".gradwatch-{os.urandom(8).hex()}")
            self.scratch.claim(draft)
            try:
                real.copy(place, draft)
                self.scratch.claim(path, real.signature(draft))
                real.link(draft, path)
            finally:
                with suppress(OSError):
                    real.unlink(draft)
                self.scratch.unclaim(draft)

    def make_folder(self, entry: Entry, mode: int = 0o777) -> None:
        if entry.status:
            raise failure(errno.EEXIST)
        if not entry.is_covered:
            real.mkdir(entry.place, mode)
            self.claim(entry)
        elif self.locate(os.path.dirname(entry.path)).is_covered or not real.is_folder(real.status(entry.path)):
            real.mkdir(self._hold(entry), mode)
        else:  # The removed folder comes back empty, so that the program sees what native writers put there.
            for name in real.listdir(entry.path):
                self.scratch.hide(os.path.join(entry.path, name))
            self.scratch.unhide(entry.path)

    def remove_folder(self, entry: Entry) -> None:
        if not entry.is_system:
            if not entry.is_folder:
                raise failure(errno.ENOTDIR if entry.status else errno.ENOENT)
            if self.names(entry):
                raise failure(errno.ENOTEMPTY)
        if self.is_free(entry) and not entry.is_mirrored:
            real.rmdir(entry.place)
            self.scratch.unclaim(entry.path)
            return
        self._hide(entry)
        if entry.is_mirrored:
            real.rmdir(self.scratch.held_path(entry.path))

    def remove_file(self, entry: Entry) -> None:
        if self.is_free(entry):
            real.unlink(entry.place)
            self.scratch.unclaim(entry.path)
        elif entry.status is None:
            raise failure(errno.ENOENT)
        elif entry.is_folder:
            raise failure(errno.EISDIR if sys.platform == "linux" else errno.EPERM)
        else:
            self._hide(entry)
            if entry.is_held:
                real.unlink(entry.place)

    def rename(self, source: Entry, target: Entry) -> None:
        if source.is_system or target.is_system:
            raise failure(errno.EXDEV)
        if source.status is None:
            raise failure(errno.ENOENT)
        if source.path == target.path:
            return
        if source.is_folder and real.is_within(target.path, source.path):
            raise failure(errno.EINVAL)
        if target.status and target.is_folder != source.is_folder:
            raise failure(errno.EISDIR if target.is_folder else errno.ENOTDIR)
        if target.is_folder and self.names(target):
            raise failure(errno.ENOTEMPTY)
        if source.is_folder:
            self._rename_folder(source, target)
        else:
            self._rename_file(source, target)

    def _rename_file(self, source: Entry, target: Entry) -> None:
        self._check_folder_of(source)
        if target.status is None:
            place = self.for_creating(target)
        elif self.is_free(target):
            place = target.place
        else:
            self._check_folder_of(target)
            place = self._hold(target)
        if not self._move(source, place):
            is_held = place != target.path
            draft = self.scratch.draft() if is_held else f"{place}.gradwatch-{os.urandom(4).hex()}"
            real.copy(source.place, draft)
            real.replace(draft, place)
            self.remove_file(source)
        if place != target.path:
            self.show(target.path)

    def _move(self, source: Entry, place: str) -> bool:
        """Move a file that is the program's own, so that it stays open for whoever is writing it."""
        if not source.is_held and not self.is_free(source):
            return False
        try:
            real.replace(source.place, place)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        if source.is_held:
            self._hide(source)
        else:
            self.scratch.unclaim(source.path)
        return True

    def _rename_folder(self, source: Entry, target: Entry) -> None:
        is_target_free = self.is_free(target) or (target.status is None and not target.is_covered)
        if self.is_free(source) and is_target_free and not source.is_mirrored and not target.is_mirrored:
            real.replace(source.place, target.place)
            self._move_claims(source.path, target.path)
            return
        self._check_folder_of(source)
        if target.status is None:
            self.make_folder(target)
        for name in self.names(source):
            old, new = (self.locate(os.path.join(entry.path, name), follow=False) for entry in (source, target))
            self.rename(old, new)
        self.remove_folder(self.locate(source.path))

    def _move_claims(self, source: str, target: str) -> None:
        """Claim all that a renamed folder holds: the program has put it there, whoever wrote it."""
        self.scratch.unclaim(source)
        self.claim(entry := Entry(target, target, real.status(target)))
        if entry.is_folder:
            for name in real.names(target):
                self._move_claims(os.path.join(source, name), os.path.join(target, name))

    def _hold(self, entry: Entry) -> str:
        self._withdraw(entry.path)
        self.scratch.hold_folder(os.path.dirname(entry.path))
        self.scratch.note("changed", entry.path)
        if entry.path.endswith(".py"):  # Imports list a folder again only when its time changes, and this one's won't.
            sys.path_importer_cache.clear()
        return self.scratch.held_path(entry.path)

    def _hide(self, entry: Entry) -> None:
        self._check_folder_of(entry)
        self._hold(entry)
        if real.status(entry.path):
            self.scratch.hide(entry.path)

    def _withdraw(self, path: str) -> None:
        """Remove the copy that `show` made, which is about to be out of date."""
        if (signature := self.scratch.claim_on(path)) and signature == real.signature(path):
            with suppress(FileNotFoundError):
                real.unlink(path)
            self.scratch.unclaim(path)

    def _check_folder_of(self, entry: Entry) -> None:
        folder = os.path.dirname(entry.path)
        if real.is_folder(real.status(folder)) and not real.access(folder, os.W_OK):
            raise failure(errno.EACCES)
