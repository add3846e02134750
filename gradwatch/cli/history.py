"""This module gives `compare --bisect` the versions between a commit and the working tree, and the hunks between two.

A *version* is a commit's hash, or `None` for the working tree. A file's `Content` is its bytes, a link's target, or
`None` if it does not exist, and `Files` maps absolute paths to contents. Nothing is written to the repository.
"""

from __future__ import annotations

import io
import os
import re
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from gradwatch.cli import revision
from gradwatch.cli.revision import Content, Files, git
from gradwatch.dry.scratch import Link
from gradwatch.model.errors import UsageError
from gradwatch.records.result import Change

_HEADER = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


@dataclass(frozen=True)
class Hunk:
    """A hunk is one run of changed lines in a file, which replaces the lines `old` by the lines `new`."""

    path: str
    old: range | None = None
    new: range | None = None
    """Both ranges count from 0.

    They are `None` for a file that changes as a whole: added, removed, binary or a link.
    """


class History:
    """This lists the versions from the commit `old` to the working tree, and gives the content of their files.

    The file `script` stays visible in versions that do not have it. `folder` holds the temporary files that git is
    given to compare and merge.
    """

    def __init__(self, old: revision.Revision, script: str | None, folder: str) -> None:
        self.top = old.top
        """This is the root folder of the repository."""
        self._script = script
        self._folder = folder
        self._files: dict[str | None, Files] = {None: {}, old.commit: old.changed}
        head = git(self.top, "rev-parse", "HEAD").decode().strip()
        span = f"{old.commit}..{head}"
        descendants = set(self._commits("--ancestry-path", span))
        commits = [commit for commit in self._commits("--first-parent", "--reverse", span) if commit in descendants]
        self.is_ancestor = bool(commits) or head == old.commit
        """This tells whether `old` is HEAD or one of its ancestors. If not, HEAD directly follows it in `versions`."""
        self.versions: list[str | None] = [old.commit, *(commits if self.is_ancestor else [head])]
        """The oldest version comes first, and a merge stands for all that it brought in. The working tree is listed
        only if it differs from HEAD."""
        if self.files(head):
            self.versions.append(None)

    def _commits(self, *arguments: str) -> list[str]:
        return git(self.top, "rev-list", *arguments, "--").decode().split()

    def files(self, version: str | None) -> Files:
        """Return the files in which a version differs from the working tree."""
        if version is not None and version not in self._files:
            self._files[version] = revision.read(version, self.top, self._script).changed
        return self._files[version]

    def content(self, version: str | None, path: str) -> Content:
        files = self.files(version)
        return files[path] if path in files else _on_disk(path)

    def subject(self, commit: str) -> str:
        return git(self.top, "log", "-1", "--no-show-signature", "--format=%s", commit).decode(errors="replace").strip()

    def hunks(self, path: str, old: Content, new: Content) -> Iterator[Hunk]:
        """Yield the hunks that turn one content of a file into another, with no lines of context."""
        if old == new:
            return
        if not (_is_text(old) and _is_text(new)):
            yield Hunk(path)
            return
        options = "--no-index", "--no-ext-diff", "--no-textconv", "--no-color", "--text", "--inter-hunk-context=0"
        diff = self._git_on((old, new), "-c", "core.autocrlf=false", "diff", *options, "--unified=0").stdout
        if not (headers := _HEADER.findall(diff)):
            yield Hunk(path)
        for old_start, old_count, new_start, new_count in headers:
            yield Hunk(path, _span(old_start, old_count), _span(new_start, new_count))

    def merge(self, ours: Content, base: Content, theirs: Content) -> tuple[bool, Content]:
        """Apply to `ours` what leads from `base` to `theirs`. The flag is false after a conflict."""
        if ours in (base, theirs):
            return True, theirs
        if not all(map(_is_text, (ours, base, theirs))):
            return False, None
        merged = self._git_on((ours, base, theirs), "merge-file", "--stdout")
        return merged.returncode == 0, merged.stdout

    def _git_on(self, contents: Sequence[Content], *arguments: str) -> subprocess.CompletedProcess[bytes]:
        """Write the contents to temporary files, and run a git command with those files as its last arguments."""
        names = [f"side{index}" for index in range(len(contents))]
        for name, content in zip(names, contents):
            Path(self._folder, name).write_bytes(b"".join(_lines(content)))
        env = {key: value for key, value in os.environ.items() if key != "GIT_DIFF_OPTS"}  # it overrides `--unified`
        command = ["git", *arguments, *names]
        return subprocess.run(command, cwd=self._folder, env=env, capture_output=True, stdin=subprocess.DEVNULL)


class Patch:
    """A patch is the hunks that lead from one version to a later one. Any of them can be applied without the others."""

    def __init__(self, history: History, old: str | None, new: str | None) -> None:
        self._history = history
        self._old = old
        self._new = new
        paths = sorted({*history.files(old), *history.files(new)})
        self._contents = {path: (history.content(old, path), history.content(new, path)) for path in paths}
        """This has the old and the new content of each file in which either version differs from the working tree."""
        self.hunks = [hunk for path, both in self._contents.items() for hunk in history.hunks(path, *both)]

    def applied(self, hunks: Collection[Hunk]) -> Files:
        """Return the old version with these hunks, as the files in which that differs from the working tree."""
        files = {path: self._content_with(path, hunks) for path in self._contents}
        return {path: content for path, content in files.items() if content != _on_disk(path)}

    def reverted(self, hunks: Collection[Hunk]) -> Files | None:
        """Return the working tree without these hunks, or `None` where later edits have touched their lines."""
        others = set(self.hunks).difference(hunks)
        files = {}
        for path in {hunk.path for hunk in hunks}:
            _, new = self._contents[path]
            is_clean, files[path] = self._history.merge(_on_disk(path), new, self._content_with(path, others))
            if not is_clean:
                return None
        return files

    def _content_with(self, path: str, hunks: Collection[Hunk]) -> Content:
        """Return a file's old content with those of `hunks` applied that belong to it."""
        old, new = self._contents[path]
        if not (chosen := [hunk for hunk in self.hunks if hunk.path == path and hunk in hunks]):
            return old
        lines = _lines(old)
        new_lines = _lines(new)
        for hunk in reversed(chosen):
            if hunk.old is None or hunk.new is None:
                return new
            lines[hunk.old.start : hunk.old.stop] = new_lines[hunk.new.start : hunk.new.stop]
        return b"".join(lines)

    def describe(self, hunk: Hunk) -> Change:
        """Return a hunk as the result shows it, with its commit, its file and line, and its text as a diff."""
        name = PurePath(hunk.path).relative_to(self._history.top).as_posix()
        diff = []
        for sign, content, span in zip("-+", self._contents[hunk.path], (hunk.old, hunk.new)):
            if isinstance(content, Link):
                diff.append(f"{sign}(a link to {content})")
            elif _is_text(content):
                lines = _lines(content) if span is None else _lines(content)[span.start : span.stop]
                diff += [sign + line.decode(errors="replace").rstrip("\r\n") for line in lines]
            elif content is not None:
                diff.append(f"{sign}(a binary file of {len(content):,} bytes)")
        commit = self._commit_that_wrote(name, hunk)
        line = hunk.new.start + 1 if hunk.new is not None else 1
        return Change(commit, name, line, "\n".join(diff), self._history.subject(commit) if commit else "")

    def _commit_that_wrote(self, name: str, hunk: Hunk) -> str | None:
        """Ask `git blame` which commit wrote the hunk, and fall back on the newer version if there is no single one.

        Several commits lie between the two versions after a merge, or when the bisection has skipped some.
        """
        if self._new is None or not hunk.new:
            return self._new
        lines = f"-L{hunk.new.start + 1},{hunk.new.stop}"
        try:
            blame = git(self._history.top, "blame", "-l", "-s", lines, f"{self._old}..{self._new}", "--", name)
        except UsageError:  # a filter in `.gitattributes` has given the file other lines than git stores
            return self._new
        commits = {line.split()[0].decode() for line in blame.split(b"\n") if line[:1].isalnum()}  # not `^older`
        return commits.pop() if len(commits) == 1 else self._new


def _on_disk(path: str) -> Content:
    if os.path.islink(path):
        return Link(os.readlink(path))
    return Path(path).read_bytes() if os.path.isfile(path) else None


def _is_text(content: Content) -> bool:
    return isinstance(content, bytes) and b"\0" not in content


def _lines(content: Content) -> list[bytes]:
    """Split as git does, at line feeds alone."""
    return io.BytesIO(content).readlines() if isinstance(content, bytes) else []


def _span(start: bytes, count: bytes) -> range:
    """Turn a hunk header's start and count into a range from 0.

    Git counts from 1. For a count of zero, its start is the line before the gap.
    """
    length = int(count or 1)
    first = int(start) - 1 if length else int(start)
    return range(first, first + length)
