"""This module puts the current process inside a dry run's view of the files, until the process ends.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
The program's *view* of the files is the real disk with a scratch folder laid over it, which takes most writes (see
`view.py`).

The dry run's first process calls `enter`. Its Python descendants come in through `enter_at_start`. If a descendant's
script exists only in the view, or differs there, the descendant is started again so that it reads that version.
"""

from __future__ import annotations

import io
import os
import sys
from importlib.machinery import SourceFileLoader
from typing import NamedTuple

from gradwatch.dry import python_path, real
from gradwatch.dry.children import Children
from gradwatch.dry.functions import Functions
from gradwatch.dry.modules import Modules
from gradwatch.dry.natives import Natives
from gradwatch.dry.scratch import Scratch
from gradwatch.dry.view import View

_RUN_SCRIPT = "__import__('sys').modules['gradwatch.dry.entering'].run_script()"


class _Patchers(NamedTuple):
    """These replace Python's file functions, its bytecode cache, the libraries' native writers and process creation."""

    functions: Functions
    modules: Modules
    natives: Natives
    children: Children


_patchers: _Patchers | None = None
"""They are installed once in a process, and only their view changes later. It is `None` outside a dry run."""


def write_sitecustomize(scratch: Scratch) -> None:
    """Write the module through which Python children enter this scratch folder's view."""
    text = python_path.sitecustomize(scratch.root, "entering")
    real.write(os.path.join(scratch.root, "sitecustomize.py"), text.encode())


def enter(root: str) -> View:
    """Enter the view whose scratch folder is `root`. It replaces any view that the process is already in."""
    global _patchers
    if _patchers is None:
        view = View(Scratch(root))
        _patchers = _Patchers(Functions(view), Modules(view), Natives(view), Children(view))
        for patcher in _patchers:
            patcher.install()
    elif _patchers.functions.view.scratch.root != root:
        view = View(Scratch(root))
        for patcher in _patchers:
            patcher.view = view
    _patchers.children.export()
    return _patchers.functions.view


def enter_at_start(root: str) -> None:
    """Enter the view from our `sitecustomize`, take its folder off `PYTHONPATH`, and run the one that it has hidden."""
    python_path.remove_folder(root)
    _restart_if_script_is_in_scratch(enter(root))
    python_path.run_next_sitecustomize()


def _restart_if_script_is_in_scratch(view: View) -> None:
    """The interpreter reads its script from the disk, so start it again with a command that reads it from the view."""
    if sys.argv[0] in ("", "-", "-c", "-m"):
        return
    try:
        script = view.locate(sys.argv[0])
    except OSError:
        return
    if script.is_in_scratch and not script.is_folder:
        if sys.platform == "win32":  # It has no `exec` that keeps the process.
            view.scratch.note("not substituted", script.path)
        else:
            flags = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "--"]
            os.execv(sys.executable, [sys.executable, *flags, "-c", _RUN_SCRIPT, *sys.argv])


def run_script() -> None:
    """Run the script in `sys.argv[1]` as `python` would, but read it through the view."""
    del sys.argv[0]
    path = os.path.join(os.getcwd(), sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, namespace)
