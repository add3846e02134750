"""What a commit has that the working tree does not, read from git without touching the checkout."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass

from gradwatch.model.errors import UsageError

_FILE_MODES = (b"100644", b"100755")
_ABSENT = b"000000"


@dataclass(frozen=True)
class Revision:
    sources: dict[str, bytes | None]
    """Its Python files that differ, by real path. `None` for one that was added since."""
    others: list[str]
    """Changed files of other kinds, from the top of the repository."""


def read(revision: str, folder: str) -> Revision:
    """Of the repository that holds `folder`. Raises `UsageError` with git's own complaint."""
    top = os.path.realpath(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    try:
        commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip().decode()
    except UsageError:
        raise UsageError(f"--rev {revision} names no commit of the repository in {top}") from None
    # `git diff` may rewrite the index. This leaves it alone, but also lists files that were only touched.
    fields = _git(top, "diff-index", "--raw", "-z", "--no-renames", "--no-abbrev", commit, "--").split(b"\0")
    sources: dict[str, bytes | None] = {}
    others = []
    for about, name in zip(fields[::2], map(os.fsdecode, fields[1::2])):
        (old_mode, new_mode, blob, *_), path = about[1:].split(), os.path.join(top, name)
        if name.endswith(".py") and old_mode in _FILE_MODES and new_mode in (*_FILE_MODES, _ABSENT):
            sources[path] = _git(top, "cat-file", "blob", blob.decode())
        elif name.endswith(".py") and old_mode == _ABSENT and new_mode in _FILE_MODES:
            sources[path] = None
        elif not (old_mode in _FILE_MODES and os.path.isfile(path)) or _git(top, "hash-object", path).strip() != blob:
            others.append(name)
    return Revision(sources, others)


def _git(folder: str, *words: str) -> bytes:
    try:
        result = subprocess.run(["git", "-C", folder, *words], capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise UsageError("--rev needs git, which is not installed") from None
    if result.returncode:
        complaint = os.fsdecode(result.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise UsageError(f"--rev cannot read a commit in {folder}: {complaint}")
    return result.stdout
