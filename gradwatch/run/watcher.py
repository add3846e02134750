"""A `Watcher` is one watched run, from its start to its report. The API, the command line, the pytest plugin and the
notebook extension all wrap one.

It joins the observer, which turns what the program does into events, to the ledger and the rules, which count and judge
them. Every few dozen backward passes it has the rules *review* what they have seen, and announces new findings. The
observer is made only once the program has imported torch.

It also drives the follow-up of incidents, `log`, the regular saves, the step limit and the extensions, and notes our
own failures. A forked child abandons every watch.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gradwatch.blame import source
from gradwatch.dry.importing import AfterImport
from gradwatch.ledger.ledger import Ledger
from gradwatch.model.errors import own_failure
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Optimizer
from gradwatch.report.announce import Announcer
from gradwatch.report.report import GradientError, Report
from gradwatch.report.streams import print_message, write_stderr
from gradwatch.rules import CORE_RULES
from gradwatch.rules.engine.runner import Runner
from gradwatch.run import assembly
from gradwatch.run.assembly import Circumstances, Stage
from gradwatch.run.exceptions import raised
from gradwatch.run.extension import Ending, Extension
from gradwatch.run.failures import note_failure
from gradwatch.run.flight_recorder import FlightRecorder
from gradwatch.run.metrics import Metrics
from gradwatch.run.publisher import Publisher
from gradwatch.run.saving import Autosave
from gradwatch.run.settings import Settings, warn_of_unread_file
from gradwatch.run.signals import run_undisturbed
from gradwatch.run.step_counter import StepCounter
from gradwatch.run.trackers import Log, Tracker

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_PASSES_BETWEEN_REVIEWS = 32, 64
"""Between two reviews come at least and at most this many passes. Within that, a review waits for a pass that the
observer checks closely anyway."""
_PASSES_BETWEEN_CLOSE_REVIEWS = 8
"""In a run's first passes, and while a draft is on its way to being reported."""
_COHORTS_PER_PASS = 4
"""A review goes through every cohort, so with many of them it comes less often."""

_running: list[Watcher] = []
_latest: list[Watcher | Report] = []


@dataclass(frozen=True)
class Callbacks:
    """This holds what the command line wants to hear of while the watch runs."""

    on_change: Callable[[Report], None] | None = None
    """It gets the report whenever a finding comes or goes or an incident is announced, and at the intervals of
    `Autosave` besides."""
    on_end: Callable[[Report], None] | None = None
    on_rank: Callable[[], None] | None = None
    """It is called once this process, as one of several ranks, has begun to train."""
    on_update: Callable[[int], float] | None = None
    """It gets the number of finished updates before the next begins, and gives the number that it next has to hear
    of at once. What it raises goes to the program."""
    on_progress: Callable[[Report], None] | None = None
    """It gets a whole report wherever an experiment is about to run the program's own code, or has just done so."""


class Watcher:
    """The first group of methods is for the ways in, and the second is for the observer."""

    def __init__(
        self,
        settings: Settings,
        *,
        names: Mapping[str, object] | None = None,
        announcer: Any = None,
        callbacks: Callbacks | None = None,
        extensions: Sequence[Extension] | None = None,
        is_scoped: bool = False,
        is_internal: bool = False,
        log: Log | Tracker | None = None,
        measure_every: int | None = None,
    ) -> None:
        """Prepare a watch, which `start` begins.

        The method `enter` explains `is_scoped`. An internal watcher's report does not count as the program's latest.
        With `measure_every`, the norms of every nth update are measured, and only those are logged.
        """
        self.settings = settings
        self.is_terminated = False
        """This tells whether a SIGTERM is about to end the process."""
        self._names = names or {}
        self._announcer = announcer or Announcer(quiet=settings.quiet)
        self._callbacks = callbacks or Callbacks()
        self._extensions = extensions_for(settings) if extensions is None else extensions
        self._is_scoped, self._measure_every = is_scoped, measure_every
        self._latest = [] if is_internal else _latest
        self._circumstances = Circumstances()
        rules: Sequence[Any] = CORE_RULES
        for extension in self._extensions:
            rules = extension.rules(rules)
        self.runner = Runner(rules, self._request, self.failed)
        self.record, self._ledger = self.runner.record, self.runner.ledger
        self.hears_of_steps = self._callbacks.on_update is not None
        complain = self.unchecked if settings.quiet else print_message
        self._metrics = None if log is None else Metrics(log, measure_every or 1, self._ledger, complain)
        self._ledger.parameters.on_measured = self._metrics.add if self._metrics else None
        self._ledger.on_new_model = self._sample_next_step
        self.incidents = self._ledger.incidents
        self._flight_recorder = FlightRecorder(self._ledger, settings.capture, self._note_news)
        self._autosave = Autosave(self._save) if self._callbacks.on_change else None
        self.publisher = Publisher(settings, self._announcer, self._autosave, self._so_far, self._open_debugger)
        self._observer: Observer | None = None
        self._waiting: AfterImport | None = None
        self._final: Report | None = None
        self._has_given_up = self._is_rank = False
        self._pauses = 0
        self._step_counter = StepCounter(self._ledger, self._callbacks.on_update)
        self._review_at = self._review_by = _PASSES_BETWEEN_CLOSE_REVIEWS
        """The next review is at the first closely checked pass from `_review_at` on, or else at `_review_by`."""

    # What the ways in call.

    def start(self) -> None:
        warn_of_unread_file(self.settings)
        for extension in self._extensions:
            extension.start()
        if self._is_scoped:
            importlib.import_module("torch")  # `enter` follows at once, and needs the observer
        if not _running:
            source.reset_cache()
        _running.append(self)
        self._latest[:] = [self]
        waiting = AfterImport("torch", self._attach)
        self._waiting = self._waiting or waiting

    def _attach(self) -> None:
        """Make the observer and put its hooks into torch, which has been imported by now."""
        try:
            from gradwatch.observe.observer import Observer

            is_thorough, is_strict = self.settings.thorough, self.settings.strict
            observer = self._observer = Observer(self, self._names, is_thorough, is_strict, self._is_scoped)
            observer.measures_every_sample |= bool(self._metrics)
            observer.queue.always_waits |= self.settings.pdb or bool(self.settings.capture)
            self._flight_recorder.attach(observer)
            for extension in self._extensions:
                extension.attach(observer)
            if not self._pauses:
                self._install(observer)
                if not self._is_scoped:
                    self.expect_forward()
        except own_failure() as error:
            self.failed(error, "everything")

    def _install(self, observer: Observer) -> None:
        from gradwatch.observe.hooks import install

        install.attach(observer)
        self._waiting = AfterImport("safetensors.torch", install.follow_safetensors)
        self._ask(lambda _: [extension.resume() for extension in self._extensions])  # type: ignore[func-returns-value]

    def _ask(self, action: Callable[[Observer], object]) -> None:
        """Run an action on the observer, under its lock and the handler of our own failures."""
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
        if self._final is not None:
            return self._final
        try:
            if not (self.is_terminated and self._observer and self._observer.is_stuck()):
                self._ask(lambda observer: observer.catch_up(error))
            self._note_ending(error, cut_short)
        finally:
            self._detach()
            with contextlib.suppress(ValueError):
                _running.remove(self)
        if self._metrics:
            self._metrics.finish()
        is_cut_short = cut_short or _is_interruption(error)
        late_work = [work for extension in self._extensions for work in extension.late_work()]
        if not (self._has_given_up or self.is_terminated or isinstance(error, KeyboardInterrupt)):
            for work in late_work:
                self.save_progress(is_cut_short)
                try:
                    work()
                except own_failure() as failure:
                    self.failed(failure, "an experiment")
        self._final = self._compose(Stage(True, is_cut_short, True))
        self._observer, self._names, self._extensions = None, {}, ()
        self._flight_recorder.detach()
        self._latest[:] = [self._final]
        self._announcer.final(self._final)
        if self._callbacks.on_end:
            try:
                self._callbacks.on_end(self._final)
            except OSError as failure:
                print_message(f"cannot write {failure.filename}: {failure.strerror}")
        return self._final

    def _note_ending(self, error: BaseException | None, cut_short: bool) -> None:
        is_explained = bool(error is not None and self._observer and self._observer.crashes.explains(error))
        saved = None if error is None else raised(error, is_explained)
        if saved and isinstance(error, Exception):
            self._circumstances.exception = saved.headline(self._circumstances.root)
        for extension in self._extensions:
            if sentence := extension.end(Ending(error, saved, cut_short, self.is_terminated, self._has_given_up)):
                self.unchecked(sentence)

    def abandon(self) -> None:
        """Stop without a report. This is for a forked child, since the report is the parent's to print."""
        self._detach()
        self._observer, self._final = None, Report(complete=False)

    @property
    def report(self) -> Report:
        """Give the final report, or while the watch runs, the report so far."""
        self._ask(lambda observer: observer.refresh())
        return self._final or self._compose(Stage())

    def review(self, error: BaseException | None = None) -> Report:
        """Judge as if the run ended here, and go on watching."""
        self._ask(lambda observer: observer.catch_up(error))
        return self._final or self._compose(Stage(is_final=True, is_cut_short=_is_interruption(error)))

    def books(self) -> Ledger:
        """Give the ledger, brought up to date."""
        self._ask(lambda observer: observer.refresh())
        return self._ledger

    @property
    def is_running(self) -> bool:
        return self._final is None

    def enter(self) -> None:
        """Open the scope of a scoped watcher, such as a decorator's. It minds what happens from here to `leave`, and
        what is later done with the tensors used there."""
        if self._observer:
            self._observer.enter()
            self.expect_forward()

    def leave(self) -> None:
        if self._observer:
            self._observer.leave()

    def expect_forward(self) -> None:
        """Start tracing lines, since the program's code is about to run its first forward pass."""
        frame = sys._getframe(1)
        self._ask(lambda observer: observer.expect_forward(frame))

    def explain(self, error: BaseException) -> None:
        """Explain an error that is leaving the watched code, though the watch goes on."""
        self._ask(lambda observer: observer.explain(error))

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1 and self._observer:
            self._ask(lambda observer: observer.catch_up(None))
            self._detach()

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and self._observer and not self._has_given_up:
            self._install(self._observer)
            self._ask(lambda observer: observer.start_afresh())

    # What the observer calls. `observe.watch.Watch` has the contract.

    def updates_until_due(self) -> float:
        count = self._ledger.updates.count
        until_measured = -(count + 1) % self._measure_every if self._measure_every else math.inf
        return min(until_measured, self._step_counter.due_at - count)

    def publish(self) -> BaseException | None:
        return self._publish() if self.runner.has_news else None

    def before_backward(self, is_inside_step: bool, is_checked: bool) -> BaseException | None:
        ledger = self._ledger
        if self._metrics and self._metrics.waiting:
            self._metrics.flush()
        if self._measure_every and self._observer and not is_inside_step:
            self._observer.measure_next_update((ledger.updates.count + 1) % self._measure_every == 0)
        if not is_inside_step and self.hears_of_steps and (error := self._step_counter.tell()):
            return error
        if ledger.dropped.passes:
            ledger.dropped.settle()
        if (autosave := self._autosave) and autosave.clock() >= autosave.due_at:
            autosave.save_when_due(self._so_far)
        if self._flight_recorder.unannounced:
            self.publisher.incidents(self._flight_recorder.news(is_urgent=True))
        if ledger.backwards >= (self._review_at if is_checked else self._review_by) or not ledger.backwards:
            self._circumstances.note_process()
            if not self._is_rank and (rank := self._circumstances.rank) and rank[1] > 1:
                self._is_rank = True
                if self._callbacks.on_rank:
                    self._callbacks.on_rank()
            return self._publish()
        return self._publish() if self.runner.has_news else None

    def before_step(self, optimizer: Optimizer) -> BaseException | None:
        return self._step_counter.before_step(optimizer)

    def after_step(self) -> BaseException | None:
        return self._step_counter.after_step() if self._is_rank else None

    def unchecked(self, what: str, *, tells: bool = False) -> None:
        if tells and what not in self._circumstances.unchecked and not self.settings.quiet:
            write_stderr(f"gradwatch: {what}; training goes on\n")
        self._circumstances.unchecked[what] = None

    def save_progress(self, is_cut_short: bool = True) -> None:
        if self._callbacks.on_progress:
            self._callbacks.on_progress(self._compose(Stage(True, is_cut_short, True)))

    def lose(self, rules: Sequence[str], reason: str | Exception) -> None:
        self.runner.retire(rules)
        listed = ", ".join(f"`{rule}`" for rule in rules)
        if isinstance(reason, Exception):
            self.failed(reason, listed)
        else:
            self.unchecked(f"{listed} went unchecked, because {reason}")

    def failed(self, error: Exception, what: str) -> None:
        note_failure(self._circumstances, error, what, quiet=self.settings.quiet)
        self._has_given_up |= what.startswith("everything")

    def _sample_next_step(self) -> None:
        """Have a new model's next step sampled. It might otherwise end between two sampled steps."""
        self._request(Request("new models", Measurement.VALUES, frozenset(), self._ledger.backwards + 2))

    def _request(self, request: Request) -> None:
        """Pass a rule's request for a measurement on to the observer."""
        if observer := self._observer:
            if request.expires_at >= 0:  # the ledger may be some passes behind the program
                lag = max(observer.pass_count - self._ledger.backwards, 0)
                request = request._replace(expires_at=request.expires_at + lag)
            observer.schedule.request(request)

    def _publish(self) -> GradientError | None:
        """Review, announce what is new, and plan the next review. Give the error that a strict watch is to raise, if
        any."""
        self.runner.has_news, passes = False, self._ledger.backwards
        findings = assembly.review(self.runner, self._observer, self.settings, Stage()).findings
        is_close = self.runner.has_waiting_drafts or passes < _PASSES_BETWEEN_REVIEWS[1]
        waits = [_PASSES_BETWEEN_CLOSE_REVIEWS] * 2 if is_close else _PASSES_BETWEEN_REVIEWS
        least = len(self._ledger.cohorts.living) // _COHORTS_PER_PASS
        self._review_at, self._review_by = (passes + max(wait, least) for wait in waits)
        self.publisher.incidents(self._flight_recorder.news(is_urgent=self.publisher.may_debug))
        return self.publisher.findings(findings)

    def _note_news(self) -> None:
        self.runner.has_news = True

    def _open_debugger(self) -> None:
        if self._observer:
            self._observer.wants_debugger = True

    def _so_far(self) -> Report:
        return self._compose(Stage())

    def _save(self, report: Report) -> None:
        try:
            if on_change := self._callbacks.on_change:
                run_undisturbed(lambda: on_change(report))
        except own_failure(OSError) as error:
            self.unchecked(f"the report file could not be kept up to date: {error.strerror or error}")
        except own_failure() as error:
            self.failed(error, "keeping the report file up to date")

    def _compose(self, stage: Stage) -> Report:
        """Make the report for this stage of the run. A failure of ours costs only a part of it."""
        details: dict[str, Any] = {}
        try:
            with self._observer.lock if self._observer else contextlib.nullcontext():
                self._circumstances.note_process()
                details = assembly.details(self.runner, self._observer, self.settings, self._circumstances, stage)
                details["incidents"] = self._flight_recorder.incidents(stage.is_final)
        except own_failure() as error:
            self.failed(error, "part of the report")
        report = replace(assembly.counts(self.runner, self._circumstances, stage), **details)
        for extension in self._extensions:
            report = extension.completed(report, self.runner.rules, stage.is_final)
        return report


def extensions_for(settings: Settings) -> list[Extension]:
    """Give the extensions that the settings ask for. Most runs have none, and so never import them."""
    if not settings.experiments:
        return []
    from gradwatch.run.experiments import Experiments

    return [Experiments(quiet=settings.quiet)]


def _is_interruption(error: BaseException | None) -> bool:
    """Tell whether the run was stopped by this exception, so that more steps might have come."""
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
