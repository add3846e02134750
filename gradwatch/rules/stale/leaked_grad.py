"""`leaked-grad`"""

from __future__ import annotations

from gradwatch.ledger.accounts import Account, Applied, Pass, Update
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.subjects import Optimizer, Site
from gradwatch.rules.common import contamination
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, called, on


class LeakedGrad(Rule):
    name = "leaked-grad"
    group = "Stale"
    severity = "warning"
    summary = """
        A backward pass that was meant for something else (another network's loss, an attack, validation) left
        gradient that this update applied.
    """
    why = """
        `backward()` adds to every leaf that the loss depends on, not only to those that you have in mind. A
        generator's loss passes through the discriminator, and an attack's through the model. What they leave there is
        applied by the next step, unless it is cleared first.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            probe = x.clone().requires_grad_()
            nn.functional.mse_loss(model(probe), y).backward()
            attacked = x + 0.1 * probe.grad.sign()
            nn.functional.mse_loss(model(attacked), y).backward()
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
            probe = x.clone().requires_grad_()
            nn.functional.mse_loss(model(probe), y).backward()
            attacked = x + 0.1 * probe.grad.sign()
            optimizer.zero_grad()
            nn.functional.mse_loss(model(attacked), y).backward()
            optimizer.step()
    """
    limits = """
        A pass that is meant both for an attack and as a loss term looks the same as a leak. Networks that are all
        updated by hand cannot be told apart.
    """
    evidence = """
        The size of the applied gradient against the same without the leak, and the angle between them.
    """

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        owner = fact.update.owner
        mixed = (account for account in fact.accounts if len(account.pending) > 1 and not account.is_zero)
        for passes, accounts in grouped(mixed if owner else (), lambda account: tuple(account.pending)).items():
            leaks = [(p, why) for p in passes if (why := _purpose(p, passes, owner))]
            if leaks and owner:
                self._record(accounts, leaks, fact.update, owner)

    def _record(self, accounts: list[Account], leaks: list[tuple[Pass, str]], update: Update, owner: Optimizer) -> None:
        (leak, purpose), kinds = leaks[0], {_kind(backward) for backward, _ in leaks}
        own = next((p for p in accounts[0].pending if _kind(p) not in kinds), leak)

        def case() -> Case:
            beats = [
                (
                    leak.number,
                    TraceLine(
                        "backward", f"this backward pass is for {purpose}, but reaches {TENSORS}", leak.site, leak.step
                    ),
                ),
                (own.number, TraceLine("own-backward", "this one is for the update", own.site, own.step)),
            ]
            story = [
                *(beat for _, beat in sorted(beats, key=lambda b: b[0])),
                TraceLine("update", "the update applies both", update.site, update.step),
            ]
            clear = f"{called(owner)}.zero_grad()"
            if purpose == "evaluation":
                advice = "evaluate under `torch.no_grad()`, with no `backward()`"
            elif leak.number < own.number:
                advice = f"call `{clear}` after this pass, just before the `backward()` on line {own.site.line}"
            else:
                advice = f"call `{called(owner)}.step()` before this pass, or limit the pass with `backward(inputs=…)`"
            message = f"the update of {TENSORS} applies gradient from a backward pass meant for {purpose}"
            fix: fixes.Fix | None = None
            if leak.site._replace(callers=()) != own.site._replace(callers=()):
                if leak.number < own.number:
                    fix = fixes.ClearAfterLeak(own.site, update.site)
                elif purpose.startswith("`"):
                    fix = fixes.LimitBackward(leak.site, purpose.strip("`"))
            return Case(leak.site, message, advice, update.step, story, fix=fix)

        found = self.record(leak.site.place, (account.leaf for account in accounts), case)
        subject = f"the gradient applied at step {update.step}"
        contamination.measure(
            found, accounts, self.feedback, subject, "what was meant", lambda p: _kind(p) not in kinds
        )


def _kind(backward: Pass) -> tuple[Site, bool]:
    return backward.site, backward.began.is_evaluating


def _purpose(suspect: Pass, passes: tuple[Pass, ...], owner: ev.Owner) -> str | None:
    """What else the suspect was for, if it is a by-product among the passes that `owner` applies."""
    others = [backward for backward in passes if _kind(backward) != _kind(suspect)]
    if suspect.began.is_evaluating and others and not any(other.began.is_evaluating for other in others):
        repeats = sum(_kind(backward) == _kind(suspect) for backward in passes)
        if repeats > 1 and all(other.number > suspect.number for other in others):
            return "evaluation"
    for consumer in suspect.source.consumers - {owner}:
        if consumer not in suspect.owners:
            continue
        # Either the pass only went through the owner's leaves to reach the consumer's, as a generator's loss does,
        # or the consumer takes this pass and leaves the other, as a discriminator does.
        is_passing_through = (consumer, owner) in suspect.began.feeds
        for other in (other for other in others if other.site != suspect.site):
            is_left = consumer is not None and consumer in other.owners and consumer not in other.source.consumers
            if (is_passing_through and consumer not in other.owners) or (is_left and not is_passing_through):
                return (
                    "an input's gradient"
                    if consumer is None
                    else f"`{consumer.name}`"
                    if consumer.name
                    else "another optimizer"
                )
    return None
