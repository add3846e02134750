"""`ghost-update`"""

from __future__ import annotations

from gradwatch.ledger.accounts import Account, Applied, Closed, Update
from gradwatch.ledger.books import Ledger
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.subjects import Leaf, Optimizer
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, called, on


class GhostUpdate(Rule):
    name = "ghost-update"
    group = "Stale"
    severity = "warning"
    summary = """
        A tensor that got no gradient still moved: a frozen or unused tensor with a left-over `.grad`, momentum or
        weight decay.
    """
    why = """
        An optimizer skips a tensor only if its `.grad` is `None`. It does not look at `requires_grad`. Zeros count as
        a gradient, so momentum and weight decay go on moving the tensor.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for step in range(6):
            if step == 2:
                model[0].requires_grad_(False)
            optimizer.zero_grad(set_to_none=False)
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for step in range(6):
            if step == 2:
                model[0].requires_grad_(False)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    limits = """
        It needs a look at the weights, so it counts only the steps whose values were checked. Zeros that the program
        assigns to `.grad` are taken for a gradient.
    """
    evidence = """
        How far one step moved the tensors, against their size.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._idle: dict[Optimizer, tuple[Update, list[tuple[Account, Update | None]]]] = {}
        self._seen_idle: set[Leaf] = set()

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        if not fact.step:
            return
        has_fresh = any(account.pending for account in fact.accounts)
        idle = [
            (account, account.spent)
            for account in fact.accounts
            if not account.pending and not account.is_foreign
            if account.is_zero
            or account.leaf.is_frozen
            or (has_fresh and account.spent and account.spent.owner is fact.update.owner)
        ]
        if idle and fact.step.is_checked:
            self._idle[fact.step.optimizer] = fact.update, idle
        if unseen := {account.leaf for account, _ in idle} - self._seen_idle:
            self._seen_idle |= unseen
            self.ask_for_values(3)

    @on(Closed)
    def closed(self, fact: Closed) -> None:
        self._seen_idle.discard(fact.account.leaf)

    @on(ev.Stepped)
    def stepped(self, event: ev.Stepped) -> None:
        update, idle = self._idle.pop(event.optimizer, (None, []))
        moved = [(account, spent) for account, spent in idle if account.leaf in event.moved]
        if not update or not moved:
            return
        leaves = [account.leaf for account, _ in moved]
        case = self.record(update.site.place, leaves, lambda: _case(*moved[0], update, event.optimizer))
        if changes := [event.changes[leaf].relative for leaf in leaves if leaf in event.changes]:
            case.evidence = f"step {update.step} moved them by up to {max(changes):.2%} of their size (from a sample)"
            self.feedback.changes.difference_update(case.leaves)
        elif not case.evidence and case.count < 8:
            self.feedback.changes.update(leaves[:64])


def _case(account: Account, spent: Update | None, update: Update, optimizer: Optimizer) -> Case:
    state = "frozen" if account.leaf.is_frozen else "without a gradient"
    if spent:
        cause = TraceLine("update", "the gradient from this step stays in `.grad`", spent.site, spent.step)
    else:
        cause = TraceLine("clear", "`.grad` is set to zeros, not to `None`", account.last_clear)
    story = [cause, TraceLine("update", "the optimizer moves the tensor all the same", update.site, update.step)]
    if spent or account.is_cleared_in_bulk:
        advice = f"clear with `{called(optimizer)}.zero_grad(set_to_none=True)`: a step skips only a `.grad` of `None`"
    else:
        advice = "freeze with `requires_grad_(False)`, or set `.grad = None`: a step skips only a `.grad` of `None`"
    message = f"the optimizer moves {TENSORS}, though {state}"
    fix = None if spent else fixes.ClearToNone(account.last_clear)
    return Case(update.site, message, advice, update.step, story, fix=fix, least=2, patience=2)
