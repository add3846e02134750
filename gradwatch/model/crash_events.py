"""These events explain PyTorch's errors."""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.model.subjects import NOWHERE, Leaf, Origin, Site


class GraphFreed(NamedTuple):
    """A backward pass has reached a graph that an earlier one had freed."""

    site: Site
    is_fatal: bool = False
    names: tuple[str, ...] = ()
    origin: Origin | None = None
    freed_at: Site = NOWHERE
    is_same_loss: bool = False
    used_at: Site = NOWHERE


class ChangedInPlace(NamedTuple):
    """A tensor that backward needs, or a leaf, was changed in place."""

    site: Site
    is_fatal: bool = False
    names: tuple[str, ...] = ()
    leaf: Leaf | None = None
    saved: Origin | None = None
    """This is `None` where autograd refused the change at once, because it was made to a leaf."""
    changed: Origin = Origin("", NOWHERE)
    versions: tuple[int, int] | None = None


class NoGradient(NamedTuple):
    """The loss has no graph, or the program used a `.grad` that was `None`."""

    site: Site
    is_fatal: bool = False
    names: tuple[str, ...] = ()
    cut: Origin | None = None
    is_read: bool = False


Crash = GraphFreed | ChangedInPlace | NoGradient
