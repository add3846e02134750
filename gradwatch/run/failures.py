"""This module puts each failure of our own on the report's list of what went unchecked, and tells the user of it once.

`coordinator.py` calls it when a rule, or the code that observes the program, has raised. Training goes on.
"""

from __future__ import annotations

import os
import sys

from gradwatch.model.errors import UnsupportedTorch
from gradwatch.report.streams import print_message
from gradwatch.run.assembly import Circumstances

_MOST_SENTENCES = 50
_LONGEST_SENTENCE = 500


def note_failure(circumstances: Circumstances, error: Exception, what: str, *, quiet: bool) -> None:
    """Record that `what` goes unchecked because our own code raised `error`. Under test, raise that error instead.

    Once the list is full, a failure only marks the report as failed, and is neither listed nor printed.
    """
    if os.environ.get("GRADWATCH_TESTING"):
        raise error
    circumstances.has_failed = True
    if len(circumstances.unchecked) >= _MOST_SENTENCES:
        return
    version = getattr(sys.modules.get("torch"), "__version__", "")
    culprit = f"gradwatch failed on torch {version}" if version else "gradwatch failed"
    sentence = f"{what} went unchecked, because {culprit}: {type(error).__name__}"
    in_full = f"{sentence}: {error}"[:_LONGEST_SENTENCE]
    # The text of any other exception may quote the program's data, so it goes only to the console.
    stored = in_full if isinstance(error, UnsupportedTorch) else sentence
    if stored not in circumstances.unchecked and not quiet:
        print_message(f"{in_full}; training goes on")
    circumstances.unchecked[stored] = None
