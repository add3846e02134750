"""The paths that a dry run writes for real: caches, shared memory, and gradwatch's own outputs."""

import os
import re
import sys
from collections.abc import Sequence

from gradwatch.dry import real

CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_ASSETS_CACHE", "HF_XET_CACHE"),
    *("HF_METRICS_CACHE", "HF_EVALUATE_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"),
    *("SENTENCE_TRANSFORMERS_HOME", "TIKTOKEN_CACHE_DIR", "KAGGLEHUB_CACHE", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"),
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)
_CACHES_AT_HOME = (".cache", ".triton", ".nv", os.path.join("Library", "Caches"))
# The inductor's cache, and the folder through which the ranks of a job share their findings.
_TEMPORARY = re.compile(r"[/\\](torchinductor_[^/\\]+|gradwatch-[0-9a-f]{24})(?=[/\\]|$)")
_DRAFT = ".gradwatch-"
_OUTPUT_NAMES = re.compile(r"\.gwrec|^events\.out\.tfevents\.|^\.gradwatch-")


class Exemptions:
    """`outputs` are files or folders. In a folder only files of our kinds count, as the program may use it too."""

    def __init__(self, private: str, outputs: Sequence[str], working_folders: Sequence[str]) -> None:
        self._private = private
        self._outputs = outputs
        self._working_folders = working_folders
        self._caches: list[str] | None = None

    def forget_caches(self) -> None:
        """Read the variables again, since programs set them at their start."""
        self._caches = None

    def covers(self, path: str) -> bool:
        if real.is_within(path, self._private) or self._is_output(path):
            return True
        if self._caches is None:
            named = [os.path.expanduser(value) for name in CACHE_VARIABLES if (value := os.environ.get(name))]
            named += [os.path.join(os.path.expanduser("~"), name) for name in _CACHES_AT_HOME]
            self._caches = [os.path.realpath(folder) for folder in named] + ["/dev/shm"] * (sys.platform != "win32")
        caches = [folder for folder in self._caches if real.is_within(path, folder)]
        if match := _TEMPORARY.search(path):
            caches.append(path[: match.end()])
        # A project that lies inside a cache is not part of that cache.
        projects = [folder for folder in self._working_folders if real.is_within(path, folder)]
        return any(not any(real.is_within(project, cache) for project in projects) for cache in caches)

    def _is_output(self, path: str) -> bool:
        folder, name = os.path.split(path)
        for output in self._outputs:
            if path == output or (name.startswith(_DRAFT) and folder == os.path.dirname(output)):
                return True
            if real.is_within(path, output) and _OUTPUT_NAMES.search(name):
                return True
        return False
