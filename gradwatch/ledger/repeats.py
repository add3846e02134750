"""Brings the books up to date after turns of a loop that went by unobserved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradwatch.model import events as ev
from gradwatch.model.subjects import NOWHERE, Leaf

if TYPE_CHECKING:
    from gradwatch.ledger.books import Ledger


def count(ledger: Ledger, skipped: ev.Skipped) -> None:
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


def resume(ledger: Ledger, event: ev.Resumed) -> None:
    if event.after_gap:
        ledger.doubtful.clear()
        for account in ledger.accounts.values():
            ledger.release(account)
            account.spent = account.cleared_read = None
            account.depth, account.is_zero, account.history.skips = 0, False, True
            if event.is_forgiving:
                account.starving = account.last_pass = None
    with ledger.unjudged():
        for recent in event.recent:
            is_of_gone_leaf = isinstance(recent, ev.Read) and recent.leaf not in ledger.accounts
            ledger.record(ev.Tapped() if is_of_gone_leaf else recent)  # its successor's gradient was used in its place
        ledger.settle_doubts()
    for account in ledger.accounts.values() if event.may_be_written else ():
        account.is_foreign |= account.spent is not None


def resync(ledger: Ledger, event: ev.Resynced) -> None:
    if (account := ledger.accounts.get(event.leaf)) is None:
        return
    if event.has_moved and not account.moves and (account.hunger or not account.updates):
        account.updates += 1  # it joined in while the loop was settled
    account.is_scaled = False
    is_held = bool(account.pending or account.spent or account.is_foreign)
    if event.has_grad and not event.is_zero:
        account.is_zero, account.is_foreign = False, account.is_foreign or not is_held
        if ledger.latest and not is_held:
            ledger.latest.is_inspected = True  # the last pass was not the usual one, so its fate is unknown
    elif is_held:
        may_be_computed = event.has_grad and event.is_routine and bool(account.pending)  # zeros, but by no clear
        account.is_inspected |= may_be_computed
        with ledger.unjudged():
            ledger.record(ev.Cleared(event.leaf, account.last_clear or NOWHERE, not event.has_grad))
        account.is_foreign |= may_be_computed
