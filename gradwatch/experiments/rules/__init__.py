"""This package holds the rules that judge what the experiments of `gradwatch check` measure.

An experiment is extra work that `experiments/observe/` does on a few passes, such as a further backward pass or a look
at the loaders. `run/experiments.py` adds these rules to a watch that has experiments on.
"""

from gradwatch.experiments.rules.dropped_samples import DroppedSamples
from gradwatch.experiments.rules.leaked_label import LeakedLabel
from gradwatch.experiments.rules.leaked_samples import LeakedSamples
from gradwatch.experiments.rules.mixed_samples import MixedSamples
from gradwatch.experiments.rules.repeated_samples import RepeatedSamples
from gradwatch.experiments.rules.unused_samples import UnusedSamples
from gradwatch.experiments.rules.wrong_backward import WrongBackward
from gradwatch.rules.engine.rule import Rule

EXPERIMENT_RULES: tuple[type[Rule], ...] = (
    LeakedLabel,
    MixedSamples,
    UnusedSamples,
    WrongBackward,
    DroppedSamples,
    LeakedSamples,
    RepeatedSamples,
)
