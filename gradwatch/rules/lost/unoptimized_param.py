"""`unoptimized-param`"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.accounts import Account, Update
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Line, Site
from gradwatch.rules.common.queries import looks_like_a_weight, unclaimed, unmoved
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Case, Rule, TraceLine, called


class UnoptimizedParam(Rule):
    name = "unoptimized-param"
    group = "Lost"
    severity = "warning"
    is_per_tensor = True
    summary = """
        A tensor gets gradients, others are updated, and nothing updates it.
    """
    why = """
        An optimizer updates only the tensors that it was given. `parameters()` leaves out layers in a plain list or
        dict, tensors that are not `nn.Parameter`s, and whatever belongs to another module, such as the loss. They
        keep their first values while the rest trains around them.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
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
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    limits = """
        It stays silent on modules in eval mode, on tensors that were trained earlier or that the program changes or
        reads itself, and on a fixed network through which only an input is optimized.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def verdicts(self, is_cut_short: bool) -> Iterator[Case]:
        left_out: dict[Line, list[Account]] = {}
        remade: dict[Site, list[Account]] = {}
        for account, backward in unclaimed(self.ledger):
            leaf, update = account.leaf, backward.source.update
            if not update or leaf.derived:
                continue
            if backward.step > account.first_step and looks_like_a_weight(account, backward):
                left_out.setdefault(_site(update).place, []).append(account)
            elif leaf.made_at and leaf not in self.ledger.accounts and update.owner:
                remade.setdefault(leaf.made_at, []).append(account)
        for accounts in left_out.values():
            yield self._left_out(accounts)
        for site, accounts in remade.items():
            # Made by the forward pass itself: the line that makes it is reached from the loop, on step after step.
            steps = {account.first_step for account in accounts}
            first = [account for account in accounts if account.first_step == min(steps)]
            story = [TraceLine("made", "a new layer with fresh random weights is made on every step", site)]
            message = f"each step makes {TENSORS} anew, so no optimizer can train them"
            advice = "create the layer once, in `__init__`, before the optimizer"
            leaves = dict.fromkeys(account.leaf for account in first)
            evidence = f"in {counted(len(steps), 'step')}, none of these tensors got an update"
            yield Case(
                site,
                message,
                advice,
                min(steps),
                story,
                leaves,
                count=len(steps),
                evidence=evidence,
                least=4,
                patience=24,
            )

    def _left_out(self, accounts: list[Account]) -> Case:
        first = accounts[0]
        assert first.last_pass and first.last_pass.source.update
        backward, update, leaf = first.last_pass, first.last_pass.source.update, first.leaf
        given_at = update.owner.made_at if update.owner else None
        fix = fixes.AddToOptimizer(leaf.made_at, given_at)
        if leaf.container:
            kind = "Module" if leaf.is_parameter and "." in leaf.name.rpartition("]")[2] else "Parameter"
            kind += "Dict" if leaf.name.startswith(f"{leaf.container}['") else "List"
            advice = f"`{leaf.container}` is a plain container, which `parameters()` skips: make it an `nn.{kind}`"
            fix = fixes.RegisterContainer(leaf.made_at, given_at, leaf.container, kind)
        elif leaf.is_attribute and not leaf.is_parameter:
            fix = fixes.MakeParameter(leaf.made_at, given_at)
            advice = f"make `{leaf.name}` an `nn.Parameter`, so that `parameters()` includes it"
        else:
            holder = f"give {TENSORS} to `{called(update.owner)}`" if update.owner else f"update {TENSORS} too"
            advice = f"{holder}, or freeze with `requires_grad_(False)` what is to stay fixed"
        story = [
            TraceLine("made", "the tensor is made", leaf.made_at),
            TraceLine("optimizer", "the optimizer is not given it", given_at),
            TraceLine("backward", "it gets a gradient", backward.site, first.first_step),
            TraceLine("update", "the update leaves it out", update.site, first.first_step),
        ]
        steps = (
            first.backwards
            if first.leaf not in self.ledger.accounts
            else min(first.backwards, self.ledger.updates - first.first_step + 1)
        )
        return Case(
            _site(update),
            f"gradients reach {TENSORS}, but no update does",
            advice,
            first.first_step,
            story,
            dict.fromkeys(account.leaf for account in accounts),
            count=steps,
            evidence=unmoved(accounts, self.ledger, steps),
            fix=fix,
            least=3,
            patience=PATIENCE,
        )


def _site(update: Update) -> Site:
    return (update.owner and update.owner.made_at) or update.site
