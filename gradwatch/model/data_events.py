"""These events are about the two ends of a gradient's way: the samples that it comes from, and the files that it ends
in.

`observe/saves.py` sends the first, for `unsaved-param`. `gradwatch check` sends the second, for `wrong-labels`.
"""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.model.subjects import Leaves, Site

Shape = tuple[int, ...]


class WeightsSaved(NamedTuple):
    """The program has given something to `torch.save` or safetensors."""

    site: Site
    changed: tuple[Shape, ...]
    """This holds the shapes of the tensors that may hold trained values, in any type."""
    untrained: Leaves
    """The trained leaves whose first values it holds."""
    frozen: int
    """How many of its tensors are the model's, and were never trained."""
    is_empty_state: bool
    """This tells whether it is a state dict without a tensor."""
    current: Leaves = ()
    """It holds the present values of these trained leaves, as far as the values were read. Each is in `changed` too."""


class EndTokenCounted(NamedTuple):
    """This counts a tokenizer's end token in the first few hundred batches of one loader that were trained on."""

    site: Site
    token: int
    sequences: int
    after_trained: int
    """This counts the sequences in which it follows trained text, is attended to, and is masked as the pad token."""
    in_inputs: int
    """This counts it in the inputs, and `trained` among the labels that are trained on."""
    trained: int
