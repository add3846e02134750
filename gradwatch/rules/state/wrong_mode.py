"""This module holds the rule `wrong-mode`, which finds two mistakes with `train()` and `eval()`.

- Training goes on in an eval mode that a validation left behind. The observer describes each `eval()` call that is
  still in force, with the forward passes after it. It was for validation if those are *idle*: they go to no backward
  pass.
- A validation runs in train mode, and rewrites BatchNorm's running statistics. The observer traces such passes, and
  `find_idle_passes.py` tells what they are for.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making, and a `severity` of `None`
makes it a warning. A *leaf* stands for a parameter, and a *cohort* is the ledger's record of leaves with one history.

An `EvalMode` has the `site` of the call that changed the mode, and the `latest_site` that has called `eval()` since.
Its `next_forwards` describe the first forward pass after each of the two.
"""

from __future__ import annotations

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Cohort
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import BatchesCounted, EvalMode, EvalModesChecked, NextForward
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import EvalCalled, ForwardTrace, Purpose
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_idle_passes import ScoredBatches, feeds_training, find_scored_batches

_MIN_COUNT = 2
"""Training in eval mode is reported once this many updates have run in it."""
_MOST_LAYERS_SHOWN = 3


class WrongMode(Rule):
    """This rule counts updates in an eval mode that was set for something else, and judges one traced validation."""

    name = "wrong-mode"
    group = "State"
    severity = "warning"
    summary = """
        Updates run in an eval mode that validation left behind, or validation rewrites BatchNorm's statistics.
    """
    why = """
        `eval()` lasts until the next `train()`. In between, Dropout drops nothing and BatchNorm uses statistics that
        no longer follow the weights. `no_grad()` sets no mode, so a validation in train mode writes held-out data into
        those statistics, and reports a loss that the deployed model will not have.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        + model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        - for step in …
        + for step in range(12):
              optimizer.step()
        +     if step % 4 == 3:
        +         model.eval()
        +         with torch.no_grad():
        +             error = nn.functional.mse_loss(model(x), y)
        +         model.train()
    """
    wrong_example_diff = """
        -         model.train()
    """
    limits = """
        It learns what a mode was set for by tracing, so not under `torch.compile` or a debugger. An `eval()` that
        training follows directly is taken to be meant. It is a note until the program's own `eval()` has run twice. A
        validation in train mode is found from its second run on, if it leaves BatchNorm's statistics changed. That
        check follows one model, and misses one that trains in turns with another.
    """
    evidence = """
        The number of updates in eval mode, or of batches that each validation adds to the statistics.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._modes: dict[Leaf, EvalMode] = {}
        """This holds, for each leaf, the `eval()` call that it is under, if that was not meant for training."""
        self._new_stages: set[Draft] = set()
        """These drafts stay notes. Their `backward()` line first ran in eval mode, after another line had trained, so
        it may begin a new stage that is meant to run in that mode."""
        self._feeding_sites: set[Site] = set()
        """This holds the calls of `eval()` after which the model's results go into training, as a rollout's do."""
        self._statistics_draft: Draft | None = None
        """This is the finding about BatchNorm's statistics, until they are seen to be reset."""
        self._has_judged_statistics = False
        self._forgotten = 0
        """This is how far the layer's `num_batches_tracked` was last behind its real batches. A reset raises it."""

    @on(EvalModesChecked)
    def checked(self, event: EvalModesChecked) -> None:
        """Note which leaves are in an eval mode that was not set for training."""
        left_behind = (
            mode for mode in event.modes if _is_left_behind(mode) and mode.latest_site not in self._feeding_sites
        )
        self._modes = {leaf: mode for mode in left_behind for leaf in mode.leaves}

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        """Excuse an `eval()` whose results are trained on, or judge the first trace of a validation in train mode."""
        if trace.purpose is Purpose.EVAL_MODE and feeds_training(trace):
            self._feeding_sites.update(record.site for record in trace.own_records() if isinstance(record, EvalCalled))
            for leaf, mode in list(self._modes.items()):
                if mode.latest_site in self._feeding_sites:
                    self.drafts.pop(mode.site.file_line, None)
                    del self._modes[leaf]
        elif trace.purpose is Purpose.STATISTICS and not self._has_judged_statistics:
            scored = find_scored_batches(trace)
            self._has_judged_statistics = scored is not None
            if scored:
                self._judge_statistics(scored)

    @on(Applied, skip_routine=True)
    def applied(self, fact: Applied) -> None:
        """Count an update of tensors whose modules were left in eval mode."""
        if not self._modes:
            return
        for cohort in fact.cohorts:
            if not (cohort.is_evaluating and cohort.grad.pending):
                continue
            if mode := self._modes.get(next(iter(cohort.leaves))):
                self._count(mode, cohort, fact)

    def _count(self, mode: EvalMode, cohort: Cohort, fact: Applied) -> None:
        """Count the update. The finding starts as a note, and becomes a warning once a loop that had trained in train
        mode has validated a second time."""
        draft = self.count_fault(mode.site.file_line, (), lambda: _draft_for_eval_mode(mode, fact))
        draft.related.update(cohort.leaves)
        draft.evidence = (
            f"{counted(draft.count, 'update')} ran with {', '.join(mode.layers[:_MOST_LAYERS_SHOWN])} in eval mode"
        )
        backward = cohort.grad.pending[0]
        is_first_pass_of_later_line = backward.serial == 1 and backward.number > 1
        if draft.count == 1 and is_first_pass_of_later_line:
            self._new_stages.add(draft)
        is_certain = _is_idle(mode.next_forwards[0]) and mode.has_trained and mode.rounds > 1
        if is_certain and draft.severity is not None and draft not in self._new_stages:
            draft.severity = None
            self.outbox.should_publish = True

    def _judge_statistics(self, scored: ScoredBatches) -> None:
        """Report scored batches that have changed the statistics, unless they feed training or the statistics are
        redone.
        """
        if scored.is_used or scored.is_recomputed or not scored.is_changed:
            return
        extra = scored.extra
        lines = [
            TraceLine("forward", "the model runs in train mode", scored.forward),
            TraceLine("read", "its score is read, and nothing is trained on it", scored.read),
        ]
        message = f"a pass that only reports a score runs in train mode, and rewrites {TENSOR_NAMES}"
        advice = "call `eval()` on the model before this pass, and `train()` after it"
        names = f"{extra.layer}.running_mean", f"{extra.layer}.running_var"
        draft = Draft(scored.forward, message, advice, self.ledger.step, lines, names=names, last_ok_step=0)
        batches = "1 such batch" if extra.batches == 1 else f"{extra.batches:,} such batches"
        draft.evidence = f"the statistics take in {batches} after every {extra.passes:,} trained on"
        draft.severity = "note" if scored.is_trained_on else None
        self._statistics_draft = self.count_fault(scored.forward.file_line, (), lambda: draft)

    @on(BatchesCounted)
    def batches_counted(self, event: BatchesCounted) -> None:
        """Lower the finding about the statistics to a note if the program resets them afterwards."""
        if self._statistics_draft and event.forgotten > self._forgotten:
            self._statistics_draft.severity = "note"
            self._statistics_draft.evidence = f"{self._statistics_draft.evidence}, but were reset later"
            self._statistics_draft = None
        self._forgotten = event.forgotten


def _is_idle(forward: NextForward | None) -> bool:
    """Return whether a forward pass was seen, and went to no backward pass, as a validation's does."""
    if forward is None or forward.is_in_train_mode:
        return False
    # A pass through the model makes about one node for each layer, and a layer has about two leaves.
    return not forward.is_grad_enabled or forward.nodes_before_training >= max(2, forward.leaf_count // 2)


def _is_left_behind(mode: EvalMode) -> bool:
    """Return whether an `eval()` affects some layer, and was called for something other than the training that follows.

    That takes idle forward passes after each call. A library's call, as in `from_pretrained`, needs none: it counts
    unless the program has since called `eval()` itself with no idle pass after that.
    """
    if not mode.layers:  # no layer, such as Dropout, behaves differently in eval mode
        return False
    is_first_idle, is_latest_idle = map(_is_idle, mode.next_forwards)
    if mode.site.library and not is_first_idle:
        return is_latest_idle or mode.latest_site == mode.site
    is_set_for_training = mode.is_repeated or not all(map(_is_idle, mode.forwards_since))
    return is_first_idle and is_latest_idle and not is_set_for_training


def _draft_for_eval_mode(mode: EvalMode, fact: Applied) -> Draft:
    """Describe training in an eval mode that was left on. It starts as a note."""
    update = fact.update
    purpose = "for a pass with no backward" if _is_idle(mode.next_forwards[0]) else "by a library"
    lines = [
        TraceLine("mode", f"eval mode is set here, {purpose}", mode.site),
        TraceLine("backward", "training goes on in that mode", update.backward, update.step),
        TraceLine("update", "the update applies its gradient", update.site, update.step),
    ]
    message = f"`{mode.module}` is trained in an eval mode that was set {purpose}"
    advice = f"call `{mode.module}.train()` before training goes on"
    fix = fixes.RestoreTrainMode(mode.site)
    return Draft(
        mode.site,
        message,
        advice,
        update.step,
        lines,
        severity="note",
        fix=fix,
        min_count_to_report_at_end=_MIN_COUNT,
        min_count_to_report_live=_MIN_COUNT,
    )
