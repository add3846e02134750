"""This module works out the norm that an update's gradient had before clipping, for the report's curves and for the
search for spikes, which a clip would hide.

`accesses.py` calls `Norms.clipping` before each clip. When the update comes, `step_reads.py` (or `accesses.py`, for an
update without an optimizer) looks the clip up with `clip_of`, and hands it to `before_clipping`. A *leaf* is a tensor
that gets a `.grad`, and its *owner* is the optimizer that holds it, or `None`.
"""

from __future__ import annotations

import math
from types import FrameType
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from gradwatch.model.subjects import Optimizer
from gradwatch.observe import private, reading
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.leaves import NO_GRAD, LeafGroup, TrackedLeaf
from gradwatch.observe.tracking.running import owner_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_ROUNDING = 5e-7
"""Two of our own measurements of one norm may differ by this share."""
_HALF_ROUNDING = 0.025
"""The norm that a clip measures may be in half precision, and differ from ours by this share."""


class Clip(Struct, frozen=True):
    """This is the first clip of an optimizer's gradient since the latest pass."""

    tracked: list[TrackedLeaf]
    """These are all the optimizer's leaves, or the clipped ones if they have no optimizer."""
    numbers: Pending[list[Any]]
    """With a `limit`, the first number is the norm that the clip itself measured. Without one, the numbers are our own
    and add up to the squared norm."""
    limit: float | None
    """This is the clip's `max_norm`, or `None` where its own norm could not be used."""


class Norms:
    """This class remembers the clips since the latest backward pass, one for each optimizer."""

    def __init__(self, observer: Observer) -> None:
        self.clipped_at = -1
        """This is the latest pass that a clip has followed."""
        self._observer = observer
        self._clips: dict[Optimizer | None, Clip] = {}

    def clipping(self, group: LeafGroup, limit: float, norm: Pending[list[Any]] | None, frame: FrameType) -> None:
        """Remember a clip of `group` that `frame` is about to run. `norm` is what it has measured, if it clips by norm.

        That serves if it is the 2-norm of one optimizer's whole gradient. Otherwise the norm is measured here, unless
        several threads train. A clip is ignored if its limit is infinite, or under a dispatch mode or a transform.
        """
        observer = self._observer
        if limit == math.inf or private.is_intercepted():
            return
        if self.clipped_at != observer.pass_count:
            self._clips, self.clipped_at = {}, observer.pass_count
        owners = set(map(owner_of, group.tracked))
        is_two_norm = frame.f_code is private.CLIP_NORM and frame.f_locals["norm_type"] == 2
        for owner in owners.difference(self._clips):
            tracked = group.tracked
            if owner:
                for record in observer.optimizers.by_id.values():
                    if record.subject is owner:
                        tracked = record.tracked
            is_whole = len(owners) == 1 and (tracked == group.tracked or _has_no_other_grad(tracked, group))
            if norm is not None and is_two_norm and is_whole:
                self._clips[owner] = Clip(tracked, norm, limit)
            elif not observer.registry.is_threaded and (owner or len(owners) == 1):
                grads = map(private.get_grad, observer.registry.living(tracked).tensors)
                squares = reading.squares(list(filter(private.is_not_none, grads)))  # type: ignore[arg-type]
                self._clips[owner] = Clip(tracked, squares, limit=None)

    def forget_clips(self) -> None:
        """Forget the clips, as the program has written to a gradient since, so that their norms are out of date."""
        self.clipped_at = -1

    def clip_of(self, tracked: list[TrackedLeaf]) -> Clip | None:
        """Return the clip that the gradient of exactly these leaves has had since the latest pass."""
        clip = self._clips.get(tracked[0].owner) if tracked and self.clipped_at == self._observer.pass_count else None
        return clip if clip and (clip.tracked == tracked or set(clip.tracked) == set(tracked)) else None


def before_clipping(norm: float, clip: Clip) -> tuple[float, bool | None]:
    """From the norm that an update applies, return the norm before the clip, and whether the clip shrank it.

    If the clip's own norm could not be read, return `norm` and `None`.
    """
    numbers = clip.numbers.value()
    if clip.limit is None:
        before = math.sqrt(sum(filter(None, numbers)))
        return before, norm < before * (1 - _ROUNDING)
    if (before := numbers[0]) is None:
        return norm, None
    return before, before > clip.limit or norm < before * (1 - _HALF_ROUNDING)


def _has_no_other_grad(tracked: list[TrackedLeaf], clipped: LeafGroup) -> bool:
    return all(member.grad_state is NO_GRAD for member in set(tracked).difference(clipped.tracked))
