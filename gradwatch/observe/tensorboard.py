"""This module opens PyTorch's TensorBoard writer."""

from __future__ import annotations

import random
from typing import Any


def open_writer(folder: str) -> Any:
    state = random.getstate()  # what TensorBoard imports may draw from the generator that the program has seeded
    try:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(folder)
    finally:
        random.setstate(state)
