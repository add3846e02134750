"""This module finds gradients that shrink or grow steadily from layer to layer.

`vanishing-grad` and `exploding-grad` each keep a `LayerTrend`, give it the gradient norms of every update that was
measured, and report its *drafts*, which are findings in the making. Depth is read from the tensors' names: a *stack* is
a prefix that is followed by a number, such as `model.layers.`, and a *chain* is the same tensor in each of its layers,
such as every `model.layers.N.weight`.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import Literal

from gradwatch.ledger.view import LedgerView
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.measures import UpdateMeasured
from gradwatch.model.subjects import Leaf, Leaves, Site
from gradwatch.rules.engine.rule import Draft, TraceLine
from gradwatch.rules.engine.streaks import Streak

_DECADES = 5
"""The gradient's norm must change by this many powers of ten between the last layer and the first."""
_FEWEST_LAYERS = 4
_MOST_KEPT = 16
_LARGEST_JUMP = 0.6
"""A trend is not steady if the change between two neighbouring layers makes up this share of it."""
_LONGEST_DETOUR = 1.5
"""Nor is it if its ups and downs add up to this many times the net change."""
_NUMBER = re.compile(r"\d{1,9}(?=[.\]]|$)")
Chain = list[int]
"""A chain is held as indices into an event's leaves, from the first layer to the last."""


class LayerTrend:
    """This class keeps a draft for each stack whose gradients showed the trend when they were last measured."""

    def __init__(self, ledger: LedgerView, verb: Literal["vanish", "explode"], advice: str) -> None:
        """`verb` says what the gradients do on their way back to the first layer."""
        self._ledger = ledger
        self._verb = verb
        self._advice = advice
        self._stacks = BoundedDict[Leaves, dict[str, list[Chain]]](_MOST_KEPT)
        """This saves parsing the same names on each sampled step."""
        self._drafts: dict[str, Draft] = {}

    def drafts(self) -> Iterator[Draft]:
        return iter(self._drafts.values())

    def measured(self, event: UpdateMeasured) -> None:
        """Judge each stack by the chain with the strongest steady trend, and renew or drop its draft."""
        if len(event.leaves) < _FEWEST_LAYERS or not (latest := self._ledger.latest):
            return
        if (stacks := self._stacks.get(event.leaves)) is None:
            stacks = self._stacks[event.leaves] = _find_stacks(event.leaves)
        norms = event.grad_norms
        sign = 1 if self._verb == "vanish" else -1  # so that the trend is a rise from the first layer to the last
        for stack, chains in stacks.items():
            usable = [[index for index in chain if 0 < norms[index] < math.inf] for chain in chains]
            usable = [chain for chain in usable if len(chain) >= _FEWEST_LAYERS]
            if not usable:
                continue
            rises = [_steady_rise([sign * math.log10(norms[index]) for index in chain]) for chain in usable]
            rise, chain = max(zip(rises, usable))
            if rise < _DECADES:
                self._drafts.pop(stack, None)
            elif stack in self._drafts or len(self._drafts) < _MOST_KEPT:
                by_leaf = {event.leaves[index]: norms[index] for index in chain}
                self._drafts[stack] = self._draft(stack, by_leaf, event.step, latest.site)

    def _draft(self, stack: str, norms: dict[Leaf, float], step: int, backward: Site) -> Draft:
        """Describe a chain, from its norms in the order of the layers. The count goes on from the earlier draft.

        The finding names only the tensors whose norm is `_DECADES` powers of ten or more away from the last layer's.
        """
        first, *_, last = norms
        far = [leaf for leaf, norm in norms.items() if abs(math.log10(norm) - math.log10(norms[last])) >= _DECADES]
        streak = self._drafts[stack].streak if stack in self._drafts else Streak()
        streak.mark_seen(self._ledger.step, moment=step)
        return Draft(
            backward,
            f"gradients {self._verb} on their way back from `{last.name}` to `{first.name}`",
            self._advice,
            streak.first_step,
            [TraceLine("backward", f"this pass goes back through {len(norms)} layers", backward)],
            dict.fromkeys(far),
            count=streak.count,
            evidence=f"the gradient's norm goes from {norms[last]:.1e} to {norms[first]:.1e}",
            last_ok_step=0,  # only some updates are measured, so the trend may be older than `first_step`
            streak=streak,
        )


def _find_stacks(leaves: Leaves) -> dict[str, list[Chain]]:
    """Return the chains of each stack, by grouping the leaves whose names differ only in one number."""
    numbered: dict[tuple[str, str], dict[int, int]] = {}
    for index, leaf in enumerate(leaves):
        for number in _NUMBER.finditer(leaf.name):
            prefix, suffix = leaf.name[: number.start()], leaf.name[number.end() :]
            numbered.setdefault((prefix, suffix), {})[int(number.group())] = index
    stacks: dict[str, list[Chain]] = {}
    for (prefix, _), by_number in numbered.items():
        if len(by_number) >= _FEWEST_LAYERS:
            stacks.setdefault(prefix, []).append([by_number[layer] for layer in sorted(by_number)])
    return stacks


def _steady_rise(logs: list[float]) -> float:
    """Return the rise from the first value to the last, or 0 if it is small, is mostly one jump, or zigzags."""
    if (rise := logs[-1] - logs[0]) < _DECADES:
        return 0.0
    changes = [later - earlier for earlier, later in itertools.pairwise(logs)]
    is_steady = max(changes) < _LARGEST_JUMP * rise and sum(map(abs, changes)) < _LONGEST_DETOUR * rise
    return rise if is_steady else 0.0
