"""This module lets the other modules of `fixes/` describe changes to the text of one of the user's source files.

A `Script` turns a request such as "insert this before that statement" into a `Change`, which keeps the file's comments,
indentation and line endings. `Script.edits` then turns the changes into the `Edit`s that a finding stores. To *give up*
is to raise `NoSafePatch`, as `require`, `only` and `expect` do, and the finding then gets no patch.
"""

from __future__ import annotations

import ast
import difflib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from gradwatch.blame import source
from gradwatch.fixes.files import File, split_lines
from gradwatch.model.report import Edit

_T = TypeVar("_T")
Positioned = ast.stmt | ast.expr | ast.keyword
_BLOCKS = (ast.For, ast.While, ast.If, ast.With, ast.Try, ast.FunctionDef, ast.ClassDef)
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.ListComp)


class NoSafePatch(Exception):
    """The code does not have a form for which a safe edit is known, so the finding gets no patch."""


def require(condition: object) -> None:
    """Give up on the patch unless the condition holds."""
    if not condition:
        raise NoSafePatch


def only(candidates: Iterable[_T]) -> _T:
    """Return the one candidate, or give up on the patch if there are none or several."""
    items = list(candidates)
    require(len(items) == 1)
    return items[0]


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
        self._lines = split_lines(self._file.text)
        lines_that_ran = [line.rstrip("\n") for line in source.lines(path)]
        require(lines_that_ran and not source.is_newer(path))
        require([line.rstrip("\r\n") for line in self._lines] == lines_that_ran)
        self._starts = [0, *accumulate(map(len, self._lines))]
        """Item `n - 1` is the offset at which line `n` starts in the text, so item `n` is where it ends."""
        self._newline = self._lines[0][len(lines_that_ran[0]) :] or "\n"
        self.tree = source.tree(path)

    def text(self, node: Positioned) -> str:
        start, end = self.span(node)
        return self._file.text[start:end]

    def operand(self, node: ast.expr) -> str:
        """Return the node's text, in brackets unless a method or an operator can follow it as it is."""
        text = self.text(node)
        return text if isinstance(node, _ATOMS) and "\n" not in text else f"({text})"

    def span(self, node: Positioned) -> tuple[int, int]:
        """Return the offsets in the file's text at which a node starts and ends."""
        return self.start(node), self.end(node)

    def start(self, node: Positioned) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Positioned) -> int:
        return self._offset(last_line(node), node.end_col_offset or 0)

    def text_between(self, start: int, end: int) -> str:
        return self._file.text[start:end]

    def replace(self, node: Positioned, text: str) -> Change:
        """Put `text` in place of a node. Give up if that would drop a comment from inside it."""
        require(self.text(node).count("#") <= text.count("#"))
        return Change(self, *self.span(node), text)

    def append(self, node: Positioned, text: str) -> Change:
        """Add `text` right behind a node."""
        end = self.end(node)
        return Change(self, end, end, text)

    def rename(self, node: ast.Attribute, name: str) -> Change:
        """Change the name after the last dot of an attribute."""
        end = self.end(node)
        return Change(self, end - len(node.attr), end, name)

    def add_argument(self, call: ast.Call, text: str) -> Change:
        """Add an argument at the end of a call."""
        arguments: list[Positioned] = [*call.args, *call.keywords]
        if not arguments:
            end = self.end(call) - 1
            return Change(self, end, end, text)
        last = max(arguments, key=self.span)
        require(self.text_between(self.end(last), self.end(call)).count(")") == 1)  # or it is in parentheses
        return self.append(last, f", {text}")

    def without_keyword(self, call: ast.Call, name: str) -> str:
        """Return the call's text, less one keyword argument that follows another argument."""
        arguments: list[Positioned] = [*call.args, *call.keywords]
        start, end = self.span(only(keyword for keyword in call.keywords if keyword.arg == name))
        require(any(self.span(argument) < (start, end) for argument in arguments))
        head = self.text_between(self.start(call), start)
        return head[: head.rindex(",")] + self.text_between(end, self.end(call))

    def before(self, anchor: ast.stmt, *lines: str) -> Change:
        """Insert lines above the statement, and above the comment that introduces it."""
        indent = self._indent(anchor)
        first = anchor.lineno
        # The search for comments stops at the statement above, in which a line of a string could look like one.
        ends = (last_line(node) for node in self.tree.statements if last_line(node) < first)
        previous_end = max(ends, default=first - 1)
        while first - 1 > previous_end and self._lines[first - 2].startswith(f"{indent}#"):
            first -= 1
        start = self._starts[first - 1]
        return Change(self, start, start, "".join(_indented(line, indent) + self._newline for line in lines))

    def after(self, anchor: ast.stmt, *lines: str) -> Change:
        """Insert lines below the statement, with its indentation.

        The change starts just before the ending of the statement's last line.
        """
        indent = self._indent(anchor)
        last = last_line(anchor)
        end = self._starts[last - 1] + len(self._lines[last - 1].rstrip("\r\n"))
        return Change(self, end, end, "".join(self._newline + _indented(line, indent) for line in lines))

    def lines_of(self, first: ast.stmt, last: ast.stmt | None = None) -> list[str]:
        """Return the lines from one statement to another, comments included, without the first one's indentation.

        Give up if they hold a string of several lines, whose value would change with the indentation.
        """
        last = last or first
        indent = self._indent(first)
        self._require_own_lines(last)
        lines = range(first.lineno, last_line(last) + 1)
        strings = (node for node in self.tree.parents if isinstance(node, ast.Constant | ast.JoinedStr))
        require(not any(node.lineno in lines and node.lineno != node.end_lineno for node in strings))
        return [self._lines[line - 1].rstrip("\r\n").removeprefix(indent) for line in lines]

    def lines_with(self, node: ast.stmt, text: str) -> list[str]:
        """Return the statement's lines, with `text` in its place and its comment still behind it."""
        indent = self._indent(node)
        replacement = self.replace(node, text)
        comment = self.text_between(replacement.end, self.after(node).start)
        lines = split_lines(text + comment)
        return [line.rstrip("\r\n").removeprefix(indent) for line in lines]

    def replace_lines(self, first: ast.stmt, last: ast.stmt, lines: Sequence[str]) -> Change:
        """Put other lines in place of those from one statement to another."""
        indent = self._indent(first)
        end = self.after(last).start
        text = self._newline.join(_indented(line, indent) for line in lines)
        return Change(self, self._starts[first.lineno - 1], end, text)

    def take_out(self, node: ast.stmt) -> Change:
        """Delete the statement's lines, with the comment at their end, so that they can be inserted elsewhere."""
        self._require_own_lines(node)
        return Change(self, self._starts[node.lineno - 1], self._starts[last_line(node)], "")

    def remove(self, node: ast.stmt) -> Change:
        """Delete the statement for good, but keep the comment at its end. Give up if it has a `#` inside."""
        require("#" not in self.text(node))
        comment = self._rest(node)
        return self.replace_lines(node, node, [comment]) if comment else self.take_out(node)

    def nested(self, header: str, lines: Iterable[str]) -> list[str]:
        """Return `lines` under `header`, indented as this file indents."""
        bodies = (node.body[0] for node in self.tree.module.body if isinstance(node, _BLOCKS))
        margins = (self._lines[node.lineno - 1][: node.col_offset] for node in bodies)
        unit = next((margin for margin in margins if margin.isspace()), "    ")
        return [header, *(_indented(line, unit) for line in lines)]

    def edits(self, changes: Sequence[Change]) -> list[Edit]:
        """Apply the changes to a copy of the text, and return them as the report's edits of whole lines.

        Give up if they overlap, or if the result does not compile.
        """
        text = self._file.text
        next_start = len(text)
        # Going from the end of the file to its start keeps the offsets of the remaining changes valid.
        for change in reversed(sorted(changes, key=lambda change: (change.start, change.end))):
            require(change.end <= next_start)
            text = text[: change.start] + change.text + text[change.end :]
            next_start = change.start
        require(self._file.rewritten(text))
        new_lines = split_lines(text)
        without_endings = tuple(line.rstrip("\r\n") for line in self._lines)
        edits = []
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, self._lines, new_lines).get_opcodes():
            if tag != "equal":
                edit = Edit(
                    self.path,
                    self._file.sha256,
                    line=start + 1,
                    removed=tuple(self._lines[start:end]),
                    added=tuple(new_lines[new_start:new_end]),
                    above=without_endings[:start][-1:],
                    below=without_endings[end:][:1],
                )
                edits.append(edit)
        return edits

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())  # columns count bytes

    def _rest(self, node: ast.stmt) -> str:
        """Return what follows a statement on its last line, such as a comment."""
        return self.text_between(self.end(node), self._starts[last_line(node)]).strip()

    def _indent(self, node: ast.stmt) -> str:
        """Return a statement's indentation. Give up if it shares a line with other code."""
        self._require_own_lines(node)
        return self.text_between(self._starts[node.lineno - 1], self.start(node))

    def _require_own_lines(self, node: ast.stmt) -> None:
        """Give up if the statement shares a line with other code, as in `if x: y()` or `a(); b()`."""
        require(not self.text_between(self._starts[node.lineno - 1], self.start(node)).strip())
        rest = self._rest(node)
        require(not rest or rest.startswith("#"))


def last_line(node: Positioned) -> int:
    return node.end_lineno or node.lineno


def _indented(line: str, indent: str) -> str:
    return indent + line if line else line
