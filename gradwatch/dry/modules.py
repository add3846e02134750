"""This module makes `import` work in a dry run's view of the files.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
The program's *view* of the files is the real disk with a scratch folder laid over it, which takes most writes (see
`view.py`). A *substituted* file has other content there from the start, such as an old commit's.

The import system finds its files through built-in functions such as `stat` and `listdir`, which `functions.py` replaces
in every module, so only the bytecode cache needs care. If any file is substituted, this also notes the folder that each
package came from, for `compare --rev`.
"""

import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from gradwatch.dry import real
from gradwatch.dry.functions import Original
from gradwatch.dry.patching import replace_method
from gradwatch.dry.view import View

_PACKAGE_FOLDERS = frozenset(("site-packages", "dist-packages"))


class Modules:
    """`install` replaces the two methods of `SourceFileLoader` that read and write cached bytecode."""

    def __init__(self, view: View) -> None:
        self.view = view

    def install(self) -> None:
        replace_method(SourceFileLoader, "get_code", self._get_code)
        replace_method(SourceFileLoader, "set_data", self._set_data)
        sys.path_importer_cache.clear()  # its finders remember what the real folders held

    def _get_code(self, original: Original, loader: SourceFileLoader, fullname: str) -> Any:
        """Compile a file in the scratch folder afresh, since the cache goes by size and time, which a copy may share.

        When some files are substituted, this also notes where each package came from. `cli/revision.py` then tells
        whether the run imported an installed copy in place of them.
        """
        if self.view.substituted and fullname:
            self._note_origin(loader, fullname)
        # An editable install may be a link from among the libraries to a substituted file.
        may_be_in_scratch = self.view.substituted or not self.view.is_surely_unchanged(loader.path)
        if may_be_in_scratch and (entry := self.view.locate(loader.path)).is_in_scratch:
            return loader.source_to_code(real.read(entry.disk_path) or b"", loader.path)
        return original(loader, fullname)

    def _note_origin(self, loader: SourceFileLoader, fullname: str) -> None:
        """Note the module's top-level name and the folder that holds it, unless it is of the standard library."""
        names = fullname.split(".")
        if names[0] in sys.stdlib_module_names:
            return
        folder = os.path.dirname(loader.path) if loader.is_package(fullname) else loader.path
        for _ in names:
            folder = os.path.dirname(folder)
        self.view.scratch.note("imported", names[0], folder)

    def _set_data(self, original: Original, loader: SourceFileLoader, path: str, data: bytes, **options: Any) -> None:
        """Cache the bytecode of installed packages for real, and that of other modules not at all."""
        if _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep)):
            return
        try:
            if real.status(os.path.dirname(path)) is None:
                real.mkdir(os.path.dirname(path))
            real.write(temporary := f"{path}.{os.urandom(4).hex()}", data)
            real.replace(temporary, path)
        except OSError:
            pass
