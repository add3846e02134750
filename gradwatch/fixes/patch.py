"""This module combines the edits of a report's findings into one patch, for `gradwatch fix` and `show --diff`.

It gives the files' new contents and a unified diff, and writes nothing itself.
"""

import difflib
import io
import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from gradwatch.fixes.files import File, split_lines
from gradwatch.model.report import Edit, Finding


class Patch:
    """Each finding's edits are taken together or not at all. Where two findings clash, the earlier one wins."""

    def __init__(self, findings: Iterable[Finding], under: str | None = None) -> None:
        """If `under` gives the current folder, files outside it are left alone."""
        self.repaired: list[Finding] = []
        """This holds the findings whose edits were taken. A finding without edits is neither here nor in `skipped`."""
        self.skipped: list[tuple[Finding, str]] = []
        """This holds the findings whose edits were left out, each with the reason."""
        self.old: dict[str, File] = {}
        """This holds the files as they were read, by real path."""
        self.new: dict[str, bytes] = {}
        """This holds the patched content of each file that changes, by real path."""
        self._under = under and os.path.join(os.path.realpath(under), "")
        self._edits: dict[str, set[Edit]] = {}
        for finding in (finding for finding in findings if finding.edits):
            if reason := self._add(finding.edits):
                self.skipped.append((finding, reason))
            else:
                self.repaired.append(finding)

    def diff(self) -> bytes:
        """Return the diff in each file's own encoding, with paths relative to the current folder."""
        return b"".join(line for path in sorted(self.new) for line in _diff(path, self.old[path].data, self.new[path]))

    def _add(self, edits: tuple[Edit, ...]) -> str | None:
        """Take one finding's edits and return `None`, or else return the reason why they cannot be taken."""
        edits_by_path: dict[str, set[Edit]] = {}
        for edit in edits:
            if "\0" in edit.file:
                return "its file has no valid name"
            path = os.path.realpath(edit.file)
            if self._under and not path.startswith(self._under):
                return f"{path} is outside the current folder"
            if not (file := self.old.get(path) or File.read(path)):
                return f"{path} is gone, or is not one of the program's own files"
            current_lines = split_lines(file.text)[edit.line - 1 :][: len(edit.removed)]
            if file.sha256 != edit.sha256 or edit.line < 1 or tuple(current_lines) != edit.removed:
                return f"{path} has changed since the run"
            self.old[path] = file
            edits_by_path.setdefault(path, set(self._edits.get(path, ()))).add(edit)
        # `script.py` has checked that each finding's edits compile alone, so a failure here is a clash.
        new = {}
        for path, file_edits in edits_by_path.items():
            if (data := _applied(self.old[path], file_edits)) is None:
                return "it does not fit with the patch of another finding; apply that one, and run again"
            new[path] = data
        self._edits.update(edits_by_path)
        self.new.update(new)
        return None


def _applied(file: File, edits: set[Edit]) -> bytes | None:
    """Return the file with these edits made, or `None` if they overlap or the result would not compile."""
    ordered = sorted(edits, key=lambda edit: edit.line)
    for earlier, following in pairwise(ordered):
        lines_taken = max(len(earlier.removed), 1)  # two insertions at one line clash too
        if earlier.line + lines_taken > following.line:
            return None
    lines = split_lines(file.text)
    for edit in reversed(ordered):
        lines[edit.line - 1 : edit.line - 1 + len(edit.removed)] = edit.added
    return file.rewritten("".join(lines))


def _diff(path: str, old: bytes, new: bytes) -> Iterator[bytes]:
    # No `diff --git` line: with one, git would read the paths from the top of the repository, not from here.
    name = os.fsencode(os.path.relpath(path).replace(os.sep, "/"))
    sides = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, *sides, _header(b"a/" + name), _header(b"b/" + name)):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _header(name: bytes) -> bytes:
    """Return a path as git spells it in a diff: quoted if it has odd bytes, and followed by a tab if it has a space."""
    escaped = re.sub(rb'["\\\x00-\x1f]', lambda match: b"\\%03o" % match[0][0], name)
    if escaped != name:
        return b'"%s"' % escaped
    return name + b"\t" if b" " in name else name
