"""This module gets the Python programs that a watched process starts, such as a launcher's ranks, watched too.

It serves every `gradwatch run`, and not only dry runs. A *watch* is gradwatch's observation of one process.

The parent (`cli/session.py`) calls `pass_on`. That puts the run's shared folder, which has a `sitecustomize` module, on
`PYTHONPATH`, only while a child is being started (see `python_path.py`). The child then runs `enter_at_start`, and
loads little else until it imports torch, or starts a `multiprocessing` child. At that point `cli/descendant.py` starts
its watch.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from gradwatch.dry.importing import AfterImport
from gradwatch.dry.patching import StandIn, replace_method
from gradwatch.dry.python_path import (
    PACKAGE_FOLDER,
    POPEN_ENV,
    VARIABLE,
    environment_with,
    remove_folder,
    run_next_sitecustomize,
    with_folder_first,
)

_get_folder: Callable[[], str | None] | None = None
_cancel_triggers: list[Callable[[], None]] = []
"""Each of these functions cancels one trigger, such as the import of torch, that would start this process's watch."""


def pass_on(get_folder: Callable[[], str | None]) -> None:
    """Have Python children start with our `sitecustomize`.

    `get_folder` is called as each child starts. It returns the module's folder, or `None` to leave the child unwatched.
    """
    global _get_folder
    is_installed = _get_folder is not None
    _get_folder = get_folder
    if not is_installed:
        os.system = StandIn(os.system, _with_inherited_path)
        if hasattr(os, "posix_spawn"):  # `subprocess` gives it `os.environ`
            os.posix_spawn = StandIn(os.posix_spawn, _with_given_environment)
        AfterImport("subprocess", lambda: replace_method(sys.modules["subprocess"].Popen, "_execute_child", _popen))


def _folder_for_child() -> str | None:
    return _get_folder() if _get_folder else None


def _environment(environment: Mapping[Any, Any]) -> Mapping[Any, Any]:
    folder = _folder_for_child()
    return environment_with(environment, folder) if folder else environment


def _with_inherited_path(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function whose child inherits this process's environment, with our folder on `PYTHONPATH` meanwhile."""
    old_value = os.environ.get(VARIABLE)
    if folder := _folder_for_child():
        os.putenv(VARIABLE, with_folder_first(old_value, folder))
    try:
        return original(*args, **kwargs)
    finally:
        if old_value is None:
            os.unsetenv(VARIABLE)
        else:
            os.putenv(VARIABLE, old_value)


def _with_given_environment(original: Callable[..., Any], path: Any, argv: Any, env: Any, **options: Any) -> Any:
    return original(path, argv, None if env is None else _environment(env), **options)


def _popen(original: Callable[..., Any], process: Any, *args: Any) -> Any:
    if args[POPEN_ENV] is None:
        return _with_inherited_path(original, process, *args)
    return original(process, *args[:POPEN_ENV], _environment(args[POPEN_ENV]), *args[POPEN_ENV + 1 :])


def enter_at_start(folder: str) -> None:
    """In a new child, arrange for the watch to start at the import of torch or at its first `multiprocessing` child.

    Until then it passes `folder` on to its own children, and to a program that replaces it through `exec`.
    """
    remove_folder(folder)
    pass_on(lambda: folder if os.path.isdir(folder) else None)
    os.execv = StandIn(os.execv, _with_inherited_path)
    os.execve = StandIn(os.execve, _with_given_environment)

    def watch_from_first_child() -> None:
        """Start the watch just before this process starts a child, so that the child is watched too."""
        process = sys.modules["multiprocessing.process"].BaseProcess
        original = process.start

        def start(child: Any) -> None:
            _start_watch(folder)
            process.start(child)  # `_start_watch` has taken this wrapper off, and the watch has put in its own

        process.start = start
        _cancel_triggers.append(lambda: setattr(process, "start", original))

    _cancel_triggers.append(AfterImport("torch", lambda: _start_watch(folder)).cancel)
    _cancel_triggers.append(AfterImport("multiprocessing.process", watch_from_first_child).cancel)
    run_next_sitecustomize()


def cancel_inherited_watch() -> None:
    """Keep the watch that a parent has passed on from starting, as when this process starts one of its own."""
    while _cancel_triggers:
        _cancel_triggers.pop()()


def _start_watch(folder: str) -> None:
    """Import gradwatch and join the run whose shared folder this is. If the import fails, say so and go on."""
    cancel_inherited_watch()
    try:
        if "gradwatch" not in sys.modules:  # this Python may not have it on its path
            spec: Any = spec_from_file_location("gradwatch", os.path.join(PACKAGE_FOLDER, "__init__.py"))
            sys.modules["gradwatch"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["gradwatch"])
        import_module("gradwatch.cli.descendant").join(folder)
    except ImportError as error:
        sys.modules.pop("gradwatch", None)
        with suppress(Exception):
            sys.stderr.write(f"gradwatch: a process of {sys.executable} goes unwatched: {error}\n")
