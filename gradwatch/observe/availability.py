"""This module looks up PyTorch's private names for `private.py`, as that is imported.

If this version of torch lacks a name that everything needs, it raises `UnsupportedTorch`. If only some rules need the
name, it notes them in `LOST`. Each observer then turns those rules off, and the report lists them as unchecked.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch

from gradwatch.model.errors import UnsupportedTorch

LOST: dict[str, tuple[str, ...]] = {}
"""This maps each reason, such as "torch 2.6 has no `x`", to the names of the rules that cannot run because of it."""


def lacking(what: str) -> str:
    """Return the reason for a lost check, as a phrase that begins with the version of torch."""
    return f"torch {torch.__version__} {what}"


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def required(path: str) -> Any:
    """Return the object with this dotted path, or raise `UnsupportedTorch`."""
    if (found := _find(path)) is None:
        raise UnsupportedTorch(lacking(f"has no `{path}`"))
    return found


def optional(path: str, fallback: object, rules: Iterable[str] = ()) -> Any:
    """Return the object with this dotted path. Where it is gone, return `fallback`, and note that `rules` are lost."""
    if (found := _find(path)) is not None:
        return found
    if rules := tuple(rules):
        LOST[lacking(f"has no `{path}`")] = rules
    return fallback


def code_of(path: str, rules: Iterable[str] = ()) -> Any:
    """Return a Python function's code object, by which its frames are recognised. Where there is none, return `None`,
    and note that `rules` are lost."""
    function = _find(path)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    if code is None and (rules := tuple(rules)):
        LOST[lacking(f"has no Python function `{path}`")] = rules
    return code


def patch_point(path: str, caller: str, rules: Iterable[str] | None) -> tuple[Any, str]:
    """Return the owner and the name of the Python function `path`, for `Patches.wrap`.

    A patch takes effect only if the function `caller` still looks that name up. If it does not, or `path` is missing,
    `rules` are lost, and the owner is a placeholder that can be patched to no effect. `None` for `rules` means that
    every check needs the patch, so `UnsupportedTorch` is raised instead.
    """
    owner, _, name = path.rpartition(".")
    if not inspect.isfunction(_find(path)):
        problem = lacking(f"has no Python function `{path}`")
    elif name not in getattr(code_of(caller), "co_names", ()):
        problem = lacking(f"no longer calls `{path}`")
    else:
        return _find(owner), name
    if rules is None:
        raise UnsupportedTorch(problem)
    LOST[problem] = tuple(rules)
    return SimpleNamespace(**{name: lambda: None}), name
