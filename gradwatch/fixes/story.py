"""A finding's events, as statements of the program."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

from gradwatch.fixes.script import Script, expect, need
from gradwatch.report.model import Event, Finding


class Story:
    def __init__(self, finding: Finding, hints: Mapping[str, str]) -> None:
        self.finding = finding
        self.hints = hints
        self._scripts: dict[str, Script] = {}

    def hint(self, key: str) -> str:
        """One that the patch cannot do without."""
        need(self.hints.get(key))
        return self.hints[key]

    def events(self, kind: str) -> list[Event]:
        return [event for event in self.finding.events if event.kind == kind]

    def at(self, kind: str, index: int = -1) -> tuple[Script, ast.stmt]:
        """The file and the statement of an event, by default the last of its kind."""
        need(self.events(kind))
        location = self.events(kind)[index].location
        if location.file not in self._scripts:
            self._scripts[location.file] = Script(location.file)
        script = self._scripts[location.file]
        return script, expect(script.tree.statement(location.line), ast.stmt)

    def within(self, script: Script, kind: str, index: int = -1) -> ast.stmt:
        """The statement of an event that has to be in the same file as another."""
        other, statement = self.at(kind, index)
        need(other is script)
        return statement

    def has(self, kind: str, script: Script) -> bool:
        """Is the last event of this kind in that file?"""
        return any(event.location.file == script.path for event in self.events(kind)[-1:])

    @property
    def tensor_endings(self) -> set[str]:
        return set(map(ending, self.finding.tensors))


def ending(name: str) -> str:
    """`opt` for `agent.opt`, and `state` for `self.state[0]`: the part of a name that is the same in every frame."""
    return re.sub(r"\[.*?\]", "", name).rpartition(".")[2]
