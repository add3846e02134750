"""`gradwatch`, in a process where Python reads some source files from copies: patched ones, or those of a commit.

Only the reading is redirected, so `__file__`, `sys.path` and tracebacks keep the user's paths.
"""

import io
import json
import linecache
import os
import sys
import tokenize
from collections.abc import Callable, Mapping
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from multiprocessing import spawn
from pathlib import Path
from types import CodeType
from typing import Any

from gradwatch import cli

Copies = dict[str, str | None]
"""By real path, which need not exist. `None` hides a file from imports."""


def command(folder: str, contents: Mapping[str, bytes | None]) -> list[str]:
    """What stands for `gradwatch` on a command line, so that it finds these contents. They are kept in `folder`."""
    copies: Copies = dict.fromkeys(contents)
    for index, (path, content) in enumerate(contents.items()):
        if content is not None:
            copy = copies[path] = os.path.join(folder, f"{index}.py")
            Path(copy).write_bytes(content)
    index_file = Path(folder, "copies.json")
    index_file.write_text(json.dumps(copies), "ascii")
    return [sys.executable, "-c", "from gradwatch.cli.overlay import main; main()", str(index_file)]


def install(copies: Copies) -> None:
    get_code, prepare = SourceFileLoader.get_code, spawn.get_preparation_data

    def redirected(opener: Callable[[Any], Any]) -> Callable[..., Any]:
        return lambda path: opener(copies.get(os.path.realpath(path)) or path)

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
    gone = {path: copy for path, copy in copies.items() if copy and not os.path.isfile(path)}
    hidden = {path for path, copy in copies.items() if copy is None}
    if gone or hidden:
        _redirect_imports(gone, hidden)


def _redirect_imports(gone: dict[str, str], hidden: set[str]) -> None:
    """Have imports find the files that are gone, in folders that may be gone too, and overlook the hidden ones."""
    find_spec = FileFinder.find_spec
    folders = {str(folder) for path in gone for folder in Path(path).parents}
    names = {Path(path).stem for path in (*gone, *hidden)} | {Path(path).parent.name for path in hidden}
    names |= set(map(os.path.basename, folders))

    def find(finder: FileFinder, fullname: str, target: Any = None) -> ModuleSpec | None:
        if (name := fullname.rpartition(".")[2]) not in names:
            return find_spec(finder, fullname, target)
        base = os.path.join(finder.path, name)
        package, module = os.path.join(base, "__init__.py"), base + ".py"
        for path in (package, module):
            if copy := gone.get(os.path.realpath(path)):
                linecache.cache[path] = 0, None, linecache.getlines(copy), path  # or it would ask the disk
                return spec_from_file_location(fullname, path, loader=SourceFileLoader(fullname, path))
        spec = find_spec(finder, fullname, target)
        if spec and os.path.realpath(spec.origin or base) not in hidden:
            return spec
        if os.path.isfile(module) and os.path.realpath(module) not in hidden:
            return spec_from_file_location(fullname, module)
        if not os.path.isdir(base) and os.path.realpath(base) not in folders:
            return None
        spec = ModuleSpec(fullname, None)  # part of a namespace package
        spec.submodule_search_locations = [base]
        return spec

    def finder_of_gone_folder(path: str) -> FileFinder:
        if os.path.realpath(path) not in folders:
            raise ImportError("not a folder of the commit", path=path)
        return FileFinder(path, (SourceFileLoader, SOURCE_SUFFIXES))

    FileFinder.find_spec = find  # type: ignore[method-assign, assignment]
    sys.path_hooks.append(finder_of_gone_folder)
    sys.path_importer_cache.clear()


class _Inherited:
    """Installs the copies in a spawned child, which unpickles this before it imports any of the program."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies

    def __reduce__(self) -> tuple[object, ...]:
        return install, (self._copies,)


def main() -> None:
    install(json.loads(Path(sys.argv[1]).read_bytes()))
    sys.exit(cli.main(sys.argv[2:]))
