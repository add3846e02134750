"""This module connects `gradwatch run --record` to the observer, the part of gradwatch that hooks into the program.

The observer calls `Recorder` around every backward pass and optimizer step. That passes each call on to the
`ThreadRecorder` of the thread that trains, along with the module calls made since, and at the end closes each thread's
file. The files make up the record that `gradwatch compare` reads.
"""

from __future__ import annotations

import multiprocessing
import threading
from types import FrameType
from typing import TYPE_CHECKING

from gradwatch.observe import private
from gradwatch.observe.probes.probe import Probe, StepRound
from gradwatch.observe.tracking.leaves import LeafGroup
from gradwatch.observe.tracking.running import RunningPass
from gradwatch.records import format as fmt
from gradwatch.records.observe.calls import CallHooks, CallLog, OnImport
from gradwatch.records.observe.evaluations import EvaluationAndSaveLog
from gradwatch.records.observe.output import FrameWriter, Target
from gradwatch.records.observe.thread_recorder import ThreadRecorder
from gradwatch.records.writer import storable

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer


class _ThreadState(threading.local):
    """Each thread has its own evaluations and saves, its own log of module calls, and a recorder once it trains."""

    def __init__(self) -> None:
        self.evaluations_and_saves = EvaluationAndSaveLog()
        self.log = CallLog(self.evaluations_and_saves)
        self.recorder: ThreadRecorder | None = None


class Recorder(Probe):
    """A `Probe` is an object whose methods the observer calls. This one asks for every pass and step, not a sample.

    `target` says where to write, and `on_import` lets `CallHooks` wait for a module of torch to be imported.
    """

    def __init__(self, observer: Observer, target: Target, on_import: OnImport) -> None:
        super().__init__(observer)
        observer.queue.always_waits = True  # each update is written as it is made
        self._target = target
        self._thread = _ThreadState()
        self._recorders: list[ThreadRecorder] = []
        self._in_backward: dict[RunningPass, ThreadRecorder] = {}
        """This has the recorder of each backward pass that is running now."""
        self._hooks = CallHooks(observer, lambda: self._thread.log, on_import)
        observer.saves.listeners.append(self._on_save)

    def open(self) -> None:
        """Put the module hooks on, as the watch begins or goes on after a pause."""
        self._thread.log = CallLog(self._thread.evaluations_and_saves)
        self._hooks.install()
        self.keep_active()  # be called on every pass and step from now on

    def close(self) -> None:
        """Take all hooks off, as the watch pauses or ends."""
        self._hooks.remove()
        self._in_backward.clear()
        for recorder in self._recorders:
            recorder.close()

    def _thread_recorder(self) -> ThreadRecorder:
        """Return this thread's recorder, making one if need be.

        On an accelerator, hooks run on autograd's own threads. Those get the recorder of the latest running backward
        pass.
        """
        if self._thread.recorder is None:
            if self._in_backward and private.is_in_backward():
                return next(reversed(self._in_backward.values()))
            self._thread.recorder = ThreadRecorder(
                self.observer, FrameWriter(self._target), self._thread.evaluations_and_saves
            )
            self._recorders.append(self._thread.recorder)
        if self._hooks.has_met_compiler:
            self._thread.recorder.output.note("module outputs were not recorded once `torch.compile` was used")
        return self._thread.recorder

    def _take_log(self) -> CallLog:
        """Return this thread's module calls so far, and start a new log."""
        log, self._thread.log = self._thread.log, CallLog(self._thread.evaluations_and_saves)
        return log

    def _on_save(self, content: object, path: str, frame: FrameType) -> None:
        if self._thread.recorder is not None:  # before its first pass, a thread has no weights that a record knows
            self._thread.recorder.add_save(content, path, frame)

    def before_backward(self, running: RunningPass) -> None:
        recorder = self._in_backward[running] = self._thread_recorder()
        recorder.before_backward(running, self._take_log())

    def grads_added(self, running: RunningPass, group: LeafGroup) -> None:
        if recorder := self._in_backward.get(running):
            recorder.grads_added(group)

    def after_backward(self, running: RunningPass) -> None:
        if recorder := self._in_backward.pop(running, None):
            recorder.after_backward(running)

    def before_step(self, step: StepRound) -> None:
        self._thread_recorder().before_step(step, None if private.is_in_backward() else self._take_log())

    def after_step(self, step: StepRound) -> None:
        self._thread_recorder().after_step(step)

    def finish(self) -> None:
        """Write each thread's last update, which would otherwise wait for a next backward pass."""
        for recorder in self._recorders:
            recorder.end_update(None)

    def end(self, ending: fmt.Ending, raised: tuple[str, str, int, str] | None) -> None:
        """Say in each file how the run ended. A process that is no child of `multiprocessing` writes one even if it
        never trained.

        `raised` has the exception's type, file and line, and what may be kept of its text.
        """
        outputs = [(recorder.output, recorder.last_evaluations_and_saves()) for recorder in self._recorders]
        if not outputs and multiprocessing.parent_process() is None:
            outputs = [(FrameWriter(self._target), fmt.EvaluationsAndSaves())]
        for output, evaluations_and_saves in outputs:
            if ending == "crashed" and raised:
                kind, file, line, text = raised
                summary = storable(f"{kind}: {text}" if text else kind)
                source_line = fmt.Line(output.path(file), line, source="") if file else None
                output.append(fmt.End(ending, summary, source_line, evaluations_and_saves))
            else:
                output.append(fmt.End(ending, evaluations_and_saves=evaluations_and_saves))
