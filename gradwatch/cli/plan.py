"""This module turns the flags of `gradwatch run` and `gradwatch check` into one `Plan` for the whole run.

A run may have several processes, such as a launcher's ranks. The *first process* is the one that got the command line.
`check` runs the script in a child process as a *dry run*, whose changes to files are thrown away. It may make a second
one for the *experiments*, or extra backward passes, that the first had to put off.
"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

from gradwatch.cli.handover import Handover
from gradwatch.cli.outputs import Outputs
from gradwatch.cli.program import Program
from gradwatch.report.shared_folder import SharedFolder
from gradwatch.run import flight_recorder
from gradwatch.run.launcher import given_rank
from gradwatch.run.recording import Recording
from gradwatch.run.settings import Settings, resolve
from gradwatch.run.tensorboard import checked_folder

PLAN_FILE = "plan.pickle"
"""Under this name the plan lies in the run's shared folder, for descendants that are started as new programs."""


@dataclass(frozen=True)
class Plan:
    """Every process of a run works from the same plan. It is pickled for the children that are not forked."""

    settings: Settings
    outputs: Outputs
    steps: int | None
    """The program is stopped after this many updates. With `None` it runs to its end."""
    tables: dict[str, bool]
    """This holds the flags `tensors` and `parameters`, which ask for the report's optional tables."""
    tensorboard: str | None
    """This is the folder of `--tensorboard`, if it was given."""
    recording: Recording | None
    """This is set for `--record`."""
    first_pid: int
    """This is the first process, which merges the reports of all and prints the result."""
    rank: tuple[int, int] | None
    """This holds the first process's rank and world size, if a launcher such as `torchrun` gave it one."""
    handover: Handover | None = None
    """This is set in a dry run for `check`, whose parent process writes the final files and prints the report."""
    second_run_sites: int = 0
    """In the second dry run of `check`, this counts the `backward()` lines whose experiments are still to be made. It
    is 0 in any other run."""
    seed: int | None = None
    main_pid: int | None = None
    """This is the process that the step limit stops: this one or its nearest ancestor that was started as a program of
    its own, and not by `multiprocessing`. `None` stands for the first process.
    """
    shared: SharedFolder | None = None
    """The processes exchange their reports through this folder, which is made when the first child starts."""


def plan_from(arguments: argparse.Namespace, program: Program) -> Plan:
    """Work out what the flags ask for, or raise `UsageError`."""
    keys = ("strict", "quiet", "thorough", "experiments", "ignore", "fail_on", "baseline")
    flags = {key: getattr(arguments, key) for key in keys}
    settings = resolve(is_writing_baseline=arguments.write_baseline is not None, **flags)
    rank = given_rank()
    plan = Plan(
        settings,
        Outputs(paths={}, baseline=None),
        arguments.steps,
        tables={},
        tensorboard=None,
        recording=None,
        first_pid=os.getpid(),
        rank=rank,
        handover=None if arguments.handover is None else Handover(Path(arguments.handover)),
    )
    if arguments.second_run:  # it only makes the experiments that are left, and writes none of the user's outputs
        settings = replace(settings, strict=False, quiet=True, thorough=False)
        return replace(plan, settings=settings, second_run_sites=arguments.second_run)
    capture = None if arguments.capture is None else flight_recorder.checked_folder(arguments.capture)
    script = None if program.is_module else program.target
    inputs = [path for path in (script, settings.baseline) if path]  # no output may overwrite these
    return replace(
        plan,
        settings=replace(settings, pdb=arguments.pdb, capture=capture),
        outputs=Outputs.from_flags(arguments, rank=rank[0] if rank else None, inputs=inputs),
        tables={"tensors": arguments.tensors, "parameters": arguments.parameters},
        tensorboard=None if arguments.tensorboard is None else checked_folder(arguments.tensorboard),
        recording=None if arguments.record is None else Recording.into(arguments.record, arguments.seed),
        seed=arguments.seed,
    )
