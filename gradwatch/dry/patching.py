"""This module replaces built-in functions, such as `os.stat`, by stand-ins that look like the originals.

A stand-in keeps the original's name, `repr` and pickling, and our frames are left out of its tracebacks. A dry run (a
run whose changes to files are thrown away) uses stand-ins to redirect the program's file operations, and `following.py`
uses them to get child processes watched.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

_FEATURE_SETS = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
_MODULES_WITH_CLASSES = ("pathlib", "glob")  # In Python 3.10 and 3.13, their classes keep functions of `os`.


class StandIn:
    """Calling this object calls `replacement(original, *args, **kwargs)`.

    Like a built-in function, and unlike one in Python, it does not become a method when a class keeps it. `paths` names
    the leading parameters that are paths. An `OSError` then shows them as the caller gave them.
    """

    def __init__(self, original: Any, replacement: Callable[..., Any], paths: tuple[str, ...] = ()) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._replacement = replacement
        self._paths = paths

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the replacement, and make any error look as if the original had raised it."""
        try:
            return self._replacement(self._original, *args, **kwargs)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno is not None:
                arguments = [*args, *(kwargs[name] for name in self._paths if name in kwargs)]
                for field, path in zip(("filename", "filename2"), arguments[: len(self._paths)]):
                    setattr(error, field, os.fspath(path) if isinstance(path, os.PathLike) else path)
            _drop_our_frames(error)
            raise

    def __instancecheck__(self, instance: object) -> bool:
        """Keep `isinstance` working where the original is a class, such as `safetensors.safe_open`."""
        return isinstance(instance, self._original)

    def __reduce__(self) -> str:
        return str(self._original.__qualname__)

    def __repr__(self) -> str:
        return repr(self._original)


def _drop_our_frames(error: BaseException) -> None:
    """Take this package's frames off the start of the error's traceback.

    This must stay a separate function: a traceback among the raising frame's locals would keep all its callers alive.
    """
    head = entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__package__") == __package__:
        entry = entry.tb_next
    error.__traceback__ = entry
    if head:  # Python 3.10 raises again with the old traceback, which can only be shortened.
        head.tb_next = entry


class MethodStandIn(StandIn):
    """This stand-in replaces a method, so the replacement gets the instance after the original."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def replace_method(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    setattr(owner, name, MethodStandIn(getattr(owner, name), replacement))


def replace_everywhere(stand_ins: Mapping[Any, StandIn], package: str = "") -> None:
    """Replace functions under every name that the loaded modules, or those of one package, have for them.

    This package's own modules keep the originals. Sets such as `os.supports_dir_fd` gain the stand-ins.
    """
    by_id = {id(original): stand_in for original, stand_in in stand_ins.items()}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or not name.startswith(package) or name.startswith(__package__):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
        if not by_id.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update({key: by_id[id(value)] for key, value in namespace.items() if id(value) in by_id})
        if name.partition(".")[0] in _MODULES_WITH_CLASSES:
            for owner in [value for value in namespace.values() if isinstance(value, type)]:
                _replace_in_class(owner, by_id)
    for features in _FEATURE_SETS:
        features.update(stand_in for original, stand_in in stand_ins.items() if original in features)


def _replace_in_class(owner: type, stand_ins_by_id: Mapping[int, StandIn]) -> None:
    for name, value in list(vars(owner).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if stand_in := stand_ins_by_id.get(id(function)):
            setattr(owner, name, stand_in)
