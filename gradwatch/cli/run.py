"""This module implements `gradwatch run`: it runs a program with its gradients watched, and reports on it.

If the program fails, the process ends as the program would have alone. Otherwise `--fail-on` and `--write-baseline` can
set the exit status. A script or module runs in this process. A *command*, such as `torchrun` or a shell script, runs as
a child. The `Plan` holds the options, and the `Session` does the watching and prints the report.

The child processes in which `gradwatch check` runs the script come here too. They have a `plan.handover`, through which
they pass their report to `check` in place of printing it.
"""

import argparse
import os
import signal
import sys

from gradwatch.cli import step_limit
from gradwatch.cli.plan import Plan, plan_from
from gradwatch.cli.program import Program, exit_as, report_ending, run_exit_handlers, wait_and_run_exit_handlers
from gradwatch.cli.session import Session
from gradwatch.model.errors import UsageError
from gradwatch.report.report import Report
from gradwatch.run.seeding import seed_everything


def main(arguments: argparse.Namespace) -> int:
    """Run the program in this process, report on it, and return the exit status."""
    program = Program.from_words(arguments.program, arguments.is_module)
    plan = plan_from(arguments, program)
    program.enter()
    _replace_old_report(plan)
    session = Session(plan)
    session.start()
    if arguments.seed is not None:
        seed_everything(arguments.seed)
    is_command = program.is_command
    error = _execute(program, session, can_be_interrupted=not is_command)
    try:
        status = report_ending(error)  # this prints the traceback, as Python would
    except UsageError:  # the module after `-m` does not exist
        session.abandon()
        if plan.handover:
            plan.handover.withdraw()
        raise

    has_stuck_threads = False
    if not session.is_forked:  # else the script called `os.fork`, and the report is its parent's to make
        has_stuck_threads = _let_program_exit(was_stopped=session.limit.is_reached)
        if plan.handover:
            plan.handover.post_status(_as_parent_sees_it(status, error, is_command))
            session.finish(error)
        else:
            report = session.finish(error)
            status = plan.outputs.conclude(report, plan.settings.fail_on, status, quiet=plan.settings.quiet)
    if has_stuck_threads:
        os._exit(status)  # an ordinary exit would wait for them
    if is_command:
        return exit_as(status)
    if error and _is_ctrl_c(error, status):
        # The interpreter answers this exception by dying of SIGINT, after its clean-up. The traceback is out already.
        sys.excepthook = lambda *_: None
        raise error
    return status


def _let_program_exit(*, was_stopped: bool) -> bool:
    """Wait for the program's threads and run its exit handlers, while they can still be watched.

    After a stop at the step limit, its children and threads may wait forever. Return whether any thread still does.
    """
    if was_stopped:
        step_limit.end_children()
        if not step_limit.threads_end_soon():
            run_exit_handlers()
            return True
    wait_and_run_exit_handlers()
    return False


def _as_parent_sees_it(status: int, error: BaseException | None, is_command: bool) -> int:
    """Return the status that waiting for this process would give, which is negative for a signal."""
    if _is_ctrl_c(error, status):
        return -signal.SIGINT
    return status if is_command else status & 0xFF


def _is_ctrl_c(error: BaseException | None, status: int) -> bool:
    return isinstance(error, KeyboardInterrupt) and status == 1


def _replace_old_report(plan: Plan) -> None:
    """Write an empty, incomplete report at once, so that a run which is killed early leaves no old report in place."""
    rank, world_size = plan.rank or (None, None)
    ranks = () if rank is None else (rank,)
    report = Report(complete=False, ranks=ranks, world_size=world_size, root=os.getcwd())
    try:
        plan.outputs.update(report)
        if plan.handover:
            plan.handover.post(report)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None


def _execute(program: Program, session: Session, can_be_interrupted: bool) -> BaseException | None:
    """Run the program, and return what it raised, if anything.

    With `can_be_interrupted`, a child or a thread that reaches the step limit also stops the main thread. A command
    such as `torchrun` needs none of that, since it ends when its own processes do.
    """
    try:
        try:
            if can_be_interrupted:
                session.limit.listen()
            program.execute()
        finally:
            session.limit.stop_listening()
    except BaseException as error:
        return error
    return None
