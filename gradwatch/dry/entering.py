"""This module puts a process inside the view, for good."""

from __future__ import annotations

import io
import os
import sys
from importlib.machinery import SourceFileLoader

from gradwatch.dry import following, real
from gradwatch.dry.children import Children
from gradwatch.dry.functions import Functions
from gradwatch.dry.modules import Modules
from gradwatch.dry.natives import Natives
from gradwatch.dry.scratch import Scratch
from gradwatch.dry.view import View

_RUN_SCRIPT = "__import__('sys').modules['gradwatch.dry.entering'].run_script()"

_parts: tuple[Functions, Modules, Natives, Children] | None = None


def write_sitecustomize(scratch: Scratch) -> None:
    text = following.sitecustomize(scratch.root, "entering")
    real.write(os.path.join(scratch.root, "sitecustomize.py"), text.encode())


def enter(root: str) -> View:
    """Enter the view that is kept in this folder. It takes the place of any that the process is in."""
    global _parts
    if _parts is None:
        view = View(Scratch(root))
        _parts = Functions(view), Modules(view), Natives(view), Children(view)
        for part in _parts:
            part.install()
    elif (view := _parts[0].view).scratch.root != root:
        view = View(Scratch(root))
        for part in _parts:
            part.view = view
    _parts[-1].export()
    return view


def enter_at_start(root: str) -> None:
    """Enter from `sitecustomize`, and leave Python as it would have been without that."""
    following.leave_python_path(root)
    _restart_for_held_script(enter(root))
    following.run_next_sitecustomize()


def _restart_for_held_script(view: View) -> None:
    """The interpreter reads its script from the disk, so start it again with a command that reads it from the view."""
    if sys.argv[0] in ("", "-", "-c", "-m"):
        return
    try:
        script = view.locate(sys.argv[0])
    except OSError:
        return
    if script.is_held and not script.is_folder:
        if sys.platform == "win32":  # It has no `exec` that keeps the process.
            view.scratch.note("unserved", script.path)
        else:
            flags = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "--"]
            os.execv(sys.executable, [sys.executable, *flags, "-c", _RUN_SCRIPT, *sys.argv])


def run_script() -> None:
    del sys.argv[0]
    path = os.path.join(os.getcwd(), sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, namespace)
