"""This module implements `--seed`: it seeds Python, NumPy and torch before the program can draw from them.

NumPy and torch are seeded as the program imports them, and are never imported early. The children that
`multiprocessing` spawns get the same seed. To fix Python's hash seed too, the command may start itself again.
"""

import os
import random
import signal
import subprocess
import sys
from multiprocessing import spawn
from typing import Any

from gradwatch.dry.importing import AfterImport


def seed_everything(seed: int) -> None:
    """Seed this process, and the children that `multiprocessing` spawns from it, all with the same seed."""
    random.seed(seed)
    # `AfterImport` registers itself. It runs its function at once if the module has been imported already.
    AfterImport("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    AfterImport("torch", lambda: sys.modules["torch"].manual_seed(seed))
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "gradwatch_seed": _Inherited(seed)}


def with_hash_seed(seed: int | None) -> dict[str, str] | None:
    """Return the environment with Python's hash seed fixed, or `None` if there is no seed or the user has fixed it."""
    if seed is None or os.environ.get("PYTHONHASHSEED", "").isdecimal():
        return None
    return {**os.environ, "PYTHONHASHSEED": str(seed)}


def restart_with_hash_seed(seed: int) -> None:
    """Start the `gradwatch` command again if need be, since Python reads its hash seed only as it starts."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_module = spec is not None and spec.name == "gradwatch.__main__"
    is_script = os.path.basename(sys.argv[0]).removesuffix(".exe") == "gradwatch"
    if (env := with_hash_seed(seed)) is None or not (is_module or is_script):
        return
    argument_count = len(sys.argv) - 1
    if sys.orig_argv[-argument_count:] != sys.argv[1:]:  # another program is running the command inside itself
        return
    command = [sys.executable, *sys.orig_argv[1:]]
    if sys.platform == "win32":  # Windows cannot replace a process, so wait for a child, which gets Ctrl-C itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command, env=env))
    os.execve(sys.executable, command, env)


class _Inherited:
    """Unpickling this object seeds the process. A spawned child does that before it imports any of the program."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return seed_everything, (self._seed,)
