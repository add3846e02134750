"""This module holds the one thing that flows back from the rules to the observer: a request for a slow measurement.

`Rule.ask` makes a request, and `observe/schedule/sampling.py` grants it within a budget. Some probes, and the watcher,
make requests too.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from gradwatch.model.subjects import Leaf


class Measurement(enum.Enum):
    VALUES = enum.auto()
    """Sample the steps, and also give samples of these leaves and their gradients round each pass and step."""
    GRAPH = enum.auto()
    """Read the graph of every pass, at least near its loss."""
    FORWARD_TRACE = enum.auto()
    """Trace the forward passes. The request's purpose is one of `trace.Purpose`."""


class Request(NamedTuple):
    """A request replaces its owner's earlier one for the same measurement and purpose, and nobody else's."""

    owner: str
    """This is the name of the rule or the probe that asks."""
    measurement: Measurement
    leaves: frozenset[Leaf]
    expires_at: int
    """This is the number of the last backward pass that it holds for. A number in the past withdraws it."""
    purpose: str = ""
    """It tells apart an owner's requests for one measurement."""
