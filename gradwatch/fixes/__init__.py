"""Patches: the mechanical repair of a finding, worked out from its story and the program's syntax tree."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from gradwatch.fixes import clears, clips, cuts, graphs, leaves, parameters, steps
from gradwatch.fixes.script import Change, Unsure
from gradwatch.fixes.story import Story
from gradwatch.report.model import Edit, Finding

_REPAIRS: dict[str, Callable[[Story], list[Change]]] = {
    "stale-grad": clears.stale,
    "piled-up-grad": clears.piled_up,
    "leaked-grad": clears.leaked,
    "ghost-update": clears.ghost,
    "discarded-grad": steps.discarded,
    "reused-grad": steps.reused,
    "missing-step": steps.missing,
    "rebound-leaf": leaves.rebound,
    "non-leaf-param": leaves.non_leaf,
    "false-freeze": leaves.false_flag,
    "orphaned-param": parameters.orphaned,
    "unoptimized-param": parameters.unoptimized,
    "missing-grad": cuts.missing,
    "constant-term": cuts.constant,
    "scaled-grad": clips.scaled,
    "misplaced-clip": clips.misplaced,
    "freed-graph": graphs.freed,
    "modified-in-place": graphs.modified,
    "retained-graph": graphs.retained,
}


def suggest(finding: Finding, hints: Mapping[str, str]) -> tuple[Edit, ...]:
    """The edits that repair the finding, or none where no safe repair is known."""
    if finding.severity == "note" or finding.rule not in _REPAIRS:
        return ()
    try:
        changes = _REPAIRS[finding.rule](Story(finding, hints))
        scripts = dict.fromkeys(change.script for change in changes)
        return tuple(edit for script in scripts for edit in script.edits([c for c in changes if c.script is script]))
    except Unsure:
        return ()
    except Exception:  # our own failure costs the patch, and never the finding
        if os.environ.get("GRADWATCH_TESTING"):
            raise
        return ()
