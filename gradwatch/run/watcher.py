"""One watched run: wires the observer, the ledger, the rules and the report together."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from gradwatch.blame import source
from gradwatch.ledger.ledger import Ledger
from gradwatch.model.events import Event
from gradwatch.model.report import MOST_PARAMETERS, Finding
from gradwatch.model.requests import Probe, Request
from gradwatch.model.subjects import Optimizer
from gradwatch.report.announce import Announcer
from gradwatch.report.report import GradientError, Report
from gradwatch.report.streams import say, tell
from gradwatch.rules import RULES
from gradwatch.rules.engine.runner import Runner
from gradwatch.run import compose, ignoring, short_runs
from gradwatch.run.importing import AfterTorch
from gradwatch.run.launcher import given_rank
from gradwatch.run.metrics import Log, Metrics
from gradwatch.run.settings import Settings

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_PASSES_BETWEEN_REVIEWS = 32
_PASSES_BETWEEN_CLOSE_REVIEWS = 8
"""In a run's first passes, and while a draft is on its way to being reported."""
_COHORTS_PER_PASS = 4
"""A review goes through every cohort, so with many of them it comes less often."""
_SEVERITIES = ("error", "warning", "note")

_running: list[Watcher] = []
_latest: list[Watcher | Report] = []


class Watcher:
    def __init__(
        self,
        settings: Settings,
        *,
        names: Mapping[str, object] | None = None,
        announcer: Any = None,
        on_change: Callable[[Report], None] | None = None,
        on_update: Callable[[int], None] | None = None,
        is_scoped: bool = False,
        is_internal: bool = False,
        log: Log | None = None,
    ) -> None:
        """`on_change` hears of each finding that appears or is withdrawn. `on_update` gets the number of finished
        updates before the next begins, and what it raises goes to the program. For `is_scoped`, see `enter`.
        An internal watcher's report is not the program's latest."""
        self.settings = settings
        self._names = names or {}
        self._ignores = ignoring.Filter(settings)
        self._announcer = announcer or Announcer(quiet=settings.quiet)
        self._on_change = on_change
        self._on_update = on_update
        self._is_scoped = is_scoped
        self._latest = [] if is_internal else _latest
        self._runner = Runner(RULES.values(), self._request, self.failed)
        self._ledger = self._runner.ledger
        self.record: Callable[[Event], None] = self._runner.record
        self._metrics = None if log is None else Metrics(log, self.unchecked if settings.quiet else tell)
        self._ledger.parameters.on_measured = self._metrics.add if self._metrics else None
        self._observer: Observer | None = None
        self._waiting: AfterTorch | None = None
        self._final: Report | None = None
        self._root = os.getcwd()
        self._unchecked: dict[str, None] = {}
        self._shown: set[Hashable] = set()
        self._announced: set[Hashable] = set()
        self._raised: set[Hashable] = set()
        self._review_at, self._told, self._pauses = _PASSES_BETWEEN_CLOSE_REVIEWS, 0, 0
        self._has_given_up = self._has_failed = self._has_crashed = False
        self._script = ""
        self._rank: tuple[int, int] | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        if self._is_scoped:
            importlib.import_module("torch")  # `enter` follows at once, and needs the observer
        if not _running:
            source.forget()
        _running.append(self)
        self._latest[:] = [self]
        self._waiting = AfterTorch(self._attach)

    def _attach(self) -> None:
        try:
            from gradwatch.observe.hooks import install
            from gradwatch.observe.observer import Observer

            is_thorough, is_strict = self.settings.thorough, self.settings.strict
            self._observer = Observer(
                self, self._names, is_thorough=is_thorough, is_strict=is_strict, is_scoped=self._is_scoped
            )
            self._observer.context.measures_every_look |= bool(self._metrics)
            if not self._pauses:
                install.attach(self._observer)
                if not self._is_scoped:
                    self.expect_forward()
        except Exception as error:
            self.failed(error, "everything")

    def _ask(self, action: Callable[[Observer], object]) -> None:
        if observer := self._observer:
            from gradwatch.observe.hooks.dispatch import DISPATCHER

            DISPATCHER.call(observer, action, observer)

    def _detach(self) -> None:
        if self._waiting:
            self._waiting.cancel()
        if self._observer:
            from gradwatch.observe.hooks import install

            install.detach(self._observer)

    def stop(self, error: BaseException | None = None, *, cut_short: bool = False) -> Report:
        """End the watch, explaining `error` if it can. `cut_short` tells that the next step might have come."""
        if self._final is None:
            self._has_crashed = isinstance(error, Exception)
            try:
                self._ask(lambda observer: observer.catch_up(error))
            finally:
                self._detach()
                with contextlib.suppress(ValueError):
                    _running.remove(self)
            if self._metrics:
                self._metrics.flush()
            self._final = self._compose(is_final=True, is_cut_short=cut_short or _is_interruption(error))
            self._observer, self._names = None, {}
            self._latest[:] = [self._final]
            self._announcer.final(self._final)
        return self._final

    def abandon(self) -> None:
        """In a forked child, where the parent's books would be wrong and its report is the parent's to print."""
        self._lock = threading.RLock()
        self._detach()
        self._observer, self._final = None, Report(complete=False)

    @property
    def report(self) -> Report:
        if self._final:
            return self._final
        self._ask(lambda observer: observer.refresh())
        return self._compose(is_final=False)

    def review(self, error: BaseException | None = None) -> Report:
        """Judge as if the run ended here, and go on watching."""
        self._ask(lambda observer: observer.catch_up(error))
        return self._final or self._compose(is_final=True, is_cut_short=_is_interruption(error), is_complete=False)

    def books(self) -> Ledger:
        """The ledger, brought up to date."""
        self._ask(lambda observer: observer.refresh())
        return self._ledger

    @property
    def is_running(self) -> bool:
        return self._final is None

    def enter(self) -> None:
        """A scoped watcher minds what happens from here to `leave`, and what is later done with the tensors used."""
        if self._observer:
            self._observer.enter()
            self.expect_forward()

    def leave(self) -> None:
        if self._observer:
            self._observer.leave()

    def expect_forward(self) -> None:
        """The program's code is about to run, and the lines of its first forward pass are wanted."""
        frame = sys._getframe(1)
        self._ask(lambda observer: observer.expect_forward(frame))

    def explain(self, error: BaseException) -> None:
        """`error` is leaving the watched code, though the watch goes on."""
        self._ask(lambda observer: observer.explain(error))

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._ask(lambda observer: observer.catch_up(None))
            if self._observer:
                self._detach()

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and self._observer and not self._has_given_up:
            from gradwatch.observe.hooks import install

            install.attach(self._observer)
            self._ask(lambda observer: observer.start_afresh())

    def unraised_error(self, report: Report) -> GradientError | None:
        """In strict mode, the exception for an error of which the program has not been told yet."""
        for finding in report.findings if self.settings.strict else ():
            if finding.severity == "error" and not finding.provisional and _key(finding) not in self._raised:
                self._raised.add(_key(finding))
                place = f"{finding.location.file}:{finding.location.line}"
                return GradientError(f"{finding.rule}: {finding.message}\n  at {place}\n  help: {finding.help}", report)
        return None

    # What the observer calls.

    def count_updates(self) -> int:
        return self._ledger.updates.count

    def current_step(self) -> int:
        return self._ledger.step

    def next_step(self) -> int:
        return self._ledger.step + bool(self._ledger.updates.owners)

    def publish(self) -> BaseException | None:
        return self._publish() if self._runner.has_news else None

    def before_backward(self, is_inside_step: bool) -> BaseException | None:
        if self._metrics:
            self._metrics.flush()
        if not is_inside_step and self._on_update and (error := self._tell_updates()):
            return error
        self._ledger.settle_doubts()
        if self._ledger.backwards >= self._review_at or not self._ledger.backwards:
            self._note_process()
            return self._publish()
        return self._publish() if self._runner.has_news else None

    def before_step(self, optimizer: Optimizer) -> BaseException | None:
        if self._on_update and self._ledger.updates.count > self._told:
            record = self._ledger.record_of(optimizer)
            if self._ledger.updates.is_new(record, self._ledger.cohorts.containing(record.leaves)):
                return self._tell_updates()
        return None

    def _tell_updates(self) -> BaseException | None:
        if self._on_update and self._ledger.updates.count > self._told:
            try:
                self._on_update(self._ledger.updates.count)
            except BaseException as error:
                return error
            self._told = self._ledger.updates.count
        return None

    def unchecked(self, what: str) -> None:
        self._unchecked[what] = None

    def failed(self, error: Exception, what: str) -> None:
        if os.environ.get("GRADWATCH_TESTING"):
            raise error
        self._has_failed = True
        self._has_given_up |= what.startswith("everything")
        sentence = f"{what} went unchecked, because gradwatch failed: {type(error).__name__}: {error}"[:500]
        if sentence not in self._unchecked and len(self._unchecked) < 50:
            self.unchecked(sentence)
            if not self.settings.quiet:
                say(f"gradwatch: {sentence}; training goes on\n")

    def _request(self, request: Request) -> None:
        if self._observer:
            self._observer.schedule.request(request)

    def _publish(self) -> GradientError | None:
        self._runner.has_news, passes = False, self._ledger.backwards
        findings, _ = self._findings(is_final=False, is_cut_short=False, is_complete=False)
        is_close = self._runner.has_waiting_drafts or passes < 2 * _PASSES_BETWEEN_REVIEWS
        wait = _PASSES_BETWEEN_CLOSE_REVIEWS if is_close else _PASSES_BETWEEN_REVIEWS
        self._review_at = passes + max(wait, len(self._ledger.cohorts.living) // _COHORTS_PER_PASS)
        keys = set(map(_key, findings))
        if keys == self._shown:
            return None
        self._shown, report = keys, self._compose(is_final=False)
        for finding in report.findings:
            if _key(finding) not in self._announced and finding.severity != "note":
                self._announced.add(_key(finding))
                self._announcer.finding(finding, report)
        try:
            if self._on_change:
                self._on_change(report)
        except OSError as error:
            self.unchecked(f"the report file could not be kept up to date: {error.strerror or error}")
        except Exception as error:
            self.failed(error, "keeping the report file up to date")
        return self.unraised_error(report)

    def _findings(self, is_final: bool, is_cut_short: bool, is_complete: bool) -> tuple[list[Finding], int]:
        entries = self._runner.review(is_final, is_cut_short)
        self._ignores = ignoring.Filter(self.settings)
        known = self._names_seen() if entries else set()
        findings = [found for entry in entries if (found := compose.finding(entry, self._ignores, known, is_complete))]
        findings.sort(key=lambda finding: (_SEVERITIES.index(finding.severity), finding.first_step))
        return findings, len(entries) - len(findings)

    def _names_seen(self) -> set[str]:
        return self._observer.registry.names() if self._observer else set()

    def _note_process(self) -> None:
        main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        if not self._script and not main.endswith("__main__.py") and "-packages" not in main:
            self._script = main
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank(), distributed.get_world_size()
        elif not self._rank:
            self._rank = given_rank()

    def _compose(self, is_final: bool, is_cut_short: bool = False, is_complete: bool | None = None) -> Report:
        ledger, is_complete = self._ledger, is_final if is_complete is None else is_complete
        findings: list[Finding] = []
        ignored, rows, parameters, too_short = 0, [], [], set()
        try:
            with self._observer.lock if self._observer else self._lock:
                self._note_process()
                findings, ignored = self._findings(is_final, is_cut_short, is_complete)
                rows = compose.cohorts(
                    ledger, {name for finding in findings for name in finding.tensors}, self._names_seen()
                )
                if len(parameters := ledger.parameters.rows()) > MOST_PARAMETERS:
                    self.unchecked(f"only the first {MOST_PARAMETERS:,} parameters are listed and counted")
                if is_final:
                    too_short = short_runs.unjudged(ledger, parameters, self._runner.undecided)
                    if self._observer and Probe.TERMS in self._observer.schedule.wanted and ledger.backwards < 3:
                        too_short.add("constant-term")
        except Exception as error:
            self.failed(error, "part of the report")
        return Report(
            findings,
            rows,
            ledger.tensor_count,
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
            crashed=self._has_crashed,
            unmatched=self._ignores.unmatched(),
            parameters=parameters[:MOST_PARAMETERS],
            too_short=tuple(sorted(too_short.difference(self.settings.ignore, (found.rule for found in findings)))),
        )


def _key(finding: Finding) -> Hashable:
    return finding.rule, finding.location.file, finding.location.line


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None


def _is_interruption(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def running() -> list[Watcher]:
    return list(_running)


def latest_report() -> Report | None:
    return None if not _latest else _latest[0] if isinstance(_latest[0], Report) else _latest[0].report


def _abandon_all() -> None:
    while _running:
        _running.pop().abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
