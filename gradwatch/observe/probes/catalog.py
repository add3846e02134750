"""This module lists the *probes*, the measurements that are too slow to make on every step.

`Observer` makes one of each. They are called in this order before a backward pass or a step, and in the opposite order
after it. `--capture`, `--record` and the experiments of `gradwatch check` add theirs later.
"""

from __future__ import annotations

from gradwatch.observe.probes.buffers import Buffers
from gradwatch.observe.probes.graphs import Graphs
from gradwatch.observe.probes.loads import Loads
from gradwatch.observe.probes.modes import Modes
from gradwatch.observe.probes.nonfinite_cause import NonfiniteCause
from gradwatch.observe.probes.options import Options
from gradwatch.observe.probes.predictions import Predictions
from gradwatch.observe.probes.probe import Probe
from gradwatch.observe.probes.read_ahead import ReadAheadCheck
from gradwatch.observe.probes.retention import Retention
from gradwatch.observe.probes.samples import Samples
from gradwatch.observe.probes.schedules import Schedules
from gradwatch.observe.probes.statistics import Statistics
from gradwatch.observe.probes.suspects import SuspectRows
from gradwatch.observe.probes.terms import Terms
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.probes.underflow import Underflows
from gradwatch.observe.probes.unused import UnusedLosses
from gradwatch.observe.probes.weights import Weights
from gradwatch.observe.probes.writes import Writes
from gradwatch.observe.probes.zeros import Zeros

PROBES: tuple[type[Probe], ...] = (
    Tracing,  # first, so that the others find the lines of a pass, and it can act on what their events ask for
    Terms,
    Graphs,
    Predictions,
    Retention,
    Samples,
    Zeros,
    NonfiniteCause,
    SuspectRows,
    ReadAheadCheck,
    Loads,
    Modes,
    Buffers,
    Statistics,
    UnusedLosses,
    Underflows,
    Options,
    Schedules,
    Weights,
    Writes,
)
