"""This module checks the path that an output flag such as `--json` names, before the run begins.

The path must be writable, and a file that is there already must be of the kind that the flag writes. A mistake on the
command line then cannot destroy a script or a checkpoint. `watch(save=…)` gets the same check. A device or a pipe is
accepted as it is.
"""

import json  # msgspec refuses the lone surrogates that a report or baseline may hold, even in fields it skips
import os
import tempfile
from pathlib import Path

from gradwatch.model.errors import UsageError
from gradwatch.report.storage import MAX_BYTES, is_stream

_KEYS = {
    "report": {"version", "findings", "tensors"},
    "comparison": {"version", "same", "runs"},
    "baseline": {"version", "accepted"},
}
"""A JSON file of each kind has at least these keys."""
_PAGE_MARKS = (b" \xc2\xb7 gradwatch</title>", b'<main class="gradwatch">')


def may_replace(path: str, flag: str, of: str) -> bool:
    """Is the file absent, empty, or of the kind that this flag writes?

    `flag` is "json", "html", "sarif" or "write-baseline". `of` says what a JSON file holds: "report" or "comparison".
    """
    if not os.path.isfile(path) or not (size := os.path.getsize(path)):
        return True
    if size > MAX_BYTES:
        return False
    content = Path(path).read_bytes()
    if flag == "html":
        return all(mark in content for mark in _PAGE_MARKS)
    try:
        document = json.loads(content)
        if flag == "sarif":
            return {run["tool"]["driver"]["name"] for run in document["runs"]} == {"gradwatch"}
        expected_keys = _KEYS["baseline" if flag == "write-baseline" else of]
        return bool(expected_keys <= document.keys())
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return False


def checked_path(
    given: str, flag: str, taken: dict[str, str], rank: int | None = None, of: str = "report", option: str = ""
) -> Path:
    """Return the absolute path of the file that a flag writes a report or a comparison to, or raise `UsageError`.

    `given` is the path as the user wrote it. `flag` and `of` are as for `may_replace`. `taken` says what each real path
    is already used for, and gains this one. `option` is what errors call the flag. A `rank` is added to the file's
    name.
    """
    path = Path(given).absolute()
    option = option or f"--{flag}"
    is_folder = path.is_dir() if os.path.exists(path) else given.endswith(os.sep)
    if is_folder:
        raise UsageError(f"cannot write {given or repr(given)}: it is a folder; give {option} a file's name")
    if not is_stream(path):
        path = path if rank is None else path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
        real = os.path.realpath(path)
        if real in taken or path.suffix == ".py":
            raise UsageError(f"{option} would overwrite {given}, which is {taken.get(real, 'a script')}")
        if not may_replace(real, flag, of):
            raise UsageError(f"{option} would overwrite {given}, which is a file of another kind; choose another name")
        taken[real] = f"the file for {option}"
        _check_writable(real, given)
    return path


def _check_writable(path: str, given: str) -> None:
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(path)).close()
        if os.path.lexists(path):
            os.close(os.open(path, os.O_WRONLY))
    except OSError as error:
        raise UsageError(f"cannot write {given}: {error.strerror}") from None
