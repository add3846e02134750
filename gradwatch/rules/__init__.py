"""This package holds the rules, each of which detects one kind of fault, and lists those that always run.

Each folder is a group of `docs/rules.md`, with a file for each rule and its helpers beside it. The exceptions are
`engine/`, which defines and runs rules, and `common/`, which holds what several share.
"""

from gradwatch.rules.corrupt.misplaced_clip import MisplacedClip
from gradwatch.rules.corrupt.nonfinite_grad import NonfiniteGrad
from gradwatch.rules.corrupt.scaled_grad import ScaledGrad
from gradwatch.rules.corrupt.unsynced_grad import UnsyncedGrad
from gradwatch.rules.crashes.freed_graph import FreedGraph
from gradwatch.rules.crashes.modified_in_place import ModifiedInPlace
from gradwatch.rules.data.unsaved_param import UnsavedParam
from gradwatch.rules.engine.rule import Rule
from gradwatch.rules.lost.dead_grad import DeadGrad
from gradwatch.rules.lost.discarded_grad import DiscardedGrad
from gradwatch.rules.lost.lost_update import LostUpdate
from gradwatch.rules.lost.missing_grad import MissingGrad
from gradwatch.rules.lost.missing_step import MissingStep
from gradwatch.rules.lost.non_leaf_param import NonLeafParam
from gradwatch.rules.lost.orphaned_param import OrphanedParam
from gradwatch.rules.lost.rebound_leaf import ReboundLeaf
from gradwatch.rules.lost.unoptimized_param import UnoptimizedParam
from gradwatch.rules.objective.broadcast_loss import BroadcastLoss
from gradwatch.rules.objective.trained_target import TrainedTarget
from gradwatch.rules.objective.wrong_activation import WrongActivation
from gradwatch.rules.objective.wrong_labels import WrongLabels
from gradwatch.rules.outcome.diverging_loss import DivergingLoss
from gradwatch.rules.outcome.flat_loss import FlatLoss
from gradwatch.rules.outcome.nonfinite_loss import NonfiniteLoss
from gradwatch.rules.stale.ghost_update import GhostUpdate
from gradwatch.rules.stale.leaked_grad import LeakedGrad
from gradwatch.rules.stale.piled_up_grad import PiledUpGrad
from gradwatch.rules.stale.reused_grad import ReusedGrad
from gradwatch.rules.stale.stale_grad import StaleGrad
from gradwatch.rules.state.ignored_option import IgnoredOption
from gradwatch.rules.state.misweighted_grad import MisweightedGrad
from gradwatch.rules.state.nonfinite_buffer import NonfiniteBuffer
from gradwatch.rules.state.partial_resume import PartialResume
from gradwatch.rules.state.underflowed_grad import UnderflowedGrad
from gradwatch.rules.state.unused_loss import UnusedLoss
from gradwatch.rules.state.wrong_mode import WrongMode
from gradwatch.rules.state.wrong_schedule import WrongSchedule
from gradwatch.rules.subtle.constant_term import ConstantTerm
from gradwatch.rules.subtle.exploding_grad import ExplodingGrad
from gradwatch.rules.subtle.false_freeze import FalseFreeze
from gradwatch.rules.subtle.retained_graph import RetainedGraph
from gradwatch.rules.subtle.vanishing_grad import VanishingGrad

CORE_RULES: tuple[type[Rule], ...] = (
    StaleGrad,
    PiledUpGrad,
    LeakedGrad,
    ReusedGrad,
    GhostUpdate,
    DiscardedGrad,
    ReboundLeaf,
    NonLeafParam,
    OrphanedParam,
    UnoptimizedParam,
    MissingGrad,
    DeadGrad,
    MissingStep,
    LostUpdate,
    NonfiniteGrad,
    ScaledGrad,
    MisplacedClip,
    UnsyncedGrad,
    FreedGraph,
    ModifiedInPlace,
    ConstantTerm,
    RetainedGraph,
    FalseFreeze,
    VanishingGrad,
    ExplodingGrad,
    PartialResume,
    WrongSchedule,
    MisweightedGrad,
    UnusedLoss,
    WrongMode,
    UnderflowedGrad,
    NonfiniteBuffer,
    IgnoredOption,
    DivergingLoss,
    NonfiniteLoss,
    FlatLoss,
    BroadcastLoss,
    WrongActivation,
    WrongLabels,
    TrainedTarget,
    UnsavedParam,
)
"""`run/catalog.py` adds to these the rules of `experiments/rules/`, which need the extra work of `gradwatch check`.

Rules receive each event in this order, and the manual lists them in it.
"""
