"""This module words for each way of leaving the graph."""

from __future__ import annotations

_KEEP = "keep the value a tensor, and compute with torch operations all the way to the loss"
_REWRAP = "use the tensor as it is, and join several with `torch.stack`: wrapping it makes a new leaf"
_WORDS = {
    "grad": "`autograd.grad` gives a result without a graph",
    "backward": "a custom `backward` returns `None` for it",
    "checkpoint": "a reentrant checkpoint makes no graph when none of its inputs requires a gradient",
}
_MENDS = {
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
    if operation in _WORDS:
        return _WORDS[operation]
    return f"{operation if ' ' in operation else f'`{operation}`'} cuts the graph"


def mend_cut(operation: str) -> str:
    if operation.endswith("(…)"):
        return _REWRAP
    return _MENDS.get(operation, "this result is discrete and has no slope: use a smooth stand-in, such as `softmax`")
