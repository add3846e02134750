"""This package turns the fix that a rule asks for into edits of the user's source files.

A rule names a type of fix from `model/fixes.py`, and one function here handles each type. It works on the syntax tree,
and gives up unless the code has a form for which the edit is known to be safe. `run/compose.py` stores the edits in the
findings, and `patch.py` joins those into one patch for `gradwatch fix` and `show --diff`.
"""

import os

from gradwatch.fixes import clears, clips, cuts, graphs, leaves, losses, modes_and_options, parameters, step_calls  # noqa: F401 (they register)
from gradwatch.fixes.script import NoSafePatch
from gradwatch.fixes.sources import Sources, repair
from gradwatch.model.errors import own_failure
from gradwatch.model.fixes import Fix
from gradwatch.model.report import Edit


def suggest(fix: Fix, tensors: tuple[str, ...]) -> tuple[Edit, ...]:
    """Return the edits that make the fix, or an empty tuple if no safe repair is known or working it out fails.

    `tensors` holds the names of the tensors that the finding is about.
    """
    try:
        changes = repair(fix, Sources(tensors))
        edits: list[Edit] = []
        for script in dict.fromkeys(change.script for change in changes):
            edits += script.edits([change for change in changes if change.script is script])
        return tuple(edits)
    except own_failure() as error:  # any `Exception`, unless the program's signal handler raised it
        # A bug in this package loses only the patch, and the finding is still reported. The tests see the error.
        if not isinstance(error, NoSafePatch) and os.environ.get("GRADWATCH_TESTING"):
            raise
        return ()
