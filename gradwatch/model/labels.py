"""Short labels for many tensors."""

from __future__ import annotations

from collections.abc import Sequence


def pattern(names: Sequence[str]) -> str:
    """The narrowest glob that covers the names, cut at a dot or bracket: `model.encoder.*`."""
    if len(set(names)) == 1:
        return names[0]
    first, last = min(names), max(names)
    prefix = first[: next((at for at, (a, b) in enumerate(zip(first, last)) if a != b), len(first))]
    stem = prefix[: max(prefix.rfind("."), prefix.rfind("[")) + 1]
    return stem + "*" + "]" * (stem.endswith("[") and all(name.endswith("]") for name in names))


def summarise(names: Sequence[str]) -> str:
    """Name a few tensors in full, and many by what they share."""
    quoted = [f"`{name}`" for name in names[:2]]
    if len(names) <= 1 or (len(names) == 2 and sum(map(len, names)) <= 40):
        return " and ".join(quoted)
    if (shared := pattern(names)) != "*":
        return f"`{shared}` ({len(names)} tensors)"
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(name.replace("[", ".").partition(".")[0], []).append(name)
    shown = [f"`{pattern(family)}`" for family in list(families.values())[:3]]
    return f"{', '.join(shown)}{', …' if len(families) > 3 else ''} ({len(names)} tensors)"


def counted(number: int, noun: str) -> str:
    """`1 step`, `3 backward passes`."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
