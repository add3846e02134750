"""This *probe*, a check that runs on only some steps, sends the rules the numbers that each optimizer holds: in its
groups, its defaults and its attributes.

The rule `ignored-option` looks among them for a name that resembles a real option, such as a misspelt `weight_decay`.
It also gets the names that the optimizer's own code mentions, since those may be read after all.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any

from gradwatch.model.state_events import OptionsChecked, OptionValues
from gradwatch.observe.probes.probe import Probe, StepRound, Trigger
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, as_number, option_tables
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_OPTIMIZERS = 16
"""Only the latest this many optimizers are shown, and of those only the ones that have stepped."""
_LONGEST_TUPLE = 16


class Options(Probe):
    """This probe runs on some of the steps that are sampled for slow checks: at an optimizer's first, then ever more
    seldom, and once more at the end."""

    active_on = (Trigger.SAMPLED_STEP,)
    needed_by_rules = ("ignored-option",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._backoff = Backoff()

    def before_backward(self, running: RunningPass) -> None:
        if self._backoff.is_due(running.number):
            self._report(self._latest_optimizers())

    def before_step(self, step: StepRound) -> None:
        if step.record.steps == 1:
            self._report([step.record])

    def finish(self) -> None:
        self._report(self._latest_optimizers(), is_at_end=True)

    def _latest_optimizers(self) -> list[TrackedOptimizer]:
        return list(self.observer.optimizers.by_id.values())[-_MOST_OPTIMIZERS:]

    def _report(self, records: list[TrackedOptimizer], is_at_end: bool = False) -> None:
        for record in records:
            if record.steps and (optimizer := record()) is not None:
                defaults, groups = option_tables(optimizer)
                files = dict.fromkeys(self.observer.names.files)
                if made_at := record.subject.made_at:
                    files[made_at.file] = None
                kind: type = type(optimizer)
                event = OptionsChecked(
                    optimizer=record.subject,
                    defaults=_plain(defaults),
                    groups=list(map(_plain, groups)),
                    attributes=_plain(vars(optimizer)),
                    names_in_code=_names_in_code(kind),
                    files=tuple(files),
                    is_at_end=is_at_end,
                )
                self.observer.emit(event)


def _plain(table: Mapping[Any, Any]) -> OptionValues:
    return {name: _numbers(value) for name, value in list(table.items()) if type(name) is str and name != "params"}


def _numbers(value: object) -> object:
    """Return the value if it is a number or a short tuple of them, and otherwise `None`."""
    if isinstance(value, tuple | list):
        items = tuple(map(_numbers, value)) if len(value) <= _LONGEST_TUPLE else (None,)
        return None if None in items else items
    return None if isinstance(value, bool) else as_number(value)


@functools.lru_cache(maxsize=256)
def _names_in_code(kind: type) -> frozenset[str]:
    """Return the attributes and strings that an optimizer's class names in its methods, except in PyTorch's own."""
    classes = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.optim.", "builtins")))
    to_search = []
    for member in (getattr(value, "fget", value) for base in classes for value in vars(base).values()):
        while hasattr(member, "__wrapped__"):
            member = member.__wrapped__
        to_search.append(getattr(member, "__code__", None))
    names: set[str] = set()
    for item in to_search:
        if isinstance(item, CodeType):
            to_search += (*item.co_names, *item.co_consts)
        elif type(item) is tuple:
            to_search += item
        elif type(item) is str:
            names.add(item)
    return frozenset(names)
