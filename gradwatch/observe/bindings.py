"""Notices when the program goes on with a tensor that is not the leaf: one that took its name, or a result of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Literal, NamedTuple

from torch import Tensor

from gradwatch.blame import source
from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE, Identity, Line, Site
from gradwatch.observe import graph, private
from gradwatch.observe.context import Context
from gradwatch.observe.names import Path, look_up
from gradwatch.observe.private import Ref
from gradwatch.observe.sites import stack
from gradwatch.observe.stamps import origin_of
from gradwatch.observe.tracking import Tracked

_MOST_LEAVES = 64
_MOST_SITES = 32
Harm = Literal["read", "backward", "step"]


class Successor(NamedTuple):
    old: Tracked
    path: Path
    ref: Ref


class Bindings:
    def __init__(self, context: Context) -> None:
        self.empty_read: tuple[Ref, Site] | None = None
        """The latest `.grad` that the program fetched and found to be `None`."""
        self._context = context
        self._recent: dict[Line, list[Tracked]] = {}
        """Each backward line's latest leaves that plain variables refer to, dead or alive."""
        self._untrained: dict[int, Successor] = {}

    def before_backward(self, site: Site, frames: Sequence[FrameType], walked: graph.Graph) -> None:
        self._untrained = {
            id(tensor): found
            for found, tensor in self._successors(self._recent.get(site.place, ()), frames)
            if found.old.used_at
            and (not tensor.requires_grad or (tensor.grad_fn in walked.edges and not tensor.retains_grad))
        }

    def after_backward(self, site: Site, reached: Iterable[Tracked]) -> None:
        self._recent.pop(site.place, None)
        self._recent[site.place] = [tracked for tracked in reached if tracked.paths][:_MOST_LEAVES]
        if len(self._recent) > _MOST_SITES:
            del self._recent[next(iter(self._recent))]

    def read_none(self, tensor: Tensor, site: Site) -> None:
        self.empty_read = Ref(tensor), site
        found = self._untrained.get(id(tensor))
        if found and found.ref() is tensor:
            self._report(found, tensor, "read", site, is_certain=False)
        elif tensor.grad_fn is not None and (leaf := graph.sole_leaf(tensor.grad_fn)) is not None:
            tracked = self._context.registry.find(leaf)
            if tracked and tracked.leaf.derived and tracked.grad is not None:
                harm = "its `.grad` is read here, and is `None`"
                self._context.emit(ev.NonLeafUsed(tracked.leaf, tracked.leaf.name, tracked.leaf.derived, harm, site))

    def starved(self, leaves: Iterable[Tracked], site: Site, frame: FrameType) -> None:
        if bare := [tracked for tracked in leaves if tracked.paths][:_MOST_LEAVES]:
            for found, tensor in self._successors(bare, stack(frame)):
                self._report(found, tensor, "step", site, is_certain=False)

    def explain_crash(self, harm: Harm, site: Site, frames: Sequence[FrameType]) -> bool:
        """Blame a rebinding, if there was one, for a `.grad` of `None` or a loss without a graph."""
        statement = source.statement(site.place)
        mentioned = source.mentions(statement) if statement else set()
        culprit = self.empty_read[0]() if self.empty_read else None
        recent = [tracked for leaves in self._recent.values() for tracked in leaves]
        untrained = [
            (found, tensor)
            for found, tensor in self._successors(recent, frames)
            if not (tensor.requires_grad and tensor.is_leaf)
        ]
        is_cause = harm == "backward" or any(t is culprit or f.path.identifier in mentioned for f, t in untrained)
        reported = [self._report(found, tensor, harm, site, harm == "read") for found, tensor in untrained if is_cause]
        return any(reported)

    def _successors(self, leaves: Iterable[Tracked], frames: Sequence[FrameType]) -> Iterator[tuple[Successor, Tensor]]:
        for old in leaves:
            for path in old.paths:
                tensor = look_up(path, frames)
                is_other = tensor is not None and tensor is not old.ref() and not tensor.is_nested
                if tensor is not None and is_other and tuple(tensor.shape) == old.leaf.shape:
                    yield Successor(old, path, Ref(tensor)), tensor
                    break

    def _report(self, found: Successor, tensor: Tensor, harm: Harm, harm_site: Site, is_certain: bool) -> bool:
        """Unless `is_certain`, the source must show the name being given a value computed from itself."""
        old, name = found.old, found.path.identifier
        made = NOWHERE if tensor.grad_fn is None else origin_of(tensor.grad_fn).site
        near = old.used_at or harm_site
        places = source.rebindings(self._context.registry.files, name)
        places.sort(
            key=lambda at: (at != made.place, at.file != near.file, at.line < near.line, abs(at.line - near.line))
        )
        if not places and not is_certain:
            return False
        site = Site(*places[0]) if places else made if made.line else near
        before = Identity(old.leaf.id, old.leaf.version, True, True)
        after = Identity(id(tensor), private.version(tensor), tensor.is_leaf, tensor.requires_grad)
        self._context.emit(ev.Rebound(old.leaf, found.path.name, site, before, after, harm, harm_site))
        return True
