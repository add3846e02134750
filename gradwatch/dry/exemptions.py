"""This module decides which paths a dry run may write for real: caches, shared memory and gradwatch's own outputs.

A *dry run*, which `check`, `fix` and `compare --rev` make, runs the user's program without changing the user's files.
Its other writes go to a scratch folder, or are removed at the end (see `view.py`, which is the caller). Doing that to a
cache would make each run download or compile everything again.
"""

import os
import re
import sys
from collections.abc import Sequence

from gradwatch.dry import real
from gradwatch.dry.scratch import Scratch

_ROOT_VARIABLES = ("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME")
"""Each of these names a *root*: a folder that holds caches among other things."""
CACHE_VARIABLES = (
    *_ROOT_VARIABLES,
    *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_ASSETS_CACHE", "HF_XET_CACHE", "HF_METRICS_CACHE"),
    *("HF_EVALUATE_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME"),
    *("TIKTOKEN_CACHE_DIR", "KAGGLEHUB_CACHE", "NUMBA_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
_ROOTS_AT_HOME = (".cache", os.path.join("Library", "Caches"))
_CACHES_IN_ROOTS = ("huggingface", "torch", "torch_extensions")
"""A folder with one of these names, in any root, is taken to hold only a cache."""
_CACHES_OF_LIBRARIES = {"HF_HOME": ("hub", "datasets", "modules", "xet", "assets"), "TORCH_HOME": ("hub",)}
"""These are caches only in their library's own root. A folder such as `~/.cache/datasets` may be the user's."""
# These are the inductor's cache, and the folder through which the ranks of a job share their findings. They are known
# by name alone, wherever they lie.
_EXEMPT_TEMPORARY_FOLDERS = re.compile(r"[/\\](torchinductor_[^/\\]+|gradwatch-[0-9a-f]{24})(?=[/\\]|$)")
_TEMPORARY_OUTPUT_PREFIX = ".gradwatch-"
_OUTPUT_NAMES = re.compile(r"\.gwrec|^events\.out\.tfevents\.|^\.gradwatch-")


class Exemptions:
    """The exempt paths are worked out from the environment, and from the `outputs` that gradwatch was asked for.

    An output is a file or a folder. In a folder only files with names like ours are exempt, as the program may use it
    too. `working_folders` are those of the user's project, which is protected even if it lies inside a cache.
    """

    def __init__(self, scratch: Scratch, outputs: Sequence[str], working_folders: Sequence[str]) -> None:
        self._private = os.path.dirname(scratch.root)
        """This is gradwatch's own temporary folder for the dry run, all of which is exempt."""
        self._began_ns = scratch.created_ns()
        self._outputs = outputs
        self._working_folders = working_folders
        self._caches: tuple[list[str], list[str]] | None = None

    def forget_caches(self) -> None:
        """Have the environment variables read again, since programs set them at their start."""
        self._caches = None

    def is_exempt(self, path: str) -> bool:
        """May the program change this path for real? The path must be absolute and free of links."""
        if real.is_within(path, self._private) or self._is_output(path):
            return True
        caches, roots = self._caches or _caches_and_roots()
        self._caches = caches, roots
        if match := _EXEMPT_TEMPORARY_FOLDERS.search(path):
            caches = [*caches, path[: match.end()]]
        if self._is_in_any(path, caches):
            return True
        # Some projects keep their checkpoints under `~/.cache`, so there the files that existed are still protected.
        # A new file cannot be told from a download, and stays after the dry run.
        return self._is_in_any(path, roots) and self._is_new(path)

    def _is_in_any(self, path: str, caches: list[str]) -> bool:
        """Is the path in one of the caches? A project that lies inside a cache is not part of that cache."""
        projects = [folder for folder in self._working_folders if real.is_within(path, folder)]
        for cache in caches:
            if real.is_within(path, cache) and not any(real.is_within(project, cache) for project in projects):
                return True
        return False

    def _is_new(self, path: str) -> bool:
        """Is this path missing, an empty folder, or a file that was made or changed during the dry run?"""
        status = real.status(path)
        if real.is_folder(status):
            return not real.names(path)
        return status is None or status.st_ctime_ns >= self._began_ns

    def _is_output(self, path: str) -> bool:
        """Is this one of gradwatch's outputs, or the temporary file through which one is written?"""
        folder, name = os.path.split(path)
        for output in self._outputs:
            if path == output or (name.startswith(_TEMPORARY_OUTPUT_PREFIX) and folder == os.path.dirname(output)):
                return True
            if real.is_within(path, output) and _OUTPUT_NAMES.search(name):
                return True
        return False


def _caches_and_roots() -> tuple[list[str], list[str]]:
    """Return the folders that hold only a cache, and those that hold caches among other things."""
    home = os.path.expanduser("~")
    named = {name: os.path.expanduser(value) for name in CACHE_VARIABLES if (value := os.environ.get(name))}
    named_roots = {name: named.pop(name) for name in _ROOT_VARIABLES if name in named}
    roots = [*named_roots.values(), *(os.path.join(home, name) for name in _ROOTS_AT_HOME)]
    caches = [*named.values(), os.path.join(home, ".triton"), os.path.join(home, ".nv")]
    for variable, root in named_roots.items():
        caches += [os.path.join(root, name) for name in _CACHES_OF_LIBRARIES.get(variable, ())]
    caches += [os.path.join(root, name) for root in roots for name in _CACHES_IN_ROOTS]
    if sys.platform != "win32":
        caches.append("/dev/shm")
    return list(map(os.path.realpath, caches)), list(map(os.path.realpath, roots))
