"""Every probe, in the order in which they hear of a beginning."""

from __future__ import annotations

from gradwatch.observe.experiments.backwards import CustomBackwards
from gradwatch.observe.experiments.dependence import Dependence
from gradwatch.observe.probes.buffers import Buffers
from gradwatch.observe.probes.digests import Digests
from gradwatch.observe.probes.graphs import Graphs
from gradwatch.observe.probes.loads import Loads
from gradwatch.observe.probes.modes import Modes
from gradwatch.observe.probes.nonfinite_cause import NonfiniteCause
from gradwatch.observe.probes.options import Options
from gradwatch.observe.probes.predictions import Predictions
from gradwatch.observe.probes.probe import Probe
from gradwatch.observe.probes.retention import Retention
from gradwatch.observe.probes.samples import GradSamples, WeightSamples
from gradwatch.observe.probes.schedules import Schedules
from gradwatch.observe.probes.sizes import Sizes
from gradwatch.observe.probes.statistics import Statistics
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.probes.underflow import Underflows
from gradwatch.observe.probes.unused import UnusedLosses
from gradwatch.observe.probes.weighing import LossWeights
from gradwatch.observe.probes.writes import Writes
from gradwatch.observe.probes.zeros import Zeros

PROBES: tuple[type[Probe], ...] = (
    Tracing,  # first, so that the others find the lines of a pass, and it can act on what their events ask for
    Graphs,
    Predictions,
    CustomBackwards,  # its late work is on copies, and so less likely to crash than that of the next
    Dependence,  # before any probe hooks a node
    Retention,
    GradSamples,
    Zeros,
    NonfiniteCause,
    Loads,
    Modes,
    Buffers,
    Statistics,
    UnusedLosses,
    LossWeights,
    Underflows,
    Options,
    Schedules,
    Digests,
    Sizes,
    WeightSamples,
    Writes,
)
