"""This module makes short labels for many tensors, such as "`model.*` (4 tensors)", and puts counts into words.

The rules use it for their messages, and the report's views for their tables.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence

_MOST_GLOBS = 3
_MOST_CHARACTERS_IN_A_PAIR = 40
_NUMBER = re.compile(r"\b\d+\b")


def pattern(names: Sequence[str]) -> str:
    """Return the narrowest glob that covers the names, cut at a dot or bracket: `model.encoder.*`."""
    if len(set(names)) == 1:
        return names[0]
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071
    stem = prefix[: max(prefix.rfind("."), prefix.rfind("[")) + 1]
    if not stem.endswith("["):
        return stem + "*"
    # The names differ in an index, and may agree again after it: `layers[*].weight`.
    rest = pattern([name[len(stem) :].partition("]")[2] for name in names])
    return f"{stem}*]{rest}"


def summarise(names: Sequence[str], known: Collection[str] = ()) -> str:
    """Return a label with one name or two short ones in full, and otherwise with up to three globs and the count.

    `known` are the names of all the run's tensors. No glob covers one of those that is not among `names`.
    """
    is_short_pair = len(names) == 2 and sum(map(len, names)) <= _MOST_CHARACTERS_IN_A_PAIR
    if len(names) <= 1 or is_short_pair:
        return " and ".join(f"`{name}`" for name in names)
    globs: list[str] = []
    for glob in _globs(names, set(known).difference(names)):
        if glob not in globs:
            globs.append(glob)
        if len(globs) > _MOST_GLOBS:
            break
    shown = ", ".join(f"`{glob}`" for glob in globs[:_MOST_GLOBS])
    if len(globs) > _MOST_GLOBS:
        shown += ", …"
    return f"{shown} ({len(names)} tensors)"


def _globs(names: Sequence[str], others: set[str]) -> Iterator[str]:
    """Yield globs that cover the names and none of `others`.

    If no single glob does, the names are split by their first part, else by kind of layer, and at worst one by one.
    """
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
    """Return one glob that covers all the names and none of `others`, or `None` if none of the usual forms does."""
    shared = pattern(names)
    if len(set(names)) == 1:
        return shared
    stem = shared.partition("*")[0]
    candidates = [shared, f"{stem}*{_common_ending([name[len(stem) :] for name in names])}"]
    by_layer = {f"{_layer(name)}.*" for name in names}
    without_numbers = {_NUMBER.sub("*", name) for name in names}
    for globs in (by_layer, without_numbers):
        if len(globs) == 1:
            candidates += globs
    for glob in candidates:
        covers = re.compile(".*".join(map(re.escape, glob.split("*")))).fullmatch
        if glob != "*" and all(map(covers, names)) and not any(map(covers, others)):
            return glob
    return None


def _common_ending(names: Sequence[str]) -> str:
    """Return the whole parts that all the names end in, such as `.norm.weight`, or an empty string."""
    ending = os.path.commonprefix([name[::-1] for name in names])[::-1]  # noqa: RUF071
    return ending[ending.index(".") :] if "." in ending else ""


def _first_part(name: str) -> str:
    return name.replace("[", ".").partition(".")[0]


def _layer(name: str) -> str:
    """Return the glob of a kind of layer, such as `model.blocks.*.norm` for `model.blocks.3.norm.weight`."""
    return _NUMBER.sub("*", name.rpartition(".")[0] or name)


def counted(number: int, noun: str) -> str:
    """Return a count with its noun, such as "1 step" or "3 backward passes"."""
    if number != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}"
