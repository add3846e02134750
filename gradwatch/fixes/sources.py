"""This module finds the statements that a fix refers to, and picks the function that handles its type.

A *site* is a line of the user's program, as the watch saw it run.
"""

import ast
import functools
import re

from gradwatch.fixes.script import Change, Script, expect, require
from gradwatch.model.fixes import Fix
from gradwatch.model.subjects import Site


class Sources:
    """The source files that one fix touches are opened here, each once. `tensors` are the finding's tensor names."""

    def __init__(self, tensors: tuple[str, ...]) -> None:
        self.tensors = tensors
        self.tensor_endings = set(map(last_part, tensors))
        self._script = functools.cache(Script)

    def at(self, site: Site | None) -> tuple[Script, ast.stmt]:
        """Return the file and the statement at a site, or give up on the patch if the site is unknown."""
        site = expect(site, Site)
        script = self._script(site.file)
        return script, expect(script.tree.statement(site.line), ast.stmt)

    def within(self, script: Script, site: Site | None) -> ast.stmt:
        """Give the statement at a site that has to be in this file."""
        require(is_in(script, site))
        return self.at(site)[1]


@functools.singledispatch
def repair(fix: Fix, sources: Sources) -> list[Change]:
    """Return the changes that make a fix, or raise `NoSafePatch`. Each type of fix registers its own function here."""
    raise TypeError(f"no function makes the changes for {fix!r}")


def is_in(script: Script, site: Site | None) -> bool:
    """Is the site a known line of this file?"""
    return site is not None and site.file == script.path and site.line > 0


def last_part(name: str) -> str:
    """Return the part of a name that is alike in every scope: `opt` for `agent.opt`, `state` for `self.state[0]`."""
    return re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
