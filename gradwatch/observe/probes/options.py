"""This module finds keys and attributes of an optimizer that resemble one of its options."""

from __future__ import annotations

import difflib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, Literal

import torch

from gradwatch.model.state_events import OddOption, OptionsChecked
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, option_tables, rate_from
from gradwatch.observe.tracking.running import Running

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_OPTIMIZERS = 16
_SCALES = ("lr_scale", "lr_mult", "lr_multiplier", "lr_factor")
_SYNONYMS = {
    "lr": ("learning_rate", "learningrate", "learn_rate", "rate", *_SCALES),
    "weight_decay": ("wd", "decay", "l2", "weight_decay_rate", "decay_rate"),
    "betas": ("beta1", "beta2", "beta_1", "beta_2", "momentum"),
    "eps": ("epsilon",),
}
_SET_BY_SCHEDULERS = frozenset({"max_momentum", "base_momentum"})
Holder = Literal["group", "attribute", "defaults"]


class Options(Probe):
    triggers = (Trigger.SAMPLED_STEP,)
    needed_by = ("ignored-option",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._backoff = Backoff()
        self._known: weakref.WeakKeyDictionary[TrackedOptimizer, tuple[OddOption, ...]] = weakref.WeakKeyDictionary()

    def before_backward(self, running: Running) -> None:
        if self._backoff.is_due(running.number):
            self.finish()

    def finish(self) -> None:
        for record in list(self.observer.optimizers.by_id.values())[-_MOST_OPTIMIZERS:]:
            if record.steps and (optimizer := record()) is not None:
                odd = tuple(_odd_options(optimizer))
                if odd != self._known.get(record, ()):
                    self._known[record], made_at = odd, record.subject.made_at
                    files = dict.fromkeys([*self.observer.names.files, *([made_at.file] if made_at else [])])
                    self.observer.emit(OptionsChecked(record.subject, odd, tuple(files)))


def _odd_options(optimizer: torch.optim.Optimizer) -> Iterator[OddOption]:
    defaults, groups = option_tables(optimizer)
    kind: type = type(optimizer)
    for holder, name, option, given in _suspects(vars(optimizer), defaults, groups):
        if is_scale := name in _SCALES and holder == "group":
            given = [group.get(name, 1.0) for group in groups]
        real = [group.get(option) for group in groups if is_scale or holder != "group" or name in group]
        given, real = ([_plain(value) for value in values] for values in (given, real))
        if None not in (*given, *real) and not _mentions(kind, "defaults" if holder == "defaults" else name):
            yield OddOption(holder, name, tuple(given), option, tuple(real), is_scale)


def _suspects(
    attributes: Mapping[str, Any], defaults: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[Holder, str, str, list[Any]]]:
    options = tuple(defaults)
    for key in dict.fromkeys(key for group in groups for key in group if key not in defaults):
        if type(key) is str and key not in _SET_BY_SCHEDULERS and (option := _resembled(key, options)):
            yield "group", key, option, [group[key] for group in groups if key in group]
    for name, value in list(attributes.items()):
        if name[0] != "_" and (option := _resembled(name, options)):
            yield "attribute", name, option, [value]
    for name in ("lr", "weight_decay", "momentum"):
        if name in defaults:
            yield "defaults", name, name, [defaults[name]]


@functools.lru_cache(maxsize=1024)
def _resembled(name: str, options: tuple[str, ...]) -> str | None:
    """A longer name that only qualifies an option, such as `initial_momentum`, is a record of its own."""
    known = (option for option in options if name.lower() == option or name.lower() in _SYNONYMS.get(option, ()))
    close = difflib.get_close_matches(name.lower(), [key for key in options if type(key) is str], 1, 0.8)
    return next(known, None) or next((key for key in close if len(name) <= len(key) + 1), None)


@functools.lru_cache(maxsize=256)
def _mentions(kind: type, name: str) -> bool:
    """Does the code of an optimizer that is not PyTorch's own hold this name?"""
    others = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.optim.", "builtins")))
    members = (getattr(value, "fget", value) for base in others for value in vars(base).values())
    waiting = []
    for member in members:
        while hasattr(member, "__wrapped__"):
            member = member.__wrapped__
        waiting.append(getattr(member, "__code__", None))
    for code in waiting:
        if isinstance(code, CodeType):
            constants = [
                item for co_const in code.co_consts for item in (co_const if type(co_const) is tuple else (co_const,))
            ]
            if name in code.co_names or name in constants:
                return True
            waiting += constants
    return False


def _plain(value: object) -> object:
    """Give the value if it is a number or a tuple of them, and otherwise `None`."""
    if isinstance(value, tuple | list):
        return None if None in (items := tuple(map(_plain, value))) else items
    return None if isinstance(value, bool) else rate_from(value)
