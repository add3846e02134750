"""This module reduces the program's exception to what may be saved in a report or a record: its type and its line, and
its text only where it is PyTorch's own and a rule explains it.

Any other text may hold a password, and so may the source of its line. `watcher.py` calls it as a watch ends with an
exception, and `metrics.py` when `log` raises.
"""

from __future__ import annotations

import os
import sysconfig
import traceback
from typing import NamedTuple

from gradwatch.model.report import Location
from gradwatch.report.wording import place

_LONGEST_TEXT = 160
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Raised(NamedTuple):
    """An exception is kept as the name of its type, and the file and line at which it was raised."""

    kind: str
    file: str
    line: int
    text: str = ""
    """This is the first line of its message.

    It is kept only if a rule explains the error, which is then PyTorch's own.
    """

    def headline(self, root: str) -> str:
        """Put it into words, as in `KeyError at train.py:12`."""
        where = f" at {place(Location(self.file, self.line), root)}" if self.file else ""
        return self.kind + where + (f": {self.text}" if self.text else "")


def raised(error: BaseException, is_explained: bool = False) -> Raised:
    """Describe an exception, at the innermost line of the user's own code, or else of a library's.

    `is_explained` means that a rule has recognised the error as one of PyTorch's, so that its text may be kept.
    """
    system = (_OURS, sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<eval_with_key>")
    frames = [(frame.f_code.co_filename, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and isinstance(error.filename, str) and os.path.isfile(error.filename):
        frames.append((error.filename, error.lineno or 0))
    not_ours = [(file, line) for file, line in frames if not file.startswith(_OURS)]
    users = [
        (file, line) for file, line in not_ours if not file.startswith(system) and f"-packages{os.sep}" not in file
    ]
    file, line = (users or not_ours or [("", 0)])[-1]
    text = str(error).strip().partition("\n")[0] if is_explained else ""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT - 3]}..."
    return Raised(type(error).__name__, file, line, text)
