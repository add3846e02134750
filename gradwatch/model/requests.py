"""This module holds the one thing that flows back from the rules to the observer: a request for a slow measurement.

The observer, which hooks into PyTorch, normally reads values on only a few steps. A rule that suspects a fault asks for
more through `Rule.ask`, and `observe/schedule/sampling.py` grants that within a budget. The results arrive as events.
The observer's own checks (its *probes*) and `run/watcher.py` make requests too.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from gradwatch.model.subjects import Leaf


class Measurement(enum.Enum):
    VALUES = enum.auto()
    """Read values on every step, and send a few elements of the requested leaves and of their gradients."""
    GRAPH = enum.auto()
    """Send the autograd graph of every backward pass, at least the part near its loss."""
    FORWARD_TRACE = enum.auto()
    """Trace the forward passes. The request's purpose is one of `trace.Purpose`."""


class Request(NamedTuple):
    """A request replaces its owner's earlier one for the same measurement and purpose, and nobody else's."""

    owner: str
    """This is the name of the rule or the probe that asks."""
    measurement: Measurement
    leaves: frozenset[Leaf]
    """These are the tensors to measure. It is empty for a measurement that is about no particular ones."""
    expires_at: int
    """This is the number of the last backward pass that it holds for. A number in the past withdraws it."""
    purpose: str = ""
    """It tells apart an owner's requests for one measurement."""
