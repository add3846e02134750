"""`--seed`: seeds Python, NumPy and torch before the program can draw from them, without importing either early."""

import random
import sys
from multiprocessing import spawn
from typing import Any

from gradwatch.dry.importing import AfterImport


def seed_everything(seed: int) -> None:
    """Spawned children get the same seed, as the ranks of a launcher do."""
    random.seed(seed)
    AfterImport("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    AfterImport("torch", lambda: sys.modules["torch"].manual_seed(seed))
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "gradwatch_seed": _Inherited(seed)}


class _Inherited:
    """A spawned child unpickles this before it imports any of the program."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return seed_everything, (self._seed,)
