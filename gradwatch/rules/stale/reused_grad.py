"""`reused-grad`"""

from __future__ import annotations

from collections import Counter

from gradwatch.ledger.accounts import Applied, Update
from gradwatch.ledger.books import Ledger
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Leaf, Optimizer
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, called, on


class ReusedGrad(Rule):
    name = "reused-grad"
    group = "Stale"
    severity = "error"
    summary = """
        One gradient was applied twice: two steps on one backward pass, or a tensor that is in two optimizers or is
        listed twice.
    """
    why = """
        `step()` applies whatever `.grad` holds and leaves it there. Nothing records that it has been used, so a
        second step, or a second entry for the same tensor, moves the weights again.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    limits = """
        Steps inside another optimizer's step count as one. Hand-written updates are not counted, since one update may
        take several statements. Two optimizers on one tensor are a warning, as that can be meant.
    """
    evidence = """
        How many times one gradient was applied.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._times: tuple[int, Counter[Leaf]] = 0, Counter()

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        if fact.step is None:
            return
        optimizer, site = fact.step.optimizer, fact.update.site
        if repeated := [a.leaf for a in fact.accounts if a.pending and a.leaf in optimizer.repeated]:
            self.record(("listed", optimizer.made_at), repeated, lambda: _listed_twice(optimizer, fact.update))
        has_fresh = any(account.pending for account in fact.accounts)
        again = [
            (account, spent)
            for account in fact.accounts
            if (spent := account.spent) and spent.owner and not account.pending and not account.is_foreign
            if not account.leaf.is_frozen and (spent.owner is not optimizer or not has_fresh)
        ]
        if again and (fact.step.is_checked or site.place in self.incidents):
            leaves = [account.leaf for account, _ in again]
            case = self.record(site.place, leaves, lambda: _stepped_twice(again[0][1], fact.update))
            if self._times[0] != self.ledger.backwards:
                self._times = self.ledger.backwards, Counter()
            self._times[1][leaves[0]] += 1
            case.evidence = f"the gradient of one backward pass was applied {self._times[1][leaves[0]] + 1} times"


def _listed_twice(optimizer: Optimizer, update: Update) -> Case:
    story = [
        TraceLine("optimizer", "the optimizer is given the same tensor more than once", optimizer.made_at),
        TraceLine("update", "each entry gets an update of its own", update.site, update.step),
    ]
    message = f"`{called(optimizer)}` lists {TENSORS} twice, so each gradient is applied twice"
    advice = "list each shared tensor once: `nn.ModuleList([…]).parameters()` leaves out repeats"
    evidence = (
        f"{len(optimizer.repeated)} of {counted(len(optimizer.leaves), 'tensor')} had more than one update a step"
    )
    fix = fixes.ListOnce(optimizer.made_at)
    return Case(optimizer.made_at or update.site, message, advice, update.step, story, evidence=evidence, fix=fix)


def _stepped_twice(first: Update, second: Update) -> Case:
    story = [
        TraceLine("backward", "backward computes the gradient", first.backward, first.step),
        TraceLine("update", "this step applies it", first.site, first.step),
        TraceLine("update", "this step applies it again", second.site, first.step),
    ]
    message = f"one gradient of {TENSORS} is applied by two steps"
    fix = fixes.RemoveSecondStep(second.site, first.site)
    if first.owner is second.owner or not first.owner or not second.owner:
        advice = "remove the second step, or run a new `backward()` before it"
        return Case(second.site, message, advice, first.step, story, fix=fix)
    advice = f"keep these tensors in only one of `{called(first.owner)}` and `{called(second.owner)}`"
    return Case(second.site, message, advice, first.step, story, severity="warning", fix=fix)
