"""This module finds gradients that shrink or grow from layer to layer. Layers are the numbered children of one
module."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model.measures import UpdateMeasured
from gradwatch.model.subjects import Leaf, Leaves
from gradwatch.rules.engine.rule import Draft, TraceLine
from gradwatch.rules.engine.streaks import Streak

_DECADES = 5
_FEWEST_LAYERS = 4
_MOST_KEPT = 16
_NUMBER = re.compile(r"\d{1,9}(?=[.\]]|$)")
Chain = list[int]
"""The places, among some leaves, of the same tensor in each layer."""


class Depth:
    def __init__(self, ledger: LedgerView, verb: str, advice: str) -> None:
        """`verb` is `vanish` or `explode`: what gradients do on their way back to the first layer."""
        self._ledger = ledger
        self._verb = verb
        self._advice = advice
        self._chains: dict[Leaves, dict[str, list[Chain]]] = {}
        self._drafts: dict[str, Draft] = {}

    def drafts(self) -> Iterator[Draft]:
        """Give a draft for each stack of layers that showed it when it was last sampled."""
        return iter(self._drafts.values())

    def measured(self, event: UpdateMeasured) -> None:
        if len(event.leaves) < _FEWEST_LAYERS or not self._ledger.latest:
            return
        if (stacks := self._chains.get(event.leaves)) is None:
            if len(self._chains) >= _MOST_KEPT:
                self._chains.clear()
            stacks = self._chains[event.leaves] = _stacks(event.leaves)
        norms, sign = event.grad_norms, 1 if self._verb == "vanish" else -1
        for stack, chains in stacks.items():
            usable = ([at for at in chain if 0 < norms[at] < math.inf] for chain in chains)
            rises = [(_rise([sign * math.log10(norms[at]) for at in chain]), chain) for chain in usable if chain[3:]]
            rise, chain = max(rises, default=(None, []))
            if rise is not None and rise < _DECADES:
                self._drafts.pop(stack, None)
            elif rise is not None and (stack in self._drafts or len(self._drafts) < _MOST_KEPT):
                self._drafts[stack] = self._draft(stack, {event.leaves[at]: norms[at] for at in chain}, event.step)

    def _draft(self, stack: str, norms: dict[Leaf, float], step: int) -> Draft:
        first, *_, last = norms
        earlier, latest = self._drafts.get(stack), self._ledger.latest
        assert latest
        far = [leaf for leaf, norm in norms.items() if abs(math.log10(norm) - math.log10(norms[last])) >= _DECADES]
        streak = earlier.streak if earlier else Streak()
        streak.mark_seen(self._ledger.step, moment=step)
        return Draft(
            latest.site,
            f"gradients {self._verb} on their way back from `{last.name}` to `{first.name}`",
            self._advice,
            streak.first_step,
            [TraceLine("backward", f"this pass goes back through {len(norms)} layers", latest.site)],
            dict.fromkeys(far),
            count=streak.count,
            evidence=f"the gradient's norm goes from {norms[last]:.1e} to {norms[first]:.1e}",
            last_well=0,
            streak=streak,
        )


def _stacks(leaves: Leaves) -> dict[str, list[Chain]]:
    numbered: dict[tuple[str, str], dict[int, int]] = {}
    for at, leaf in enumerate(leaves):
        for found in _NUMBER.finditer(leaf.name):
            numbered.setdefault((leaf.name[: found.start()], leaf.name[found.end() :]), {})[int(found[0])] = at
    stacks: dict[str, list[Chain]] = {}
    for (stack, _), places in numbered.items():
        if len(places) >= _FEWEST_LAYERS:
            stacks.setdefault(stack, []).append([places[number] for number in sorted(places)])
    return stacks


def _rise(logs: list[float]) -> float:
    """Measure the rise from the first layer to the last. It is 0 unless it is steady: one jump is a small factor, and
    no trend."""
    if (rise := logs[-1] - logs[0]) < _DECADES:
        return 0.0
    steps = [later - earlier for earlier, later in itertools.pairwise(logs)]
    return rise if max(steps) < 0.6 * rise and sum(map(abs, steps)) < 1.5 * rise else 0.0
