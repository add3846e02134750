"""This module holds `LedgerState`: all the data of the ledger, and its handling of leaves and optimizers that come and
go.

The ledger keeps the history of each tensor's `.grad`, from which the rules tell a stale or lost gradient. It is one
object, built up in three classes. `LedgerState` is the base. `Contributions`, in `contributions.py`, adds what `.grad`
holds, and `Ledger`, in `ledger.py`, adds the updates. Each puts its methods into `handlers`, in which
`rules/engine/runner.py` looks up the type of each event.

This class also fills in the step of a `Moment`, marks a reassigned variable on the report's timeline, and forgets what
`.grad` held when a paused watch resumes. A *leaf* is a tensor that gets a `.grad`, a *cohort* is a set of leaves with
one history and so one record, and a *pass* is one `backward()`. `cohorts.exactly` splits cohorts where an event
concerns only some of their leaves.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gradwatch.ledger.cohorts import Cohorts
from gradwatch.ledger.curves import TrainingCurves
from gradwatch.ledger.dropped_passes import DroppedPasses
from gradwatch.ledger.history import ORDERS_PER_PASS, Kind
from gradwatch.ledger.incidents import Incidents
from gradwatch.ledger.parameters import Parameters
from gradwatch.ledger.records import (
    BackwardSite,
    Cohort,
    OptimizerRecord,
    Pass,
)
from gradwatch.ledger.updates import UpdateCounter
from gradwatch.model import events as ev
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.measures import ParametersFound, UpdateMeasured
from gradwatch.model.probe_events import CutTraced, Rebound, UpdateDropped
from gradwatch.model.subjects import Optimizer, Site

MOST_SITES = 512
_MOST_HOLDERS = 8
"""A cohort remembers this many earlier optimizers beside its newest."""
_MOST_EARLY_MOMENTS = 64
_RECENT_PASSES = 32


class LedgerState:
    """This class keeps the ledger's records, and follows the coming and going of leaves and optimizers."""

    def __init__(self, tell_rules: Callable[..., None]) -> None:
        """`tell_rules(fact, is_routine=False)` passes one of the ledger's conclusions, from `facts.py`, to the rules.

        `is_routine` marks a fact from an ordinary step, which most rules skip.
        """
        self.cohorts = Cohorts()
        self.parameters = Parameters(self.cohorts)
        """This holds the measurements for the report's table of parameters."""
        self.curves = TrainingCurves()
        """This holds the curves of the losses, gradient norms and learning rates."""
        self.incidents = Incidents()
        """This holds the steps whose loss or gradient norm is NaN, infinite, or a spike."""
        self.squares: Sequence[float | None] | None = None
        """These are the squared gradient norms of the leaves in the step that is being recorded, if they are known."""
        self.on_new_model: Callable[[], None] | None = None
        """This is called when, in mid-run, a pass's first leaf is a parameter or an optimizer's, and has had no
        pass."""
        self.sites = BoundedDict[Site, BackwardSite](MOST_SITES)
        """This has a record for each line that calls `backward()`."""
        self.optimizers: dict[Optimizer, OptimizerRecord] = {}
        self.updates = UpdateCounter()
        self.backwards = self.clips = 0
        """These count the backward passes and the clips of the whole run."""
        self.step = 1
        """This is the step that the latest pass or update belongs to."""
        self.first_loss: float | None = None
        self.latest: Pass | None = None
        self._tell_rules = tell_rules
        self._recent: deque[Pass] = deque(maxlen=_RECENT_PASSES)
        """These are the latest passes. Events about a pass can arrive after the next has begun."""
        self.dropped = DroppedPasses(self.cohorts, tell_rules)
        self._order = 0
        """This counts the reads, clears and updates since the latest pass, to order them on a timeline."""
        self._early_moments: list[ev.Moment] = []
        """These were filled in before the latest pass had reached any leaf, and so before its model was known.
        `Contributions._added` corrects their step once it is."""
        self._unowned: dict[Cohort, None] = {}
        """These cohorts are in no optimizer, and were reached by the passes of the current update."""
        self.handlers: dict[type, Callable[[Any], None]] = {
            ev.LeavesFound: lambda event: self.cohorts.add_new(event.leaves),
            ev.LeavesDied: self._died,
            ev.OptimizerChanged: self._optimizer_changed,
            ev.OptimizerLoaded: self._optimizer_loaded,
            ev.OptimizerDied: self._optimizer_died,
            ev.Moment: self._fill_in,
            ev.NonfiniteUpdate: self.parameters.nonfinite_update,
            ev.UpdatePrevented: self.parameters.update_prevented,
            ParametersFound: self.parameters.found,
            UpdateMeasured: self.parameters.measured,
            CutTraced: self.parameters.traced,
            ev.Resumed: self._resumed,
            Rebound: self._rebound,
            UpdateDropped: self._rebound,
        }

    def record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        """Return the optimizer's record, which is made on first use."""
        return self.optimizers.get(optimizer) or self.optimizers.setdefault(optimizer, OptimizerRecord(optimizer))

    def _mark(self, cohort: Cohort, kind: Kind, site: Site) -> None:
        """Add an entry to the cohort's timeline."""
        order = self.backwards * ORDERS_PER_PASS + min(self._order, ORDERS_PER_PASS - 1)
        cohort.history.add(order, self.step, kind, site, cohort.grad.depth)

    def _recent_pass(self, number: ev.PassNumber) -> Pass | None:
        """Find a recent pass by its number."""
        return next((backward for backward in reversed(self._recent) if backward.began.number == number), None)

    def _died(self, event: ev.LeavesDied) -> None:
        """Record that these tensors have been freed."""
        for cohort in self.cohorts.exactly(event.leaves):
            cohort.release()
            self.parameters.died(cohort)
            self.cohorts.remove(cohort)
            # A dead parameter stays in `_unowned`, so that a step which finds gradients missing is still noted in its
            # `passed_over_by`.
            if cohort in self._unowned and not any(leaf.is_parameter for leaf in cohort.leaves):
                del self._unowned[cohort]

    def _optimizer_changed(self, event: ev.OptimizerChanged) -> None:
        """Record that an optimizer holds these leaves from now on, and no others."""
        record = self.record_of(event.optimizer)
        removed = set(record.leaves).difference(event.leaves)
        for cohort in self.cohorts.exactly(tuple(leaf for leaf in removed if leaf in self.cohorts.of_leaf)):
            cohort.optimizers = tuple(other for other in cohort.optimizers if other is not record)
        for cohort in self.cohorts.exactly(event.leaves):
            others = (other for other in cohort.optimizers[-_MOST_HOLDERS:] if other.is_alive and other is not record)
            cohort.optimizers = (*others, record)
        record.leaves = event.leaves
        record.repeated = event.repeated
        record.has_empty_group = event.has_empty_group

    def _optimizer_loaded(self, event: ev.OptimizerLoaded) -> None:
        self.record_of(event.optimizer).loads += 1

    def _optimizer_died(self, event: ev.OptimizerDied) -> None:
        if record := self.optimizers.pop(event.optimizer, None):
            record.is_alive = False

    def _fill_in(self, moment: ev.Moment) -> None:
        """Write the current step into a `Moment`, which the observer has kept in order to date something later."""
        moment.step, moment.updates = self.step, self.updates.count
        # `updates.owners` is empty until an update follows the latest pass, and `latest.owners` until that pass has
        # reached a leaf.
        moment.next_step = self.step + 1 if self.updates.owners else self.step
        if self.latest and not self.latest.owners and len(self._early_moments) < _MOST_EARLY_MOMENTS:
            self._early_moments.append(moment)

    def _rebound(self, event: Rebound | UpdateDropped) -> None:
        """Show on the timeline that the leaf's variable now names another tensor, if there is such a variable and its
        line is known."""
        # The leaf may have been freed by now, and `cohorts.of_leaf` has only the living ones.
        cohort = next((cohort for cohort in self.cohorts if event.leaf in cohort.leaves), None)
        is_reassigned = isinstance(event, Rebound) or event.variable
        if cohort and is_reassigned and event.site.line:
            self._order += 1
            self._mark(cohort, "rebind", event.site)

    def _resumed(self, event: ev.Resumed) -> None:
        """Forget what `.grad` held, since the program has run unobserved for a while."""
        self.dropped.passes.clear()
        self.cohorts.rebuild(event.leaves)
        for cohort in self.cohorts.living:
            cohort.release()
            cohort.grad.applied_by = cohort.grad.cleared_read = cohort.latest.streak = cohort.latest.backward = None
            cohort.grad.depth, cohort.grad.is_zero = 0, False
            cohort.history.skip()
