"""This module writes gradwatch's messages and reports to the watched program's streams, without disturbing it.

If the program has closed or broken stderr, the text is lost and nothing is raised. Only `print_report`, which writes
to a stream that the caller chose, lets errors through. This module also tells whether stdin
could serve a debugger, for `--pdb`.
"""

import os
import random
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TextIO

from gradwatch.model.errors import own_failure
from gradwatch.model.report import Finding, ReportData
from gradwatch.report.wording import encodable, printable


def _console_view() -> ModuleType:
    """Import and return `report/console.py`. That imports rich, so it is put off until something is to be printed."""
    if "rich.style" not in sys.modules:
        # Importing rich draws from the global generator, which the program may have seeded.
        state = random.getstate()
        import rich.style  # noqa: F401

        random.setstate(state)
    from gradwatch.report import console

    return console


def render(report: ReportData, stream: TextIO, *, tensors: bool = False, parameters: bool = False) -> str:
    """Return the console report as text that is fit for `stream`. `tensors` and `parameters` ask for those tables."""
    return str(_console_view().render(report, stream, tensors=tensors, parameters=parameters))


def print_report(report: ReportData, stream: TextIO, *, tensors: bool = False, parameters: bool = False) -> None:
    """Write the console report to a stream. Unlike `report_to_stderr`, this lets the stream's errors through."""
    if getattr(stream, "isatty", bool)():
        _console_view().print_to_terminal(report, stream, tensors=tensors, parameters=parameters)
    else:
        stream.write(encodable(render(report, stream, tensors=tensors, parameters=parameters), stream))


def report_to_stderr(report: ReportData, *, tensors: bool = False, parameters: bool = False) -> None:
    """Write the console report to stderr, as `write_stderr` does."""
    if (stream := sys.stderr) is not None:
        with suppress(OSError, ValueError):  # asking a closed stream about itself
            if getattr(stream, "isatty", bool)():
                print_report(report, stream, tensors=tensors, parameters=parameters)
            else:
                write_stderr(render(report, stream, tensors=tensors, parameters=parameters))


def findings_to_stderr(findings: Sequence[Finding], root: str) -> None:
    """Write these findings in full to stderr, without the table of findings and the closing lines."""
    if (stream := sys.stderr) is not None:
        with suppress(OSError, ValueError):
            write_stderr(encodable(_console_view().render_findings(findings, root, stream), stream))


def can_take_commands() -> bool:
    """Would a debugger get any input here: from a terminal, a pipe, a file, a notebook or a network?"""
    if os.environ.get("PYTHONBREAKPOINT") or sys.breakpointhook is not sys.__breakpointhook__:
        return True  # the user has chosen a debugger, which may not need stdin
    try:
        status = os.fstat(sys.stdin.fileno())
        return (
            sys.stdin.isatty() or stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) or status.st_size > 0
        )
    except (AttributeError, OSError, ValueError):
        return "ipykernel" in sys.modules


def print_message(sentence: str) -> None:
    """Write one line to stderr, with the prefix `gradwatch:`."""
    write_stderr(f"gradwatch: {printable(sentence)}\n")


@contextmanager
def _ignoring_errors() -> Iterator[None]:
    """Drop any exception but one from a signal handler of the program's."""
    try:
        yield
    except own_failure():
        pass


def write_stderr(text: str) -> None:
    """Write text to stderr as it is, in one piece. If stderr is closed, full or gone, the text is lost."""
    is_original = sys.stderr is sys.__stderr__
    stream: TextIO | None = sys.stderr
    if stream is None:
        return
    with _ignoring_errors():  # the program may have put any object there
        stream.flush()
    with _ignoring_errors():
        if is_original and not stream.isatty():
            # Bypass the buffer: if Python cannot flush it at exit, the exit status becomes 120.
            data = text.encode(stream.encoding, "backslashreplace")
            while data:
                data = data[os.write(stream.fileno(), data) :]
        else:
            stream.write(text)
            stream.flush()
