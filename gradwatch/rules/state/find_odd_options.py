"""This module finds the names on an optimizer that look like one of its options, and that its class does not read.

Such an *odd* name is a key of a parameter group, as `wd` for `weight_decay`, or an attribute, as in `optimizer.lr =
0.1`. The `lr`, `weight_decay` and `momentum` in `optimizer.defaults` are listed too, since a change there does not
reach the groups. The rule `ignored-option` calls `find_odd_options`, follows the values over the run, and decides which
to report.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradwatch.model.state_events import OptionsChecked

_SCALES = ("lr_scale", "lr_mult", "lr_multiplier", "lr_factor")
_SYNONYMS = {
    "lr": ("learning_rate", "learningrate", "learn_rate", "rate", *_SCALES),
    "weight_decay": ("wd", "decay", "l2", "weight_decay_rate", "decay_rate"),
    "betas": ("beta1", "beta2", "beta_1", "beta_2", "momentum"),
    "eps": ("epsilon",),
}
_SET_BY_SCHEDULERS = frozenset({"max_momentum", "base_momentum"})
_LEAST_SIMILARITY = 0.8
Holder = Literal["group", "attribute", "defaults"]
"""A name is set in a parameter group, on the optimizer itself, or in `optimizer.defaults`."""


class OddOption(NamedTuple):
    """This is a name that resembles one of an optimizer's options, and that the optimizer's class does not mention."""

    holder: Holder
    name: str
    values: tuple[object, ...]
    """These are the name's values: one for each group that has the key, or else a single one."""
    option: str
    """This is the real option that the name resembles."""
    real_values: tuple[object, ...]
    """These are the values of that option: in the groups that have the key, or else in all the groups. For a scale,
    this and `values` cover all the groups, and a missing factor is 1."""
    is_scale: bool
    """This tells whether the name is that of a factor for a group's `lr`, such as `lr_scale`."""


def find_odd_options(event: OptionsChecked) -> Iterator[OddOption]:
    """Yield the odd names, except those for which a value, or the real option's, is no number or tuple of numbers."""
    for holder, name, option, values in _lookalikes(event):
        is_scale = name in _SCALES and holder == "group"
        groups = event.groups
        if is_scale:
            values = [group.get(name, 1.0) for group in groups]
        elif holder == "group":
            groups = [group for group in groups if name in group]
        real_values = [group.get(option) for group in groups]
        is_read_by_class = ("defaults" if holder == "defaults" else name) in event.names_in_code
        if None not in (*values, *real_values) and not is_read_by_class:
            yield OddOption(holder, name, tuple(values), option, tuple(real_values), is_scale)


def _lookalikes(event: OptionsChecked) -> Iterator[tuple[Holder, str, str, list[object]]]:
    """Yield, for each name that resembles an option: where it is set, the name, the option, and its values."""
    options = tuple(event.defaults)
    for key in dict.fromkeys(key for group in event.groups for key in group if key not in event.defaults):
        if key not in _SET_BY_SCHEDULERS and (option := _resembled(key, options)):
            yield "group", key, option, [group[key] for group in event.groups if key in group]
    for name, value in event.attributes.items():
        if not name.startswith("_") and (option := _resembled(name, options)):
            yield "attribute", name, option, [value]
    for name in ("lr", "weight_decay", "momentum"):
        if name in event.defaults:
            yield "defaults", name, name, [event.defaults[name]]


@functools.lru_cache(maxsize=1024)
def _resembled(name: str, options: tuple[str, ...]) -> str | None:
    """Return the option that the name is a synonym or a misspelling of, if any.

    A longer name that only qualifies an option, such as `initial_momentum`, is neither.
    """
    synonyms = (option for option in options if name.lower() == option or name.lower() in _SYNONYMS.get(option, ()))
    close = difflib.get_close_matches(name.lower(), options, n=1, cutoff=_LEAST_SIMILARITY)
    return next(synonyms, None) or next((key for key in close if len(name) <= len(key) + 1), None)
