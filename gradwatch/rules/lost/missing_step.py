"""`missing-step`"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradwatch.blame import source
from gradwatch.ledger.accounts import Account
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Site
from gradwatch.rules.common.queries import grouped, read_in_vain
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Case, Rule, TraceLine, called


class MissingStep(Rule):
    name = "missing-step"
    group = "Lost"
    severity = "error"
    explains = ("discarded-grad", "misplaced-clip", "piled-up-grad")
    summary = """
        Gradients are computed again and again, and no update ever runs.
    """
    why = """
        `backward()` only fills `.grad`. The weights change when `optimizer.step()` or a hand-written update runs. A
        scheduler's `step()` changes only the learning rate.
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
        It needs four passes whose gradient the program does not read. Where no optimizer holds the tensors it is a
        note, since timing loops and tests look the same. Where another optimizer does step on the same passes it is a
        warning. Gradient that is never cleared may be a long accumulation, so it is shown as provisional only after
        2,000 passes.
    """
    evidence = """
        The number of backward passes that no update followed.
    """

    def _dropped_updates(self) -> Iterator[Case]:
        cases: dict[Site, Case] = {}
        for account in read_in_vain(self.ledger):
            if account.last_pass and (site := account.last_read) and _drops_its_result(site):
                story = [TraceLine("read", "this makes a new tensor, which nothing keeps", site)]
                message = f"the update of {TENSORS} is computed and dropped"
                advice = "update in place: `-=` under `torch.no_grad()`, or `sub_` with the underscore"
                evidence = f"{counted(account.backwards, 'backward pass')} reached these tensors, and no update did"
                case = Case(
                    site,
                    message,
                    advice,
                    account.first_step,
                    story,
                    count=account.reads,
                    evidence=evidence,
                    least=2,
                    patience=8,
                )
                cases.setdefault(account.last_pass.site, case).leaves[account.leaf] = None
        yield from cases.values()

    def verdicts(self, is_cut_short: bool) -> Iterator[Case]:
        yield from self._dropped_updates()
        waiting = (account for account in self.ledger.all_accounts() if self._is_waiting(account))
        for optimizer, accounts in grouped(
            waiting, lambda a: a.leaf.optimizers[-1] if a.leaf.optimizers else None
        ).items():
            first = max(accounts, key=lambda account: account.backwards)
            assert first.last_pass
            name = called(optimizer) if optimizer else "optimizer"
            own = (
                s for s in self.ledger.sources.values() if optimizer in s.owners and not s.consumers and s.passes > 1
            )
            backward = next(own, first.last_pass.source) if first.last_pass.source.update else first.last_pass.source
            is_window_open = first.clears < 2
            if optimizer:
                message = f"`{name}.step()` never runs, so the gradients of {TENSORS} are never applied"
                advice = f"call `{name}.step()` after `backward()`, and check that any condition around it comes true"
            else:
                message = f"the gradients of {TENSORS} are computed again and again, and nothing uses them"
                advice = "to train, update the tensors after `backward()`, with an optimizer's `step()` or by hand"
            patience = 10 * PATIENCE if is_window_open else PATIENCE
            yield Case(
                backward.site,
                message,
                advice,
                first.first_step,
                [
                    TraceLine("optimizer", "the optimizer is created", optimizer.made_at if optimizer else None),
                    TraceLine("backward", "backward computes the gradient, and no update follows", backward.site),
                    TraceLine("clear", "it is cleared unused", first.last_clear),
                ],
                dict.fromkeys(account.leaf for account in accounts),
                count=first.backwards,
                evidence=f"{counted(first.backwards, 'backward pass')} reached these tensors, and no update did",
                fix=fixes.AddStep(backward.site, name) if optimizer else None,
                severity="note" if not optimizer else "warning" if backward.update else None,
                least=patience if is_cut_short and is_window_open else 4,
                patience=patience,
            )

    def _is_waiting(self, account: Account) -> bool:
        backward, optimizers = account.last_pass, account.leaf.optimizers
        if not backward or account.updates or account.reads or account.writes or backward.is_nonfinite:
            return False
        if any(optimizer.steps for optimizer in optimizers) or None in backward.source.consumers:
            return False
        if backward.source.update:
            return bool(optimizers) and not account.leaf.is_evaluating and backward.source.trains_modules
        return not backward.is_used and (bool(optimizers) or not self.ledger.updates)


def _drops_its_result(site: Site) -> bool:
    statement = source.statement(site.place)
    value = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(value, ast.BinOp):
        return isinstance(value.op, ast.Add | ast.Sub)
    # `w.sub(lr * w.grad)` names its tensor twice, which `seen.add(w.grad)` does not.
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in ("add", "sub"):
        given = {name for argument in value.args for name in source.mentions(argument)}
        return bool((source.mentions(value.func.value) - {"data", "self"}) & given)
    return False
