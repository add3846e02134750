"""This module holds the probe that records a run."""

from __future__ import annotations

import multiprocessing
import threading
from types import FrameType
from typing import TYPE_CHECKING

from gradwatch.observe import private
from gradwatch.observe.probes.probe import Probe, Stepping
from gradwatch.observe.tracking.leaves import Group
from gradwatch.observe.tracking.running import Running
from gradwatch.records import format as fmt
from gradwatch.records.observe.calls import CallHooks, CallLog, OnImport
from gradwatch.records.observe.output import Output, Target
from gradwatch.records.observe.products import Products
from gradwatch.records.observe.worker import Worker
from gradwatch.records.writer import storable

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer


class _OfThread(threading.local):
    """Each thread has its own evaluations and saves (`products`), log of module calls, and writer (`worker`)."""

    def __init__(self) -> None:
        self.products = Products()
        self.log = CallLog(self.products)
        self.worker: Worker | None = None


class Recorder(Probe):
    """This probe runs on every pass and step, and writes to files where other probes emit events."""

    def __init__(self, observer: Observer, target: Target, on_import: OnImport) -> None:
        super().__init__(observer)
        observer.queue.always_waits = True  # each update is written as it is made
        self._target = target
        self._own = _OfThread()
        self._workers: list[Worker] = []
        self._in_backward: dict[Running, Worker] = {}
        self._hooks = CallHooks(observer, lambda: self._own.log, on_import)
        observer.saves.listeners.append(self._saving)

    def open(self) -> None:
        """Observation begins, or goes on after a pause."""
        self._own.log = CallLog(self._own.products)
        self._hooks.install()
        self.stay()

    def close(self) -> None:
        self._hooks.remove()
        self._in_backward.clear()
        for worker in self._workers:
            worker.close()

    def _worker(self) -> Worker:
        """Give this thread's worker, making one if need be.

        On an accelerator, hooks run on autograd's threads. Those use the worker of the latest running backward pass.
        """
        if self._own.worker is None:
            if self._in_backward and private.is_in_backward():
                return next(reversed(self._in_backward.values()))
            self._own.worker = Worker(self.observer, Output(self._target), self._own.products)
            self._workers.append(self._own.worker)
        if self._hooks.has_met_compiler:
            self._own.worker.output.note("module outputs were not recorded once `torch.compile` was used")
        return self._own.worker

    def _take_log(self) -> CallLog:
        log, self._own.log = self._own.log, CallLog(self._own.products)
        return log

    def _saving(self, content: object, path: str, frame: FrameType) -> None:
        if self._own.worker is not None:  # before its first pass, a thread has no weights that a record knows
            self._own.worker.add_save(content, path, frame)

    def before_backward(self, running: Running) -> None:
        worker = self._in_backward[running] = self._worker()
        worker.before_backward(running, self._take_log())

    def grads_added(self, running: Running, group: Group) -> None:
        if worker := self._in_backward.get(running):
            worker.grads_added(group)

    def after_backward(self, running: Running) -> None:
        if worker := self._in_backward.pop(running, None):
            worker.after_backward(running)

    def before_step(self, step: Stepping) -> None:
        self._worker().before_step(step, None if private.is_in_backward() else self._take_log())

    def after_step(self, step: Stepping) -> None:
        self._worker().after_step(step)

    def finish(self) -> None:
        for worker in self._workers:
            worker.end_update(None)

    def end(self, ending: fmt.Ending, raised: tuple[str, str, int, str] | None) -> None:
        """Say in each file how the run ended. The main process gets a file for that even if it never trained.

        `raised` has the exception's type, file and line, and what may be kept of its text.
        """
        outputs = [(worker.output, worker.last_products()) for worker in self._workers]
        if not outputs and multiprocessing.parent_process() is None:
            outputs = [(Output(self._target), fmt.Products())]
        for output, products in outputs:
            if ending == "crashed" and raised:
                kind, file, line, text = raised
                summary = storable(f"{kind}: {text}" if text else kind)
                output.append(
                    fmt.End(ending, summary, fmt.Line(output.path(file), line, "") if file else None, products)
                )
            else:
                output.append(fmt.End(ending, products=products))
