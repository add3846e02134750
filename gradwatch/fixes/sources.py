"""This module finds the statements at a fix's sites, and the function that makes its changes."""

import ast
import functools
import re

from gradwatch.fixes.script import Change, Script, expect, need
from gradwatch.model.fixes import Fix
from gradwatch.model.subjects import Site


class Sources:
    """This holds the source files that one fix touches, and the names of the finding's tensors."""

    def __init__(self, tensors: tuple[str, ...]) -> None:
        self.tensors = tensors
        self.tensor_endings = set(map(ending, tensors))
        self._script = functools.cache(Script)

    def at(self, site: Site | None) -> tuple[Script, ast.stmt]:
        site = expect(site, Site)
        script = self._script(site.file)
        return script, expect(script.tree.statement(site.line), ast.stmt)

    def within(self, script: Script, site: Site | None) -> ast.stmt:
        """Give the statement at a site that has to be in this file."""
        need(is_in(script, site))
        return self.at(site)[1]


@functools.singledispatch
def repair(fix: Fix, sources: Sources) -> list[Change]:
    """Each type of fix registers its function here. It raises `NoSafePatch` where it knows no safe repair."""
    raise TypeError(f"no function makes the changes for {fix!r}")


def is_in(script: Script, site: Site | None) -> bool:
    return site is not None and site.file == script.path and site.line > 0


def ending(name: str) -> str:
    """Give the part of a name that is the same in every frame: `opt` for `agent.opt`, and `state` for
    `self.state[0]`."""
    return re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
