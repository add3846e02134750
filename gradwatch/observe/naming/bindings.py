"""This module notices when the program goes on with a tensor that is not the leaf, for `rebound-leaf` and
`non-leaf-param`.

After `w = w - lr * w.grad`, the name `w` refers to a new tensor. That is reported only once it does harm: a `.grad` is
`None`, a loss has no graph, or an optimizer finds no gradient on the old tensor. `tracking/accesses.py`,
`crashes.py` and `tracking/steps.py` call this module at those moments. A *path* is an expression by which the program
reaches a tensor, such as `w` or `params[0]`; see `paths.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor

from gradwatch.blame import source
from gradwatch.model.probe_events import NonLeafUsed, Rebound
from gradwatch.model.subjects import NOWHERE, Site, TensorState
from gradwatch.observe import graph, private
from gradwatch.observe.naming.names import Names
from gradwatch.observe.naming.paths import Path
from gradwatch.observe.naming.search import look_up
from gradwatch.observe.naming.sites import site_of, stack
from gradwatch.observe.private import Ref
from gradwatch.observe.tracking.leaves import TrackedLeaf

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_LEAVES = 64
Harm = Literal["read", "backward", "step"]
"""The harm shows at a read of `.grad`, at `backward()`, or at an optimizer's step."""


class Successor(NamedTuple):
    """This is the tensor that a path now leads to, in place of the leaf `old`."""

    old: TrackedLeaf
    path: Path
    tensor: Tensor


class EmptyRead(NamedTuple):
    """The line `site` has fetched this tensor's `.grad`, and found `None`."""

    ref: Ref
    site: Site


class Bindings:
    """When something has gone wrong, this class checks whether a leaf's variables now refer to other tensors."""

    def __init__(self, observer: Observer, names: Names) -> None:
        self.empty_read: EmptyRead | None = None
        """This is the latest `.grad` that the program fetched and found to be `None`."""
        self._observer = observer
        self._names = names

    def read_none(self, tensor: Tensor, frame: FrameType, latest: Collection[TrackedLeaf]) -> None:
        """Note that the program has fetched a `.grad` of `None` from a tensor that takes no part in training, and
        report it if the tensor has replaced a leaf or stands in for one. `latest` are the leaves of the latest backward
        pass."""
        observer = self._observer
        site = site_of(frame)
        node = tensor.grad_fn
        self.empty_read = EmptyRead(Ref(tensor), site)
        # A rebinding is suspected only if a backward pass has run since, and has given this tensor no `.grad`.
        if node is None:  # the tensor may have replaced a leaf that the latest pass did not reach
            named = () if tensor.requires_grad else self._names.by_path.values()
            suspects = [old for old in named if old not in latest]
        else:  # a recent pass may have gone through the tensor's `grad_fn`
            was_in_backward = any(private.sequence_number(node) in shape.numbers for shape in observer.shapes.recent)
            suspects = list(self._names.by_path.values()) if was_in_backward and not tensor.retains_grad else []
        # `used_at` is the line that last read the old leaf's gradient, as an update by hand does.
        suspects = [old for old in suspects if old.used_at and not tensor.is_nested and old.leaf.shape == tensor.shape]
        for successor in self._successors(suspects, stack(frame) if suspects else ()):
            if successor.tensor is tensor:
                self._report(successor, "read", site)
                return
        # The variable may never have held the leaf, as after `w = torch.randn(3, requires_grad=True) * 0.1`.
        if node is not None and (leaf := graph.sole_leaf(node)) is not None:
            tracked = observer.registry.find(leaf)
            # `derived` is set for a leaf that no variable holds, and that was named after such a result.
            if tracked and tracked.leaf.derived and private.get_grad(leaf) is not None:
                harm = "its `.grad` is read here, and is `None`"
                observer.emit(NonLeafUsed(tracked.leaf, tracked.leaf.name, tracked.leaf.derived, harm, site))

    def skipped(self, leaves: Iterable[TrackedLeaf], site: Site, frame: FrameType) -> None:
        """Look for a rebinding behind a step that has found no gradient on these leaves, which no module holds.

        A name that now refers to another optimized tensor is only a loop's variable.
        """
        if without_grad := list(islice(leaves, _MOST_LEAVES)):
            for successor in self._successors(without_grad, stack(frame)):
                tracked = self._observer.registry.find(successor.tensor)
                is_optimized = tracked and tracked.owner
                if not is_optimized and successor.path == successor.old.paths[0]:
                    self._report(successor, "step", site)

    def explain_crash(self, harm: Harm, site: Site, frames: Sequence[FrameType]) -> bool:
        """Report the rebindings that explain a crash, and return whether there were any.

        They are those whose new tensor is no trainable leaf. For a loss without a graph (`"backward"`), the old leaf
        must have been trained. For a `.grad` of `None` (`"read"`), one of the new tensors must be that of `empty_read`.
        """
        successors = self._successors(list(self._names.by_path.values())[-_MOST_LEAVES:], frames)
        untrained = [
            successor for successor in successors if not (successor.tensor.requires_grad and successor.tensor.is_leaf)
        ]
        if harm == "backward":
            untrained = [successor for successor in untrained if successor.old.used_at or successor.old.is_stepped]
        elif not (self.empty_read and any(successor.tensor is self.empty_read.ref() for successor in untrained)):
            return False
        for successor in untrained:
            self._report(successor, harm, site)
        return bool(untrained)

    def _successors(self, leaves: Iterable[TrackedLeaf], frames: Sequence[FrameType]) -> Iterator[Successor]:
        """For each leaf, yield the other tensor of its shape that one of its variables now refers to, if any."""
        for old in leaves:
            for path in old.paths:
                tensor = look_up(path, frames)
                if tensor is None or tensor is old.ref() or tensor.is_nested:
                    continue
                if tuple(tensor.shape) == old.leaf.shape:
                    yield Successor(old, path, tensor)
                    break

    def _report(self, successor: Successor, harm: Harm, harm_site: Site) -> None:
        """Emit `Rebound`, at the likeliest assignment to the name in the source."""
        old, path, tensor = successor
        made_at = NOWHERE if tensor.grad_fn is None else self._observer.shapes.origin(tensor.grad_fn).site
        near = old.used_at or harm_site
        assignments = source.rebindings(self._names.files, path.identifier)
        # Prefer the line that made the tensor, then the nearest at or after `near` in the same file.
        assignments.sort(
            key=lambda at: (
                at != made_at.file_line,
                at.file != near.file,
                at.line < near.line,
                abs(at.line - near.line),
            )
        )
        if assignments:
            site = Site(*assignments[0])
        elif made_at.line:
            site = made_at
        else:
            site = near
        before = TensorState(old.leaf.id, old.version, is_leaf=True, requires_grad=True)
        after = TensorState(id(tensor), private.version(tensor), tensor.is_leaf, tensor.requires_grad)
        is_inferred = site.file_line not in (made_at.file_line, near.file_line)
        self._observer.emit(Rebound(old.leaf, path.name, site, before, after, harm, harm_site, is_inferred))
