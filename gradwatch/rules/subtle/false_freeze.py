"""`false-freeze`"""

from __future__ import annotations

from gradwatch.ledger.accounts import Account, Applied, Update
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, on


class FalseFreeze(Rule):
    name = "false-freeze"
    group = "Subtle"
    severity = "error"
    summary = """
        Code that looks like freezing only set an attribute, and the tensors go on being updated.
    """
    why = """
        Python lets you set any attribute on a module or a tensor. Autograd reads only a tensor's `requires_grad`. So
        `module.requires_grad = False` and the misspelt `p.require_grad = False` raise no error and freeze nothing.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        model[0].requires_grad = False
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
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
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    limits = """
        The assignment must be in the program's own source. One to a temporary, as in `p.data.requires_grad = False`,
        leaves no trace. A module that has also frozen some of its parameters properly, or only records its own
        option, stays silent.
    """
    evidence = """
        How many weights went on being updated.
    """

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        flagged = (a for a in fact.accounts if a.pending and a.leaf.false_flag and not a.leaf.false_flag.value)
        for accounts in grouped(
            flagged, lambda account: account.leaf.false_flag and account.leaf.false_flag.site
        ).values():
            self._record(accounts, fact.update)

    def _record(self, accounts: list[Account], update: Update) -> None:
        flag = accounts[0].leaf.false_flag
        assert flag
        story = [
            TraceLine("flag", f"this only sets an attribute `{flag.attribute}`, which autograd never reads", flag.site),
            TraceLine("update", "the update changes the tensors all the same", update.site, update.step),
        ]
        advice = (
            f"call `requires_grad_(False)` on `{flag.holder}`"
            if flag.on_module
            else f"write `requires_grad`, not `{flag.attribute}`"
        )
        message = f"this does not freeze {TENSORS}, and the updates go on"
        fix = (fixes.CallRequiresGrad if flag.on_module else fixes.RenameFlag)(flag.site)
        fresh = Case(flag.site, message, advice, update.step, story, fix=fix)
        case = self.record(flag.site.place, (account.leaf for account in accounts), lambda: fresh)
        case.evidence = (
            f"{counted(sum(leaf.size for leaf in case.leaves), 'weight')} that were to stay fixed got updates"
        )
