"""This module passes a dry run's view of the files on to the child processes that the program starts.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
The program's *view* of the files is the real disk with a scratch folder laid over it, which takes most writes (see
`view.py`). `entering.py` installs `Children` in each of its processes.

A Python child enters the view from a `sitecustomize` module in the scratch folder (see `python_path.py`). `PYTHONPATH`
is changed with `putenv` and not in `os.environ`, so the program does not see the change. Any other child, such as a
shell command, reads and writes the real disk, so the new files that its command line names are copied there first.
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
from gradwatch.dry.python_path import POPEN_CWD, POPEN_ENV, VARIABLE, environment_with, with_folder_first
from gradwatch.dry.view import View

_SHELL_PUNCTUATION = re.compile(r"""[\s<>|;&()'"=]+""")
_MOST_WORDS = 200
"""Only this many words of a command line are looked up as paths."""


class Children:
    """`install` replaces the functions that start a process or set `PYTHONPATH`.

    Each replacement is a method whose first argument is the original function.
    """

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
        real.putenv(VARIABLE, self._python_path(os.environ.get(VARIABLE)))

    def _python_path(self, value: Any) -> str:
        return with_folder_first(value, self.view.scratch.root)

    def _environment(self, environment: Mapping[Any, Any]) -> dict[Any, Any]:
        return environment_with(environment, self.view.scratch.root)

    def _putenv(self, original: Original, name: Any, value: Any) -> None:
        original(name, self._python_path(value) if os.fsdecode(name) == VARIABLE else value)
        if os.fsdecode(name) in CACHE_VARIABLES:
            self.view.exemptions.forget_caches()

    def _unsetenv(self, original: Original, name: Any) -> None:
        if os.fsdecode(name) == VARIABLE:
            real.putenv(VARIABLE, self._python_path(None))
        else:
            original(name)

    def _system(self, original: Original, command: Any) -> Any:
        self._prepare_named_files([command], None)
        return original(command)

    def _execute(self, original: Original, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        return original(path, argv, None if env is None else self._environment(env), **options)

    def _popen(self, original: Original, process: Any, *args: Any) -> Any:
        """Give the child our `PYTHONPATH`, and the scratch path of a working folder that exists only in the view."""
        arguments = list(args)
        words = arguments[0]
        if not is_path(words):  # it may be an iterator, which can be read only once
            words = arguments[0] = list(words)
        folder = arguments[POPEN_CWD]
        env = arguments[POPEN_ENV]
        self._prepare_named_files([words] if is_path(words) else words, folder)
        if env is not None:
            arguments[POPEN_ENV] = self._environment(env)
        if folder is not None:
            with suppress(OSError):
                if (entry := self.view.locate(folder)).is_in_scratch:
                    arguments[POPEN_CWD] = entry.disk_path
        return original(process, *arguments)

    def _prepare_named_files(self, command: list[Any], folder: Any) -> None:
        """Get the files that a command line names ready for a program which is not Python, and so sees only the disk.

        A new file in the scratch folder gets a real copy. A path in a new folder, which the command may create, is
        marked for removal. A file that was given other content before the run, such as an old commit's, cannot be
        passed on with that content. Unless it is Python source, it is noted, so that `compare --rev` can warn of it.
        """
        texts = [os.fsdecode(word) for word in command if is_path(word)]
        words = [word for text in texts for word in _SHELL_PUNCTUATION.split(text) if word]
        if not words or os.path.basename(words[0]).lower().startswith(("python", "torchrun")):
            return
        for word in list(dict.fromkeys(texts + words))[:_MOST_WORDS]:
            with suppress(OSError, ValueError):
                entry = self.view.locate(os.path.join(os.fsdecode(folder or ""), word))
                if entry.path in self.view.substituted:
                    if not word.endswith(".py"):
                        self.view.scratch.note("not substituted", entry.path)
                elif entry.is_in_scratch:
                    self.view.copy_to_real_path(entry.path, math.inf)
                elif entry.status is None and self.view.is_in_new_folder(entry.path):
                    self.view.remove_at_end(entry)

    def _patch_spawn(self) -> None:
        """Reach the workers of `python -I` or `-E` too, which ignore `PYTHONPATH`."""
        spawn: Any = sys.modules["multiprocessing.spawn"]

        def preparation_data(original: Original, name: str) -> dict[str, Any]:
            return {**original(name), "gradwatch": _EnterWhenUnpickled(self.view.scratch.root)}

        spawn.get_preparation_data = StandIn(spawn.get_preparation_data, preparation_data)


class _EnterWhenUnpickled:
    """Unpickling this object enters the view. A spawned worker does that before it imports any of the program."""

    def __init__(self, root: str) -> None:
        self._root = root

    def __reduce__(self) -> tuple[object, ...]:
        return sys.modules["gradwatch.dry.entering"].enter, (self._root,)
