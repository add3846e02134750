"""`nonfinite-grad`"""

from __future__ import annotations

from gradwatch.ledger.accounts import Account, Applied
from gradwatch.model import events as ev
from gradwatch.model.subjects import Site
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, on

_ADVICE = (
    (
        ("Softmax", "LogSoftmax", "Logsumexp"),
        "a row that is all `-inf` has no softmax: mask with a large finite value, such as `-1e9`",
    ),
    (
        ("Sqrt", "Rsqrt", "Pow", "Std", "Norm", "LinalgVectorNorm", "Cdist", "Log", "Div", "Reciprocal"),
        "keep its input away from zero: add a small constant such as `1e-8`, or clamp it first",
    ),
    (("Exp", "Sinh", "Cosh"), "clamp its input first, also in a branch that `torch.where` does not select"),
    (("Acos", "Asin", "Atanh"), "clamp its input to just inside its range, such as ±(1 - 1e-6)"),
)
_GENERAL = (
    "check the batch for NaN, lower the learning rate or clip the gradient, and skip the step when it is not finite"
)


class NonfiniteGrad(Rule):
    name = "nonfinite-grad"
    group = "Corrupt"
    severity = "error"
    explains = ("dead-grad", "lost-update", "ghost-update", "discarded-grad")
    summary = """
        A NaN or infinite gradient was applied.
    """
    why = """
        A finite loss can have an infinite slope, as `sqrt` has at zero. And backward multiplies through branches that
        `torch.where` did not select, so an infinity there becomes NaN. One step with such a gradient makes the
        weights NaN for good.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            squared = (model(x) - model(x)).square().sum()
            squared.sqrt().backward()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            squared = (model(x) - model(x)).square().sum()
            (squared + 1e-9).sqrt().backward()
            optimizer.step()
    """
    limits = """
        Steps that a `GradScaler` or the program skips are fine. The operation is named when the NaN first appears in
        a pass whose values are checked. In a settled loop the NaN is noticed up to 64 steps later, and the finding
        points at the `backward()`.
    """
    evidence = """
        The share of the gradient's elements that were NaN or infinite.
    """

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        if fact.step and fact.step.nonfinite:
            shares = fact.step.nonfinite
            case = self._record([a for a in fact.accounts if a.leaf in shares], fact.update.site, fact.update.step)
            broken = sum(share * leaf.size for leaf, share in shares.items()) / sum(a.leaf.size for a in fact.accounts)
            evidence = f"{percent(broken)} of the gradient's elements were NaN or infinite at step {fact.update.step}"
            case.evidence = case.evidence or evidence

    @on(ev.Moved)
    def moved(self, event: ev.Moved) -> None:
        account = self.ledger.accounts.get(event.leaf)
        if event.is_nonfinite and account and account.read_at and any(p.is_nonfinite for p in account.pending):
            self._record([account], account.read_at, self.ledger.step)

    @on(ev.Poisoned)
    def poisoned(self, event: ev.Poisoned) -> None:
        accounts = [account for leaf in event.leaves if (account := self.ledger.accounts.get(leaf)) and account.updates]
        if accounts and not self.incidents:
            case = self._record(accounts, event.optimizer.last_step, self.ledger.updates)
            case.story.append(
                TraceLine(
                    "harm",
                    "the weights were found NaN at the end, so it began at or before this step",
                    event.optimizer.last_step,
                )
            )

    def _record(self, accounts: list[Account], update: Site, step: int) -> Case:
        def case() -> Case:
            passes = [p for account in accounts for p in (*account.pending, account.last_pass) if p]
            backward = next((p for p in passes if p.is_nonfinite), passes[0] if passes else None)
            origin = backward.origin if backward and backward.origin and backward.origin.site.line else None
            story = [
                TraceLine(
                    "made",
                    f"`{origin.operation}` turns finite values into NaN or infinity" if origin else "",
                    origin and origin.site,
                ),
                TraceLine(
                    "backward",
                    "backward carries that into `.grad`"
                    if origin
                    else "`.grad` is not finite after this pass; the operation at fault is not known",
                    backward.site if backward else None,
                    step,
                ),
                TraceLine("update", "the update applies it", update, step),
            ]
            advice = next((text for kinds, text in _ADVICE if origin and origin.operation.startswith(kinds)), _GENERAL)
            site = origin.site if origin else backward.site if backward else update
            return Case(site, f"a NaN or infinite gradient is applied to {TENSORS}", advice, step, story)

        # Once the weights are NaN, every later pass is, so there is only ever one cause.
        return self.record(None, (account.leaf for account in accounts), case)
