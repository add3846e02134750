"""This module reads from git the files in which a commit differs from the working tree, without touching the checkout.

`compare --rev` gives those files to a *dry run*, in which Python's file functions return them in place of the real
ones, so that the script runs as it did at that commit.
`Revision.missed_files` names those that such a run may not have got, such as submodules and compiled code.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from gradwatch.dry.real import is_within
from gradwatch.dry.scratch import Link
from gradwatch.model.errors import UsageError

Content = bytes | Link | None
"""A file's content is its bytes, the target of a link, or `None` if there is no such file."""
Files = dict[str, Content]
"""These are contents by real path, to be used in place of the working tree's."""

_LINK = "120000"
_SUBMODULE = "160000"
"""These are git's file modes."""
_NAMES_AT_ONCE = 100
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".pxd", ".rs", ".so", ".pyd", ".dll", ".dylib")
_READ_NATIVELY = (".db", ".sqlite", ".sqlite3", ".h5", ".hdf5", ".parquet", ".arrow", ".feather", ".mdb", ".onnx")


@dataclass(frozen=True)
class Revision:
    """One commit is described by how it differs from the working tree."""

    top: str
    """This is the real path of the repository."""
    commit: str
    changed: Files
    """These are the commit's versions of the tracked files that differ. A file that was added since has `None`."""
    submodules: list[str]
    """These are the paths of the submodules that differ."""
    tracked: frozenset[str]
    """These are the paths of all the commit's files, and of their folders."""

    @cached_property
    def files(self) -> Files:
        """Return `changed` as a dry run takes it, in which a folder that was added since is hidden as a whole."""
        return with_added_folders(self.changed, self.top)

    def missed_files(self, imported: Iterable[Sequence[str]], named: Iterable[str]) -> dict[str, list[str]]:
        """Return the changed files for which a run may have got the working tree's version, grouped by the reason.

        `imported` holds each top-level name that the run imported, with its folder. `named` are the paths that it gave
        to programs outside Python.
        """
        reasons = {
            "a submodule is read from the working tree": self.submodules,
            "native code is built from the working tree": [path for path in self.files if path.endswith(_COMPILED)],
            "native code reads the working tree's files": sorted(
                {*named, *(path for path in self.files if path.endswith(_READ_NATIVELY))}
            ),
        }
        for name, folder in imported:
            if copied := self._copied_to(name, os.path.realpath(folder)):
                reasons[f"`{name}` is imported from a copy in {folder}"] = copied
        return {reason: paths for reason, paths in reasons.items() if paths}

    def _copied_to(self, name: str, folder: str) -> list[str]:
        """Return the changed files of the package or module `name`, if `folder` holds only a copy of it.

        That is so after a `pip install .`, and the run then imports the copy in place of the commit's files.
        """
        imported_paths = [os.path.realpath(os.path.join(folder, name + end)) for end in ("", ".py")]
        if not self.tracked.isdisjoint(imported_paths):  # it came from the checkout itself
            return []
        copied = []
        for path in self.files:
            for source in (Path(path), *Path(path).parents):
                is_named = source.name in (name, f"{name}.py") and is_within(str(source), self.top)
                if is_named and not source.with_name("__init__.py").exists():  # else it is only a subpackage
                    is_package = source.suffix == ".py" or (source / "__init__.py").exists()
                    copy = Path(folder, Path(path).relative_to(source.parent))
                    if copy.exists() or (is_package and Path(folder, source.name).exists()):
                        copied.append(path)
                        break
        return copied


def read(revision: str, folder: str, script: str | None = None) -> Revision:
    """Read a commit of the repository that holds `folder`, or raise `UsageError`.

    If the commit does not have the file `script`, that is not listed as added, so a dry run can still run it.
    """
    top = os.path.realpath(os.fsdecode(git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    try:
        commit = git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip().decode()
    except UsageError:
        raise UsageError(f"--rev {revision} names no commit of the repository in {top}") from None
    tree = {}  # the mode and the hash of each of the commit's files, by name
    for line in _git_list(top, "ls-tree", "-r", "-z", commit):
        about, _, name = line.partition("\t")
        mode, _, blob = about.split()
        tree[name] = mode, blob
    names = _names_that_may_differ(top, commit)
    hashes = _hashes(top, [name for name in names if name in tree])
    files: Files = {}
    submodules = []
    for name in names:
        path = path_in(PurePath(top), name)
        mode, blob = tree.get(name, ("", ""))
        if mode == _SUBMODULE or os.path.lexists(os.path.join(path, ".git")):
            submodules.append(path)
        elif not mode:  # it was added since
            if path != script:
                files[path] = None
        elif mode == _LINK:
            target = os.fsdecode(git(top, "cat-file", "blob", blob))
            if not os.path.islink(path) or os.readlink(path) != target:
                files[path] = Link(target)
        elif hashes.get(name) != blob:  # As a checkout would write it: with its line endings, and through LFS.
            files[path] = git(top, "cat-file", "--filters", f"--path={name}", blob)
    paths = {path_in(PurePath(top), name) for name in tree}
    folders = set(map(os.path.dirname, paths))
    tracked = frozenset(paths | folders | {str(parent) for inner in folders for parent in PurePath(inner).parents})
    return Revision(top, commit, files, submodules, tracked)


def path_in(top: PurePath, name: str) -> str:
    """Return the path of a file that git has named, which it does with slashes on every system."""
    return str(top.joinpath(*name.split("/")))


def _names_that_may_differ(top: str, commit: str) -> list[str]:
    """Name the files that may differ. `git diff` would tell for sure, but it may rewrite the index."""
    names = _git_list(
        top, "diff-index", "--name-only", "-z", "--no-renames", "--ignore-submodules=untracked", commit, "--"
    )
    # Git does not look at a file that is marked `assume-unchanged` or `skip-worktree`.
    marked = [line[2:] for line in _git_list(top, "ls-files", "-v", "-z") if line[0] in "hsS"]
    return list(dict.fromkeys(names + [name for name in marked if os.path.isfile(os.path.join(top, name))]))


def _hashes(top: str, names: list[str]) -> dict[str, str]:
    """Return the hash that git would give to each of these files as it is in the working tree, by name."""
    plain = [name for name in names if os.path.isfile(path := os.path.join(top, name)) and not os.path.islink(path)]
    hashes: dict[str, str] = {}
    for start in range(0, len(plain), _NAMES_AT_ONCE):
        some = plain[start : start + _NAMES_AT_ONCE]
        hashes.update(zip(some, git(top, "hash-object", "--", *some).decode().split()))
    return hashes


def with_added_folders(files: Files, top: str) -> Files:
    """Return `files` with `None` for each folder that holds only added files, in place of their own entries.

    A checkout of the commit would remove such a folder, and an empty one could still be imported as a package.
    """
    files = dict(files)
    needed = {str(folder) for path, content in files.items() if content is not None for folder in Path(path).parents}
    needed |= {str(folder) for start in (top, os.getcwd()) for folder in (Path(start), *Path(start).parents)}
    folders = {str(folder) for path in files for folder in Path(path).parents} - needed
    for folder in sorted(folders, reverse=True):  # inner folders first
        inside = [os.path.join(folder, name) for name in os.listdir(folder)] if os.path.isdir(folder) else []
        staying = [path for path in inside if path not in files or files[path] is not None]
        if all(os.path.basename(path) == "__pycache__" for path in staying):
            files.setdefault(folder, None)
    return {
        path: content
        for path, content in files.items()
        if content is not None or files.keys().isdisjoint(map(str, Path(path).parents))
    }


def _git_list(folder: str, *words: str) -> list[str]:
    """Run a git command that has `-z`, and return the entries that it prints."""
    return os.fsdecode(git(folder, *words)).split("\0")[:-1]


def git(folder: str, *words: str) -> bytes:
    """Run git in a folder and return its output, or raise `UsageError` with its complaint."""
    try:
        result = subprocess.run(["git", "-C", folder, *words], capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise UsageError("--rev needs git, which is not installed") from None
    if result.returncode:
        complaint = os.fsdecode(result.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise UsageError(f"--rev cannot read a commit in {folder}: {complaint}")
    return result.stdout
