"""Counts the turns of a settled loop, which went by unobserved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradwatch import events as ev
from gradwatch.subjects import Leaf

if TYPE_CHECKING:
    from gradwatch.ledger.books import Ledger


def count_repeats(ledger: Ledger, skipped: ev.Skipped) -> None:
    times = skipped.times

    def add(leaves: Iterable[Leaf], counter: str) -> None:
        for account in filter(None, map(ledger.accounts.get, leaves)):
            setattr(account, counter, getattr(account, counter) + times)

    ledger.feedback.updates += skipped.updates * times
    for event in skipped.events:
        if isinstance(event, ev.Began):
            ledger.backwards += times
            if source := ledger.sources.get(event.site):
                source.passes += times
        elif isinstance(event, ev.Deposited):
            add(event.leaves, "backwards")
        elif isinstance(event, ev.Cleared):
            add([event.leaf], "clears")
        elif isinstance(event, ev.Step) and not event.is_repeat:
            event.optimizer.steps += times
            add(event.leaves, "updates")
        elif isinstance(event, ev.Moved) and not event.leaf.optimizers and event.leaf in ledger.feedback.trained:
            add([event.leaf], "updates")
