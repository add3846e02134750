"""This module wraps the iterator of a `DataLoader`, where a batch is still on the host and its indices are known.

One wrapper notes the indices that the sampler gives, which with workers is several batches early. The other pairs them
with the batch that comes out, and passes both to `observe/loaders.py`. That is how a report can name the samples behind
a loss spike or a NaN.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any

from torch.compiler import is_compiling

from gradwatch.model.weak import WeakTable
from gradwatch.observe import private
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.patching import Function, Patches, drop_own_frame, stand_in, unseen

_pending_indices = WeakTable[Any, dict[int, Any]]()
"""For each iterator, this holds the sampler's indices of the batches that have not come out yet, by the number of the
worker's task that fetches them. Without workers there is one such batch at a time, under the number 0."""


def _wrap_next_index(original: Function) -> Function:
    def next_index(iterator: Any) -> Any:
        try:
            indices = original(iterator)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if not is_compiling():
            kept = tuple(indices) if type(indices) is list else indices  # a sampler may refill its list
            _pending_indices.setdefault(iterator, {})[private.next_task(iterator)] = kept
        return indices

    return next_index


def _wrap_next(original: Function) -> Function:
    def next_batch(iterator: Any) -> Any:
        if is_compiling():
            return original(iterator)
        frame = sys._getframe(1)
        try:
            data = stand_in(frame)(original, (iterator,), {})  # its warning names the caller's line
        except BaseException as error:
            _fetched(iterator, None, frame, error)
            drop_own_frame(error)  # this wrapper's
            drop_own_frame(error)  # the stand-in's
            raise
        _fetched(iterator, data, frame, None)
        return data

    return next_batch


@unseen  # by `torch.compile`
def _fetched(iterator: Any, data: object, frame: FrameType, error: BaseException | None) -> None:
    """Report a batch, or the end of the loader. Its indices are `None` for an iterable data set, or if they cannot be
    told.

    A fetch that failed is not reported, nor is one on another thread than the first that trained.
    """
    pending = _pending_indices.get(iterator) or {}
    delivered = [pending.pop(task) for task in private.finished_tasks(iterator, list(pending))]
    indices = delivered[0] if len(delivered) == 1 and not private.is_iterable_loader(iterator) else None
    is_end = isinstance(error, StopIteration)
    if error is None or is_end:
        for observer in DISPATCHER.observers:
            # Of a batch that another thread fetches, nothing shows which pass it is for.
            if observer.registry.thread in (None, threading.get_ident()):
                DISPATCHER.call(observer, observer.loaders.fetched, iterator, indices, data, frame, is_end)


def install(patches: Patches) -> None:
    if private.LOADER_ITERATOR:
        patches.wrap(private.LOADER_ITERATOR, "__next__", _wrap_next)
        patches.wrap(private.LOADER_ITERATOR, private.NEXT_INDEX, _wrap_next_index)
        patches.on_undo(_pending_indices.clear)
