"""Small checks on the ledger, each with its explanation and examples beside it."""

from gradwatch.rules.base import Rule
from gradwatch.rules.constant_term import ConstantTerm
from gradwatch.rules.dead_grad import DeadGrad
from gradwatch.rules.discarded_grad import DiscardedGrad
from gradwatch.rules.false_freeze import FalseFreeze
from gradwatch.rules.freed_graph import FreedGraph
from gradwatch.rules.ghost_update import GhostUpdate
from gradwatch.rules.leaked_grad import LeakedGrad
from gradwatch.rules.lost_update import LostUpdate
from gradwatch.rules.misplaced_clip import MisplacedClip
from gradwatch.rules.missing_grad import MissingGrad
from gradwatch.rules.missing_step import MissingStep
from gradwatch.rules.modified_in_place import ModifiedInPlace
from gradwatch.rules.non_leaf_param import NonLeafParam
from gradwatch.rules.nonfinite_grad import NonfiniteGrad
from gradwatch.rules.orphaned_param import OrphanedParam
from gradwatch.rules.piled_up_grad import PiledUpGrad
from gradwatch.rules.rebound_leaf import ReboundLeaf
from gradwatch.rules.retained_graph import RetainedGraph
from gradwatch.rules.reused_grad import ReusedGrad
from gradwatch.rules.scaled_grad import ScaledGrad
from gradwatch.rules.stale_grad import StaleGrad
from gradwatch.rules.unoptimized_param import UnoptimizedParam
from gradwatch.rules.unsynced_grad import UnsyncedGrad

RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (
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
    )
}
