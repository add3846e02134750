"""This module opens PyTorch's TensorBoard writer for `run/tensorboard.py`, which logs gradwatch's metrics but does not
import torch itself."""

from __future__ import annotations

import random
from typing import Any


def open_writer(folder: str) -> Any:
    """Return a `SummaryWriter` for the folder, and leave Python's random state as it was."""
    state = random.getstate()  # what TensorBoard imports may draw from the generator that the program has seeded
    try:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(folder)
    finally:
        random.setstate(state)
