"""This module holds the rule `ignored-option`: the program sets an optimizer's option under a name that nothing reads.

`find_odd_options.py` finds each *odd* name: a group's key or an attribute that resembles a *real* option, as `wd` does
`weight_decay`. An entry of `optimizer.defaults` that the program changes counts too. The program may apply such a value
itself. So this rule follows both over the run, and reports the odd one only if the real one has another value, has not
followed it, and the program's source does not seem to apply it.

The engine calls the `@on` methods as the program runs, and `verdicts` whenever it collects the findings. A *draft* is a
finding in the making. A *cohort* is the ledger's record of parameters that share one history.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradwatch.blame import uses
from gradwatch.ledger.records import OptimizerRecord
from gradwatch.ledger.view import LedgerView
from gradwatch.model import fixes
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.events import OptimizerDied
from gradwatch.model.state_events import OptionsChecked
from gradwatch.model.subjects import NOWHERE, Optimizer, Site
from gradwatch.rules.common.queries import steps_done
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.state.find_odd_options import OddOption, find_odd_options

_MOST_OPTIMIZERS = 64
_HOLDERS = {"group": "the key `{}` of a parameter group", "attribute": "the optimizer's attribute `{}`"}


@dataclass
class _OddName:
    """This is the history of one name that resembles an option, such as `weight_decay_rate` for `weight_decay`."""

    odd: OddOption
    """This is the latest state of the name."""
    record: OptimizerRecord
    files: tuple[str, ...]
    """These are the program's source files, in which to look for the name."""
    has_changed: bool = False
    """This tells whether the odd name's own value has ever changed."""
    is_followed: bool = False
    """This tells whether the real option has been seen to change with it."""
    first_step: int = 0
    last_ok_step: int = 0
    """The name came to disagree with the real option after `last_ok_step`, and by `first_step`, which is 0 until it
    has."""

    def update(self, odd: OddOption) -> None:
        """Take the name's present state, and note whether its value, or the real option's, has changed."""
        self.has_changed |= odd.values != self.odd.values
        if odd.is_scale:  # a factor such as `lr_scale` counts as applied once the groups' learning rates differ
            self.is_followed |= len(set(odd.real_values)) > 1
        elif odd.real_values != self.odd.real_values:
            # A group's key that has stayed the same is excused by this change only if it stands for `lr`.
            self.is_followed |= self.has_changed or odd.holder != "group" or odd.option == "lr"
        self.odd = odd

    @property
    def disagrees(self) -> bool:
        """Return whether the name asks for something other than what the updates use."""
        odd = self.odd
        if odd.is_scale:
            return len(set(odd.values)) > 1 and all(odd.real_values)
        return _differs(odd) and (self.has_changed or odd.holder != "defaults")

    @cached_property
    def site(self) -> Site | None:
        """Return the line that sets the name, as far as the source shows."""
        line = uses.option_setting(self.files, self.odd.name, self.odd.holder)
        return line and Site(*line)

    @cached_property
    def is_read(self) -> bool:
        """Return whether the program's source reads the name anywhere."""
        setting_line = self.site and self.site.file_line
        return uses.reads_option(self.files, self.odd.name, setting_line, is_attribute=self.odd.holder == "attribute")


class IgnoredOption(Rule):
    """This rule follows the odd names of each optimizer, and judges them at each review."""

    name = "ignored-option"
    group = "State"
    severity = "warning"
    summary = """
        An option that is given to an optimizer is read by nothing.
    """
    why = """
        A parameter group accepts any key, and an optimizer any attribute. The update reads only the keys that it knows,
        and only from the groups. A misspelt `weight_decay` leaves the default in force, and `optimizer.lr = …` changes
        the log and not the learning rate.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - optimizer = …
        + optimizer = torch.optim.AdamW([{"params": model.parameters(), "weight_decay": 0.3}])
    """
    wrong_example_diff = """
        - optimizer = …
        + optimizer = torch.optim.AdamW([{"params": model.parameters(), "weight_decay_rate": 0.3}])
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
        self._names: dict[Optimizer, dict[tuple[str, str], _OddName]] = {}
        """The inner key says where the name is set, and what it is."""
        self._checked_after = BoundedDict[Optimizer, int](_MOST_OPTIMIZERS)
        """Each optimizer was last checked after this step of its model."""

    @on(OptionsChecked)
    def checked(self, event: OptionsChecked) -> None:
        """Bring the histories of an optimizer's odd names up to date, and forget the names that are gone."""
        record = self.ledger.record_of(event.optimizer)
        done = steps_done(self.ledger, record.leaves)
        last_ok_step = self._checked_after.get(event.optimizer, 0) if record.steps else done
        self._checked_after[event.optimizer] = done
        odd_options = list(find_odd_options(event))
        if event.optimizer not in self._names and (not odd_options or len(self._names) >= _MOST_OPTIMIZERS):
            return
        earlier = self._names.get(event.optimizer, {})
        current: dict[tuple[str, str], _OddName] = {}
        for odd in odd_options:
            if (history := earlier.get((odd.holder, odd.name))) is None:
                history = _OddName(odd, record, event.files)
            history.update(odd)
            if history.disagrees and not history.first_step:
                history.first_step = max(done if event.is_at_end else done + 1, last_ok_step + 1)
                history.last_ok_step = last_ok_step
            current[odd.holder, odd.name] = history
        self._names[event.optimizer] = current

    @on(OptimizerDied)
    def freed(self, event: OptimizerDied) -> None:
        """Forget a freed optimizer whose names all agree, since they can no longer come to disagree."""
        names = self._names.get(event.optimizer)
        if names is not None and not any(history.disagrees for history in names.values()):
            del self._names[event.optimizer]

    def _is_ignored(self, history: _OddName) -> bool:
        """Return whether the odd name's value has no effect.

        A name that the source reads is excused, unless it is a changing learning rate or a scale, which may only be
        logged.
        """
        odd = history.odd
        # An attribute or a default that no line of the program sets is not the program's mistake.
        is_set_by_program = bool(history.site) or odd.holder == "group"
        if history.is_followed or not history.disagrees or not is_set_by_program:
            return False
        if not history.is_read:
            return True
        cohorts = (cohort for cohort in self.ledger.cohorts() if history.record in cohort.optimizers)
        # The program may apply that `lr` itself, by changing the weights or writing to `.grad`.
        is_by_hand = any(cohort.counts.moves or cohort.counts.writes for cohort in cohorts)
        return odd.option == "lr" and (history.has_changed or odd.is_scale) and not is_by_hand

    def _draft(self, optimizer: Optimizer, history: _OddName) -> Draft:
        """Describe an ignored name, with advice that depends on where it is set."""
        odd = history.odd
        subject = _HOLDERS.get(odd.holder, "a change of `defaults['{}']`").format(odd.name)
        fix: fixes.Fix | None = None
        if odd.name.startswith("lr_"):
            advice = f"multiply each group's `lr` by its `{odd.name}` wherever the learning rate is set"
        elif odd.holder == "group":
            advice = f"name it `{odd.option}`"
            fix = fixes.RenameOption(history.site, odd.name, odd.option) if odd.option != "betas" else None
        else:
            advice = f"set `group['{odd.option}']` for each group in `param_groups`"
            fix = fixes.SetInGroups(history.site, odd.option) if odd.option != "betas" else None
        evidence = f"`{odd.name}` is {_show(odd.values)}, and the updates use `{odd.option}` = {_show(odd.real_values)}"
        lines = [
            TraceLine("created", "the optimizer is made here", optimizer.made_at),
            TraceLine("option", f"`{odd.name}` is set here", history.site, is_inferred=True),
        ]
        return Draft(
            history.site or optimizer.made_at or NOWHERE,
            f"{subject} has no effect on the updates",
            advice,
            history.first_step,
            lines,
            count=1,
            evidence=evidence,
            fix=fix,
            last_ok_step=history.last_ok_step if history.last_ok_step + 1 < history.first_step else None,
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        """Yield a draft for each name that is ignored so far, and only one for the same line and message."""
        drafts = {}
        for optimizer, names in self._names.items():
            for history in filter(self._is_ignored, names.values()):
                draft = self._draft(optimizer, history)
                drafts[draft.site.file_line, draft.message] = draft
        yield from drafts.values()


def _differs(odd: OddOption) -> bool:
    """Return whether the odd value is not the real one: in any group that has the key, or else in every group."""
    # A key has a value for each group concerned, and an attribute has one for all. `betas` is a pair.
    pairs = zip(itertools.cycle(odd.values), odd.real_values)
    agrees = [value == real or (isinstance(real, tuple) and value in real) for value, real in pairs]
    return not all(agrees) if odd.holder == "group" else not any(agrees)


def _show(values: Sequence[object]) -> str:
    """Write up to three different values."""
    shown = dict.fromkeys(f"{value:g}" if isinstance(value, float) else str(value) for value in values)
    return " and ".join(list(shown)[:3])
