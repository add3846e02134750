"""`gradwatch run`, and the dry runs of `check`: a program under watch, which ends as it would have ended alone."""

import argparse
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from gradwatch.cli import step_limit
from gradwatch.cli.handover import Handover
from gradwatch.cli.outputs import Outputs
from gradwatch.cli.program import Program, exit_as, report_ending, run_exit_handlers, wait_and_run_exit_handlers
from gradwatch.cli.session import Plan, Session
from gradwatch.model.errors import UsageError
from gradwatch.report.report import Report
from gradwatch.run import flight_recorder
from gradwatch.run.launcher import given_rank
from gradwatch.run.recording import Recording
from gradwatch.run.seeding import seed_everything
from gradwatch.run.settings import resolve
from gradwatch.run.tensorboard import checked_folder


def main(arguments: argparse.Namespace) -> int:
    program = Program.from_words(arguments.program, arguments.is_module)
    plan = plan_from(arguments, program)
    program.enter()
    _replace_old_report(plan)
    session = Session(plan)
    session.start()
    if arguments.seed is not None:
        seed_everything(arguments.seed)
    is_command = program.is_command
    error = _execute(program, session, listens=not is_command)
    try:
        status = report_ending(error)
    except UsageError:
        session.abandon()
        if plan.handover:
            plan.handover.withdraw()
        raise

    is_stuck = False
    if not session.is_forked:  # else the script called `os.fork`, and the report is its parent's to make
        if session.limit.is_reached:
            step_limit.end_children()
            is_stuck = not step_limit.threads_end_soon()
        if is_stuck:
            run_exit_handlers()
        else:
            wait_and_run_exit_handlers()
        if plan.handover:
            plan.handover.post_status(
                -signal.SIGINT if _is_ctrl_c(error, status) else status if is_command else status & 0xFF
            )
            session.finish(error)
        else:
            report = session.finish(error)
            status = plan.outputs.conclude(report, plan.settings.fail_on, status, quiet=plan.settings.quiet)
    if is_stuck:
        os._exit(status)
    if is_command:
        return exit_as(status)
    if error and _is_ctrl_c(error, status):
        # The interpreter answers this exception by dying of SIGINT, after its clean-up. The traceback is out already.
        sys.excepthook = lambda *_: None
        raise error
    return status


def _is_ctrl_c(error: BaseException | None, status: int) -> bool:
    return isinstance(error, KeyboardInterrupt) and status == 1


def plan_from(arguments: argparse.Namespace, program: Program) -> Plan:
    """Work out what the flags ask for, or raise `UsageError`."""
    keys = ("strict", "quiet", "thorough", "experiments", "ignore", "fail_on", "baseline")
    given = {key: getattr(arguments, key) for key in keys}
    settings = resolve(is_writing_baseline=arguments.write_baseline is not None, **given)
    rank = given_rank()
    handover = None if arguments.handover is None else Handover(Path(arguments.handover))
    if arguments.second_run:
        settings = replace(settings, strict=False, quiet=True, thorough=False)
        plan = Plan(settings, Outputs({}, None), arguments.steps, {}, None, None, os.getpid(), rank, handover)
        return replace(plan, put_off_sites=arguments.second_run)
    capture = None if arguments.capture is None else flight_recorder.checked_folder(arguments.capture)
    settings = replace(settings, pdb=arguments.pdb, capture=capture)
    inputs = filter(None, (None if program.is_module else program.target, settings.baseline))
    outputs = Outputs.from_flags(arguments, rank=rank[0] if rank else None, keep=inputs)
    folder = None if arguments.tensorboard is None else checked_folder(arguments.tensorboard)
    tables = {"tensors": arguments.tensors, "parameters": arguments.parameters}
    recording = None if arguments.record is None else Recording.into(arguments.record, arguments.seed)
    plan = Plan(settings, outputs, arguments.steps, tables, folder, recording, os.getpid(), rank, handover)
    return replace(plan, seed=arguments.seed)


def _replace_old_report(plan: Plan) -> None:
    """A run that is killed before its first finding must not leave the last run's report in place."""
    ranks, world_size = (plan.rank[:1], plan.rank[1]) if plan.rank else ((), None)
    report = Report(complete=False, ranks=ranks, world_size=world_size, root=os.getcwd())
    try:
        plan.outputs.update(report)
        if plan.handover:
            plan.handover.post(report)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None


def _execute(program: Program, session: Session, listens: bool) -> BaseException | None:
    """Give what the program raised, if anything. A command is left to end as its own processes stop."""
    try:
        try:
            if listens:
                session.limit.listen()
            program.execute()
        finally:
            session.limit.stop_listening()
    except BaseException as error:
        return error
    return None
