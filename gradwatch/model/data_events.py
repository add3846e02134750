"""These two events describe the files that a program saves, and the tokens that it trains on.

`observe/saves.py` sends `WeightsSaved` to `unsaved-param`, which reports trained tensors that are in no checkpoint.
Under `gradwatch check`, `EndTokenCounted` goes to `wrong-labels`, which reports a model that never learns to end its
text.
"""

from __future__ import annotations

from typing import NamedTuple

from gradwatch.model.subjects import Leaves, Site

Shape = tuple[int, ...]


class WeightsSaved(NamedTuple):
    """The program has passed something to `torch.save` or safetensors.

    The saved tensors are sorted by comparing a few of their values with the model's. Optimizer state is left out.
    """

    site: Site
    changed: tuple[Shape, ...]
    """These are the shapes of the saved tensors that may hold trained values, in any dtype."""
    untrained: Leaves
    """These leaves have been trained, but the file holds their initial values."""
    frozen: int
    """This many of the saved tensors belong to the model and were never trained."""
    is_empty_state: bool
    """This tells whether it is a state dict without a tensor."""
    current: Leaves = ()
    """The file holds the present values of these trained leaves, so their shapes are in `changed` too. It is empty
    where the values were not read."""


class EndTokenCounted(NamedTuple):
    """These are running totals for a tokenizer's end token, over the first few hundred training batches of one
    loader."""

    site: Site
    """This is the `backward()` line that trains on them."""
    token: int
    """This is the end token's id."""
    sequences: int
    after_trained: int
    """In this many sequences it follows trained text and is attended to, but is left out of the loss because it is also
    the pad token."""
    in_inputs: int
    """It occurs this often in the inputs, not counting positions that the attention mask hides."""
    trained: int
    """It occurs this often among the labels that count in the loss."""
