"""This module finds the statements that a fix refers to, and picks the function that handles its type.

A *fix* is a rule's description of a repair, such as "add a `zero_grad()` before this line". It refers to *sites*, which
are lines of the user's program as gradwatch saw them run. `fixes.suggest` calls `repair`, and gets the changes to the
text. To *give up* is to raise `NoSafePatch`, and the finding then gets no patch.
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
        self.short_tensor_names = set(map(last_part, tensors))
        """These are the names without their owners and indices, such as `weight` for `model.layers[0].weight`."""
        self._script = functools.cache(Script)

    def at(self, site: Site | None) -> tuple[Script, ast.stmt]:
        """Return the file and the statement at a site.

        Give up if the site is unknown, or if its file is not the user's own or has changed since it ran.
        """
        site = expect(site, Site)
        script = self._script(site.file)
        return script, expect(script.tree.statement(site.line), ast.stmt)

    def within(self, script: Script, site: Site | None) -> ast.stmt:
        """Return the statement at a site, and give up unless it is in this file."""
        require(is_site_in(script, site))
        _, statement = self.at(site)
        return statement


@functools.singledispatch
def repair(fix: Fix, sources: Sources) -> list[Change]:
    """Return the changes that make a fix, or raise `NoSafePatch`. Each type of fix registers its own function here."""
    raise TypeError(f"no function makes the changes for {fix!r}")


def is_site_in(script: Script, site: Site | None) -> bool:
    """Is the site a known line of this file?"""
    return site is not None and site.file == script.path and site.line > 0


def last_part(name: str) -> str:
    """Return the part of a name that is alike in every scope: `opt` for `agent.opt`, `state` for `self.state[0]`."""
    return re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
