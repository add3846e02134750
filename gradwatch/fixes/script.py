"""This module gives the other modules of `fixes/` their means of changing the text of one source file.

A `Script` turns wishes such as "insert this before that statement" into `Change`s, which keep the file's comments,
indentation and line endings. `require`, `only` and `expect` are how a fix gives up.
"""

from __future__ import annotations

import ast
import difflib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from gradwatch.blame import source
from gradwatch.fixes.files import File, split
from gradwatch.model.report import Edit

_T = TypeVar("_T")
Placed = ast.stmt | ast.expr | ast.keyword
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.ListComp)


class NoSafePatch(Exception):
    """The code does not have a form for which a safe edit is known, so the finding gets no patch."""


def require(condition: object) -> None:
    """Give up on the patch unless the condition holds."""
    if not condition:
        raise NoSafePatch


def only(candidates: Iterable[_T]) -> _T:
    """Return the one candidate, or give up on the patch if there are none or several."""
    found = list(candidates)
    require(len(found) == 1)
    return found[0]


def expect(node: object, kind: type[_T]) -> _T:
    """Return the node if it is of this type, or else give up on the patch."""
    if not isinstance(node, kind):
        raise NoSafePatch
    return node


class Change(NamedTuple):
    """A change puts `text` in place of a script's characters from `start` to `end`."""

    script: Script
    start: int
    end: int
    text: str


class Script:
    """One source file is opened here for patching. Its methods describe changes, and never write to it.

    It raises `NoSafePatch` for a file that is not the user's or has been edited since it ran, and for a change that the
    file's layout does not allow.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = expect(File.read(path), File)
        self._lines = split(self._file.text)
        as_read = [line.rstrip("\n") for line in source.lines(path)]
        require(as_read and [line.rstrip("\r\n") for line in self._lines] == as_read and not source.is_newer(path))
        self._starts = [0, *accumulate(map(len, self._lines))]
        self._newline = self._lines[0][len(as_read[0]) :] or "\n"
        self.tree = source.tree(path)

    def text(self, node: Placed) -> str:
        start, end = self.span(node)
        return self._file.text[start:end]

    def operand(self, node: ast.expr) -> str:
        """Give the node's text, in brackets unless a method or an operator can follow it as it is."""
        text = self.text(node)
        return text if isinstance(node, _ATOMS) and "\n" not in text else f"({text})"

    def span(self, node: Placed) -> tuple[int, int]:
        """Return the offsets in the file's text at which a node starts and ends."""
        return self._offset(node.lineno, node.col_offset), self._offset(last_line(node), node.end_col_offset or 0)

    def between(self, start: int, end: int) -> str:
        return self._file.text[start:end]

    def replace(self, node: Placed, text: str) -> Change:
        """Put `text` in place of a node. Give up if that would drop a comment from inside it."""
        require(self.text(node).count("#") <= text.count("#"))
        return Change(self, *self.span(node), text)

    def append(self, node: Placed, text: str) -> Change:
        """Add `text` right behind a node."""
        end = self.span(node)[1]
        return Change(self, end, end, text)

    def rename(self, node: ast.Attribute, name: str) -> Change:
        """Change the name after the last dot of an attribute."""
        end = self.span(node)[1]
        return Change(self, end - len(node.attr), end, name)

    def add_argument(self, call: ast.Call, text: str) -> Change:
        """Add an argument at the end of a call."""
        given: list[Placed] = [*call.args, *call.keywords]
        if not given:
            end = self.span(call)[1] - 1
            return Change(self, end, end, text)
        last = max(given, key=self.span)
        require(self.between(self.span(last)[1], self.span(call)[1]).count(")") == 1)
        return self.append(last, f", {text}")

    def without_keyword(self, call: ast.Call, name: str) -> str:
        """Give the call's text, less one keyword argument that follows another argument."""
        given: list[Placed] = [*call.args, *call.keywords]
        start, end = self.span(only(keyword for keyword in call.keywords if keyword.arg == name))
        require(any(self.span(argument) < (start, end) for argument in given))
        head = self.between(self.span(call)[0], start)
        return head[: head.rindex(",")] + self.between(end, self.span(call)[1])

    def before(self, anchor: ast.stmt, *lines: str) -> Change:
        """Insert lines above the statement, and above the comment that introduces it."""
        indent, first = self._indent(anchor), anchor.lineno
        ends = (last_line(node) for node in self.tree.statements if last_line(node) < first)
        floor = max(ends, default=first - 1)
        while first - 1 > floor and self._lines[first - 2].startswith(f"{indent}#"):
            first -= 1
        start = self._starts[first - 1]
        return Change(self, start, start, "".join(_indented(line, indent) + self._newline for line in lines))

    def after(self, anchor: ast.stmt, *lines: str) -> Change:
        """Insert lines below the statement, with its indentation."""
        indent, last = self._indent(anchor), last_line(anchor)
        end = self._starts[last - 1] + len(self._lines[last - 1].rstrip("\r\n"))
        return Change(self, end, end, "".join(self._newline + _indented(line, indent) for line in lines))

    def lines_of(self, first: ast.stmt, last: ast.stmt | None = None) -> list[str]:
        """Give the lines from one statement to another, comments included, ready for another indentation."""
        indent, last = self._indent(first), last or first
        self._indent(last)
        lines = range(first.lineno, last_line(last) + 1)
        strings = (node for node in self.tree.parents if isinstance(node, ast.Constant | ast.JoinedStr))
        require(not any(node.lineno in lines and node.lineno != node.end_lineno for node in strings))
        return [self._lines[line - 1].rstrip("\r\n").removeprefix(indent) for line in lines]

    def lines_with(self, node: ast.stmt, text: str) -> list[str]:
        """Give the statement's lines, with `text` in its place and its comment still behind it."""
        indent, start = self._indent(node), self.replace(node, text).end
        lines = split(text + self.between(start, self.after(node).start))
        return [line.rstrip("\r\n").removeprefix(indent) for line in lines]

    def replace_lines(self, first: ast.stmt, last: ast.stmt, lines: Sequence[str]) -> Change:
        """Put other lines in place of those from one statement to another."""
        indent, end = self._indent(first), self.after(last).start
        text = self._newline.join(_indented(line, indent) for line in lines)
        return Change(self, self._starts[first.lineno - 1], end, text)

    def take_out(self, node: ast.stmt) -> Change:
        """Take out the statement's lines, for a move. Its comment goes with it."""
        self._indent(node)
        return Change(self, self._starts[node.lineno - 1], self._starts[last_line(node)], "")

    def remove(self, node: ast.stmt) -> Change:
        """Take out the statement for good. Its comment stays."""
        require("#" not in self.text(node))
        comment = self._rest(node)
        return self.replace_lines(node, node, [comment]) if comment else self.take_out(node)

    def nested(self, header: str, lines: Iterable[str]) -> list[str]:
        """Give `lines` under `header`, indented as this file indents."""
        bodies = (node.body[0] for node in self.tree.module.body if isinstance(node, _BLOCKS))
        margins = (self._lines[node.lineno - 1][: node.col_offset] for node in bodies)
        unit = next((margin for margin in margins if margin.isspace()), "    ")
        return [header, *(_indented(line, unit) for line in lines)]

    def edits(self, changes: Sequence[Change]) -> list[Edit]:
        """Apply the changes to a copy of the text, and return them as the report's edits of whole lines.

        Give up if they overlap, or if the result does not compile.
        """
        text, limit = self._file.text, len(self._file.text)
        for change in sorted(changes, key=lambda change: (change.start, change.end))[::-1]:
            require(change.end <= limit)
            text, limit = text[: change.start] + change.text + text[change.end :], change.start
        require(self._file.rewritten(text))
        old, new = self._lines, split(text)
        bare, edits = tuple(line.rstrip("\r\n") for line in old), []
        for tag, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if tag != "equal":
                lines = tuple(old[start:end]), tuple(new[first:last]), bare[:start][-1:], bare[end:][:1]
                edits.append(Edit(self.path, self._file.sha256, start + 1, *lines))
        return edits

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())  # columns count bytes

    def _rest(self, node: ast.stmt) -> str:
        """Return what follows a statement on its last line, such as a comment."""
        return self.between(self.span(node)[1], self._starts[last_line(node)]).strip()

    def _indent(self, node: ast.stmt) -> str:
        """Return a statement's indentation. Give up if it shares a line with other code."""
        indent = self.between(self._starts[node.lineno - 1], self.span(node)[0])
        require(not indent.strip() and self._rest(node)[:1] in ("", "#"))
        return indent


_BLOCKS = (ast.For, ast.While, ast.If, ast.With, ast.Try, ast.FunctionDef, ast.ClassDef)


def last_line(node: Placed) -> int:
    return node.end_lineno or node.lineno


def _indented(line: str, indent: str) -> str:
    return indent + line if line else line
