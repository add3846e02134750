"""This module passes the view on to child processes.

A Python child gets it from a `sitecustomize` module on its `PYTHONPATH`. That variable is changed behind the back of
`os.environ`, so the program does not see it. Any other child sees the disk.
"""

from __future__ import annotations

import math
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gradwatch.dry import real
from gradwatch.dry.exemptions import CACHE_VARIABLES
from gradwatch.dry.functions import Original, is_path
from gradwatch.dry.importing import AfterImport
from gradwatch.dry.patching import StandIn, replace_everywhere, replace_method
from gradwatch.dry.view import View

_PATH = "PYTHONPATH"
_SHELL_PUNCTUATION = re.compile(r"""[\s<>|;&()'"=]+""")
_MOST_WORDS = 200
_CWD, _ENV = 5, 6  # among the arguments of `Popen._execute_child`, on every platform


class Children:
    def __init__(self, view: View) -> None:
        self.view = view

    def install(self) -> None:
        table: dict[str, Any] = {"putenv": self._putenv, "unsetenv": self._unsetenv, "system": self._system}
        table |= dict.fromkeys(("execve", "posix_spawn", "posix_spawnp"), self._execute)
        originals = {getattr(os, name): replacement for name, replacement in table.items() if hasattr(os, name)}
        replace_everywhere({original: StandIn(original, replacement) for original, replacement in originals.items()})
        replace_method(subprocess.Popen, "_execute_child", self._popen)
        if sys.flags.ignore_environment:
            AfterImport("multiprocessing.spawn", self._patch_spawn)

    def export(self) -> None:
        """Have the children that inherit this process's environment enter the view."""
        real.putenv(_PATH, self._python_path(os.environ.get(_PATH)))

    def _python_path(self, own: Any) -> str:
        folders = [] if own is None else os.fsdecode(own).split(os.pathsep)
        root = self.view.scratch.root
        return os.pathsep.join([root, *(folder for folder in folders if folder != root)] if own else [root])

    def _environment(self, given: Mapping[Any, Any]) -> dict[Any, Any]:
        others = {key: value for key, value in given.items() if os.fsdecode(key) != _PATH}
        own = next((value for key, value in given.items() if key not in others), None)
        return {**others, _PATH: self._python_path(own)}

    def _putenv(self, original: Original, name: Any, value: Any) -> None:
        original(name, self._python_path(value) if os.fsdecode(name) == _PATH else value)
        if os.fsdecode(name) in CACHE_VARIABLES:
            self.view.exemptions.forget_caches()

    def _unsetenv(self, original: Original, name: Any) -> None:
        if os.fsdecode(name) == _PATH:
            real.putenv(_PATH, self._python_path(None))
        else:
            original(name)

    def _system(self, original: Original, command: Any) -> Any:
        self._prepare([command], None)
        return original(command)

    def _execute(self, original: Original, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        return original(path, argv, None if env is None else self._environment(env), **options)

    def _popen(self, original: Original, process: Any, *args: Any) -> Any:
        words, arguments = args[0], list(args)
        if not is_path(words):
            words = arguments[0] = list(words)
        folder, env = arguments[_CWD], arguments[_ENV]
        self._prepare([words] if is_path(words) else words, folder)
        if env is not None:
            arguments[_ENV] = self._environment(env)
        if folder is not None:
            with suppress(OSError):
                if (entry := self.view.locate(folder)).is_held:
                    arguments[_CWD] = entry.place
        return original(process, *arguments)

    def _prepare(self, command: list[Any], folder: Any) -> None:
        """Get ready for a program that sees the disk, going by the paths that its command line names."""
        texts = [os.fsdecode(word) for word in command if is_path(word)]
        words = [word for text in texts for word in _SHELL_PUNCTUATION.split(text) if word]
        if not words or os.path.basename(words[0]).lower().startswith(("python", "torchrun")):
            return
        for word in list(dict.fromkeys(texts + words))[:_MOST_WORDS]:
            with suppress(OSError, ValueError):
                entry = self.view.locate(os.path.join(os.fsdecode(folder or ""), word))
                if entry.path in self.view.served:
                    if not word.endswith(".py"):
                        self.view.scratch.note("unserved", entry.path)
                elif entry.is_held:
                    self.view.show(entry.path, math.inf)
                elif entry.status is None and self.view.is_in_new_folder(entry.path):
                    self.view.claim(entry)

    def _patch_spawn(self) -> None:
        """Reach the workers of `python -I` or `-E` too, which ignore `PYTHONPATH`."""
        spawn: Any = sys.modules["multiprocessing.spawn"]

        def preparation_data(original: Original, name: str) -> dict[str, Any]:
            return {**original(name), "gradwatch": _Entrance(self.view.scratch.root)}

        spawn.get_preparation_data = StandIn(spawn.get_preparation_data, preparation_data)


class _Entrance:
    """This class enters the view when it is unpickled, which a spawned worker does before it imports any of the
    program."""

    def __init__(self, root: str) -> None:
        self._root = root

    def __reduce__(self) -> tuple[object, ...]:
        return sys.modules["gradwatch.dry.entering"].enter, (self._root,)
