"""This module holds the wording for each *cut*: an operation, such as `detach()`, that leaves the autograd graph.

`missing-grad`, `constant-term` and `gradwatch.why` use it to say what happened, and how to mend it. A cut is known by
the name of its function or attribute. "grad" is `torch.autograd.grad`, "backward" is that of a custom `Function`, and
"sample" is that of a distribution.
"""

from __future__ import annotations

_KEEP = "keep the value a tensor, and compute with torch operations all the way to the loss"
_REWRAP = "use the tensor as it is, and join several with `torch.stack`: wrapping it makes a new leaf"
_DESCRIPTIONS = {
    "grad": "`autograd.grad` gives a result without a graph",
    "backward": "a custom `backward` returns `None` for it",
    "checkpoint": "a reentrant checkpoint makes no graph when none of its inputs requires a gradient",
}
_ADVICE = {
    "detach": "remove `.detach()` on the way to this loss",
    "data": "use the tensor itself, without `.data`",
    "no_grad": "compute this outside `torch.no_grad()`, or freeze the tensors with `requires_grad_(False)`",
    "sample": "draw with `rsample()`, which passes gradient back",
    "backward": "return the gradient for this input from `backward`, in the place that it has in `forward`",
    "checkpoint": "pass `use_reentrant=False`, or make an input of the checkpoint require a gradient",
    "grad": "pass `create_graph=True` to `torch.autograd.grad`",
    **dict.fromkeys(("item", "tolist", "float", "numpy", "array"), _KEEP),
    **dict.fromkeys(("tensor", "as_tensor"), _REWRAP),
}


def describe_cut(operation: str) -> str:
    """Say in a clause that this operation cuts the graph. A name with a space in it is already a phrase."""
    subject = operation if " " in operation else f"`{operation}`"
    return _DESCRIPTIONS.get(operation, f"{subject} cuts the graph")


def mend_cut(operation: str) -> str:
    """Return the advice for a cut.

    A name such as `Parameter(…)` is a constructor. Any unknown name is taken for a discrete operation, such as
    `argmax`.
    """
    if operation.endswith("(…)"):
        return _REWRAP
    return _ADVICE.get(operation, "this result is discrete and has no slope: use a smooth stand-in, such as `softmax`")
