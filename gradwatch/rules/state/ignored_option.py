"""This module holds the rule `ignored-option`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradwatch.blame import uses
from gradwatch.ledger.records import OptimizerRecord
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.state_events import OptionsChecked
from gradwatch.model.subjects import NOWHERE, Optimizer, Site
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_odd_options import OddOption, find_odd_options

_MOST_OPTIMIZERS = 64
_HOLDERS = {"group": "the key `{}` of a parameter group", "attribute": "the optimizer's attribute `{}`"}


@dataclass
class _Seen:
    """This is the history of one name that resembles an option, such as `weight_decay_rate` for `weight_decay`."""

    odd: OddOption
    record: OptimizerRecord
    step: int
    files: tuple[str, ...]
    has_changed: bool = False
    is_followed: bool = False
    """This tells whether the real option has been seen to change with it."""

    @cached_property
    def site(self) -> Site | None:
        line = uses.option_setting(self.files, self.odd.name, self.odd.holder)
        return line and Site(*line)

    @cached_property
    def is_read(self) -> bool:
        """Does the source read the name?"""
        place = self.site and self.site.place
        return uses.reads_option(self.files, self.odd.name, place, self.odd.holder == "attribute")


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
        The name must resemble one of the optimizer's options. It is silent if the real option changes too, or if the
        optimizer's class or the program applies the value. The line is inferred from the source.
    """
    evidence = """
        The value that was given, and the one that the updates use.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._seen: dict[Optimizer, dict[tuple[str, str], _Seen]] = {}
        """The inner key is the first two fields of an `OddOption`: where the name is set, and the name."""

    @on(OptionsChecked)
    def checked(self, event: OptionsChecked) -> None:
        found = list(find_odd_options(event))
        if event.optimizer not in self._seen and (not found or len(self._seen) >= _MOST_OPTIMIZERS):
            return
        earlier, self._seen[event.optimizer] = self._seen.get(event.optimizer, {}), {}
        for odd in found:
            if (seen := earlier.get(odd[:2])) is None:
                seen = _Seen(odd, self.ledger.record_of(event.optimizer), self.ledger.step, event.files)
            seen.has_changed |= odd.values != seen.odd.values
            if odd.is_scale:  # a factor such as `lr_scale` counts as applied once the groups' rates differ
                seen.is_followed |= len(set(odd.real)) > 1
            elif odd.real != seen.odd.real:
                seen.is_followed |= seen.has_changed or odd.holder != "group" or odd.option == "lr"
            seen.odd, self._seen[event.optimizer][odd[:2]] = odd, seen

    def _is_ignored(self, seen: _Seen) -> bool:
        odd = seen.odd
        if odd.is_scale:
            differs = len(set(odd.values)) > 1 and all(odd.real)
        else:
            differs = _differs(odd) and (seen.has_changed or odd.holder != "defaults")
        if seen.is_followed or not differs or not (seen.site or odd.holder == "group"):
            return False
        if not seen.is_read:
            return True
        cohorts = (cohort for cohort in self.ledger.cohorts() if seen.record in cohort.optimizers)
        # The program may apply the rate itself, by changing the weights or writing to `.grad`.
        is_by_hand = any(cohort.counts.moves or cohort.counts.writes for cohort in cohorts)
        return odd.option == "lr" and (seen.has_changed or odd.is_scale) and not is_by_hand

    def _draft(self, optimizer: Optimizer, seen: _Seen) -> Draft:
        odd = seen.odd
        subject = _HOLDERS.get(odd.holder, "a change of `defaults['{}']`").format(odd.name)
        fix: fixes.Fix | None = None
        if odd.name.startswith("lr_"):
            advice = f"multiply each group's `lr` by its `{odd.name}` wherever the rate is set"
        elif odd.holder == "group":
            advice = f"name it `{odd.option}`"
            fix = fixes.RenameOption(seen.site, odd.name, odd.option) if odd.option != "betas" else None
        else:
            advice = f"set `group['{odd.option}']` for each group in `param_groups`"
            fix = fixes.SetInGroups(seen.site, odd.option) if odd.option != "betas" else None
        lines = [
            TraceLine("created", "the optimizer is made here", optimizer.made_at),
            TraceLine("option", f"`{odd.name}` is set here", seen.site, None, True),
        ]
        return Draft(
            seen.site or optimizer.made_at or NOWHERE,
            f"{subject} has no effect on the updates",
            advice,
            seen.step,
            lines,
            count=1,
            evidence=f"`{odd.name}` is {_show(odd.values)}, and the updates use `{odd.option}` = {_show(odd.real)}",
            fix=fix,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        everyone = ((optimizer, seen) for optimizer, all_seen in self._seen.items() for seen in all_seen.values())
        drafts = (self._draft(optimizer, seen) for optimizer, seen in everyone if self._is_ignored(seen))
        yield from {(draft.site.place, draft.message): draft for draft in drafts}.values()


def _differs(odd: OddOption) -> bool:
    pairs = zip(odd.values * len(odd.real), odd.real)
    agrees = [given == real or (isinstance(real, tuple) and given in real) for given, real in pairs]
    return not all(agrees) if odd.holder == "group" else not any(agrees)


def _show(found: Sequence[object]) -> str:
    shown = dict.fromkeys(f"{value:g}" if isinstance(value, float) else str(value) for value in found)
    return " and ".join(list(shown)[:3])
