"""This module adds to a plain copy of an autograd graph what can be read from its nodes' saved tensors: labels, token
ids, constants and attention masks. The rules about losses and labels need those. For the experiments, it also
notes which tensor a first layer's input is a view of.

`plain_graph.read` calls it. The results go into each `Op`'s `labels` and `attributes`, which `model/graph.py` lists. An
`Op`'s `inputs` has `None` for each operand that needs no gradient. All the values are gathered on the device, and come
to the host in one read. A tensor that is missing or cannot be read is skipped.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from gradwatch.model.graph import Labels, Op, PassGraph, Size
from gradwatch.model.losses import BINARY, NLL, REGRESSIONS
from gradwatch.observe import private, reading, values
from gradwatch.observe.graph import saved_operand, saved_tensors
from gradwatch.observe.private import Node
from gradwatch.observe.reading import Array, Pending

MOST_READS = 24
"""At most this many of one graph's saved tensors of one kind are read. A loop over time has a loss and an embedding for
each step."""
_MOST_NUMBERS = 128
"""For scalars, this limit takes the place of `MOST_READS`."""
_MOST_LABELS = 1 << 14
"""Of a longer tensor of labels, only this many values are read, and the range of all."""
_MASKED_LOGIT = -1e3
"""An additive attention mask hides a position with a value of this or less."""
_SUM_TOLERANCE = 0.02
"""A probability distribution may miss a sum of 1 by less than this."""
_INTEGERS = (torch.int64, torch.int32)


class SavedValues:
    """`gather` collects small tensors, each with a function that writes their values into an operation. `read` then
    fetches all the tensors at once, and calls those functions."""

    def __init__(self, nodes: Mapping[Op, Node], scaled: Collection[int], any_labels: bool) -> None:
        """`scaled` has the sequence numbers of the products that a `GradScaler` has made. With `any_labels`, which
        the experiments set, custom Functions are searched for labels too, and the boolean masks of `x[mask]` are read.
        """
        self._nodes, self._scaled, self._any_labels = nodes, scaled, any_labels
        self._reads: Counter[str] = Counter()
        self._tensors: list[Tensor] = []
        self._stores: list[tuple[int, Callable[..., object]]] = []

    def gather(self, graph: PassGraph, model_tokens: Iterable[Tensor]) -> None:
        """Collect what is worth reading of each operation. `model_tokens` are the token ids that the model was called
        with."""
        for tokens in model_tokens:
            self._labels(tokens, graph.model_tokens.append)
        for op, node in self._nodes.items():
            name = op.name
            if name in NLL:
                self._labels(self._saved(op, "target"), _label_setter(op), op.attributes["ignore_index"])
                op.attributes["is_weighted"] = saved_operand(node, "weight") is not None
                self._number(op, "items", saved_operand(node, "total_weight") if op.takes_mean else None)
            elif name in BINARY:
                self._binary_labels(op, self._saved(op, "target"))
            elif name == "CtcLoss":
                self._blanks(op, node)
            elif name == "Gather" and op.shape and op.shape[op.attributes["dim"]] == 1:
                # It picks one entry of each row, as a hand-written loss does with its labels.
                self._labels(self._saved(op, "index"), _label_setter(op))
            elif name == "Index":
                self._index(op, node)
            elif name == "Embedding":
                self._labels(indices := self._saved(op, "indices"), _label_setter(op))
                _set_base_rows(op, indices, features=1)
            elif name in ("Linear", "Recurrent") and op.inputs[0] is None:
                self._first_layer(op, node)
            elif name in ("Mul", "Div", *REGRESSIONS) and len(op.operands) == 1:
                self._constant(op)
            elif name == "Sub" and op.inputs[0] is None and (product := op.inputs[-1]) and product.name == "Mul":
                # `kl_div` computes `constant - target * input`.
                self._distribution(product)
            elif name in ("Softmax", "SafeSoftmax") and len(op.shape) > 2:
                self._causality(op, self._saved(op, "result"), masked_up_to=0.0)
            elif name == "Attention" and not op.attributes.get("is_causal"):
                self._causality(op, self._saved(op, "mask"), masked_up_to=_MASKED_LOGIT)
            elif self._any_labels and name.endswith(".apply"):
                self._labels_of_function(op, node)

    def read(self) -> Pending[None]:
        stores = self._stores

        def finish(arrays: list[Array]) -> None:
            rest = iter(arrays)
            for count, store in stores:
                store(*islice(rest, count))

        return reading.read(self._tensors).then(finish)

    def _later(self, store: Callable[..., object], *tensors: Tensor) -> None:
        """Have `store` called with the values of these tensors, as flat arrays, once they have arrived."""
        self._tensors += tensors
        self._stores.append((len(tensors), store))

    def _is_allowed(self, kind: str, most: int = MOST_READS) -> bool:
        """Count one more read of this kind, and return whether it is within the limit."""
        self._reads[kind] += 1
        return self._reads[kind] <= most

    def _saved(self, op: Op, name: str) -> Tensor | None:
        return saved_operand(self._nodes[op], name) if self._is_allowed(op.name) else None

    def _labels(self, tensor: Tensor | None, keep: Callable[[Labels], object], ignored: int | None = None) -> None:
        """Read the first values of a tensor of integers, and the range of all that are not `ignored`."""
        if not values.has_elements(tensor) or tensor.dtype not in _INTEGERS:
            return
        flat, shape = tensor.reshape(-1), tuple(tensor.shape)

        def store(first: Array, *ends: Array) -> None:
            kept = np.concatenate(ends) if ends else first
            kept = kept if ignored is None else kept[kept != ignored]
            span = (int(kept.min()), int(kept.max())) if len(kept) else None
            keep(Labels(shape, tuple(first.tolist()), ignored, span))

        if len(flat) <= _MOST_LABELS:
            self._later(store, flat)
            return
        counted = flat
        if ignored is not None:  # each ignored label is replaced by one that is not, if there is any
            is_kept = flat != ignored
            counted = flat.where(is_kept, flat[is_kept.byte().argmax(0, keepdim=True)])
        self._later(store, flat[:_MOST_LABELS], *torch.aminmax(counted))

    def _binary_labels(self, op: Op, target: Tensor | None) -> None:
        """Read only which of the classes 0 and 1 occur. Soft labels count as both."""
        if values.has_elements(target):
            shape = tuple(target.shape)

            def store(low: Array, high: Array) -> None:
                lowest_class = int(low[0] >= 1)
                highest_class = int(high[0] > 0)
                op.labels = Labels(shape, (), None, (lowest_class, highest_class))

            self._later(store, *torch.aminmax(target))

    def _blanks(self, op: Op, node: Node) -> None:
        """Measure the share of a CTC loss's targets that are its blank.

        The targets come padded, with a row for each sample, or else one after another.
        """
        targets, lengths = self._saved(op, "targets"), private.attribute(node, "target_lengths")
        if not values.has_elements(targets) or type(lengths) is not tuple:
            return
        blank, is_padded = private.attribute(node, "blank"), targets.ndim == 2

        def store(flat: Array) -> None:
            if is_padded:
                used = np.concatenate([row[:length] for row, length in zip(flat.reshape(len(lengths), -1), lengths)])
            else:
                used = flat[: sum(lengths)]
            op.attributes.update(blank=blank, blank_share=float((used == blank).mean()) if used.size else 0.0)

        self._later(store, targets)

    def _labels_of_function(self, op: Op, node: Node) -> None:
        """Look for labels in a custom Function. A fused loss keeps one integer for each row of an operand."""
        rows = {math.prod(shape[:-1]) for shape in op.input_shapes if len(shape) > 1}
        rows |= {shape[0] * shape[2] for shape in op.input_shapes if len(shape) == 3}  # (batch, classes, time)
        for tensor in (*(tensor for _, tensor in saved_tensors(node)), *vars(node).values()):
            is_integer = type(tensor) is Tensor and values.is_ordinary(tensor) and tensor.dtype in _INTEGERS
            if is_integer and tensor.numel() in rows and self._is_allowed(op.name):
                self._labels(tensor, _label_setter(op))
                return

    def _index(self, op: Op, node: Node) -> None:
        """Read the labels of `scores[rows, labels]`, or the mask by which an index picks rows."""
        axes = len(op.input_shapes[0])
        if not (self._any_labels or len(op.shape) == axes - 1) or not self._is_allowed(op.name):
            return
        if (last := private.last_index(node, axes)) is not None and tuple(last.shape) == op.shape and axes > 1:
            self._labels(last, _label_setter(op))
        elif self._any_labels and values.has_elements(mask := private.last_index(node, 1)) and mask.dtype is torch.bool:
            self._later(lambda kept: op.attributes.update(kept=tuple(kept.tolist())), mask)

    def _first_layer(self, op: Op, node: Node) -> None:
        """For a layer whose input needs no gradient, and so is the batch, record how that was cut from a larger
        tensor. For one step of a recurrent layer, `slice_of` has that tensor's `id` and the step's offset in it."""
        data = saved_operand(node, "input") if op.is_recurrent or self._is_allowed(op.name) else None
        if data is not None:
            _set_base_rows(op, data, data.shape[-1])
            if op.is_recurrent and data.ndim == 2:
                op.attributes["slice_of"] = id(private.base(data)), data.storage_offset()

    def _number(self, op: Op, key: str, tensor: Tensor | None) -> None:
        """Read a scalar into `op.attributes[key]`."""
        if values.has_elements(tensor) and not tensor.is_complex() and self._is_allowed(key, _MOST_NUMBERS):
            self._later(lambda found: op.attributes.update({key: float(found[0])}), tensor)

    def _constant(self, op: Op) -> None:
        """Note the shape, and for a scalar the value, of the operand that needs no gradient."""
        if op.order in self._scaled:
            op.attributes["is_scale"] = True
        elif (constant := saved_operand(self._nodes[op], _constant_name(op))) is not None:
            op.attributes["constant"] = _unexpanded_shape(constant)
            if constant.numel() == 1 and (op.name == "Mul" or (op.name == "Div" and op.inputs[0])):
                self._number(op, "number", constant)

    def _distribution(self, product: Op) -> None:
        """Test whether a product's constant operand is a probability distribution along its last or its second axis."""
        weights = self._saved(product, _constant_name(product)) if None in product.inputs else None
        if not values.has_elements(weights) or not weights.is_floating_point() or weights.ndim < 2:
            return

        def store(lowest: Array, *errors: Array) -> None:
            product.attributes["weighs_distribution"] = bool(lowest[0] >= 0 and np.min(errors) < _SUM_TOLERANCE)

        self._later(store, weights.min(), *((weights.sum(axis) - 1).abs().max() for axis in (-1, 1)))

    def _causality(self, op: Op, weights: Tensor | None, masked_up_to: float) -> None:
        """Test whether an attention's first position is kept from seeing the second.

        `weights` are its probabilities or its mask, and a value up to `masked_up_to` means that a position is not seen.
        """

        def store(corners: Array) -> None:
            _, first_sees_second, second_sees_first, second_sees_itself = (corners > masked_up_to).reshape(-1, 4).T
            op.attributes["is_causal"] = bool((second_sees_itself & second_sees_first & ~first_sees_second).any())

        if values.has_elements(weights) and weights.ndim > 1 and min(weights.shape[-2:]) > 1:
            self._later(store, weights[..., :2, :2])


def _label_setter(op: Op) -> Callable[[Labels], None]:
    return lambda labels: setattr(op, "labels", labels)


def _constant_name(op: Op) -> str:
    """Return the name under which a node with two operands saves the one that needs no gradient."""
    if op.inputs[0] is None:
        return "self"
    return "target" if op.name in REGRESSIONS else "other"


def _unexpanded_shape(tensor: Tensor) -> Size:
    """Return the tensor's shape, with 1 for each axis that `expand` has only repeated."""
    return tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride()))


def _set_base_rows(op: Op, tensor: Tensor | None, features: int) -> None:
    """If the tensor is a view, record in `base_rows` how many of its rows, of `features` elements each, make up one
    sample of its base. That is `None` unless both are contiguous and the base has several axes."""
    if tensor is not None and features and (base := private.base(tensor)) is not tensor:
        is_plain = base.ndim > 1 and tensor.is_contiguous() and base.is_contiguous()
        op.attributes["base_rows"] = math.prod(base.shape[1:]) / features if is_plain else None
