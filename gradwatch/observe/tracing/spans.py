"""This module keeps the result of line tracing: which line of Python made which autograd nodes.

Autograd gives each new node the next *sequence number* of its thread. So the nodes that one line makes are a range of
numbers, called a span, and a node's line can be looked up from its number alone. `lines.py` adds the spans, and
`shapes.py` looks them up when a finding has to point at a forward operation.
"""

from __future__ import annotations

import bisect
import weakref
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import nn

from gradwatch.model.subjects import Site

_MOST_SHARED = 1 << 17
"""Once this many numbers are known to be used by several threads, no more are noted."""
_FIRST_SPANS = 1024
"""This many of the earliest spans are kept for good, since a tensor that is made with the model lasts as long."""
_RECENT_SPANS = 1024
"""`forget_before` also keeps this many spans just before its number."""
_FEWEST_DROPPED = 1024
"""It drops spans only when more than this many would go."""
_start_of = attrgetter("start")


class Span(NamedTuple):
    """This is a line that made the nodes with sequence numbers from `start` up to, but not including, `end`."""

    start: int
    end: int
    site: Site
    module: weakref.ref[nn.Module] | None
    """This is the innermost module that was running."""


class Spans(list[Span]):
    """These are one thread's spans, in the order of their numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._shared: set[int] = set()
        """Another thread is known to have given out these sequence numbers too."""

    def find(self, number: int) -> Span | None:
        """Return the span of the node with this sequence number, or `None` if it was not traced, has been forgotten, or
        may be another thread's."""
        index = bisect.bisect_right(self, number, key=_start_of) - 1
        is_traced = index >= 0 and number < self[index].end
        return self[index] if is_traced and number not in self._shared else None

    def note_graph(self, numbers: Sequence[int]) -> None:
        """Look for numbers that two of a graph's nodes have. Those come from several threads, so `find` skips them."""
        if len(self._shared) < _MOST_SHARED:
            self._shared.update(number for number, count in Counter(numbers).items() if count > 1)

    def forget_before(self, number: int) -> None:
        """Drop most of the spans before this sequence number, so that memory stays flat."""
        end = bisect.bisect_left(self, number, key=_start_of) - _RECENT_SPANS
        if end - _FIRST_SPANS > _FEWEST_DROPPED:
            del self[_FIRST_SPANS:end]
