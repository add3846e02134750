"""The rule `unsaved-param`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model.data_events import Shape, WeightsSaved
from gradwatch.model.subjects import Leaf
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Draft, Outbox, Rule, TraceLine, on

_MOST_SAVES = 256


class UnsavedParam(Rule):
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
    wrong = """
        import copy, io, torch

        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        best = copy.deepcopy(model)
        for _ in range(5):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)) - 1).square().mean().backward()
            optimizer.step()
        torch.save(best.state_dict(), io.BytesIO())
    """
    right = wrong.replace("save(best", "save(model")
    limits = """
        It sees `torch.save` and safetensors, in a run that ends by itself and saves after its last update. Any save
        that could hold a trained value silences it, such as a cast, a best epoch, an average or a shard. A model of
        which only a part is saved gets a note. Weights that are written in another way, as by `pickle`, are not seen.
    """
    evidence = """
        What the last save holds.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._last: list[WeightsSaved] = []
        """The saves that have followed the update with the number `_after_update`."""
        self._after_update = 0
        self._changed: Counter[Shape] = Counter()
        """For each shape, the most tensors that may hold trained values in the saves after any one update."""

    @on(WeightsSaved)
    def saved(self, event: WeightsSaved) -> None:
        if self._after_update != self.ledger.updates:
            self._last, self._after_update = [], self.ledger.updates
        if self._after_update and len(self._last) < _MOST_SAVES:
            self._last.append(event)
            if len(self._changed) < _MOST_SAVES**2:
                self._changed |= Counter(shape for save in self._last for shape in save.changed)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        if is_cut_short or not self._last or self._after_update != self.ledger.updates:
            return
        cohorts = [
            cohort for cohort in self.ledger.cohorts() if cohort.updates and cohort.backwards and cohort.is_alive
        ]
        trained = [leaf for cohort in cohorts for leaf in cohort.leaves if leaf.is_parameter]
        in_vain = [save for save in self._last if save.is_empty_state or save.untrained or save.frozen]
        if trained and in_vain and not self._changed:
            yield self._nothing_saved(in_vain[-1], trained)
        elif missing := self._missing_part(trained):
            draft = self._draft(self._last[-1], missing, f"{TENSORS} was trained, and is in no saved file")
            draft.severity, draft.help = "note", "nothing, if it is needed only for training; otherwise save it too"
            yield draft

    def _nothing_saved(self, save: WeightsSaved, trained: list[Leaf]) -> Draft:
        draft = self._draft(save, trained, f"no saved file holds the trained values of {TENSORS}")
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
        """Give the leaves of a shape that no save has, where the rest of their model is saved."""
        saved = {leaf.name.partition(".")[0] for leaf in trained if len(leaf.shape) > 1 and leaf.shape in self._changed}
        missing = [leaf for leaf in trained if leaf.size > 1 and leaf.shape not in self._changed]
        return [leaf for leaf in missing if leaf.name.partition(".")[0] in saved]

    def _draft(self, save: WeightsSaved, leaves: list[Leaf], message: str) -> Draft:
        step = self.ledger.step
        lines = [TraceLine("save", "this save follows the last update", save.site, step)]
        return Draft(save.site, message, "", step, lines, dict.fromkeys(leaves), count=1, patience=PATIENCE)
