"""`discarded-grad`"""

from __future__ import annotations

import ast
from collections import Counter

from gradwatch.blame import source
from gradwatch.ledger.accounts import Account, Applied, Pass, Source, Update, Wasted
from gradwatch.ledger.books import Ledger
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import NOWHERE, Site
from gradwatch.model.values import Severity
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, on


class DiscardedGrad(Rule):
    name = "discarded-grad"
    group = "Lost"
    severity = "warning"
    explains = ("ghost-update", "misplaced-clip")
    summary = """
        Gradient was cleared or overwritten before any update used it.
    """
    why = """
        `zero_grad()` throws away whatever `.grad` holds, applied or not. Between `backward()` and `step()` it leaves
        the step nothing to apply. On every batch of an accumulation window, it leaves only the last batch.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in range(1, 13):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            if batch % 4 == 0:
                optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in range(1, 13):
            nn.functional.mse_loss(model(x), y).backward()
            if batch % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """
    limits = """
        A pass counts as used if any of its gradient was read, clipped, applied or open to a hook, and it is excused
        if it was not finite, or if a test of the loss or an early stop skips the step. It is an error when nothing
        from that `backward()` is ever applied.
    """
    evidence = """
        How many of that line's backward passes were thrown away.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._sources: dict[Case, Source] = {}
        self._first_waste: dict[Site, int] = {}
        self._early: Counter[Site] = Counter()
        """Passes that were let off, and that count after all if their line goes on to waste more."""
        self._counted: list[Pass] = []

    @on(Wasted)
    def wasted(self, fact: Wasted) -> None:
        backward = fact.backward
        accounts = [account for account, _, _ in backward.dropped]
        if backward.source.update is None:
            # Warm-up, timing and evaluation passes are never meant to be applied.
            is_trained = any(optimizer.steps for account in accounts for optimizer in account.leaf.optimizers)
            if backward.began.is_evaluating or len(self._first_waste) > 512:
                return
            if self._first_waste.setdefault(backward.site, backward.step) == backward.step or not is_trained:
                self._early[backward.site] += 1
                return
        elif _is_skipped_on_purpose(backward.site, backward.source.update.site):
            return
        _, site, overwrites = backward.dropped[0]
        self._record(backward, accounts, site, overwrites)

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        """A step that finds nothing, because all that was meant for it has just been cleared."""
        starved = (self.ledger.accounts.get(leaf) for leaf in fact.step.starved) if fact.step else ()
        robbed = [
            a for a in starved if a and a.was_dropped and a.last_pass is self.ledger.latest and a.is_cleared_in_bulk
        ]
        robbed = [a for a in robbed if not a.updates and a.hunger and a.hunger.steps > 1]
        if robbed and self.ledger.latest and not self.ledger.latest.is_nonfinite:
            self._record(self.ledger.latest, robbed, robbed[0].last_clear or NOWHERE, False, fact.update)

    @on(ev.Moved)
    def moved(self, event: ev.Moved) -> None:
        """A hand-written update that applies the zeros left by a clear."""
        account = self.ledger.accounts.get(event.leaf)
        if account and account.was_dropped and account.is_zero and account.read_at and not account.updates:
            update, backward = Update(None, account.read_at, self.ledger.step, None), account.last_pass
            if backward and account.moves and not event.leaf.optimizers:
                self._record(backward, [account], account.last_clear or NOWHERE, False, update)

    def _record(
        self, backward: Pass, accounts: list[Account], site: Site, overwrites: bool, step: Update | None = None
    ) -> None:
        def case() -> Case:
            optimizers = accounts[0].leaf.optimizers
            update = step or accounts[0].last_update
            update_site = update.site if update else optimizers[-1].last_step if optimizers else None
            is_total = step is not None or backward.source.update is None
            story = [
                TraceLine("backward", "backward computes the gradient", backward.site, backward.step),
                TraceLine(
                    "overwrite" if overwrites else "clear",
                    f"it is {verb} before anything has used it",
                    site,
                    backward.step,
                ),
                TraceLine("update", "the update runs here", update_site),
            ]
            if overwrites:
                advice = "add to `.grad` with `+=` instead of assigning to it"
            elif is_total:
                advice = "clear before `backward()` or after `step()`, never between them"
            else:
                advice = "clear only after a `step()`, and make sure that a step follows every group of backward passes"
            message = f"gradient of {TENSORS} is {verb} before any update uses it"
            fix = fixes.AddToGrad(site) if overwrites else fixes.MoveClear(site, backward.site, update_site)
            severity: Severity | None = "error" if (is_total and step) or overwrites else None
            return Case(
                site if site.line else backward.site, message, advice, backward.step, story, severity=severity, fix=fix
            )

        verb = "overwritten" if overwrites else "cleared"
        if backward in self._counted and (known := self.incidents.get(backward.site.place)):
            known.leaves.update(dict.fromkeys(account.leaf for account in accounts))
        else:
            self._counted = [*self._counted[-8:], backward]
            found = self.record(
                backward.site.place, (account.leaf for account in accounts), case, moment=backward.number
            )
            found.count += self._early.pop(backward.site, 0)
            found.first_step = min(found.first_step, self._first_waste.get(backward.site, found.first_step))
            self._sources[found] = backward.source

    def is_standing(self, case: Case) -> bool:
        total = sum(s.passes for s in self.ledger.sources.values() if s.site.place == self._sources[case].site.place)
        case.evidence = f"{case.count} of {counted(max(total, case.count), 'backward pass')} from that line went unused"
        return True


def _is_skipped_on_purpose(backward: Site, step: Site) -> bool:
    """Does a condition between the two lines stop early, or pass over the step because of the loss itself?"""
    parsed, call = source.tree(backward.file), source.statement(backward.place)
    if call is None or step.file != backward.file:
        return False
    names = [node for node in ast.walk(call) if isinstance(node, ast.Name)]
    loss = min(names, key=lambda name: (name.lineno, name.col_offset)).id if names else None
    for node in parsed.statements:
        if (
            isinstance(node, ast.If)
            and backward.line < node.lineno <= step.line
            and parsed.scope(node) is parsed.scope(call)
        ):
            stops = isinstance(node.body[-1], ast.Break | ast.Return) and node.body[-1].lineno < step.line
            if stops or loss in source.mentions(node.test):
                return True
    return False
