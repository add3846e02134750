"""Questions about the ledger that several rules ask."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from gradwatch.ledger.accounts import Account, Pass
from gradwatch.ledger.books import Ledger
from gradwatch.model.labels import counted

_K = TypeVar("_K", bound=Hashable)


def grouped(accounts: Iterable[Account], key: Callable[[Account], _K]) -> dict[_K, list[Account]]:
    groups: dict[_K, list[Account]] = {}
    for account in accounts:
        groups.setdefault(key(account), []).append(account)
    return groups


def unclaimed(ledger: Ledger) -> Iterator[tuple[Account, Pass]]:
    """Leaves that get gradients which nothing uses and no optimizer could, each with its latest pass."""
    for account in ledger.all_accounts():
        backward, leaf = account.last_pass, account.leaf
        if backward and not (account.updates or account.moves or leaf.optimizers or leaf.is_evaluating):
            is_routine = account.last_read and (
                account.last_read.place in backward.source.routine_reads or backward.is_stranded
            )
            if not (account.reads or account.writes) or (is_routine and leaf.is_parameter):
                yield account, backward


def read_in_vain(ledger: Ledger) -> Iterator[Account]:
    """Leaves whose gradient the program reads again and again, though they never change."""
    return (a for a in ledger.all_accounts() if a.reads > 1 and not a.moves and not a.updates)


def looks_like_a_weight(account: Account, backward: Pass) -> bool:
    """Data may require a gradient too. A weight belongs to a module, or does not feed the trained ones."""
    leaf, source = account.leaf, backward.source
    if leaf.is_attribute:
        return source.trains_modules  # otherwise an input is being optimized through a fixed network
    if leaf.is_parameter or leaf.size == 1:
        return True
    if not source.trains_modules:
        return leaf.size <= source.largest_trained
    return not any(upstream is None for upstream, _ in backward.began.feeds)


def unmoved(accounts: list[Account], ledger: Ledger, steps: int) -> str:
    """Evidence for leaves that no update has reached."""
    chosen = set(accounts)
    everyone = [account for account in ledger.all_accounts() if account.updates or account in chosen]
    share = sum(account.leaf.size for account in accounts) / max(sum(account.leaf.size for account in everyone), 1)
    subject = f"{len(accounts)} of {counted(len(everyone), 'tensor')} ({percent(share)} of the weights)"
    return f"{subject} got no update in {counted(steps, 'step')}"


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"
