"""This module words the cause of a NaN or an infinity, for `nonfinite-grad` and `nonfinite-loss`.

The observer finds the autograd operation that made the value, and its *phase*: the way in which it did, such as in the
forward pass, in the backward pass, or from bad data. `Phase` in `model/subjects.py` lists them.
"""

from __future__ import annotations

from gradwatch.model.subjects import NonfiniteOrigin
from gradwatch.model.values import Value
from gradwatch.rules.engine.rule import TraceLine

_ADVICE = (
    (
        ("Softmax", "LogSoftmax", "Logsumexp"),
        "a row that is all `-inf` attends to nothing: mend the mask so that each row keeps a position, "
        "as a causal mask keeps the diagonal",
    ),
    (
        ("Div", "Reciprocal"),
        "keep the divisor away from zero, as with `count.clamp(min=1)` or by adding `1e-8`",
    ),
    (
        ("Sqrt", "Rsqrt", "Pow", "Std", "Norm", "LinalgVectorNorm", "Cdist", "Log"),
        "keep its input above zero: clamp it first, as with `.clamp(min=1e-8)`",
    ),
    (("Exp", "Sinh", "Cosh"), "clamp its input first, also in a branch that `torch.where` does not select"),
    (("Acos", "Asin", "Atanh"), "clamp its input to just inside its range, such as ±(1 - 1e-6)"),
)
"""Each row has the beginnings of some operations' names, and the advice for them."""
_ADVICE_BY_PHASE = {
    "batch": "look for NaN or infinity in the batch where it is loaded, and repair or skip such samples",
    "input": "check what computes this input without a gradient, such as a `log`, a root or a division just before",
    "data": "follow this input back: it is so in the batch, or became so in an operation without a gradient",
    "empty": "skip the term when nothing is selected, or divide a sum by `count.clamp(min=1)`",
    "constant": "check how the number that is used here is computed",
    "operand": "check what this line adds or subtracts: a target, a mask or a constant",
    "overflow": "the run has diverged: lower the learning rate, or warm it up",
    "weights": "the weights were not finite before this pass: check how they are initialised, loaded and changed",
}
_PHASES = {
    "forward": "turns finite values into NaN or infinity in the forward pass",
    "backward": "has a finite result, but its slope is NaN or infinite in the backward pass",
    "batch": "is given data that is already NaN or infinite in the batch",
    "input": "is given an input that is already NaN or infinite, though the loop's own tensors are finite",
    "data": "is given an input that is already NaN or infinite",
    "empty": "takes the mean of no elements, which is NaN",
    "constant": "is given a number that is already NaN or infinite",
    "operand": "gives NaN or infinity, perhaps from its operand that has no gradient",
    "overflow": "overflows, since the weights or activations have grown huge",
    "weights": "is given weights that are already NaN or infinite",
}
"""For each phase, this completes a sentence that begins with the operation's name."""


def made(cause: NonfiniteOrigin, step: int) -> TraceLine:
    """Return the line of a finding that shows which operation made the value, and how."""
    origin = cause.origin
    text = f"`{origin.operation}` {_PHASES[cause.phase]}"
    if not cause.is_certain:
        text += " (the likeliest operation)"
    return TraceLine("made", text, origin.site, step, origin.is_inferred)


def advice(cause: NonfiniteOrigin, otherwise: str) -> str:
    """Return the advice for the cause's phase, or else that for its operation, or else `otherwise`."""
    by_operation = next((text for kinds, text in _ADVICE if cause.origin.operation.startswith(kinds)), otherwise)
    return _ADVICE_BY_PHASE.get(cause.phase, by_operation)


def values(cause: NonfiniteOrigin) -> list[Value]:
    """Return the module and the input shapes of the operation, as far as they are known, for a finding to show."""
    shapes = ", ".join(str(list(shape)) for shape in cause.shapes)
    return [Value(name, text) for name, text in (("module", cause.module), ("input shapes", shapes)) if text]
