"""Recognises the files that gradwatch writes, so that a flag never replaces a file of another kind."""

import json
import os
from pathlib import Path

from gradwatch.report.storage import MAX_BYTES

_KEYS = {"report": {"version", "findings", "tensors"}, "comparison": {"version", "same", "runs"}}
_PAGE_MARKS = (b" \xc2\xb7 gradwatch</title>", b'<main class="gradwatch">')


def may_replace(path: str, flag: str, of: str) -> bool:
    """Is the file absent, empty, or what this flag writes? `of` tells a report's JSON from a comparison's."""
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
        return bool(({"version", "accepted"} if flag == "write-baseline" else _KEYS[of]) <= document.keys())
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return False
