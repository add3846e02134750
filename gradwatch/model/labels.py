"""This module makes short labels for many tensors, such as "`model.*` (4 tensors)", and puts counts into words.

The rules use it for their messages, and the report's views for their tables.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence

_MOST_GLOBS = 3
_NUMBER = re.compile(r"\b\d+\b")


def pattern(names: Sequence[str]) -> str:
    """Give the narrowest glob that covers the names, cut at a dot or bracket: `model.encoder.*`."""
    if len(set(names)) == 1:
        return names[0]
    first, last = min(names), max(names)
    prefix = first[: next((at for at, (a, b) in enumerate(zip(first, last)) if a != b), len(first))]
    stem = prefix[: max(prefix.rfind("."), prefix.rfind("[")) + 1]
    if not stem.endswith("["):
        return stem + "*"
    rest = pattern([name[len(stem) :].partition("]")[2] for name in names])
    return f"{stem}*]{rest}"


def summarise(names: Sequence[str], known: Collection[str] = ()) -> str:
    """Name a few tensors in full, and many by globs that cover none of the other `known` tensors."""
    quoted = [f"`{name}`" for name in names[:2]]
    if len(names) <= 1 or (len(names) == 2 and sum(map(len, names)) <= 40):
        return " and ".join(quoted)
    globs: list[str] = []
    for glob in _globs(names, set(known).difference(names)):
        if glob not in globs:
            globs.append(glob)
        if len(globs) > _MOST_GLOBS:
            break
    shown = ", ".join(f"`{glob}`" for glob in globs[:_MOST_GLOBS])
    return f"{shown}{', …' * (len(globs) > _MOST_GLOBS)} ({len(names)} tensors)"


def _globs(names: Sequence[str], others: set[str]) -> Iterator[str]:
    """Give one glob for all if that is safe, then one for each kind of layer, and at worst the names themselves."""
    if whole := _safe_glob(names, others):
        yield whole
        return
    for key in (_first_part, _layer, lambda name: name):
        families: dict[str, list[str]] = {}
        for name in names:
            families.setdefault(key(name), []).append(name)
        if len(families) > 1:
            for family in families.values():
                yield from _globs(family, others)
            return


def _safe_glob(names: Sequence[str], others: set[str]) -> str | None:
    shared = pattern(names)
    if len(set(names)) == 1:
        return shared
    stem = shared.partition("*")[0]
    ending = os.path.commonprefix([name[len(stem) :][::-1] for name in names])[::-1]  # noqa: RUF071
    ending = ending[ending.index(".") :] if "." in ending else ""
    numbered = {_NUMBER.sub("*", name) for name in names}
    layers = {f"{_layer(name)}.*" for name in names}
    for glob in (shared, f"{stem}*{ending}", *(label.pop() for label in (layers, numbered) if len(label) == 1)):
        covers = re.compile(".*".join(map(re.escape, glob.split("*")))).fullmatch
        if glob != "*" and all(map(covers, names)) and not any(map(covers, others)):
            return glob
    return None


def _first_part(name: str) -> str:
    return name.replace("[", ".").partition(".")[0]


def _layer(name: str) -> str:
    """Give the glob of a kind of layer, such as `model.blocks.*.norm` for `model.blocks.3.norm.weight`."""
    return _NUMBER.sub("*", name.rpartition(".")[0] or name)


def counted(number: int, noun: str) -> str:
    """Give a count with its noun, such as "1 step" or "3 backward passes"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
