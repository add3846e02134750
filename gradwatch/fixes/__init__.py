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
    """Give the edits that make the fix for the named tensors, or none where no safe repair is known."""
    try:
        changes = repair(fix, Sources(tensors))
        scripts = dict.fromkeys(change.script for change in changes)
        return tuple(
            edit
            for script in scripts
            for edit in script.edits([change for change in changes if change.script is script])
        )
    except own_failure() as error:  # our own failure costs the patch, and never the finding
        if not isinstance(error, NoSafePatch) and os.environ.get("GRADWATCH_TESTING"):
            raise
        return ()
