"""This module keeps our own runs of the program's code from advancing the global random generators. `gradwatch.why` and
the experiments of `gradwatch check` use it."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from gradwatch.observe import private


@contextmanager
def same_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit. NumPy's, CUDA's and XPU's are restored only if
    they were imported or initialised on entry."""
    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state())
        for api in (torch.cuda, torch.xpu):
            if api.is_initialized():
                undo.callback(api.set_rng_state_all, api.get_rng_state_all())
        if private.can_use_mps():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield
