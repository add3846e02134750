"""`ignored-option`"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.state_events import IdleOption, OptionsChecked
from gradwatch.model.subjects import NOWHERE, Optimizer
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on

_MOST_OPTIMIZERS = 64
_HOLDERS = {"group": "the key `{}` of a parameter group", "attribute": "the optimizer's attribute `{}`"}


class IgnoredOption(Rule):
    name = "ignored-option"
    group = "State"
    severity = "warning"
    summary = """
        An option that is given to an optimizer is read by nothing.
    """
    why = """
        A parameter group accepts any key, and an optimizer any attribute. The update reads only the keys that it knows,
        and only from the groups. A misspelt `weight_decay` leaves the default in force, and `optimizer.lr = …` changes
        the log and not the rate.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.AdamW([{"params": model.parameters(), "weight_decay_rate": 0.3}])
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
        optimizer = torch.optim.AdamW([{"params": model.parameters(), "weight_decay": 0.3}])
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    limits = """
        The name must resemble one of the optimizer's options, and its value must differ from that option's. It stays
        silent if the real option changes too, if the optimizer's class mentions the name, or if the value is constant
        and the source reads it. An `lr_scale` is reported while groups with different scales have the same rate. The
        line is inferred from the source.
    """
    evidence = """
        The value that was given, and the one that the updates use.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._drafts: dict[Optimizer, list[Draft]] = {}

    @on(OptionsChecked)
    def checked(self, event: OptionsChecked) -> None:
        if event.optimizer in self._drafts or len(self._drafts) < _MOST_OPTIMIZERS:
            self._drafts[event.optimizer] = [self._draft(event.optimizer, idle) for idle in event.idle]

    def _draft(self, optimizer: Optimizer, idle: IdleOption) -> Draft:
        subject = _HOLDERS.get(idle.holder, "a change of `defaults['{}']`").format(idle.name)
        fix: fixes.Fix | None = None
        if idle.name.startswith("lr_"):
            advice = f"multiply each group's `lr` by its `{idle.name}` wherever the rate is set"
        elif idle.holder == "group":
            advice = f"name it `{idle.option}`"
            fix = fixes.RenameOption(idle.site, idle.name, idle.option) if idle.option != "betas" else None
        else:
            advice = f"set `group['{idle.option}']` for each group in `param_groups`"
            fix = fixes.SetInGroups(idle.site, idle.option) if idle.option != "betas" else None
        lines = [
            TraceLine("created", "the optimizer is made here", optimizer.made_at),
            TraceLine("option", f"`{idle.name}` is set here", idle.site, None, True),
        ]
        return Draft(
            idle.site or optimizer.made_at or NOWHERE,
            f"{subject} has no effect on the updates",
            advice,
            self.ledger.step,
            lines,
            count=1,
            evidence=f"`{idle.name}` is {idle.value}, and the updates use `{idle.option}` = {idle.real}",
            fix=fix,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        drafts = (draft for drafts in self._drafts.values() for draft in drafts)
        yield from {(draft.site.place, draft.message): draft for draft in drafts}.values()
