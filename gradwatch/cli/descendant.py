"""This module starts to watch a Python program that a watched one has started, as a launcher starts its ranks.

`dry/following.py` calls `join` when that program imports torch, or first starts a `multiprocessing` child. The process
gets a `Session` with the options of the whole run (the `Plan`). At exit, the session leaves its report in the run's
shared folder, for the first process to merge.
"""

from __future__ import annotations

import atexit
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from gradwatch.cli.plan import PLAN_FILE, Plan
from gradwatch.cli.program import hide_our_frames
from gradwatch.cli.session import Session
from gradwatch.run.seeding import seed_everything


def join(folder: str) -> None:
    """Start this process's session from the plan in the run's shared folder, unless the run has ended."""
    try:
        plan: Plan = pickle.loads(Path(folder, PLAN_FILE).read_bytes())
    except OSError:
        return
    session = Session(replace(plan, main_pid=os.getpid()))
    print_error = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: object) -> None:
        hide_our_frames(error)
        print_error(kind, error, error.__traceback__)

    def finish() -> None:
        if not session.is_forked:  # a copy made by `os.fork` inherits this exit handler
            session.finish(getattr(sys, "last_value", None), is_descendant=True)

    if print_error is sys.__excepthook__:  # a hook of the program's own is left alone
        sys.excepthook = excepthook
    atexit.register(finish)
    session.start()
    session.limit.listen()  # for `--steps`
    if plan.seed is not None:
        seed_everything(plan.seed)
