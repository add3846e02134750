"""`orphaned-param`"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.accounts import Account, Hunger
from gradwatch.model import fixes
from gradwatch.model.labels import summarise
from gradwatch.model.subjects import Optimizer
from gradwatch.rules.common.queries import grouped, unclaimed, unmoved
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, called


class OrphanedParam(Rule):
    name = "orphaned-param"
    group = "Lost"
    severity = "error"
    explains = (
        "missing-grad",
        "unoptimized-param",
        "missing-step",
        "discarded-grad",
        "ghost-update",
        "reused-grad",
        "misplaced-clip",
        "piled-up-grad",
    )
    summary = """
        The optimizer holds tensors that the model no longer uses: they were replaced, copied or rebuilt since.
    """
    why = """
        An optimizer keeps the tensors that it was given, not the model. A new layer, a deep copy or
        `load_state_dict(assign=True)` puts other tensors in the model. Those get the gradients, and the optimizer
        steps the old ones, which have none.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model[2] = nn.Linear(8, 1)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        model[2] = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    limits = """
        It needs both halves: tensors in the optimizer that get no gradient, and tensors in no optimizer that do. It
        is shown as provisional after 24 steps.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def verdicts(self, is_cut_short: bool) -> Iterator[Case]:
        strays = list(unclaimed(self.ledger))
        starving = (account for account in self.ledger.all_accounts() if strays and account.hunger)
        for optimizer, hungry in grouped(
            starving, lambda account: account.hunger.optimizer if account.hunger else None
        ).items():
            is_all = optimizer is not None and len(hungry) == len(optimizer.leaves)
            old = [a for a in hungry if is_all or a.leaf.replaced_at or not a.leaf.is_named]
            if not old or not optimizer or not (hunger := old[0].hunger):
                continue
            shapes = {account.leaf.shape for account in old}
            new = [
                account
                for account, backward in strays
                if hunger.first_step <= backward.step < hunger.first_step + 16 * (hunger.steps + 1)
                if account.leaf.is_named and (account.leaf.is_parameter or account.leaf.shape in shapes)
            ]
            if new:
                yield self._case(optimizer, hunger, old, new)

    def _case(self, optimizer: Optimizer, hunger: Hunger, old: list[Account], new: list[Account]) -> Case:
        replaced = next((account.leaf.replaced_at for account in old if account.leaf.replaced_at), None)
        made = replaced or (new[0].leaf.made_at if new[0].leaf.is_attribute else None)
        held = [account.leaf.name for account in old if account.leaf.is_named and not account.leaf.replaced_at]
        held = [] if {account.leaf.name for account in new}.intersection(held) else held
        backward = new[0].last_pass
        story = [
            TraceLine(
                "optimizer",
                f"the optimizer is given {summarise(held) if held else 'the old tensors'}",
                optimizer.made_at,
            ),
            TraceLine("replaced" if replaced else "made", "the model gets new tensors", made),
            TraceLine("backward", "they get the gradient", backward.site if backward else None, hunger.first_step),
            TraceLine(
                "update", "the step finds no gradient on its own tensors", optimizer.last_step, hunger.first_step
            ),
        ]
        return Case(
            optimizer.made_at or replaced or optimizer.last_step,
            f"the gradients go to {TENSORS}, but `{called(optimizer)}` holds other tensors",
            f"create `{called(optimizer)}` after the model's last change, from the model that is trained",
            hunger.first_step,
            story,
            dict.fromkeys(account.leaf for account in new),
            related={account.leaf for account in old},
            count=hunger.steps,
            evidence=unmoved(new, self.ledger, hunger.steps),
            fix=fixes.RebuildOptimizer(optimizer.made_at, made, is_replacement=bool(replaced)),
            least=2,
            patience=24,
        )
