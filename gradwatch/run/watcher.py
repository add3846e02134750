"""One watched run: starts, pauses and stops the observer and its reporter."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gradwatch.blame import source
from gradwatch.ledger.ledger import Ledger
from gradwatch.model.errors import own_failure
from gradwatch.model.experiments import ON_THE_GRAPH, Rerun
from gradwatch.report.announce import Announcer
from gradwatch.report.report import Report
from gradwatch.report.streams import tell
from gradwatch.run.exceptions import raised
from gradwatch.run.importing import AfterImport
from gradwatch.run.recording import Recording, ending_of
from gradwatch.run.reporter import Reporter
from gradwatch.run.settings import Settings, tell_of_unread_file
from gradwatch.run.trackers import Log, Tracker

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer
    from gradwatch.observe.recording.recorder import Recorder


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
        log: Log | Tracker | None = None,
        measure_every: int | None = None,
        recording: Recording | None = None,
        rerun: Rerun = Rerun.NEVER,
        on_progress: Callable[[Report], None] | None = None,
    ) -> None:
        """`on_change` hears of each finding that appears or is withdrawn. `on_update` gets the number of finished
        updates before the next begins, and what it raises goes to the program. For `is_scoped`, see `enter`.
        An internal watcher's report is not the program's latest. With `measure_every`, the sizes of every so many
        updates are measured, and only those are logged. `on_progress` gets a whole report wherever an experiment is
        about to run the program's own code, or has just done so."""
        self.settings = settings
        self._names = names or {}
        self._announcer = announcer or Announcer(quiet=settings.quiet)
        self._reporter = Reporter(settings, self._announcer, on_change, on_update, log, measure_every)
        self._reporter.on_progress, self._rerun = on_progress, rerun
        self.failed, self.unraised_error = self._reporter.failed, self._reporter.unraised_error
        self._is_scoped = is_scoped
        self._latest = [] if is_internal else _latest
        self._observer: Observer | None = None
        self._waiting: AfterImport | None = None
        self._final: Report | None = None
        self._pauses = 0
        self._root = os.getcwd()
        self._recording = recording
        self._recorder: Recorder | None = None
        self.is_terminated = False
        """Whether a SIGTERM is about to end the process."""

    def start(self) -> None:
        tell_of_unread_file(self.settings)
        if self._recording:
            self._recording = self._recording.started()
        if self._is_scoped:
            importlib.import_module("torch")  # `enter` follows at once, and needs the observer
        if not _running:
            source.forget()
        _running.append(self)
        self._latest[:] = [self]
        self._waiting = AfterImport("torch", self._attach)

    def _attach(self) -> None:
        try:
            from gradwatch.observe.hooks import install
            from gradwatch.observe.observer import Observer

            is_thorough, is_strict = self.settings.thorough, self.settings.strict
            self._observer = Observer(
                self._reporter, self._names, is_thorough=is_thorough, is_strict=is_strict, is_scoped=self._is_scoped
            )
            self._observer.context.measures_every_sample |= bool(self._reporter.metrics)
            self._observer.context.runs_experiments = self.settings.experiments
            self._observer.context.rerun = self._rerun
            self._reporter.observer = self._observer
            if self._rerun is Rerun.AT_ONCE:
                self._reporter.keep_only(ON_THE_GRAPH)
            if self._recording:
                self._recorder = self._recording.attach(self._observer, self._record_failed)
            if not self._pauses:
                install.attach(self._observer)
                self._open_record()
                if not self._is_scoped:
                    self.expect_forward()
        except Exception as error:
            self.failed(error, "everything")

    def _open_record(self) -> None:
        if recorder := self._recorder:
            self._ask(lambda _: recorder.open())

    def _record_failed(self, sentence: str) -> None:
        self._reporter.unchecked(sentence)
        if not self.settings.quiet:
            tell(f"{sentence}; training goes on")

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
            try:
                self._ask(lambda observer: observer.catch_up(error))
                self._note_ending(error, cut_short)
            finally:
                self._recorder = None
                self._detach()
                with contextlib.suppress(ValueError):
                    _running.remove(self)
            if self._reporter.metrics:
                self._reporter.metrics.finish()
            is_cut_short = cut_short or _is_interruption(error)
            if self._observer and not self._reporter.has_given_up:
                self._run_late_experiments(self._observer, is_cut_short, isinstance(error, KeyboardInterrupt))
            self._final = self._reporter.compose(is_final=True, is_cut_short=is_cut_short)
            self._observer, self._reporter.observer, self._names = None, None, {}
            self._latest[:] = [self._final]
            self._announcer.final(self._final)
        return self._final

    def _run_late_experiments(self, observer: Observer, is_cut_short: bool, is_interrupted: bool) -> None:
        """Run those that run the program's own code, now that no hook is left and nothing else is to be seen."""
        experiments = observer.late_work()
        for experiment in () if self.is_terminated or is_interrupted else experiments:
            self._reporter.save_progress(is_cut_short)
            try:
                experiment()
            except own_failure() as error:
                self.failed(error, "an experiment")

    def _note_ending(self, error: BaseException | None, cut_short: bool) -> None:
        is_explained = bool(error is not None and self._observer and self._observer.crashes.explains(error))
        saved = None if error is None else raised(error, is_explained)
        if saved and isinstance(error, Exception):
            self._reporter.exception = saved.headline(self._root)
        if self._recording is None:
            return
        # A pool ends its workers with SIGTERM when all is well, and so does the step limit.
        is_killed = self.is_terminated and multiprocessing.parent_process() is None
        ending = ending_of(error, cut_short, is_killed)
        if self._recorder and not self._reporter.has_given_up:
            self._recorder.end(ending, saved)
        if sentence := self._recording.conclude():
            self._reporter.unchecked(sentence)

    def abandon(self) -> None:
        """In a forked child, where the parent's books would be wrong and its report is the parent's to print."""
        self._detach()
        self._observer, self._reporter.observer, self._final = None, None, Report(complete=False)

    @property
    def report(self) -> Report:
        if self._final:
            return self._final
        self._ask(lambda observer: observer.refresh())
        return self._reporter.compose(is_final=False)

    def review(self, error: BaseException | None = None) -> Report:
        """Judge as if the run ended here, and go on watching."""
        self._ask(lambda observer: observer.catch_up(error))
        return self._final or self._reporter.compose(
            is_final=True, is_cut_short=_is_interruption(error), is_complete=False
        )

    def books(self) -> Ledger:
        """The ledger, brought up to date."""
        self._ask(lambda observer: observer.refresh())
        return self._reporter.ledger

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
        if not self._pauses and self._observer and not self._reporter.has_given_up:
            from gradwatch.observe.hooks import install

            install.attach(self._observer)
            self._ask(lambda observer: observer.start_afresh())
            self._open_record()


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
