"""This module does the work that falls due while a watched program runs, and builds the watch's report on request.

The *observer* hooks into torch and turns what the program does into events. The *runner* gives those to the rules and
to the *ledger*, which counts each tensor's backward passes, clears and updates. The observer calls the `Coordinator`
before each backward pass, and whenever it has something to report. `watcher.py` makes both, and starts and stops them.

Every few dozen backward passes, and as soon as a rule has urgent news, the coordinator holds a *review*: it asks the
rules for their findings, and announces the new ones. It also drives `log`, the regular saves, the step limit and the
announcement of *incidents*, which are sudden spikes or NaNs.

A method that returns an exception leaves it to the observer to raise that in the program. `None` means "go on".
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gradwatch.model.errors import own_failure
from gradwatch.model.requests import Measurement, Request
from gradwatch.model.subjects import Optimizer
from gradwatch.report.report import GradientError, Report
from gradwatch.report.streams import print_message, write_stderr
from gradwatch.rules import CORE_RULES
from gradwatch.rules.engine.runner import Runner
from gradwatch.run import assembly
from gradwatch.run.assembly import Circumstances, Stage
from gradwatch.run.extension import Extension
from gradwatch.run.failures import note_failure
from gradwatch.run.flight_recorder import FlightRecorder
from gradwatch.run.metrics import Metrics
from gradwatch.run.publisher import Publisher
from gradwatch.run.saving import Autosave
from gradwatch.run.settings import Settings
from gradwatch.run.signals import run_undisturbed
from gradwatch.run.step_counter import StepCounter
from gradwatch.run.trackers import Log, Tracker

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_SHORTEST_REVIEW_GAP, _LONGEST_REVIEW_GAP = 32, 64
"""Reviews are usually this many backward passes apart. Within that range, a review waits for a pass that is slower
anyway, because the observer checks it closely."""
_FREQUENT_REVIEW_GAP = 8
"""This gap applies in a run's first passes, and while a rule has seen a fault too few times to report it yet."""
_COHORTS_PER_PASS = 4
"""A review goes through every cohort (a group of tensors with one history), so the gap is at least one pass for this
many of them."""
_FIRST_NEW_MODELS = 32
_PASSES_PER_NEW_MODEL = 256
"""The first models that join in mid-run each have a step sampled, and then one more for every so many passes."""


@dataclass(frozen=True)
class Callbacks:
    """Through these functions, the code that started a watch follows it. Each is optional."""

    on_change: Callable[[Report], None] | None = None
    """It gets the report whenever a finding comes or goes or an incident is announced, and at the intervals of
    `Autosave` besides."""
    on_end: Callable[[Report], None] | None = None
    """It gets the final report."""
    on_rank: Callable[[], None] | None = None
    """It is called once this process, as one of several ranks, has begun to train."""
    on_update: Callable[[int], float] | None = None
    """It gets the number of finished updates before the next begins. It returns the next count at which it must be
    called without delay. What it raises goes to the program."""
    on_progress: Callable[[Report], None] | None = None
    """It gets a report that is marked complete before and after an experiment runs the program's own code, since that
    may crash the process."""


class Coordinator:
    """This class implements `observe.watch.Watch`, the interface through which the observer reaches a watch."""

    def __init__(
        self,
        settings: Settings,
        announcer: Any,
        callbacks: Callbacks,
        extensions: Sequence[Extension],
        log: Log | Tracker | None,
        measure_every: int | None,
    ) -> None:
        self._settings = settings
        self._callbacks = callbacks
        self._extensions = extensions
        self._measure_every = measure_every
        self._observer: Observer | None = None
        self.circumstances = Circumstances()
        self.has_given_up = False
        """This is true once a failure of gradwatch's own has ended all checking."""
        self._is_one_of_several_ranks = False

        rules: Sequence[Any] = CORE_RULES
        for extension in extensions:
            rules = extension.rules(rules)
        self.runner = Runner(rules, self._request, self.failed)
        self._ledger = ledger = self.runner.ledger
        ledger.on_new_model = self._sample_next_step
        self._new_models_read = 0

        # The observer reads these three directly.
        self.record = self.runner.dispatch
        self.incidents = ledger.incidents
        self.needs_step_callbacks = callbacks.on_update is not None

        on_log_failure = self.unchecked if settings.quiet else print_message
        self.metrics = None if log is None else Metrics(log, measure_every or 1, ledger, on_log_failure)
        ledger.parameters.on_measured = self.metrics.add if self.metrics else None
        self._flight_recorder = FlightRecorder(ledger, settings.capture, self._note_news)
        self._autosave = Autosave(self._save) if callbacks.on_change else None
        self.publisher = Publisher(settings, announcer, self._autosave, self._report_so_far, self._open_debugger)
        self._step_counter = StepCounter(ledger, callbacks.on_update)
        self._review_from = self._review_by = _FREQUENT_REVIEW_GAP
        """The next review is at the first closely checked pass from `_review_from` on, or else at `_review_by`."""

    # The watcher calls these methods.

    def attach(self, observer: Observer) -> None:
        """Begin to work with the observer, which exists only once the program has imported torch."""
        self._observer = observer
        observer.measures_every_sample |= bool(self.metrics)
        observer.queue.always_waits |= self._settings.pdb or bool(self._settings.capture)
        self._flight_recorder.attach(observer)

    def detach(self) -> None:
        """Drop the observer and the extensions, so that an ended watch keeps none of the program's objects alive."""
        self._observer = None
        self._extensions = ()
        self._flight_recorder.detach()

    def report(self, stage: Stage) -> Report:
        """Build the report for this stage of the run. If its findings and tables fail, it still has the counts."""
        details: dict[str, Any] = {}
        try:
            with self._observer.lock if self._observer else contextlib.nullcontext():
                self.circumstances.note_process()
                details = assembly.details(self.runner, self._observer, self._settings, self.circumstances, stage)
                details["incidents"] = self._flight_recorder.incidents(stage.is_final)
        except own_failure() as error:
            self.failed(error, "part of the report")
        report = replace(assembly.counts(self.runner, self.circumstances, stage), **details)
        for extension in self._extensions:
            report = extension.completed(report, self.runner.rules, stage.is_final)
        return report

    # The observer calls these methods.

    def updates_until_due(self) -> float:
        """Return how many more updates may wait in the observer's queue before `log` or the step limit needs them."""
        count = self._ledger.updates.count
        until_measured = -(count + 1) % self._measure_every if self._measure_every else math.inf
        return min(until_measured, self._step_counter.due_at - count)

    def publish(self) -> BaseException | None:
        """Hold a review now, if a rule or an incident has urgent news."""
        return self._review() if self.runner.should_publish else None

    def before_backward(self, is_inside_step: bool, is_checked: bool) -> BaseException | None:
        """Do whatever is due before a backward pass. This runs on every pass, so it calls nothing that is not due.

        `is_inside_step` is true in an optimizer's closure, and `is_checked` if the observer checks the pass closely.
        """
        ledger = self._ledger
        if self.metrics and self.metrics.waiting:
            self.metrics.flush()
        if not is_inside_step:
            if self._measure_every and self._observer:
                self._observer.measure_next_update((ledger.updates.count + 1) % self._measure_every == 0)
            if self.needs_step_callbacks and (error := self._step_counter.notify()):
                return error
        if ledger.dropped.passes:  # decide whether gradients that were cleared before any update were wasted
            ledger.dropped.settle()
        if (autosave := self._autosave) and autosave.clock() >= autosave.due_at:
            autosave.save_when_due(self._report_so_far)
        if self._flight_recorder.unannounced:
            self.publisher.incidents(self._flight_recorder.take_unannounced(is_urgent=True))
        review_at = self._review_from if is_checked else self._review_by
        if ledger.backwards >= review_at or not ledger.backwards:
            self._note_rank()
            return self._review()
        return self._review() if self.runner.should_publish else None

    def before_step(self, optimizer: Optimizer) -> BaseException | None:
        return self._step_counter.before_step(optimizer)

    def after_step(self) -> BaseException | None:
        """Stop a rank at the step limit here, since a pipeline's stages reach their next pass at different times."""
        return self._step_counter.after_step() if self._is_one_of_several_ranks else None

    def unchecked(self, what: str, *, print_now: bool = False) -> None:
        """Add a sentence to the report's list of what went unchecked. With `print_now`, print it once too, unless
        quiet."""
        if print_now and what not in self.circumstances.unchecked and not self._settings.quiet:
            write_stderr(f"gradwatch: {what}; training goes on\n")
        self.circumstances.unchecked[what] = None

    def save_progress(self, is_cut_short: bool = True) -> None:
        """Give `on_progress` the report that is to stand if an experiment now crashes the process."""
        if self._callbacks.on_progress:
            self._callbacks.on_progress(self.report(Stage(is_final=True, is_cut_short=is_cut_short, is_complete=True)))

    def lose(self, rules: Sequence[str], reason: str | Exception) -> None:
        """Stop running these rules, because something that they need is missing or has failed."""
        self.runner.retire(rules)
        listed = ", ".join(f"`{rule}`" for rule in rules)
        if isinstance(reason, Exception):
            self.failed(reason, listed)
        else:
            self.unchecked(f"{listed} went unchecked, because {reason}")

    def failed(self, error: Exception, what: str) -> None:
        """Record that `what` goes unchecked because gradwatch raised. If it starts with "everything", give up."""
        note_failure(self.circumstances, error, what, quiet=self._settings.quiet)
        self.has_given_up |= what.startswith("everything")

    def _review(self) -> GradientError | None:
        """Review, plan the next review, and announce what is new. Return the error that a strict watch is to raise."""
        self.runner.should_publish = False
        passes = self._ledger.backwards
        findings = assembly.review(self.runner, self._observer, self._settings, Stage()).findings
        if self.runner.has_waiting_drafts or passes < _LONGEST_REVIEW_GAP:
            shortest = longest = _FREQUENT_REVIEW_GAP
        else:
            shortest, longest = _SHORTEST_REVIEW_GAP, _LONGEST_REVIEW_GAP
        affordable_gap = len(self._ledger.cohorts.living) // _COHORTS_PER_PASS
        self._review_from = passes + max(shortest, affordable_gap)
        self._review_by = passes + max(longest, affordable_gap)
        self.publisher.incidents(self._flight_recorder.take_unannounced(is_urgent=self.publisher.may_debug))
        return self.publisher.findings(findings)

    def _note_rank(self) -> None:
        """Look the rank up again, and call `on_rank` when the process first proves to be one of several."""
        self.circumstances.note_process()
        if self._is_one_of_several_ranks or not self.circumstances.rank:
            return
        _, world_size = self.circumstances.rank
        if world_size > 1:
            self._is_one_of_several_ranks = True
            if self._callbacks.on_rank:
                self._callbacks.on_rank()

    def _sample_next_step(self) -> None:
        """Have the values of a new model's next step read. It might otherwise end before any step is measured.

        Where there are very many, as with a federation's clients, a budget limits that.
        """
        passes = self._ledger.backwards
        if self._new_models_read < _FIRST_NEW_MODELS + passes // _PASSES_PER_NEW_MODEL:
            self._new_models_read += 1
            self._request(Request("new models", Measurement.VALUES, frozenset(), passes + 1))

    def _request(self, request: Request) -> None:
        """Pass a rule's request for a measurement on to the observer."""
        if observer := self._observer:
            if request.expires_at >= 0:  # the ledger may be some passes behind the program
                lag = max(observer.pass_count - self._ledger.backwards, 0)
                request = request._replace(expires_at=request.expires_at + lag)
            observer.schedule.request(request)

    def _note_news(self) -> None:
        self.runner.should_publish = True

    def _open_debugger(self) -> None:
        if self._observer:
            self._observer.wants_debugger = True

    def _report_so_far(self) -> Report:
        return self.report(Stage())

    def _save(self, report: Report) -> None:
        """Pass the report to `on_change`. A failure is noted in the report, and training goes on."""
        try:
            if on_change := self._callbacks.on_change:
                run_undisturbed(lambda: on_change(report))
        except own_failure(OSError) as error:
            self.unchecked(f"the report file could not be kept up to date: {error.strerror or error}")
        except own_failure() as error:
            self.failed(error, "keeping the report file up to date")
