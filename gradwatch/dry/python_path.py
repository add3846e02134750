"""This module gets code of ours run at the start of a Python child process.

Python imports a module named `sitecustomize` as it starts. We write one into a private folder, and put that folder
first on the child's `PYTHONPATH`. The child takes the folder off again, so that the program never sees it.
In this way `children.py` keeps a dry run's children from changing the user's files, and `following.py` gets the
gradients of a child watched.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

VARIABLE = "PYTHONPATH"
POPEN_CWD, POPEN_ENV = 5, 6
"""These are the positions of `cwd` and `env` among the arguments of `Popen._execute_child`, on every platform."""
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))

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


def sitecustomize(folder: str, module: str) -> str:
    """Return the text of a `sitecustomize.py` for `folder`. It calls `gradwatch.dry.<module>.enter_at_start`."""
    return _SITECUSTOMIZE.format(folder=folder, package=PACKAGE_FOLDER, module=module)


def with_folder_first(value: Any, folder: str) -> str:
    """Return a value for `PYTHONPATH` with `folder` in front. The old `value` may be text, bytes or `None`."""
    others = os.fsdecode(value).split(os.pathsep) if value else []
    return os.pathsep.join([folder, *(other for other in others if other != folder)])


def environment_with(environment: Mapping[Any, Any], folder: str) -> dict[Any, Any]:
    """Return a copy of a child's environment whose `PYTHONPATH` begins with `folder`. Keys may be text or bytes."""
    others = {key: value for key, value in environment.items() if os.fsdecode(key) != VARIABLE}
    old_value = next((value for key, value in environment.items() if key not in others), None)
    return {**others, VARIABLE: with_folder_first(old_value, folder)}


def remove_folder(folder: str) -> None:
    """Take `folder` off this process's `PYTHONPATH`, and unset the variable if nothing else is on it."""
    others = [other for other in os.environ.get(VARIABLE, "").split(os.pathsep) if other != folder]
    os.environ[VARIABLE] = os.pathsep.join(others)
    if not others:
        del os.environ[VARIABLE]


def run_next_sitecustomize() -> None:
    """Run the `sitecustomize` that ours has hidden, if there is one."""
    ours = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import of ours is still under way, and looks for it there
