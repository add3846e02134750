"""This module holds the rule `wrong-mode`."""

from __future__ import annotations

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import BatchesCounted, EvalMode, EvalModesChecked, NextForward
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import EvalCalled, ForwardTrace, Purpose
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_idle_passes import ScoredBatches, feeds_training, find_scored_batches


class WrongMode(Rule):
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
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(3):
            for _ in range(4):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                error = nn.functional.mse_loss(model(x), y)
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(3):
            model.train()
            for _ in range(4):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                error = nn.functional.mse_loss(model(x), y)
    """
    limits = """
        It learns what a mode was set for by tracing, so not under `torch.compile` or a debugger. An `eval()` that
        training follows directly is taken to be meant, and one that a library called is a note. A validation in train
        mode is found from its second run on, if it leaves BatchNorm's statistics changed.
    """
    evidence = """
        The number of updates in eval mode, or of batches that each validation adds to the statistics.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._modes: dict[Leaf, EvalMode] = {}
        self._new_stages: set[Draft] = set()
        """These are the drafts whose `backward()` has never run in another mode, though an earlier one has."""
        self._feeding: set[Site] = set()
        """This holds the calls of `eval()` after which the model's results go into training, as a rollout's do."""
        self._rewrite: Draft | None = None
        self._has_judged_statistics = False
        self._forgotten = 0
        """How many batches the layer's count was last behind by."""

    @on(EvalModesChecked)
    def checked(self, event: EvalModesChecked) -> None:
        unmeant = (mode for mode in event.modes if _is_unmeant(mode) and mode.latest_site not in self._feeding)
        self._modes = {leaf: mode for mode in unmeant for leaf in mode.leaves}

    @on(ForwardTrace)
    def analyse(self, trace: ForwardTrace) -> None:
        if trace.purpose is Purpose.EVAL_MODE and feeds_training(trace):
            self._feeding.update(record.site for record in trace.own_records() if isinstance(record, EvalCalled))
            for leaf, mode in list(self._modes.items()):
                if mode.latest_site in self._feeding:
                    self.incidents.pop(mode.site.place, None)
                    del self._modes[leaf]
        elif trace.purpose is Purpose.STATISTICS and not self._has_judged_statistics:
            scored = find_scored_batches(trace)
            self._has_judged_statistics = scored is not None
            if scored:
                self._judge_statistics(scored)

    @on(Applied, if_routine=())
    def applied(self, fact: Applied) -> None:
        if self._modes:
            for cohort in fact.cohorts:
                if (
                    cohort.is_evaluating
                    and cohort.grad.pending
                    and (mode := self._modes.get(next(iter(cohort.leaves))))
                ):
                    draft = self.record(mode.site.place, (), lambda mode=mode: _left_behind(mode, fact))  # type: ignore[misc]
                    draft.related.update(cohort.leaves)
                    draft.evidence = (
                        f"{counted(draft.count, 'update')} ran with {', '.join(mode.layers[:3])} in eval mode"
                    )
                    if draft.count == 1 and cohort.grad.pending[0].serial == 1 < cohort.grad.pending[0].number:
                        self._new_stages.add(draft)
                    is_certain = _is_idle(mode.next_forwards[0]) and mode.has_trained and mode.rounds > 1
                    if is_certain and draft.severity and draft not in self._new_stages:
                        draft.severity, self.outbox.has_news = None, True

    def _judge_statistics(self, scored: ScoredBatches) -> None:
        if scored.is_used or scored.is_recomputed or not scored.is_changed:
            return
        extra = scored.extra
        lines = [
            TraceLine("forward", "the model runs in train mode", scored.forward),
            TraceLine("read", "its score is read, and nothing is trained on it", scored.read),
        ]
        message = f"a pass that only reports a score runs in train mode, and rewrites {TENSORS}"
        advice = "call `eval()` on the model before this pass, and `train()` after it"
        names = f"{extra.layer}.running_mean", f"{extra.layer}.running_var"
        draft = Draft(scored.forward, message, advice, self.ledger.step, lines, names=names)
        batches = "1 such batch" if extra.batches == 1 else f"{extra.batches:,} such batches"
        draft.evidence = f"the statistics take in {batches} after every {extra.passes:,} trained on"
        draft.severity = "note" if scored.is_trained_on else None
        self._rewrite = self.record(scored.forward.place, (), lambda: draft)

    @on(BatchesCounted)
    def batches_counted(self, event: BatchesCounted) -> None:
        if self._rewrite and event.forgotten > self._forgotten:
            self._rewrite.severity = "note"
            self._rewrite.evidence, self._rewrite = f"{self._rewrite.evidence}, but were reset later", None
        self._forgotten = event.forgotten


def _is_idle(forward: NextForward | None) -> bool:
    """Tell whether a forward pass was seen, and went to no backward pass, as a validation's does."""
    if forward is None or forward.is_in_train_mode:
        return False
    # A pass through the model makes about one node for each layer, and a layer has about two leaves.
    return not forward.is_grad_enabled or forward.nodes_before_training >= max(2, forward.leaf_count // 2)


def _is_unmeant(mode: EvalMode) -> bool:
    """Was the mode set for something other than training?"""
    first, latest = map(_is_idle, mode.next_forwards)
    if mode.site.library and not first:
        return bool(mode.layers) and bool(latest or mode.latest_site == mode.site)
    is_set_for_training = mode.is_repeated or not all(map(_is_idle, mode.forwards_since))
    return bool(mode.layers and first and latest and not is_set_for_training)


def _left_behind(mode: EvalMode, fact: Applied) -> Draft:
    update, purpose = fact.update, "for a pass with no backward" if _is_idle(mode.next_forwards[0]) else "by a library"
    lines = [
        TraceLine("mode", f"eval mode is set here, {purpose}", mode.site),
        TraceLine("backward", "training goes on in that mode", update.backward, update.step),
        TraceLine("update", "the update applies its gradient", update.site, update.step),
    ]
    message = f"`{mode.module}` is trained in an eval mode that was set {purpose}"
    advice = f"call `{mode.module}.train()` before training goes on"
    fix = fixes.RestoreTrainMode(mode.site)
    return Draft(mode.site, message, advice, update.step, lines, severity="note", fix=fix, least=2, patience=2)
