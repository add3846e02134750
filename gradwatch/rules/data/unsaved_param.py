"""This module holds the rule `unsaved-param`: the run saves weights, and what it has trained is in none of its files.

At each `torch.save`, the observer sorts the saved tensors into those that may hold trained values, those that hold a
trained tensor's first values, and frozen ones. This rule judges the saves that follow the last update. It warns only if
one of them is plainly in vain, and no save at any time could hold the model's trained values. A model of which only a
part is saved gets a note. `rules/engine/runner.py` calls the methods marked with `@on`, and `verdicts` at each review.
A *draft* is a finding in the making; see `rules/engine/rule.py`. A *cohort* is a set of leaf tensors with one history;
see `ledger/__init__.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model.data_events import Shape, WeightsSaved
from gradwatch.model.events import LeavesDied
from gradwatch.model.subjects import Leaf
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on

_MOST_SAVES = 256


class UnsavedParam(Rule):
    """This rule collects the run's saves, and judges them when the run ends by itself."""

    name = "unsaved-param"
    group = "Data"
    severity = "warning"
    summary = """
        The run saves weights, and what it has trained is in none of its files.
    """
    why = """
        Saving never fails for want of the right tensors. A filter that matches nothing writes an empty adapter, and a
        copy that was made before training writes the first weights. The loss of the run shows only when the file is
        loaded.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        + import copy, io
          optimizer = …
        + best = copy.deepcopy(model)
              optimizer.step()
        + torch.save(model.state_dict(), io.BytesIO())
    """
    wrong_example_diff = """
        - torch.save(…
        + torch.save(best.state_dict(), io.BytesIO())
    """
    limits = """
        It sees `torch.save` and safetensors, in a run that ends by itself and saves after its last update. Any save
        that could hold a model's trained values silences it, such as a cast, a best epoch or a shard. A model of which
        only a part is saved gets a note, and one that is left out beside another gets nothing.
    """
    evidence = """
        What the last save holds.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._last: list[WeightsSaved] = []
        """These saves have followed the update with the number `_after_update`."""
        self._after_update = 0
        self._saved_leaves: set[Leaf] = set()
        """Some save has held the values that each of these leaves had at the time."""
        self._unattributed: set[Shape] = set()
        """These are the shapes of saved tensors that may hold trained values, of which leaf is not known."""
        self._changed: Counter[Shape] = Counter()
        """For each shape, this is the most tensors that may hold trained values in the saves after any one update."""

    @on(LeavesDied)
    def died(self, event: LeavesDied) -> None:
        self._saved_leaves.difference_update(event.leaves)

    @on(WeightsSaved)
    def saved(self, event: WeightsSaved) -> None:
        """Note a save, unless it comes before the first update."""
        if self._after_update != self.ledger.updates:
            self._last, self._after_update = [], self.ledger.updates
        if self._after_update and len(self._last) < _MOST_SAVES:
            self._last.append(event)
            self._saved_leaves.update(event.current)
            self._unattributed.update(Counter(event.changed) - Counter(leaf.shape for leaf in event.current))
            if len(self._changed) < _MOST_SAVES**2:
                self._changed |= Counter(shape for save in self._last for shape in save.changed)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Report that nothing trained is saved, or else a model that is saved untrained, or else a part that is
        missing.
        """
        if is_cut_short or not self._last or self._after_update != self.ledger.updates:
            return
        cohorts = [
            cohort
            for cohort in self.ledger.cohorts()
            if cohort.counts.updates and cohort.counts.backwards and cohort.is_alive
        ]
        trained = [leaf for cohort in cohorts for leaf in cohort.leaves if leaf.is_parameter]
        in_vain = [save for save in self._last if save.is_empty_state or save.untrained or save.frozen]
        if trained and in_vain and not self._changed:
            yield self._nothing_saved(in_vain[-1], trained)
        elif unsaved := list(self._models_saved_untrained(trained)):
            yield from unsaved
        elif missing := self._missing_part(trained):
            draft = self._draft(self._last[-1], missing, f"{TENSOR_NAMES} was trained, and is in no saved file")
            draft.severity, draft.help = "note", "nothing, if it is needed only for training; otherwise save it too"
            yield draft

    def _models_saved_untrained(self, trained: list[Leaf]) -> Iterator[Draft]:
        """Report each model that the last saves hold as it was before training, while another model is saved well.

        A model that is in no file at all, such as a GAN's discriminator, may be needed only for training. So it is not
        reported.
        """
        saved_starts = {leaf.first_digest for leaf in self._saved_leaves} - {None}
        for leaves in grouped(trained, lambda leaf: self.ledger.model_id([leaf])).values():
            own = set(leaves)
            shapes_of_others = {leaf.shape for leaf in trained if leaf not in own} - {leaf.shape for leaf in own}
            if own & self._saved_leaves or self._unattributed - shapes_of_others:
                continue
            for save in reversed(self._last):
                # First values that a saved model started from too may be kept for that one's sake.
                if stale := tuple(x for x in save.untrained if x in own and x.first_digest not in saved_starts):
                    yield self._nothing_saved(save._replace(untrained=stale), leaves)
                    break

    def _nothing_saved(self, save: WeightsSaved, trained: list[Leaf]) -> Draft:
        """Describe a save that holds untrained weights, only frozen ones, or none at all."""
        draft = self._draft(save, trained, f"no saved file holds the trained values of {TENSOR_NAMES}")
        if save.untrained:
            draft.evidence = f"the last save holds `{save.untrained[0].name}` as it was before training"
            draft.help = "save the model that the optimizer trains, or make the copy after training"
        else:
            content = (
                "no tensor" if save.is_empty_state else f"only tensors that were not trained, {save.frozen:,} in all"
            )
            draft.evidence = f"the last save holds {content}"
            draft.help = "print the keys of what is saved, and check each filter on the way; one may be applied twice"
        return draft

    def _missing_part(self, trained: list[Leaf]) -> list[Leaf]:
        """Give the leaves of a shape that no save has, where others under the same top-level name are saved."""
        saved = {leaf.name.partition(".")[0] for leaf in trained if len(leaf.shape) > 1 and leaf.shape in self._changed}
        missing = [leaf for leaf in trained if leaf.size > 1 and leaf.shape not in self._changed]
        return [leaf for leaf in missing if leaf.name.partition(".")[0] in saved]

    def _draft(self, save: WeightsSaved, leaves: list[Leaf], message: str) -> Draft:
        """Make a draft that is shown only at the end of the run, since its count of 1 never reaches its
        `min_count_to_report_live`."""
        step = self.ledger.step
        lines = [TraceLine("save", "this save follows the last update", save.site, step)]
        return Draft(
            save.site,
            message,
            "",
            step,
            lines,
            dict.fromkeys(leaves),
            count=1,
            min_count_to_report_live=PROVISIONAL_AFTER,
        )
