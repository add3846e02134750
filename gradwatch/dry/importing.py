"""This module runs a callback once the program has imported a given module, such as torch.

Importing torch ourselves, earlier, would fix the thread count and the visible devices before the program sets them. The
watcher uses it to put its hooks into torch, `--seed` to seed the libraries, and a dry run (a run whose changes to files
are thrown away) to patch the libraries that write files.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Creating this object has `action` called after module `name` is imported, or at once if it already is.

    It sits on `sys.meta_path` as a finder, but leaves the finding to the others and only adds a step to the loading.
    """

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._is_searching = False
        """This is true while `find_spec` asks the finders on `sys.meta_path`, which include this one."""
        if name in sys.modules:
            action()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Let the other finders find the module, and wrap its loader so that the action runs once it has loaded."""
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            load = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                load(module)
                if self in sys.meta_path:
                    self.cancel()
                    self._action()

            loader.exec_module = exec_module
        return spec
