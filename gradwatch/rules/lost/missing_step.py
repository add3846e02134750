"""This module holds the rule `missing-step`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from gradwatch.ledger.facts import Applied, FirstRead
from gradwatch.ledger.records import Cohort, OptimizerRecord
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Site
from gradwatch.model.trace import Purpose
from gradwatch.rules.common.queries import grouped, leaves_in, read_in_vain, trains_modules
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Draft, Outbox, Rule, TraceLine, on

_MOST_TRACES = 3


class MissingStep(Rule):
    name = "missing-step"
    group = "Lost"
    severity = "error"
    summary = """
        Gradients are computed again and again, and no update ever runs.
    """
    why = """
        `backward()` only fills `.grad`. The weights change when `optimizer.step()` or a hand-written update runs. A
        scheduler's `step()` changes only the learning rate.
    """
    mistake = """
        -     optimizer.step()
    """
    limits = """
        Where no optimizer holds the tensors it is a note, since timing loops and tests look the same. Gradient that is
        never cleared may be a long accumulation, so the finding comes late.
    """
    evidence = """
        The number of backward passes that no update followed.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._suspects: list[Leaf] = []
        self._asked_at: set[int] = set()
        self._dropped: dict[Leaf, Site] = {}
        self._empty: OptimizerRecord | None = None

    @on(Applied, if_routine=())
    def applied(self, fact: Applied) -> None:
        if (optimizer := fact.update.owner) and not optimizer.leaves and optimizer.has_empty_group:
            self._empty = optimizer

    @on(FirstRead)
    def read(self, fact: FirstRead) -> None:
        """A second read with no move in between may be part of an update that is computed and never applied."""
        cohort, number = fact.cohort, self.ledger.backwards
        is_in_vain = (
            cohort.counts.reads == 1
            and not cohort.counts.moves
            and not cohort.counts.updates
            and not self.ledger.updates
        )
        if is_in_vain and (len(self._asked_at) < _MOST_TRACES or number in self._asked_at):
            self._suspects = [*(self._suspects if number in self._asked_at else ()), *cohort.leaves]
            self._asked_at.add(number)
            self.ask(Measurement.FORWARD_TRACE, self._suspects, passes=2, purpose=Purpose.DROPPED_UPDATES)

    @on(ev.UpdateDropped)
    def dropped(self, event: ev.UpdateDropped) -> None:
        if not event.variable:
            self._dropped[event.leaf] = event.site

    def _dropped_updates(self) -> Iterator[Draft]:
        for cohorts in grouped(
            read_in_vain(self.ledger, self._dropped), lambda c: c.latest.backward and c.latest.backward.site
        ).values():
            first, leaves = cohorts[0], dict.fromkeys(leaves_in(cohorts))
            site = min(self._dropped[leaf][:2] for leaf in leaves if leaf in self._dropped)
            yield Draft(
                Site(*site),
                f"the update of {TENSORS} is computed and dropped",
                "update in place: `-=` under `torch.no_grad()`, or `sub_` with the underscore",
                first.first_step,
                [TraceLine("read", "this makes a new tensor, which nothing keeps", Site(*site))],
                leaves,
                count=first.counts.reads,
                evidence=f"{counted(first.counts.backwards, 'backward pass')} reached these tensors, and no update did",
                least=2,
                patience=8,
            )

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        yield from self._dropped_updates() if self._dropped else ()
        if self._empty and not any(
            cohort.counts.updates or cohort.counts.moves > 1 for cohort in self.ledger.cohorts()
        ):
            yield _holds_nothing(self._empty, leaves_in(self.ledger.cohorts()))
            return
        waiting = (cohort for cohort in self.ledger.cohorts() if self._is_waiting(cohort))
        for optimizer, cohorts in grouped(waiting, lambda a: a.optimizers[-1] if a.optimizers else None).items():
            first = max(cohorts, key=lambda cohort: cohort.counts.backwards)
            assert first.latest.backward
            name = optimizer.name if optimizer else "optimizer"
            own = (s for s in self.ledger.sites() if optimizer in s.owners and not s.consumers and s.passes > 1)
            backward = (
                next(own, first.latest.backward.source)
                if first.latest.backward.source.update
                else first.latest.backward.source
            )
            is_window_open = first.counts.clears < 2
            if optimizer:
                message = f"`{name}.step()` never runs, so the gradients of {TENSORS} are never applied"
                advice = f"call `{name}.step()` after `backward()`, and check that any condition around it comes true"
            else:
                message = f"the gradients of {TENSORS} are computed again and again, and nothing uses them"
                advice = "to train, update the tensors after `backward()`, with an optimizer's `step()` or by hand"
            patience = 10 * PATIENCE if is_window_open else PATIENCE
            yield Draft(
                backward.site,
                message,
                advice,
                first.first_step,
                [
                    TraceLine("optimizer", "the optimizer is created", optimizer.made_at if optimizer else None),
                    TraceLine("backward", "backward computes the gradient, and no update follows", backward.site),
                    TraceLine("clear", "it is cleared unused", first.latest.clear),
                ],
                dict.fromkeys(leaves_in(cohorts)),
                count=first.counts.backwards,
                evidence=f"{counted(first.counts.backwards, 'backward pass')} reached these tensors, and no update did",
                fix=fixes.AddStep(backward.site, name) if optimizer else None,
                severity="note" if not optimizer else "warning" if backward.update else None,
                least=patience if is_cut_short and is_window_open else 4,
                patience=patience,
            )

    def _is_waiting(self, cohort: Cohort) -> bool:
        backward, optimizers = cohort.latest.backward, cohort.optimizers
        if (
            not backward
            or cohort.counts.updates
            or cohort.counts.reads
            or cohort.counts.writes
            or not math.isfinite(backward.loss or 0.0)
        ):
            return False
        if any(optimizer.steps for optimizer in optimizers) or None in backward.source.consumers:
            return False
        if backward.source.update:
            return bool(optimizers) and not cohort.is_evaluating and trains_modules(backward.source)
        return not backward.is_used and (bool(optimizers) or not self.ledger.updates)


def _holds_nothing(optimizer: OptimizerRecord, everyone: Iterable[Leaf]) -> Draft:
    return Draft(
        optimizer.made_at or optimizer.last_step,
        f"nothing trains: {optimizer.label} holds no tensor",
        "check the filter that chooses the parameters, and that it runs after they are added and unfrozen",
        1,
        [
            TraceLine("optimizer", "the optimizer is given no tensor", optimizer.made_at),
            TraceLine("update", "so this step changes nothing", optimizer.last_step, 1),
        ],
        related=set(everyone),
        count=optimizer.steps,
        evidence=f"{counted(optimizer.steps, 'step')} changed no tensor",
        patience=PATIENCE,
    )
