"""A `Watcher` is one watched run, from its start to its report. The API, the command line, the pytest plugin and the
notebook extension all wrap one.

This module has the life cycle: starting, pausing, resuming and stopping. Once the program has imported torch, the
watcher makes the *observer*, which hooks into torch and turns what the program does into events. From then on the
observer talks to the `Coordinator`, which has the rules judge those events, announces findings and builds reports.

An *extension* is an optional part of a watch: the experiments of `gradwatch check`, or the recording for `compare`. A
forked child abandons every watch.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gradwatch.blame import source
from gradwatch.dry.importing import AfterImport
from gradwatch.ledger.ledger import Ledger
from gradwatch.model.errors import own_failure
from gradwatch.report.announce import Announcer
from gradwatch.report.report import Report
from gradwatch.report.streams import print_message
from gradwatch.run.assembly import Stage
from gradwatch.run.coordinator import Callbacks, Coordinator
from gradwatch.run.exceptions import raised
from gradwatch.run.extension import Ending, Extension
from gradwatch.run.settings import Settings, warn_of_unread_file
from gradwatch.run.trackers import Log, Tracker

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_running: list[Watcher] = []
_latest: list[Watcher | Report] = []
"""This holds at most one item, for `latest_report`: a watcher that has just started, or the report of one that
ended."""


class Watcher:
    """A watcher is used once: `start` begins the watch, and `stop` ends it and returns the report."""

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

        `names` gives names to the program's models and tensors. `announcer` shows findings, incidents and the final
        report, by default on stderr. The method `enter` explains `is_scoped`. An internal watcher's report does not
        count as the program's latest. With `measure_every`, the norms of every nth update are measured, and only those
        are given to `log`.
        """
        self.settings = settings
        self.is_terminated = False
        """The command line sets this when a SIGTERM is about to end the process."""
        self._names = names or {}
        self._announcer = announcer or Announcer(quiet=settings.quiet)
        self._callbacks = callbacks or Callbacks()
        self._extensions = extensions_for(settings) if extensions is None else extensions
        self._is_scoped = is_scoped
        self._latest = [] if is_internal else _latest
        self.coordinator = Coordinator(settings, self._announcer, self._callbacks, self._extensions, log, measure_every)
        self._observer: Observer | None = None
        self._import_hook: AfterImport | None = None
        """This waits for the program to import torch, and after that safetensors."""
        self._final: Report | None = None
        self._pauses = 0

    def start(self) -> None:
        warn_of_unread_file(self.settings)
        for extension in self._extensions:
            extension.start()
        if self._is_scoped:
            importlib.import_module("torch")  # `enter` follows at once, and needs the observer
        if not _running:
            source.reset_cache()  # the cached source files may have been edited since the last watch
        _running.append(self)
        self._latest[:] = [self]
        torch_hook = AfterImport("torch", self._attach)
        # If torch was imported already, `_attach` has just run and set the hook for safetensors.
        self._import_hook = self._import_hook or torch_hook

    def _attach(self) -> None:
        """Make the observer and put its hooks into torch, which has been imported by now."""
        try:
            from gradwatch.observe.observer import Observer

            is_thorough, is_strict = self.settings.thorough, self.settings.strict
            observer = self._observer = Observer(self.coordinator, self._names, is_thorough, is_strict, self._is_scoped)
            self.coordinator.attach(observer)
            for extension in self._extensions:
                extension.attach(observer)
            if not self._pauses:
                self._install(observer)
                if not self._is_scoped:
                    self.expect_forward()
        except own_failure() as error:
            self.coordinator.failed(error, "everything")

    def _install(self, observer: Observer) -> None:
        from gradwatch.observe.hooks import install

        install.attach(observer)
        self._import_hook = AfterImport("safetensors.torch", install.follow_safetensors)
        self._with_observer(self._resume_extensions)

    def _resume_extensions(self, _: Observer) -> None:
        for extension in self._extensions:
            extension.resume()

    def _with_observer(self, action: Callable[[Observer], object]) -> None:
        """If there is an observer, run an action on it, under its lock and the handler of our own failures."""
        if observer := self._observer:
            from gradwatch.observe.hooks.dispatch import DISPATCHER

            DISPATCHER.call(observer, action, observer)

    def _uninstall(self) -> None:
        if self._import_hook:
            self._import_hook.cancel()
        if self._observer:
            from gradwatch.observe.hooks import install

            install.detach(self._observer)

    def stop(self, error: BaseException | None = None, *, cut_short: bool = False) -> Report:
        """End the watch, announce its report and return it. A second call returns the same report.

        `error` is the exception that ended the program, which the rules try to explain. `cut_short` means that the run
        was stopped from outside, so that its next step might still have come.
        """
        if self._final is not None:
            return self._final
        try:
            if not (self.is_terminated and self._observer and self._observer.is_stuck()):
                self._with_observer(
                    lambda observer: observer.catch_up(error)
                )  # this waits for the device's pending values
            self._note_ending(error, cut_short)
        finally:
            self._uninstall()
            with contextlib.suppress(ValueError):
                _running.remove(self)
        if self.coordinator.metrics:
            self.coordinator.metrics.finish()
        is_cut_short = cut_short or _is_interruption(error)
        self._run_late_work(error, is_cut_short)
        self._final = self.coordinator.report(Stage(is_final=True, is_cut_short=is_cut_short, is_complete=True))
        self._observer = None
        self._names = {}
        self._extensions = ()
        self.coordinator.detach()
        self._latest[:] = [self._final]
        self._announcer.final(self._final)
        if self._callbacks.on_end:
            try:
                self._callbacks.on_end(self._final)
            except OSError as failure:
                print_message(f"cannot write {failure.filename}: {failure.strerror}")
        return self._final

    def _note_ending(self, error: BaseException | None, cut_short: bool) -> None:
        """Put the program's exception into the report, and tell the extensions how the run has ended."""
        is_explained = bool(error is not None and self._observer and self._observer.crashes.explains(error))
        saved = None if error is None else raised(error, is_explained)
        circumstances = self.coordinator.circumstances
        if saved and isinstance(error, Exception):
            circumstances.exception = saved.headline(circumstances.root)
        for extension in self._extensions:
            ending = Ending(error, saved, cut_short, self.is_terminated, self.coordinator.has_given_up)
            if sentence := extension.end(ending):
                self.coordinator.unchecked(sentence)

    def _run_late_work(self, error: BaseException | None, is_cut_short: bool) -> None:
        """Run the experiments that had to wait for the end of the watch, unless it has failed or is being killed."""
        late_work = [work for extension in self._extensions for work in extension.late_work()]
        if self.coordinator.has_given_up or self.is_terminated or isinstance(error, KeyboardInterrupt):
            return
        for work in late_work:
            self.coordinator.save_progress(is_cut_short)
            try:
                work()
            except own_failure() as failure:
                self.coordinator.failed(failure, "an experiment")

    def abandon(self) -> None:
        """Stop without a report. This is for a forked child, since the report is the parent's to print."""
        self._uninstall()
        self._observer = None
        self._final = Report(complete=False)

    @property
    def report(self) -> Report:
        """Return the final report, or while the watch runs, the report so far."""
        self._with_observer(lambda observer: observer.refresh())
        return self._final or self.coordinator.report(Stage())

    def review(self, error: BaseException | None = None) -> Report:
        """Judge as if the run ended here, and go on watching."""
        self._with_observer(lambda observer: observer.catch_up(error))
        return self._final or self.coordinator.report(Stage(is_final=True, is_cut_short=_is_interruption(error)))

    def ledger(self) -> Ledger:
        """Return the ledger, the record of each tensor's backward passes, clears and updates, brought up to date."""
        self._with_observer(lambda observer: observer.refresh())
        return self.coordinator.runner.ledger

    @property
    def is_running(self) -> bool:
        return self._final is None

    def enter(self) -> None:
        """Open the scope of a scoped watcher, such as a decorator's. It watches what happens from here to `leave`, and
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
        self._with_observer(lambda observer: observer.expect_forward(frame))

    def explain(self, error: BaseException) -> None:
        """Explain an error that is leaving the watched code, though the watch goes on."""
        self._with_observer(lambda observer: observer.explain(error))

    def pause(self) -> None:
        """Take the hooks off until `resume`. Pauses may be nested."""
        self._pauses += 1
        if self._pauses == 1 and self._observer:
            self._with_observer(lambda observer: observer.catch_up(None))
            self._uninstall()

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and self._observer and not self.coordinator.has_given_up:
            self._install(self._observer)
            self._with_observer(lambda observer: observer.start_afresh())


def extensions_for(settings: Settings) -> list[Extension]:
    """Return the extensions that the settings ask for. Most runs have none, and so never import them."""
    if not settings.experiments:
        return []
    from gradwatch.run.experiments import Experiments

    return [Experiments(quiet=settings.quiet)]


def _is_interruption(error: BaseException | None) -> bool:
    """Tell whether an exception stopped the run early. Any does, except a `SystemExit` that reports success."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def running() -> list[Watcher]:
    return list(_running)


def latest_report() -> Report | None:
    """Return the report of the watch that started or ended last, or `None` if there has been no watch."""
    if not _latest:
        return None
    [latest] = _latest
    return latest if isinstance(latest, Report) else latest.report


def _abandon_all() -> None:
    while _running:
        _running.pop().abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
