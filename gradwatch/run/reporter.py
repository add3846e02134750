"""Hears an observer's events, has the rules review them, and makes known what they find."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from gradwatch.model.errors import own_failure
from gradwatch.model.events import Event
from gradwatch.model.report import MOST_PARAMETERS, Finding, History
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Optimizer
from gradwatch.report.announce import Announcer
from gradwatch.report.report import GradientError, Report
from gradwatch.report.streams import say, tell
from gradwatch.report.wording import SEVERITIES
from gradwatch.rules import RULES
from gradwatch.rules.engine.runner import Runner
from gradwatch.run import compose, experiments, history, ignoring, short_runs
from gradwatch.run.launcher import given_rank
from gradwatch.run.metrics import Metrics
from gradwatch.run.settings import Settings
from gradwatch.run.trackers import Log, Tracker

if TYPE_CHECKING:
    from gradwatch.observe.context import News
    from gradwatch.observe.observer import Observer

_PASSES_BETWEEN_REVIEWS = 32, 64
"""At least and at most. Within that, a review waits for a pass that the observer checks closely anyway."""
_PASSES_BETWEEN_CLOSE_REVIEWS = 8
"""In a run's first passes, and while a draft is on its way to being reported."""
_COHORTS_PER_PASS = 4
"""A review goes through every cohort, so with many of them it comes less often."""


class Reporter:
    def __init__(
        self,
        settings: Settings,
        announcer: Announcer,
        on_change: Callable[[Report], None] | None,
        on_update: Callable[[int], None] | None,
        log: Log | Tracker | None,
        measure_every: int | None,
    ) -> None:
        self._runner = Runner(RULES.values(), self._request, self.failed)
        self.ledger = self._runner.ledger
        self.news: News = self._runner
        self.hears_of_steps = on_update is not None
        self._measure_every = measure_every
        self.ledger.on_new_model = self._sample_next_step
        self.record: Callable[[Event], None] = self._runner.record
        self._observer: Observer | None = None
        complain = self.unchecked if settings.quiet else tell
        self.metrics = None if log is None else Metrics(log, measure_every or 1, self.ledger, complain)
        self.ledger.parameters.on_measured = self.metrics.add if self.metrics else None
        self.has_given_up = self._has_failed = False
        self.exception = ""
        self.on_progress: Callable[[Report], None] | None = None
        self._settings = settings
        self._announcer = announcer
        self._on_change = on_change
        self._on_update = on_update
        self._ignores = ignoring.Filter(settings)
        self._root, self._script = os.getcwd(), ""
        self._rank: tuple[int, int] | None = None
        self._unchecked: dict[str, None] = {}
        self._shown: set[Hashable] = set()
        self._announced: set[Hashable] = set()
        self._raised: set[Hashable] = set()
        self._review_at = self._review_by = _PASSES_BETWEEN_CLOSE_REVIEWS
        self._told = 0

    @property
    def observer(self) -> Observer | None:
        return self._observer

    @observer.setter
    def observer(self, observer: Observer | None) -> None:
        self._observer = observer
        if observer and self._settings.experiments:
            from gradwatch.observe.experiments.backwards import CustomBackwards

            observer.probes.get(CustomBackwards).start()  # no probe hears of the first forward pass

    def unraised_error(self, report: Report) -> GradientError | None:
        """In strict mode, the exception for an error of which the program has not been told yet."""
        for finding in report.findings if self._settings.strict else ():
            if finding.severity == "error" and not finding.provisional and _key(finding) not in self._raised:
                self._raised.add(_key(finding))
                place = f"{finding.location.file}:{finding.location.line}"
                return GradientError(f"{finding.rule}: {finding.message}\n  at {place}\n  help: {finding.help}", report)
        return None

    # What the observer calls.

    def count_updates(self) -> int:
        return self.ledger.updates.count

    def current_step(self) -> int:
        return self.ledger.step

    def next_step(self) -> int:
        return self.ledger.step + bool(self.ledger.updates.owners)

    def publish(self) -> BaseException | None:
        return self._publish() if self._runner.has_news else None

    def before_backward(self, is_inside_step: bool, is_checked: bool) -> BaseException | None:
        if self.metrics and self.metrics.waiting:
            self.metrics.flush()
        if self._measure_every and not is_inside_step:
            self._measure((self.ledger.updates.count + 1) % self._measure_every == 0)
        if not is_inside_step and self._on_update and (error := self._tell_updates()):
            return error
        if self.ledger.dropped.passes:
            self.ledger.dropped.settle()
        if self.ledger.backwards >= (self._review_at if is_checked else self._review_by) or not self.ledger.backwards:
            self._note_process()
            return self._publish()
        return self._publish() if self._runner.has_news else None

    def before_step(self, optimizer: Optimizer) -> BaseException | None:
        if self._on_update and self.ledger.updates.count > self._told:
            record = self.ledger.record_of(optimizer)
            if self.ledger.updates.is_new(record, self.ledger.cohorts.containing(record.leaves)):
                return self._tell_updates()
        return None

    def _measure(self, is_due: bool) -> None:
        """Have the next update's sizes measured, and its values read at once, even if it is not sampled."""
        if observer := self.observer:
            observer.sizes.stay() if is_due else observer.sizes.leave()
            observer.context.waits_for_devices = is_due or self._settings.thorough or self._settings.strict

    def _sample_next_step(self) -> None:
        """A model that is trained from a known backward site might otherwise end between two sampled steps."""
        self._request(Request("new models", Measurement.VALUES, frozenset(), self.ledger.backwards + 2))

    def _tell_updates(self) -> BaseException | None:
        if self._on_update and self.ledger.updates.count > self._told:
            try:
                self._on_update(self.ledger.updates.count)
            except BaseException as error:
                return error
            self._told = self.ledger.updates.count
        return None

    def unchecked(self, what: str) -> None:
        self._unchecked[what] = None

    def save_progress(self, is_cut_short: bool = True) -> None:
        if self.on_progress:
            self.on_progress(self.compose(is_final=True, is_cut_short=is_cut_short))

    def keep_only(self, rules: Sequence[str]) -> None:
        self._runner.retire(RULES.keys() - rules)

    def lose(self, rules: Sequence[str], reason: str | Exception) -> None:
        self._runner.retire(rules)
        listed = ", ".join(f"`{rule}`" for rule in rules)
        if isinstance(reason, Exception):
            self.failed(reason, listed)
        else:
            self.unchecked(f"{listed} went unchecked, because {reason}")

    def failed(self, error: Exception, what: str) -> None:
        if os.environ.get("GRADWATCH_TESTING"):
            raise error
        self._has_failed = True
        self.has_given_up |= what.startswith("everything")
        version = getattr(sys.modules.get("torch"), "__version__", "")
        culprit = f"gradwatch failed on torch {version}" if version else "gradwatch failed"
        sentence = f"{what} went unchecked, because {culprit}: {type(error).__name__}: {error}"[:500]
        if sentence not in self._unchecked and len(self._unchecked) < 50:
            self.unchecked(sentence)
            if not self._settings.quiet:
                say(f"gradwatch: {sentence}; training goes on\n")

    def _request(self, request: Request) -> None:
        if self.observer:
            self.observer.schedule.request(request)

    def _publish(self) -> GradientError | None:
        self._runner.has_news, passes = False, self.ledger.backwards
        findings, _ = self._findings(is_final=False, is_cut_short=False, is_complete=False)
        is_close = self._runner.has_waiting_drafts or passes < _PASSES_BETWEEN_REVIEWS[1]
        waits = [_PASSES_BETWEEN_CLOSE_REVIEWS] * 2 if is_close else _PASSES_BETWEEN_REVIEWS
        least = len(self.ledger.cohorts.living) // _COHORTS_PER_PASS
        self._review_at, self._review_by = (passes + max(wait, least) for wait in waits)
        keys = set(map(_key, findings))
        if keys == self._shown:
            return None
        self._shown, report = keys, self.compose(is_final=False)
        for finding in report.findings:
            if _key(finding) not in self._announced and finding.severity != "note":
                self._announced.add(_key(finding))
                self._announcer.finding(finding, report)
        try:
            if self._on_change:
                self._on_change(report)
        except own_failure(OSError) as error:
            self.unchecked(f"the report file could not be kept up to date: {error.strerror or error}")
        except own_failure() as error:
            self.failed(error, "keeping the report file up to date")
        return self.unraised_error(report)

    def _findings(self, is_final: bool, is_cut_short: bool, is_complete: bool) -> tuple[list[Finding], int]:
        entries = self._runner.review(is_final, is_cut_short)
        self._ignores = ignoring.Filter(self._settings, self.observer.context.names.aliases if self.observer else {})
        known = self._names_seen() if entries else set()
        findings = [found for entry in entries if (found := compose.finding(entry, self._ignores, known, is_complete))]
        findings.sort(key=lambda finding: (SEVERITIES.index(finding.severity), finding.first_step))
        return findings, len(entries) - len(findings)

    def _names_seen(self) -> set[str]:
        return self.observer.registry.names() if self.observer else set()

    def _note_process(self) -> None:
        main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        if not self._script and not main.endswith("__main__.py") and "-packages" not in main:
            self._script = main
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank(), distributed.get_world_size()
        elif not self._rank:
            self._rank = given_rank()

    def compose(self, is_final: bool, is_cut_short: bool = False, is_complete: bool | None = None) -> Report:
        ledger, is_complete = self.ledger, is_final if is_complete is None else is_complete
        findings: list[Finding] = []
        ignored, rows, parameters, too_short = 0, [], [], set()
        course = History()
        try:
            with self.observer.lock if self.observer else contextlib.nullcontext():
                self._note_process()
                findings, ignored = self._findings(is_final, is_cut_short, is_complete)
                course = history.history(ledger.course)
                rows = compose.cohorts(
                    ledger, {name for finding in findings for name in finding.tensors}, self._names_seen()
                )
                if len(parameters := ledger.parameters.rows()) > MOST_PARAMETERS:
                    self.unchecked(f"only the first {MOST_PARAMETERS:,} parameters are listed and counted")
                if is_final:
                    too_short = short_runs.unjudged(ledger, parameters, self._runner.undecided)
                    if self.observer and Measurement.TERMS in self.observer.schedule.wanted and ledger.backwards < 3:
                        too_short.add("constant-term")
        except own_failure() as error:
            self.failed(error, "part of the report")
        return Report(
            findings,
            rows,
            ledger.cohorts.tensor_count,
            ledger.backwards,
            ledger.updates.count,
            is_complete,
            tuple(self._unchecked),
            ignored,
            _finite(ledger.first_loss),
            _finite(ledger.latest.loss) if ledger.latest else None,
            self._rank[:1] if self._rank else (),
            self._rank[1] if self._rank else None,
            self._root,
            failed=self._has_failed,
            script=self._script,
            crashed=bool(self.exception),
            exception=self.exception,
            history=course,
            unmatched=self._ignores.unmatched(),
            parameters=parameters[:MOST_PARAMETERS],
            too_short=tuple(sorted(too_short.difference(self._settings.ignore, (found.rule for found in findings)))),
            experiments=experiments.listed(self._runner.rules, is_final) if self._settings.experiments else [],
        )


def _key(finding: Finding) -> Hashable:
    return finding.rule, finding.location.file, finding.location.line


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None
