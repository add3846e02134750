"""The ledger: follows each contribution from the pass that made it to its fate."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from gradwatch.ledger import repeats
from gradwatch.ledger.accounts import (
    KEPT_PASSES,
    Account,
    Applied,
    Closed,
    Consulted,
    Hunger,
    Pass,
    Source,
    Update,
    Wasted,
)
from gradwatch.ledger.history import Kind, Tick
from gradwatch.model import events as ev
from gradwatch.model.subjects import Leaf, Site

MOST_SOURCES = 512
MOST_CLOSED = 512
ORDERS_PER_PASS = 1000
"""A mark's order is its pass's number times this, plus its place among the events that follow that pass."""

Judge = Callable[[object], None]


class Ledger:
    """`judge` gets every event and derived fact, before the books change for it."""

    def __init__(self, judge: Judge) -> None:
        self.feedback = ev.Feedback()
        self.accounts: dict[Leaf, Account] = {}
        self.sources: dict[Site, Source] = {}
        self.tensor_count = 0
        self.backwards = 0
        self.first_loss: float | None = None
        self.last_loss: float | None = None
        self.latest: Pass | None = None
        self._judge = judge
        self._closed: deque[Account] = deque(maxlen=MOST_CLOSED)
        self._closed_unused: deque[Account] = deque(maxlen=4 * MOST_CLOSED)
        self._running: dict[int, Pass] = {}
        self.doubtful: dict[Pass, None] = {}
        self._round: set[ev.Owner] = set()
        self._ticks: dict[object, Tick] = {}
        self._handlers: dict[type, Callable[[Any], None]] = {
            ev.Found: self._found,
            ev.Died: self._died,
            ev.Began: self._began,
            ev.Deposited: self._deposited,
            ev.Ended: self._ended,
            ev.Read: self._read,
            ev.Tapped: self._tapped,
            ev.Cleared: self._cleared,
            ev.Written: self._written,
            ev.Moved: self._moved,
            ev.Step: self._step,
            ev.Unscaled: self._unscaled,
            ev.Skipped: lambda event: repeats.count(self, event),
            ev.Resumed: lambda event: repeats.resume(self, event),
            ev.Resynced: lambda event: repeats.resync(self, event),
            ev.LastLoss: lambda event: self._note_loss(event.loss),
        }

    @property
    def updates(self) -> int:
        """Rounds of updates. Several optimizers that step on one backward pass make one round."""
        return self.feedback.updates

    @property
    def step(self) -> int:
        """The step that the latest backward pass belongs to."""
        return self.updates + (not self._round)

    def all_accounts(self) -> Iterator[Account]:
        """The living leaves' accounts, and the latest of the dead."""
        return chain(self.accounts.values(), self._closed_unused, self._closed)

    def record(self, event: ev.Event) -> None:
        self._judge(event)
        if handler := self._handlers.get(type(event)):
            handler(event)

    @contextlib.contextmanager
    def unjudged(self) -> Iterator[None]:
        judge, self._judge = self._judge, lambda fact: None
        try:
            yield
        finally:
            self._judge = judge

    def settle_doubts(self) -> None:
        """Judge the passes that were dropped somewhere, once no trained leaf holds them any more."""
        for backward in list(self.doubtful):
            is_excused = backward.is_used or backward.is_inspected or backward.is_nonfinite or backward.is_stranded
            if is_excused or backward.open <= 0 or len(self.doubtful) > 64:
                del self.doubtful[backward]
                if not is_excused and backward.open <= 0:
                    for account, _, _ in backward.dropped:
                        account.history.flag(backward.number * ORDERS_PER_PASS, "lost")
                    self._judge(Wasted(backward))
                backward.dropped = []

    def _mark(self, account: Account, kind: Kind, site: Site, is_stale: bool = False) -> None:
        key = (kind, site, account.depth, is_stale)
        if (tick := self._ticks.get(key)) is None:
            place = 0 if kind == "backward" else min(len(self._ticks) + 1, ORDERS_PER_PASS - 1)
            tick = Tick(self.backwards * ORDERS_PER_PASS + place, self.step, kind, site, account.depth)
            tick = self._ticks[key] = tick._replace(fault="stale") if is_stale else tick
        account.history.add(tick)

    def _found(self, event: ev.Found) -> None:
        self.accounts[event.leaf] = Account(event.leaf, first_digest=event.digest, first_step=self.updates + 1)
        self.tensor_count += 1

    def _died(self, event: ev.Died) -> None:
        feedback, account = self.feedback, self.accounts.pop(event.leaf)
        self._judge(Closed(account))
        self.release(account)
        for wanted in (feedback.cuts, feedback.writes, feedback.zeros, feedback.samples, feedback.changes):
            wanted.discard(event.leaf)
        feedback.trained.discard(event.leaf)
        is_unused = not account.updates and (account.backwards > 2 or event.leaf.is_parameter)
        (self._closed_unused if is_unused else self._closed).append(account)

    def _began(self, event: ev.Began) -> None:
        self.settle_doubts()
        if (source := self.sources.get(event.site)) is None:
            if len(self.sources) >= MOST_SOURCES:
                del self.sources[next(iter(self.sources))]
            source = self.sources[event.site] = Source(event.site)
        source.passes += 1
        self.backwards += 1
        self._round.clear()
        self._ticks.clear()
        self.latest = self._running[threading.get_ident()] = Pass(source, event, self.backwards, self.step)
        if event.loss is not None:
            self._note_loss(event.loss)

    def _note_loss(self, loss: float) -> None:
        self.last_loss = loss if math.isfinite(loss) else None
        if self.latest:
            self.latest.is_nonfinite = self.last_loss is None
        if self.backwards == 1:
            self.first_loss = self.last_loss

    def _current(self) -> Pass | None:
        # On CUDA, hooks run on autograd's own threads, which began no pass.
        return self._running.get(threading.get_ident(), self.latest)

    def _deposited(self, event: ev.Deposited) -> None:
        if (backward := self._current()) is None:
            return
        backward.is_nonfinite |= bool(event.nonfinite)
        for leaf in event.leaves:
            if (account := self.accounts.get(leaf)) is None or account.last_pass is backward:
                continue
            if account.is_zero:
                account.spent = None
            if not account.pending:
                account.is_counted = bool(leaf.optimizers or account.updates)
            account.pending.append(backward)
            backward.open += account.is_counted
            if len(account.pending) > KEPT_PASSES:
                del account.pending[KEPT_PASSES // 2]
            backward.owners.update(leaf.optimizers or (None,))
            backward.source.owners = backward.owners
            account.read_before = None if account.is_zero else account.read_at or account.read_before
            account.read_at = account.cleared_read = None
            account.is_inspected = account.was_dropped = False
            account.is_zero = leaf in event.zero
            account.is_scaled = backward.began.is_scaled
            account.unsynced = event.unsynced.get(leaf)
            account.last_pass = backward
            account.depth += 1
            account.backwards += 1
            if leaf in event.samples:
                account.samples = [*account.samples[-KEPT_PASSES:], (backward, *event.samples[leaf])]
            self._mark(account, "backward", backward.site, is_stale=account.spent is not None)

    def _ended(self, event: ev.Ended) -> None:
        if backward := self._running.pop(threading.get_ident(), None):
            backward.is_used |= event.is_tapped
            backward.origin = event.nonfinite_origin

    def _read(self, event: ev.Read) -> None:
        if (account := self.accounts.get(event.leaf)) is None:
            return
        if event.by_torch:
            account.is_inspected = True
            for backward in account.pending:
                backward.is_inspected = True
            return
        if account.read_at is None:
            self._judge(Consulted(account, event.site))
            account.reads += 1
            self._mark(account, "read", event.site)
        account.read_at = account.last_read = event.site
        account.unsynced = None
        for backward in account.pending:
            backward.is_used = True
            if not event.leaf.optimizers:
                backward.source.consumers.add(None)

    def _tapped(self, event: ev.Tapped) -> None:
        for leaf in event.leaves:
            if account := self.accounts.get(leaf):
                account.reads += 1
        if self.latest and not event.leaves:
            self.latest.is_used = True

    def release(self, account: Account) -> None:
        """Let go of its contributions without a judgement."""
        for backward in account.pending:
            backward.open -= account.is_counted
        account.pending, account.samples = [], []
        account.read_at = account.read_before = account.unsynced = None
        account.is_foreign = account.is_scaled = account.is_inspected = False

    def _drop(self, account: Account, site: Site, overwrites: bool) -> None:
        if account.pending and account.read_at:
            account.cleared_read = Update(None, account.read_at, self.step, account.pending[-1].site)
        elif account.pending and not account.is_zero:
            account.was_dropped = True
            for backward in account.pending:
                if not backward.is_used and not account.is_inspected:
                    backward.dropped.append((account, site, overwrites))
                    self.doubtful[backward] = None
        self.release(account)
        account.spent, account.depth = None, 0

    def _cleared(self, event: ev.Cleared) -> None:
        if account := self.accounts.get(event.leaf):
            self._drop(account, event.site, overwrites=False)
            account.is_zero = not event.to_none
            account.clears += 1
            account.last_clear, account.last_clear_pass = event.site, self.backwards
            account.is_cleared_in_bulk = event.by_zero_grad
            self._mark(account, "clear", event.site)

    def _written(self, event: ev.Written) -> None:
        if (account := self.accounts.get(event.leaf)) is None:
            return
        if event.replaces and not account.read_at:
            self._drop(account, event.site, overwrites=True)
        for backward in account.pending:
            backward.is_used = True
        if not account.pending or event.replaces:
            account.spent = account.read_before = None
        if not account.pending:
            account.read_at = None
        account.is_foreign = True
        account.is_zero = account.is_scaled = False
        account.unsynced = None
        account.writes += 1

    def _moved(self, event: ev.Moved) -> None:
        if (account := self.accounts.get(event.leaf)) is None:
            return
        account.moves += 1
        optimizers = event.leaf.optimizers
        if event.by_compiled_code and account.pending and optimizers:
            self._apply(Update(optimizers[-1], account.pending[-1].site, 0, None), [account], None)
        elif any(optimizer.steps for optimizer in optimizers) or (optimizers and account.moves <= KEPT_PASSES):
            # With an optimizer in charge, a move by hand is a perturbation, as in SAM or adversarial training.
            account.read_at = account.read_before = None
        elif account.pending and account.read_at:
            self._apply(Update(None, account.read_at, 0, None), [account], None)
        elif account.cleared_read and account.last_pass:
            account.last_pass.source.update = account.cleared_read
            self._count(account.cleared_read)
            self._credit(account, account.cleared_read)
        for backward in account.pending:
            backward.is_inspected = True

    def _step(self, event: ev.Step) -> None:
        accounts = [account for leaf in event.leaves if (account := self.accounts.get(leaf))]
        if event.is_repeat:
            accounts = [account for account in accounts if account.pending]
        else:
            event.optimizer.steps += 1
            if event.optimizer in self._round:
                self._round.clear()
                self._ticks.clear()
        event.optimizer.last_step = event.site
        for leaf in event.starved:
            starved = self.accounts.get(leaf)
            if starved is None:
                continue
            if not starved.hunger or starved.hunger.is_frozen != leaf.is_frozen:
                steps = event.optimizer.steps - 1
                starved.starving = Hunger(event.optimizer, steps, starved.updates, self.step, leaf.is_frozen)
            if starved.starving and starved.last_pass and starved.last_pass is self.latest:
                starved.starving.is_by_clear = True
        if self.latest and not accounts and event.optimizer not in self.latest.owners:
            self.latest.is_stranded = True
        self._apply(Update(event.optimizer, event.site, 0, None, is_step=True), accounts, event)

    def _count(self, update: Update, is_repeat: bool = False) -> None:
        self.feedback.updates += not self._round and not is_repeat
        self._round.add(update.owner)
        update.step = self.updates

    def _apply(self, update: Update, accounts: list[Account], step: ev.Step | None) -> None:
        if accounts and accounts[0].pending and not accounts[0].pending[-1].is_applied:
            self._round.clear()
        self._count(update, is_repeat=bool(step and step.is_repeat and self.updates))
        update.backward = next((account.pending[-1].site for account in accounts if account.pending), None)
        for account in accounts:
            for backward in account.pending:
                backward.is_used = backward.is_applied = True
                source = backward.source
                source.update = update
                if account.read_at and update.owner:
                    source.routine_reads.add(account.read_at.place)
                source.trains_modules |= account.leaf.is_attribute
                source.largest_trained = max(source.largest_trained, account.leaf.size)
                if len(source.consumers) < 64:
                    source.consumers.add(update.owner)
        self._judge(Applied(update, accounts, step))
        for account in accounts:
            self._credit(account, update, is_stale=bool(account.spent and not account.is_zero))
            self.release(account)
            account.spent = None if account.is_zero else update

    def _credit(self, account: Account, update: Update, is_stale: bool = False) -> None:
        account.updates += 1
        account.last_update, account.cleared_read = update, None
        self.feedback.trained.add(account.leaf)
        self._mark(account, "update", update.site, is_stale)

    def _unscaled(self, event: ev.Unscaled) -> None:
        for leaf in event.leaves:
            if account := self.accounts.get(leaf):
                account.is_scaled = False
