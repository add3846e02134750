"""One process's part in `gradwatch run`: its watcher, and the children that it starts through `multiprocessing`."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from gradwatch.cli.outputs import Outputs
from gradwatch.cli.program import failure_in, hide_our_frames
from gradwatch.cli.sigterm import SigtermHandler
from gradwatch.cli.step_limit import StepLimit
from gradwatch.model.report import Finding
from gradwatch.report.announce import Announcer, live_line
from gradwatch.report.merge import merge
from gradwatch.report.report import Report
from gradwatch.report.shared_folder import SharedFolder
from gradwatch.report.streams import say, tell
from gradwatch.run.recording import Recording
from gradwatch.run.settings import Settings
from gradwatch.run.tensorboard import TensorBoard
from gradwatch.run.watcher import Watcher

_start_process = BaseProcess.start
_LOADER_WORKERS = "torch.utils.data._utils.worker"


@dataclass(frozen=True)
class Plan:
    """What every process of the run needs to know. It is pickled for spawned children."""

    settings: Settings
    outputs: Outputs
    steps: int | None
    tables: dict[str, bool]
    """Which of the report's optional tables to print."""
    tensorboard: str | None
    recording: Recording | None
    root: int
    """The first process, which merges and prints."""
    rank: tuple[int, int] | None
    """The first process's rank and world size, if a launcher such as `torchrun` gave it one."""
    shared: SharedFolder | None = None
    """Made when the first child starts."""


class Session:
    """Watches this process. A child writes its report to a shared folder, and the first process merges them all."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pid = os.getpid()
        self._name = f"{self._pid}-{os.urandom(4).hex()}"
        self._announcer = Announcer(quiet=plan.settings.quiet)
        self._sigterm = SigtermHandler(lambda: self._conclude(None, cut_short=True))
        self.limit = StepLimit(plan.steps, plan.root)
        own = f"process{self._pid}" if self._pid != plan.root else f"rank{plan.rank[0]}" if plan.rank else ""
        self._tensorboard = TensorBoard(os.path.join(plan.tensorboard, own)) if plan.tensorboard else None
        self._watcher = Watcher(
            plan.settings,
            announcer=self,
            on_change=self._publish,
            on_update=self.limit.on_update if plan.steps else None,
            log=self._tensorboard,
            recording=plan.recording,
        )

    @property
    def is_forked(self) -> bool:
        """Is this a copy, inherited through a fork?"""
        return os.getpid() != self._pid

    def start(self) -> None:
        def start(process: BaseProcess) -> None:
            self._follow(process)

        BaseProcess.start = start  # type: ignore[method-assign, assignment]
        self._sigterm.install()
        self._watcher.start()

    def finish(self, error: BaseException | None) -> Report:
        """End the watch. In the first process, also write the files and print the report, which covers the children."""
        with self._sigterm.deferred():
            return self._conclude(failure_in(error), cut_short=self.limit.is_reached)

    def abandon(self) -> None:
        """End the watch of a program that never began."""
        with self._sigterm.deferred():
            self._watcher.stop()

    def finding(self, finding: Finding, report: Report) -> None:
        shared = self._plan.shared
        if self._plan.settings.quiet or (shared and not shared.claim(finding, report.root)):
            return
        if self._pid == self._plan.root:
            self._announcer.finding(finding, self._ranked(report))
        else:
            say(live_line(finding, report))

    def final(self, report: Report) -> None:
        """`_conclude` prints the final report, once it has merged those of the children."""

    def _ranked(self, report: Report) -> Report:
        """A rank that never joins a process group is still one of its job's ranks."""
        if report.ranks or self._plan.rank is None:
            return report
        rank, world_size = self._plan.rank
        findings = [replace(finding, ranks=(rank,)) for finding in report.findings]
        return replace(report, findings=findings, ranks=(rank,), world_size=world_size)

    def _merged(self, report: Report) -> Report:
        others = list(self._plan.shared.reports(but=self._name)) if self._plan.shared else []
        return self._ranked(merge([report, *others], name_missing=self._plan.rank is None) if others else report)

    def _publish(self, report: Report) -> None:
        """Keep the files whole and current, for a run that ends with `kill -9`."""
        if shared := self._plan.shared:
            if not shared.path.exists():  # this child has outlived the run
                return
            shared.post(self._name, report)
        if "json" in self._plan.outputs.paths:
            self._plan.outputs.update_json(replace(self._merged(report), complete=False))

    def _conclude(self, error: BaseException | None, *, cut_short: bool) -> Report:
        BaseProcess.start = _start_process  # type: ignore[method-assign]
        report = self._watcher.stop(error, cut_short=cut_short)
        if self._tensorboard:
            self._tensorboard.close()
        if self._pid != self._plan.root:
            if report.backwards or report.findings or report.unchecked:
                with suppress(OSError):
                    self._publish(report)
            return report
        report = self._merged(report)
        if self._plan.shared:
            self._plan.shared.remove()
        failures = self._plan.outputs.write(report)
        if self._plan.rank is None and self._plan.shared:
            self._announcer.table(report, **self._plan.tables)
        else:
            self._announcer.final(report, **self._plan.tables)
        for failure in failures:
            tell(failure)
        return report

    def _follow(self, process: BaseProcess) -> None:
        """Start `process` with a session of its own around its work."""
        is_loader = getattr(getattr(process, "_target", None), "__module__", None) == _LOADER_WORKERS
        if not is_loader and not self.is_forked and self._has_shared_folder():
            # On the instance, it reaches the child by fork or by pickle alike.
            vars(process)["_bootstrap"] = partial(_bootstrap_child, self._plan, process)
        try:
            _start_process(process)
        finally:
            vars(process).pop("_bootstrap", None)

    def _has_shared_folder(self) -> bool:
        if self._plan.shared is None:
            with suppress(OSError):
                shared = SharedFolder.create()
                report = self._watcher.report
                shared.post(self._name, report)
                for finding in report.findings:
                    shared.claim(finding, report.root)
                self._plan = replace(self._plan, shared=shared)
        return self._plan.shared is not None


def _bootstrap_child(plan: Plan, process: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `BaseProcess._bootstrap`, which runs all of a child's work, its threads included."""
    del process._bootstrap
    errors: list[BaseException] = []
    work = process.run

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)
            hide_our_frames(error)
            raise

    process.run = run
    session = Session(plan)
    session.start()
    try:
        return process._bootstrap(*args, **kwargs)
    finally:
        if not session.is_forked:
            session.finish(errors[0] if errors else None)
