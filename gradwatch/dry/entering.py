"""This module puts the current process inside a dry run's view of the files (see `view.py`), until it ends.

The dry run's first process calls `enter`. Its Python descendants come in through `enter_at_start`. One whose script
exists only in the view, or differs there, is started again so that it reads that version.
"""

from __future__ import annotations

import io
import os
import sys
from importlib.machinery import SourceFileLoader

from gradwatch.dry import python_path, real
from gradwatch.dry.children import Children
from gradwatch.dry.functions import Functions
from gradwatch.dry.modules import Modules
from gradwatch.dry.natives import Natives
from gradwatch.dry.scratch import Scratch
from gradwatch.dry.view import View

_RUN_SCRIPT = "__import__('sys').modules['gradwatch.dry.entering'].run_script()"

_patchers: tuple[Functions, Modules, Natives, Children] | None = None
"""These have replaced the file functions of this process. That is done once, and only their view changes later."""


def write_sitecustomize(scratch: Scratch) -> None:
    """Write the module through which Python children enter this scratch folder's view."""
    text = python_path.sitecustomize(scratch.root, "entering")
    real.write(os.path.join(scratch.root, "sitecustomize.py"), text.encode())


def enter(root: str) -> View:
    """Enter the view that is kept in this folder. It takes the place of any that the process is in."""
    global _patchers
    if _patchers is None:
        view = View(Scratch(root))
        _patchers = Functions(view), Modules(view), Natives(view), Children(view)
        for patcher in _patchers:
            patcher.install()
    elif (view := _patchers[0].view).scratch.root != root:
        view = View(Scratch(root))
        for patcher in _patchers:
            patcher.view = view
    _patchers[-1].export()
    return view


def enter_at_start(root: str) -> None:
    """Enter from `sitecustomize`, and leave Python as it would have been without that."""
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
