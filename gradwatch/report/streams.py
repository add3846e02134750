"""Writing to the watched program's streams without disturbing it."""

import os
import random
import sys
from contextlib import suppress
from typing import TextIO

from gradwatch.model.report import ReportData
from gradwatch.report.wording import printable


def render(report: ReportData, stream: TextIO, *, tensors: bool = False, parameters: bool = False) -> str:
    """The console report, fit for `stream`. This is the one place that imports rich."""
    if "rich.style" not in sys.modules:
        # Importing rich draws from the global generator, which the program may have seeded.
        state = random.getstate()
        import rich.style  # noqa: F401

        random.setstate(state)
    from gradwatch.report import console

    return console.render(report, stream, tensors=tensors, parameters=parameters)


def encodable(text: str, stream: TextIO) -> str:
    """`text`, with an escape for each character that `stream` cannot take."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def tell(sentence: str) -> None:
    """Say one line in gradwatch's name."""
    say(f"gradwatch: {printable(sentence)}\n")


def say(text: str) -> None:
    """Write to stderr in one piece. If it is closed, full or gone, the text is lost and nothing else happens."""
    is_original = sys.stderr is sys.__stderr__
    stream: TextIO | None = sys.stderr
    if stream is None:
        return
    with suppress(Exception):  # the program may have put any object there
        stream.flush()
    with suppress(Exception):
        if is_original and not stream.isatty():
            # Past the buffer: bytes stuck in it would turn the exit status into 120.
            data = text.encode(stream.encoding, "backslashreplace")
            while data:
                data = data[os.write(stream.fileno(), data) :]
        else:
            stream.write(text)
            stream.flush()
