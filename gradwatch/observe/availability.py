"""This module looks up PyTorch's private names for `private.py`, and remembers which rules are lost where this version
of torch lacks one."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch

from gradwatch.model.errors import UnsupportedTorch

LOST: dict[str, tuple[str, ...]] = {}
"""This maps what this version of torch lacks, as the end of a sentence, to the rules that cannot do without it."""


def lacking(what: str) -> str:
    """Give the reason for a lost check, as a phrase that begins with the version of torch."""
    return f"torch {torch.__version__} {what}"


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def required(path: str) -> Any:
    """Give the object with this dotted path, or raise `UnsupportedTorch`."""
    if (found := _find(path)) is None:
        raise UnsupportedTorch(lacking(f"has no `{path}`"))
    return found


def optional(path: str, fallback: object, rules: Iterable[str] = ()) -> Any:
    """Give the object with this dotted path. Where it is gone, give `fallback`, and note that `rules` are lost."""
    if (found := _find(path)) is not None:
        return found
    if rules := tuple(rules):
        LOST[lacking(f"has no `{path}`")] = rules
    return fallback


def code_of(path: str, rules: Iterable[str] = ()) -> Any:
    """Give the code of a Python function, by which its frames are known, or `None` where there is no such code."""
    code = getattr(inspect.unwrap(_find(path) or print), "__code__", None)
    if code is None and (rules := tuple(rules)):
        LOST[lacking(f"has no Python function `{path}`")] = rules
    return code


def patch_point(path: str, caller: str, rules: Iterable[str] | None) -> tuple[Any, str]:
    """Give the owner and the name of a function to patch. With `None` for `rules`, every check needs it.

    A patch is only heard while `caller` is Python code that looks the name up. Where that no longer holds, or the
    function is gone, the owner is a placeholder on which a patch has no effect.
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
