"""This module manages the *watch*, or observation, of one process under `gradwatch run`, and its part in the report.

Every process that may train has a `Session`. A child writes its report to a shared folder, and the *first process*,
which got the command line, merges them all, writes the final output files and prints the result. Children of
`multiprocessing` get their session here, and other Python children through `dry/following.py`. A `DataLoader`'s workers
are not watched.

The session also adds what the flags ask for to the watch: the limit of `--steps`, the record for `compare`,
TensorBoard, and the *experiments* of `check`, which are extra tests such as a further backward pass. `check` runs the
script in a child process, as a *dry run* whose changes to files are thrown away, and sometimes in a second one for
experiments that had to be put off. There the session passes its report to `plan.handover` in place of printing it.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from gradwatch.cli.plan import PLAN_FILE, Plan
from gradwatch.cli.program import failure_in, flush_streams, hide_our_frames
from gradwatch.cli.sigterm import SigtermHandler
from gradwatch.cli.step_limit import StepLimit, end_process_group
from gradwatch.dry import following, python_path
from gradwatch.experiments.events import TESTED_PASSES, Rerun
from gradwatch.model.report import Finding, Incident
from gradwatch.report.announce import Announcer, live_line
from gradwatch.report.merge import merge
from gradwatch.report.report import Report
from gradwatch.report.shared_folder import SharedFolder
from gradwatch.report.streams import print_message, write_stderr
from gradwatch.run.coordinator import Callbacks
from gradwatch.run.experiments import Experiments
from gradwatch.run.extension import Extension
from gradwatch.run.recording import Records
from gradwatch.run.tensorboard import TensorBoard
from gradwatch.run.watcher import Watcher

_start_process = BaseProcess.start
_RANKS_WAIT_S = 15.0
"""A first process that is itself a rank waits this long at most for the last reports of the other ranks."""
_LOADER_WORKERS = "torch.utils.data._utils.worker"


class Session:
    """A session owns this process's `Watcher`, which calls `finding`, `incident` and `final` to have them printed.

    An *incident* is an event in training, such as a NaN or a spike of the loss.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pid = os.getpid()
        self._is_first_process = self._pid == plan.first_pid
        self._report_name = f"{self._pid}-{os.urandom(4).hex()}"
        self._announcer = Announcer(quiet=plan.settings.quiet)
        self._sigterm = SigtermHandler(lambda: self._conclude(None, cut_short=True))
        self.limit = StepLimit(plan.steps, plan.main_pid or plan.first_pid)
        self._tensorboard = self._open_tensorboard()
        extensions: list[Extension] = []
        if plan.settings.experiments:
            extensions.append(Experiments(self._rerun(), quiet=plan.settings.quiet))
        if plan.recording:
            extensions.append(Records(plan.recording))
        callbacks = Callbacks(
            on_change=self._publish,
            on_rank=self._mark_rank,
            on_update=self.limit.on_update if plan.steps else None,
            on_progress=self._save_progress if plan.handover else None,
        )
        self._watcher = Watcher(
            plan.settings, announcer=self, callbacks=callbacks, extensions=extensions, log=self._tensorboard
        )
        self._experiments_left = plan.second_run_sites * len(TESTED_PASSES)
        """In a second dry run, this many backward passes are still to be tested."""
        self._dropped_output = ExitStack()
        self._latest: Report | None = None
        """This is the report that this process has published last."""
        self._has_concluded = False
        """The first process sets this before it writes the final files."""

    def _open_tensorboard(self) -> TensorBoard | None:
        """Return this process's TensorBoard log, if one is asked for. Each child and rank gets its own subfolder."""
        if not self._plan.tensorboard:
            return None
        if not self._is_first_process:
            subfolder = f"process{self._pid}"
        else:
            subfolder = f"rank{self._plan.rank[0]}" if self._plan.rank else ""
        return TensorBoard(os.path.join(self._plan.tensorboard, subfolder))

    def _rerun(self) -> Rerun:
        """Decide when this process may make an experiment that runs the program's own code again."""
        if self._plan.second_run_sites:
            return Rerun.AT_ONCE
        return Rerun.AFTER_THE_END if self._plan.handover and self._is_first_process else Rerun.NEVER

    def _save_progress(self, report: Report) -> None:
        """Hand the report over, because an experiment that runs the program's own code may crash this process.

        A second dry run calls this after each tested pass, and is stopped after the last. The first dry run calls it
        before its experiments. The program has ended by then, so what its code prints when it is run again is dropped.
        """
        if not self._is_first_process or self._plan.handover is None:
            self._publish(report)
            return
        self._plan.handover.post(self._merged(report))
        if self._plan.second_run_sites:
            self._experiments_left -= 1
            if not self._experiments_left:
                self.limit.stop_soon()
        else:
            self._announcer.withdraw(report)  # take back printed findings that no longer stand, while that can be seen
            self._dropped_output.enter_context(_output_dropped())

    @property
    def is_forked(self) -> bool:
        """Is this a copy, inherited through a fork?"""
        return os.getpid() != self._pid

    def start(self) -> None:
        """Begin the watch, and arrange for the child processes to be watched too."""

        def start(process: BaseProcess) -> None:
            self._start_child(process)

        BaseProcess.start = start  # type: ignore[method-assign, assignment]
        following.pass_on(self._folder_for_descendants)
        self._sigterm.install()
        self._watcher.start()

    def finish(self, error: BaseException | None, is_descendant: bool = False) -> Report:
        """End the watch. In the first process, also write the files and print the report, which covers the children.

        After a stop at the step limit, a rank destroys its process group. `is_descendant` marks a child that was
        started as a program of its own, and not by `multiprocessing`. Its limit stops only that program, so unless it
        is a rank, it passes the stop on to the first process here.
        """
        with self._sigterm.deferred():
            self.limit.stop_listening()
            report = self._conclude(failure_in(error), cut_short=self.limit.is_reached)
        if self.limit.is_reached and self.limit.is_rank:
            end_process_group()
        if is_descendant and self.limit.is_reached and not report.ranks:
            StepLimit(0, self._plan.first_pid).interrupt_main()
        return report

    def abandon(self) -> None:
        """End the watch of a program that never began."""
        with self._sigterm.deferred():
            self._watcher.stop()

    def finding(self, finding: Finding, report: Report, moved_from: Finding | None = None) -> None:
        """Print a new finding or its new line while the program runs, unless another process has printed that."""
        shared = self._plan.shared
        if self._plan.settings.quiet or (shared and not shared.claim(finding, report.root, moved_from)):
            return
        if self._is_first_process:
            self._announcer.finding(finding, self._with_own_rank(report), moved_from)
        else:
            write_stderr(live_line(finding, report, moved_from))

    def incident(self, incident: Incident, report: Report) -> None:
        self._announcer.incident(incident, self._with_own_rank(report))

    def final(self, report: Report) -> None:
        """Do nothing, since `_conclude` prints the final report once it has merged those of the children."""

    def _mark_rank(self) -> None:
        """Note that this process has proved to be one of several ranks, whatever the launcher put in `plan.rank`.

        It then stops only by its own count, and a first process that is also a rank waits for it.
        """
        self.limit.is_rank = True
        if self._plan.shared and not self._is_first_process:
            self._plan.shared.mark_rank(self._report_name, is_running=True)

    def _with_own_rank(self, report: Report) -> Report:
        """Add the rank that the launcher gave, since a rank that never joins a process group does not know its own."""
        if report.ranks or self._plan.rank is None:
            return report
        rank, world_size = self._plan.rank
        findings = [replace(finding, ranks=(rank,)) for finding in report.findings]
        return replace(report, findings=findings, ranks=(rank,), world_size=world_size)

    def _merged(self, report: Report) -> Report:
        """Merge this process's report with the latest ones of all the others."""
        others = list(self._plan.shared.reports(but=self._report_name)) if self._plan.shared else []
        if others:
            # If the first process is itself a rank, the other ranks are not its children, and so are not missing.
            report = merge([report, *others], name_missing=self._plan.rank is None)
        return self._with_own_rank(report)

    def _is_running(self) -> bool:
        """Is the whole run still going? A child may outlive it, and so may a save that SIGTERM has interrupted."""
        return not self._has_concluded and not (self._plan.shared and self._plan.shared.is_removed)

    def _publish(self, report: Report) -> None:
        """Pass the report so far to the shared folder, the output files and `check`, in case the process is killed.

        A child does so too, until the first process removes the shared folder just before it writes the final files.
        """
        self._latest = report
        if not self._is_running():
            return
        if self._plan.shared:
            self._plan.shared.post(self._report_name, report)
        if self._plan.handover or self._plan.outputs.paths:
            so_far = replace(self._merged(report), complete=False)
            self._plan.outputs.update(so_far, self._is_running)
            if self._plan.handover:
                self._plan.handover.post(so_far, self._is_running)

    def _conclude(self, error: BaseException | None, *, cut_short: bool) -> Report:
        """Stop the watcher, and return the report.

        A child leaves its report in the shared folder, and the first process ends the whole run. `cut_short` means that
        the step limit or SIGTERM stopped the program.
        """
        BaseProcess.start = _start_process  # type: ignore[method-assign]
        with self._dropped_output:
            report = self._watcher.stop(error, cut_short=cut_short)
        if self._tensorboard:
            self._tensorboard.close()
        if self._is_first_process:
            return self._conclude_whole_run(report, has_failed=error is not None)
        if report.backwards or report.findings or report.unchecked:
            with suppress(OSError):
                self._publish(report)
        if self._plan.shared:
            self._plan.shared.mark_rank(self._report_name, is_running=False)
        return report

    def _conclude_whole_run(self, report: Report, *, has_failed: bool) -> Report:
        """Merge in the other processes' reports. Then write and print the result, or hand it over to `check`."""
        has_ended_normally = not has_failed and not self._watcher.is_terminated
        if self._plan.shared and self.limit.is_rank and has_ended_normally:
            self._plan.shared.await_last_reports(self._report_name, _RANKS_WAIT_S)
        has_others = bool(self._plan.shared and self._plan.shared.names() - {self._report_name})
        report = self._merged(report)
        self._has_concluded = True
        if self._plan.shared:
            self._plan.shared.remove()
        if self._plan.handover:
            self._plan.handover.post_final(report)
            self._announcer.withdraw(report)
            return report
        failures = self._plan.outputs.write(report)
        if self._plan.rank is None and has_others:  # this report covers all ranks, so it is not left to rank 0 to print
            self._announcer.withdraw(report)
            self._announcer.table(report, **self._plan.tables)
        else:
            self._announcer.final(report, **self._plan.tables)
        for failure in failures:
            print_message(failure)
        return report

    def _start_child(self, process: BaseProcess) -> None:
        """Start `process` with a session of its own around its work, unless it is a `DataLoader`'s worker."""
        is_loader = getattr(getattr(process, "_target", None), "__module__", None) == _LOADER_WORKERS
        if not is_loader and not self.is_forked and self._ensure_shared_folder():
            # On the instance, it reaches the child by fork or by pickle alike.
            vars(process)["_bootstrap"] = partial(_bootstrap_child, self._plan, process)
        try:
            _start_process(process)
        finally:
            vars(process).pop("_bootstrap", None)

    def _ensure_shared_folder(self) -> bool:
        """Make the shared folder if need be, with what has been found and printed so far.

        Return whether there is one.
        """
        if self._plan.shared is None:
            with suppress(OSError):
                shared = SharedFolder.create()
                if self._latest is not None:
                    shared.post(self._report_name, self._latest)
                    for finding in self._announcer.printed:
                        shared.claim(finding, self._latest.root)
                plan = replace(self._plan, shared=shared)
                (shared.path / PLAN_FILE).write_bytes(pickle.dumps(plan))
                sitecustomize = python_path.sitecustomize(str(shared.path), "following")
                (shared.path / "sitecustomize.py").write_text(sitecustomize, "ascii")
                self._plan = plan
        return self._plan.shared is not None

    def _folder_for_descendants(self) -> str | None:
        """Return the folder that a new Python child needs on its path to be watched, or `None` to leave it alone."""
        if not self._watcher.is_running or not self._ensure_shared_folder() or self._plan.shared is None:
            return None
        return str(self._plan.shared.path)


@contextmanager
def _output_dropped() -> Iterator[None]:
    """Send the process's stdout and stderr nowhere, whichever thread, logger or native library writes to them."""
    flush_streams()
    with ExitStack() as undo, open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            with suppress(OSError):  # the program has closed it
                original = os.dup(descriptor)
                undo.callback(os.close, original)
                undo.callback(os.dup2, original, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
        undo.callback(flush_streams)
        yield


def _bootstrap_child(plan: Plan, process: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `BaseProcess._bootstrap`, which runs all of a child's work, its threads included."""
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
