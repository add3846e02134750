"""The one thing that flows back from the rules to the observer: a request for a costly measurement."""

from __future__ import annotations

import enum
from typing import NamedTuple

from gradwatch.model.subjects import Leaf


class Measurement(enum.Enum):
    VALUES = enum.auto()
    """Sample the steps, and also give samples of these leaves and their gradients round each pass and step."""
    ZEROS = enum.auto()
    """Find the operation that turns these leaves' gradient into zeros."""
    CUTS = enum.auto()
    """Find the line that cuts these leaves off from the loss."""
    WRITES = enum.auto()
    """Find the line that overwrites these leaves."""
    TERMS = enum.auto()
    """Find out where the terms of the loss that have no gradient come from."""
    DROPPED_UPDATES = enum.auto()
    """Find out whether an update of these leaves is computed and never used."""
    SCALARS = enum.auto()
    """Find the scalars that have a graph and reach no backward pass."""
    STATISTICS = enum.auto()
    """Find out what the forward passes that go to no backward pass are for."""
    GRAPH = enum.auto()
    """Read the graph of every pass, at least near its loss."""


class Request(NamedTuple):
    """It replaces its owner's earlier request for the same measurement and purpose, and nobody else's."""

    owner: str
    measurement: Measurement
    leaves: frozenset[Leaf]
    expires_at: int
    """The number of the last backward pass that it holds for. A number in the past withdraws it."""
    purpose: str = ""
    """It tells apart an owner's requests for one measurement."""
