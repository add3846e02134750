"""`gradwatch`, in a process where Python reads some source files from patched copies.

Only the reading is redirected, so `__file__`, `sys.path` and tracebacks keep the user's paths.
`main` takes a JSON object that maps each real path to its copy, and then the command's usual arguments.
"""

import io
import json
import os
import sys
import tokenize
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn
from pathlib import Path
from types import CodeType
from typing import Any

from gradwatch import cli


def install(copies: dict[str, str]) -> None:
    get_code, prepare = SourceFileLoader.get_code, spawn.get_preparation_data

    def redirected(opener: Callable[[Any], Any]) -> Callable[..., Any]:
        return lambda path: opener(copies.get(os.path.realpath(path), path))

    def patched_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if copy := copies.get(os.path.realpath(loader.path)):  # past the bytecode cache, in both directions
            return loader.source_to_code(Path(copy).read_bytes(), loader.path)
        return get_code(loader, fullname)

    def preparation_data(name: str) -> dict[str, Any]:
        return {**prepare(name), "gradwatch": _Inherited(copies)}

    io.open_code = redirected(io.open_code)  # scripts
    tokenize.open = redirected(tokenize.open)  # tracebacks, `inspect` and the report
    SourceFileLoader.get_code = patched_code  # type: ignore[method-assign, assignment]
    spawn.get_preparation_data = preparation_data


class _Inherited:
    """Installs the copies in a spawned child, which unpickles this before it imports any of the program."""

    def __init__(self, copies: dict[str, str]) -> None:
        self._copies = copies

    def __reduce__(self) -> tuple[object, ...]:
        return install, (self._copies,)


def main() -> None:
    install(json.loads(sys.argv[1]))
    sys.exit(cli.main(sys.argv[2:]))
