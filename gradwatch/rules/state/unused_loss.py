"""`unused-loss`"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.state_events import UnusedLossesChecked, UnusedScalar
from gradwatch.model.subjects import Site
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on

_FATES = {
    "dropped": ("is dropped unused", "add it to the loss, or stop computing it"),
    "overwritten": ("is overwritten by the loop's next turn, so only the last trains", "add the turns up with `+=`"),
    "added late": ("joins the loss only after `backward()`", "add it before `backward()`"),
    "added aside": ("joins a sum that is not the one given to `backward()`", "call `backward()` on the sum"),
    "logged": ("reaches no backward pass", "if it is meant to train, add it to the loss; if it is a metric, detach it"),
}


class UnusedLoss(Rule):
    name = "unused-loss"
    group = "State"
    severity = "warning"
    summary = """
        A loss is computed from trainable tensors on every step, and never reaches a backward pass.
    """
    why = """
        Only what the argument of `backward()` was computed from trains anything. A penalty that is never added, is
        added afterwards, or is added to a total that only the log sees costs its time and changes no weight.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            loss = loss + 0.1 * model[0].weight.abs().sum()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss = loss + 0.1 * model[0].weight.abs().sum()
            loss.backward()
            optimizer.step()
    """
    limits = """
        It traces the third to the sixth pass from a `backward()`, and not under `torch.compile`, a debugger or a
        coverage tool. Scalars that a library makes are left alone. One that the program reads, or that the source shows
        it may read on some other step, could be a metric: that is a note if its lines speak of a loss or a penalty, and
        otherwise silent. A finding is withdrawn if the loss's graph grows later, as when a warm-up ends.
    """
    evidence = """
        The number of traced steps that made it and did not back-propagate it.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._drafts: dict[Site, list[Draft]] = {}

    @on(UnusedLossesChecked)
    def checked(self, event: UnusedLossesChecked) -> None:
        self._drafts[event.backward] = [self._draft(found) for found in event.found]

    def _draft(self, found: UnusedScalar) -> Draft:
        fate, advice = _FATES[found.fate]
        lines = [
            TraceLine("forward", "it is computed here, with a graph", found.site),
            TraceLine("added", "it is added to the loss", found.added_at),
            TraceLine("backward", "backward does not reach it", found.backward, self.ledger.step),
        ]
        return Draft(
            found.added_at or found.site,
            f"a loss that is computed from {TENSORS} {fate}",
            advice,
            self.ledger.step,
            lines,
            dict.fromkeys(found.leaves),
            count=found.passes,
            evidence=f"it was made in each of {counted(found.passes, 'traced step')}, and trained nothing",
            severity="note" if found.fate == "logged" else None,
            fix=fixes.BackwardAfterSum(found.backward, found.added_at) if found.added_at else None,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        yield from {draft.site.place: draft for drafts in self._drafts.values() for draft in drafts}.values()
