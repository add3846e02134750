"""This module holds the rule `unsaved-param`: the run saves weights, and what it has trained is in none of its files.

At each `torch.save`, the observer sends `WeightsSaved`. It has the shapes of the saved tensors that may hold trained
values (`changed`), the trained leaves that are saved with their `current` values or with their initial ones
(`untrained`), and the number of saved tensors that were never trained (`frozen`).

The rule reports only if a save follows the last update. It warns if such a save is empty or holds untrained or frozen
tensors, and no save since the first update could hold the model's trained values. A model of which only a part is saved
gets a note.

The engine calls the `@on` methods as the program runs, and `verdicts` each time that it collects findings. A *draft* is
a finding in the making. A *cohort* is the ledger's record of leaf tensors that share one history. A leaf's
`first_digest` is a hash of its initial values.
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
"""Further saves after the same update are ignored."""
_MOST_SHAPES = 1 << 16
"""Once `_changed_shapes` has this many, it gets no more."""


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
        What this save holds.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._final_saves: list[WeightsSaved] = []
        """These are the latest saves, all made when the run had had `_after_update` updates."""
        self._after_update = 0
        self._saved_leaves: set[Leaf] = set()
        """Some save has held the values that each of these leaves had at the time."""
        self._unattributed_shapes: set[Shape] = set()
        """These are the shapes of saved tensors that may hold trained values, but could not be matched with a leaf."""
        self._changed_shapes: set[Shape] = set()
        """These are the shapes of all the tensors saved since the first update that may hold trained values."""

    @on(LeavesDied)
    def died(self, event: LeavesDied) -> None:
        self._saved_leaves.difference_update(event.leaves)

    @on(WeightsSaved)
    def saved(self, event: WeightsSaved) -> None:
        """Note a save, unless it comes before the first update."""
        if self._after_update != self.ledger.updates:
            self._final_saves = []
            self._after_update = self.ledger.updates
        if self._after_update and len(self._final_saves) < _MOST_SAVES:
            self._final_saves.append(event)
            self._saved_leaves.update(event.current)
            self._unattributed_shapes.update(Counter(event.changed) - Counter(leaf.shape for leaf in event.current))
            if len(self._changed_shapes) < _MOST_SHAPES:
                self._changed_shapes.update(event.changed)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Report that nothing trained is saved, or else a model that is saved untrained, or else a part that is
        missing.

        A run that was stopped from outside (`is_cut_short`) might have saved later, and gets no finding.
        """
        if is_cut_short or not self._final_saves or self._after_update != self.ledger.updates:
            return
        cohorts = [
            cohort
            for cohort in self.ledger.cohorts()
            if cohort.counts.updates and cohort.counts.backwards and cohort.is_alive
        ]
        trained = [leaf for cohort in cohorts for leaf in cohort.leaves if leaf.is_parameter]
        useless_saves = [save for save in self._final_saves if save.is_empty_state or save.untrained or save.frozen]
        if trained and useless_saves and not self._changed_shapes:
            yield self._nothing_saved(useless_saves[-1], trained)
        elif unsaved := list(self._models_saved_untrained(trained)):
            yield from unsaved
        elif missing := self._missing_part(trained):
            draft = self._draft(self._final_saves[-1], missing, f"{TENSOR_NAMES} was trained, and is in no saved file")
            draft.severity = "note"
            draft.help = "nothing, if it is needed only for training; otherwise save it too"
            yield draft

    def _models_saved_untrained(self, trained: list[Leaf]) -> Iterator[Draft]:
        """Report each model that the last saves hold as it was before training, and that no save may hold trained.

        A model that is in no file at all, such as a GAN's discriminator, may be needed only for training. So it is not
        reported.
        """
        initial_digests_of_saved = {leaf.first_digest for leaf in self._saved_leaves} - {None}
        for leaves in grouped(trained, lambda leaf: self.ledger.model_id([leaf])).values():
            own = set(leaves)
            shapes_of_others = {leaf.shape for leaf in trained if leaf not in own} - {leaf.shape for leaf in own}
            may_be_saved = own & self._saved_leaves or self._unattributed_shapes - shapes_of_others
            if may_be_saved:
                continue
            for save in reversed(self._final_saves):
                # Initial values that a saved model started from too may be kept for that model's sake.
                stale = tuple(
                    leaf for leaf in save.untrained if leaf in own and leaf.first_digest not in initial_digests_of_saved
                )
                if stale:
                    yield self._nothing_saved(save._replace(untrained=stale), leaves)
                    break

    def _nothing_saved(self, save: WeightsSaved, trained: list[Leaf]) -> Draft:
        """Describe a save that holds untrained weights, only frozen ones, or none at all."""
        draft = self._draft(save, trained, f"no saved file holds the trained values of {TENSOR_NAMES}")
        if save.untrained:
            draft.evidence = f"this save holds `{save.untrained[0].name}` as it was before training"
            draft.help = "save the model that the optimizer trains, or make the copy after training"
        else:
            content = (
                "no tensor" if save.is_empty_state else f"only tensors that were not trained, {save.frozen:,} in all"
            )
            draft.evidence = f"this save holds {content}"
            draft.help = "print the keys of what is saved, and check each filter on the way; one may be applied twice"
        return draft

    def _missing_part(self, trained: list[Leaf]) -> list[Leaf]:
        """Return the leaves of a shape that no save has, where others under the same top-level name are saved."""
        saved = {
            leaf.name.partition(".")[0]
            for leaf in trained
            if len(leaf.shape) > 1 and leaf.shape in self._changed_shapes
        }
        missing = [leaf for leaf in trained if leaf.size > 1 and leaf.shape not in self._changed_shapes]
        return [leaf for leaf in missing if leaf.name.partition(".")[0] in saved]

    def _draft(self, save: WeightsSaved, leaves: list[Leaf], message: str) -> Draft:
        """Make a draft that is shown only at the end of the run, since its count stays at 1. The caller sets its
        advice.
        """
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
