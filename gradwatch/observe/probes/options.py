"""Finds keys and attributes of an optimizer that resemble one of its options, and that the real one does not follow."""

from __future__ import annotations

import difflib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal

import torch

from gradwatch.blame import uses
from gradwatch.model.state_events import IdleOption, OptionsChecked
from gradwatch.model.subjects import Site
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.schedule.sampling import Backoff
from gradwatch.observe.tracking.optimizers import TrackedOptimizer, option_tables
from gradwatch.observe.tracking.running import Running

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


@dataclass(slots=True)
class _Seen:
    """One suspect name, as of the first look that found it."""

    values: list[Any]
    real: list[Any]
    has_changed: bool = False
    is_followed: bool = False
    """Whether the real option has been seen to change, or to agree with it."""


@dataclass(slots=True)
class _Known:
    seen: dict[tuple[Holder, str], _Seen] = field(default_factory=dict)
    idle: tuple[IdleOption, ...] = ()


class Options(Probe):
    triggers = (Trigger.SAMPLED_STEP,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._backoff = Backoff()
        self._known: weakref.WeakKeyDictionary[TrackedOptimizer, _Known] = weakref.WeakKeyDictionary()

    def before_backward(self, running: Running) -> None:
        if self._backoff.is_due(running.number):
            self.finish()

    def finish(self) -> None:
        for record in list(self.context.optimizers.by_id.values())[-_MOST_OPTIMIZERS:]:
            if record.steps and (optimizer := record()) is not None:
                known = self._known.setdefault(record, _Known())
                idle = tuple(self._idle(optimizer, record, known))
                if idle != known.idle:
                    known.idle = idle
                    self.context.emit(OptionsChecked(record.subject, idle))

    def _idle(self, optimizer: torch.optim.Optimizer, record: TrackedOptimizer, known: _Known) -> Iterator[IdleOption]:
        defaults, groups = option_tables(optimizer)
        kind: type = type(optimizer)
        for holder, name, option, given in _suspects(vars(optimizer), defaults, groups):
            real = [group.get(option) for group in groups if holder != "group" or name in group]
            if not all(map(_is_plain, (*given, *real))) or _mentions(
                kind, "defaults" if holder == "defaults" else name
            ):
                continue
            seen = known.seen.setdefault((holder, name), _Seen(given, real))
            seen.has_changed |= given != seen.values
            if name in _SCALES:  # each group's rate is some multiple of another's
                given = [group.get(name, 1.0) for group in groups]
                seen.is_followed |= len({repr(group.get(option)) for group in groups}) > 1
                is_idle = len(set(map(repr, given))) > 1 and all(real)
            else:
                seen.is_followed |= real != seen.real and (seen.has_changed or holder != "group" or option == "lr")
                is_idle = _differs(given, real, holder) and (seen.has_changed or holder != "defaults")
            if is_idle and not seen.is_followed:
                made_at = record.subject.made_at
                files = dict.fromkeys([*self.context.names.files, *([made_at.file] if made_at else [])])
                if seen.has_changed or name in _SCALES or not uses.reads_option(files, name, holder == "attribute"):
                    line = uses.option_setting(files, name, holder)
                    if line or holder == "group":
                        yield IdleOption(holder, name, _show(given), option, _show(real), line and Site(*line))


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
    close = difflib.get_close_matches(name.lower(), [one for one in options if type(one) is str], 1, 0.8)
    return next(known, None) or next((one for one in close if len(name) <= len(one) + 1), None)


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
            constants = [item for one in code.co_consts for item in (one if type(one) is tuple else (one,))]
            if name in code.co_names or name in constants:
                return True
            waiting += constants
    return False


def _is_plain(value: object) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number or (isinstance(value, tuple | list) and all(map(_is_plain, value)))


def _differs(given: Sequence[Any], real: Sequence[Any], holder: Holder) -> bool:
    agrees = [a == b or (isinstance(b, tuple | list) and a in b) for a, b in zip(list(given) * len(real), real)]
    return not all(agrees) if holder == "group" else not any(agrees)


def _show(found: Sequence[Any]) -> str:
    shown = dict.fromkeys(f"{value:g}" if isinstance(value, float) else str(value) for value in found)
    return " and ".join(list(shown)[:3])
