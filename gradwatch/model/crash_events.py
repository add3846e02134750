"""These events explain an exception from PyTorch's autograd, so that a rule can name the lines that caused it.

`observe/crashes.py` sends them. In each, `site` is the user's line that raised. An error inside `backward()` is sent at
once, while the graph can still be read, and again with `is_fatal` if it ends the watched code or a notebook's cell. Any
other error is sent only then. The rule reports a fatal one as an error, and one that the program caught as a note.
"""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.model.subjects import NOWHERE, Leaf, Leaves, Origin, Site


class GraphFreed(NamedTuple):
    """A backward pass has reached a graph that an earlier one had freed. `freed-graph` reports it.

    The details keep their defaults where the tensor that leads into the old graph was not found.
    """

    site: Site
    is_fatal: bool = False
    names: tuple[str, ...] = ()
    """These are the variables that hold that tensor."""
    origin: Origin | None = None
    """This is the operation that made it."""
    freed_at: Site = NOWHERE
    """This is the earlier `backward()`."""
    is_same_loss: bool = False
    """This tells whether the loss itself is old, as when `backward()` is called on it twice."""
    used_at: Site = NOWHERE
    """This is the line that brought the old tensor into the new graph."""
    reached: Leaves = ()
    """The graph of the failed pass has these leaves."""


class ChangedInPlace(NamedTuple):
    """A tensor that backward needs, or a leaf, was changed in place. `modified-in-place` reports it."""

    site: Site
    is_fatal: bool = False
    names: tuple[str, ...] = ()
    """These are the variables that hold the changed tensor, as far as they are known."""
    leaf: Leaf | None = None
    """This is set where the saved tensor is a tracked leaf, which an optimizer's step has probably changed."""
    saved: Origin | None = None
    """This is the operation that saved the tensor for backward. It is `None` where autograd refused the change at once,
    because it was made to a leaf that requires grad."""
    changed: Origin = Origin("", NOWHERE)
    """This is the in-place operation. Its name is empty, and its site `NOWHERE`, where they are not known."""
    versions: tuple[int, int] | None = None
    """These are the tensor's `_version` when it was saved and now, from PyTorch's message."""
    reached: Leaves = ()
    """The graph of the failed pass has these leaves."""


class NoGradient(NamedTuple):
    """The loss has no graph, or with `is_read` the program used a `.grad` that was `None`. `missing-grad` reports
    it."""

    site: Site
    is_fatal: bool = False
    names: tuple[str, ...] = ()
    """These are the tensors that get no gradient."""
    cut: Origin | None = None
    """This is the operation that probably cut the graph, or `None` if none was found. Its name is "frozen" where those
    tensors do not require grad."""
    is_read: bool = False


Crash = GraphFreed | ChangedInPlace | NoGradient
