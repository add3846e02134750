"""This module passes a watch on to the Python programs that a process starts, through a `sitecustomize` module.

Its folder is on `PYTHONPATH` only while a child is being started, and a Python child takes it off again, so no Python
program sees it. Such a child loads this module and little else until it imports torch.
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

_PATH = "PYTHONPATH"
_ENV = 6  # among the arguments of `Popen._execute_child`, on every platform
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# It runs in any Python that the program starts, which may be an old one, or may not have gradwatch installed.
# An empty stand-in for the package spares each child the import of all the rest.
_SITECUSTOMIZE = """\
import sys
sys.path[:] = [folder for folder in sys.path if folder != {folder!a}]
if sys.version_info >= (3, 10):
    is_loaded = "gradwatch" in sys.modules
    if not is_loaded:
        sys.modules["gradwatch"] = type(sys)("gradwatch")
        sys.modules["gradwatch"].__path__ = [{package!a}]
    try:
        from gradwatch.dry.{module} import enter_at_start
    finally:
        if not is_loaded:
            del sys.modules["gradwatch"]
    enter_at_start({folder!a})
"""

_folder: Callable[[], str | None] | None = None
_waiting: list[Callable[[], None]] = []
"""Each of these takes back one way in which this process would begin to be watched."""


def sitecustomize(folder: str, module: str = "following") -> str:
    """Give the text of the module, which calls `enter_at_start` of a module of this package."""
    return _SITECUSTOMIZE.format(folder=folder, package=_PACKAGE, module=module)


def pass_on(folder: Callable[[], str | None]) -> None:
    """Have children start with the `sitecustomize` in this folder, which is asked for as each one starts."""
    global _folder
    is_installed, _folder = _folder is not None, folder
    if not is_installed:
        os.system = StandIn(os.system, _with_inherited_path)
        if hasattr(os, "posix_spawn"):  # `subprocess` gives it `os.environ`
            os.posix_spawn = StandIn(os.posix_spawn, _with_given_environment)
        AfterImport("subprocess", lambda: replace_method(sys.modules["subprocess"].Popen, "_execute_child", _popen))


def _python_path(own: Any) -> str | None:
    folder = _folder() if _folder else None
    others = os.fsdecode(own).split(os.pathsep) if own else []
    return folder and os.pathsep.join(others if folder in others else [folder, *others])


def _environment(given: Mapping[Any, Any]) -> Mapping[Any, Any]:
    others = {key: value for key, value in given.items() if os.fsdecode(key) != _PATH}
    path = _python_path(next((value for key, value in given.items() if key not in others), None))
    return {**others, _PATH: path} if path else given


def _with_inherited_path(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    own = os.environ.get(_PATH)
    if path := _python_path(own):
        os.putenv(_PATH, path)
    try:
        return original(*args, **kwargs)
    finally:
        os.unsetenv(_PATH) if own is None else os.putenv(_PATH, own)


def _with_given_environment(original: Callable[..., Any], path: Any, argv: Any, env: Any, **options: Any) -> Any:
    return original(path, argv, None if env is None else _environment(env), **options)


def _popen(original: Callable[..., Any], process: Any, *args: Any) -> Any:
    if args[_ENV] is None:
        return _with_inherited_path(original, process, *args)
    return original(process, *args[:_ENV], _environment(args[_ENV]), *args[_ENV + 1 :])


def enter_at_start(folder: str) -> None:
    """Get ready to be watched from the import of torch, or from the first use of `multiprocessing`."""
    leave_python_path(folder)
    pass_on(lambda: folder if os.path.isdir(folder) else None)
    os.execv = StandIn(os.execv, _with_inherited_path)
    os.execve = StandIn(os.execve, _with_given_environment)

    def await_children() -> None:
        process = sys.modules["multiprocessing.process"].BaseProcess
        original = process.start

        def start(child: Any) -> None:
            _join(folder)
            process.start(child)

        process.start = start
        _waiting.append(lambda: setattr(process, "start", original))

    _waiting.append(AfterImport("torch", lambda: _join(folder)).cancel)
    _waiting.append(AfterImport("multiprocessing.process", await_children).cancel)
    run_next_sitecustomize()


def stay_apart() -> None:
    """This process starts a watch of its own, so the one that was passed on is not to begin."""
    while _waiting:
        _waiting.pop()()


def _join(folder: str) -> None:
    stay_apart()
    try:
        if "gradwatch" not in sys.modules:  # this Python may not have it on its path
            spec: Any = spec_from_file_location("gradwatch", os.path.join(_PACKAGE, "__init__.py"))
            sys.modules["gradwatch"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["gradwatch"])
        import_module("gradwatch.cli.descendant").join(folder)
    except ImportError as error:
        sys.modules.pop("gradwatch", None)
        with suppress(Exception):
            sys.stderr.write(f"gradwatch: a process of {sys.executable} goes unwatched: {error}\n")


def leave_python_path(folder: str) -> None:
    others = [other for other in os.environ.get(_PATH, "").split(os.pathsep) if other != folder]
    os.environ[_PATH] = os.pathsep.join(others)
    if not others:
        del os.environ[_PATH]


def run_next_sitecustomize() -> None:
    """Run the `sitecustomize` that ours has hidden, if there is one."""
    ours = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
