"""This module checks a custom `autograd.Function`'s backward against finite differences, for `gradwatch check`.

`backwards.py` calls `measure` with copies of one call's arguments, and the rule `wrong-backward` judges the result. The
Function's results are weighted by random *upstream* gradients and summed. So the derivative at one element of an input
is one number, which backward *claims*, and a small step to either side measures. `CannotRun` gives the test up, with a
reason for the report.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwatch.experiments.events import Derivative, InputTested
from gradwatch.experiments.observe import safety
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.model.errors import own_failure
from gradwatch.observe import private, reading
from gradwatch.observe.random_state import same_random_state
from gradwatch.observe.reading import Array

_COORDINATES = 12
"""This many elements of each input are tested."""
_MOST_INPUTS = 6
_STEPS = {torch.float64: 3e-4, torch.float32: 2e-3}
"""The step is this share of an input's typical size. Neither is tiny, as a Function may work in float32 inside."""
_COARSE = 30
"""Where the derivatives disagree, a step this many times larger is tried too."""
_SMALL = 2.0**-20
"""The upstream gradient is scaled by this, to see whether backward is linear in it."""
_LINEAR_TOLERANCE = 0.01
_AGREEMENT = 0.03
_LEVELS_SHARE = 0.5
"""A result has few levels if less than this share of its values are distinct, while more than this of the input's
are."""
_FEWEST_FOR_LEVELS = 16
_MOST_FOR_LEVELS = 4096


class Measured(NamedTuple):
    """This is what the test of one call has shown. The fields are the last ones of the event `BackwardTested`."""

    inputs: tuple[InputTested, ...]
    is_identity: bool
    """This tells whether a result equals one of the inputs."""
    has_few_levels: bool
    """This tells whether the first result takes far fewer values than the first input, as a quantiser's does."""
    is_linear: bool
    """This tells whether the claimed gradients scale with the upstream ones."""
    keeps_zero: bool
    """This tells whether upstream gradients of zero give claimed gradients of zero."""


def backward_code(function: Any) -> CodeType | None:
    """Return the code of a Function's backward, or of the one registered for a `torch.library` operator."""
    operator = private.library_operator(function)
    code: CodeType | None = getattr(inspect.unwrap(operator[1] if operator else function.backward), "__code__", None)
    return code


def name_of(function: Any) -> str:
    operator = private.library_operator(function)
    return operator[0] if operator else str(function.__name__)


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def measure(function: Any, arguments: Sequence[Any], used: Container[int] | None) -> Measured:
    """Test the Function in float64, or in float32 if that fails. Raise `CannotRun` if both do.

    `used` has the indices of the results that the loss uses. With `None`, all count.
    """
    failure = "has no floating result"
    with (
        np.errstate(all="ignore"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        for dtype in _STEPS:
            try:
                return _Trial(function, arguments, dtype).measure(used)
            except _DtypeFailed as error:
                failure = str(error)
    raise CannotRun(failure)


class _DtypeFailed(Exception):
    """The Function could not be tested in this dtype, for the reason in the text. Another dtype may still do."""


class _Trial:
    """A trial tests one call in one floating type. The Function runs on its own device, and the rest on the host."""

    def __init__(self, function: Any, arguments: Sequence[Any], dtype: torch.dtype) -> None:
        self._function = function
        self._dtype = dtype
        try:
            self._arguments = [
                x.detach().to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments
            ]
        except TypeError:  # MPS has no float64
            raise _DtypeFailed(f"is on a device without {dtype}") from None
        positions = [position for position, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad]
        self._inputs = {position: reading.array(self._arguments[position]) for position in positions}
        """These are the values of the arguments that require a gradient, by their positions."""
        self._device = self._arguments[positions[0]].device
        self._outputs: dict[int, torch.dtype] = {}
        """This holds the type of each floating result, by its index among all the results."""
        self._generator = torch.Generator().manual_seed(0)

    def _run(self, arguments: Sequence[Any], upstream: Sequence[Array] = ()) -> list[Any]:
        """Return the floating results, or the gradients for `upstream`. Every call starts from the same random
        state."""
        # The second `clone` makes each a non-leaf, which the Function may change in place.
        fresh = [
            x.clone().requires_grad_(position in self._inputs).clone() if isinstance(x, Tensor) else x
            for position, x in enumerate(arguments)
        ]
        try:
            with safety.quietly():
                outputs = self._function.apply(*fresh)
                outputs = outputs if isinstance(outputs, tuple) else (outputs,)
                if not (results := [x for x in outputs if isinstance(x, Tensor) and x.requires_grad]):
                    raise TypeError  # caught below, like an error of the Function's own
                if upstream:
                    return self._backward(results[0].grad_fn, outputs, upstream)
                self._outputs = {result.output_nr: result.dtype for result in results}
                return list(map(reading.array, results))
        except own_failure() as error:
            raise _DtypeFailed(f"raised {type(error).__name__} when it was run again") from None

    def _backward(self, node: Any, outputs: tuple[Any, ...], upstream: Sequence[Array]) -> list[Array | None]:
        """Call the node's backward with the upstream gradients, and return the gradient it claims for each input."""
        remaining = iter(upstream)
        grad_outputs: list[Tensor | None] = []
        for output in outputs:
            if not isinstance(output, Tensor):
                grad_outputs.append(None)
            elif output.requires_grad:
                grad_outputs.append(_like(output, next(remaining)))
            else:
                grad_outputs.append(torch.zeros_like(output))
        if not private.is_custom(node):
            raise TypeError
        with torch.no_grad():
            claimed = node.apply(*grad_outputs)
        claimed = claimed if isinstance(claimed, tuple) else (claimed,)
        return [
            None
            if claimed[position] is None
            else reading.array(claimed[position].detach().sum_to_size(x.shape)).astype(np.float64)
            for position, x in self._inputs.items()
        ]

    def measure(self, used: Container[int] | None) -> Measured:
        """Make sure that the Function repeats itself, and then measure each input's derivatives and the kind of
        backward."""
        results, again = self._run(self._arguments), self._run(self._arguments)
        if not all(np.isfinite(result).all() for result in results):
            raise CannotRun("gives values that are not finite")
        if not all(map(np.array_equal, results, again)):
            raise CannotRun("does not give the same result twice")
        if set(self._outputs.values()) != {self._dtype}:
            raise _DtypeFailed("works in too few bits for finite differences")
        upstream = []
        for result, index in zip(results, self._outputs):
            drawn = reading.array(torch.randn(result.shape, generator=self._generator, device="cpu"))
            weight = 1 if used is None or index in used else 0
            upstream.append(drawn.astype(result.dtype) * weight)
        claimed, small, zero = (
            self._run(self._arguments, [scale * weights for weights in upstream]) for scale in (1, _SMALL, 0)
        )
        if not all(np.isfinite(grad).all() for grad in claimed if grad is not None):
            raise CannotRun("gives gradients that are not finite")
        if not _are_close(claimed, self._run(self._arguments, upstream)):
            raise CannotRun("does not give the same gradient twice")
        if self._is_estimate(results, upstream, claimed):
            raise CannotRun("estimates its gradient at random, which is taken as meant")
        inputs = list(self._inputs.values())
        pairs = [(grad, other) for grad, other in zip(claimed, small) if grad is not None and other is not None]
        tested = zip(list(self._inputs)[:_MOST_INPUTS], claimed)
        return Measured(
            inputs=tuple(
                self._measure_input(position, grad, results, upstream)
                for position, grad in tested
                if self._inputs[position].size
            ),
            is_identity=any(np.array_equal(result.ravel(), x.ravel()) for result in results for x in inputs),
            has_few_levels=_distinct_share(results[0]) < _LEVELS_SHARE < _distinct_share(inputs[0]),
            is_linear=all(
                np.linalg.norm(grad - other / _SMALL) <= _LINEAR_TOLERANCE * np.linalg.norm(grad)
                for grad, other in pairs
            ),
            keeps_zero=not any(np.nan_to_num(grad).any() for grad in zero if grad is not None),
        )

    def _measure_input(
        self, position: int, grad: Array | None, results: list[Array], upstream: list[Array]
    ) -> InputTested:
        """Compare the claimed gradient `grad` of one input with finite differences, at a few elements."""
        x = self._inputs[position]
        step = _STEPS[self._dtype] * (float(np.abs(x).mean()) or 1.0)
        claimed = np.zeros(x.size) if grad is None else grad.ravel()
        # Take half of the elements where the claim is not zero, since a sparse gradient would otherwise never be met.
        order = reading.array(torch.randperm(x.size, generator=self._generator, device="cpu"))
        coordinates = [*order[claimed[order] != 0][: _COORDINATES // 2], *order[:_COORDINATES]]
        derivatives: list[Derivative] = []
        noise = 0.0
        tangent = _tangent_at(x)
        for index in list(dict.fromkeys(coordinates))[:_COORDINATES]:
            direction = tangent((np.arange(x.size) == index).astype(x.dtype))
            claim = float(claimed @ direction)
            sides, rounding = self._differences(position, direction, step, results, upstream)
            if sides and not _agree(claim, sides):  # a solver's result moves in steps as large as its tolerance
                coarse, _ = self._differences(position, direction, _COARSE * step, results, upstream)
                if coarse and claim and _agree(claim, coarse):
                    sides = coarse
            if sides:
                derivatives.append(Derivative(claim, *sides))
            noise = max(noise, rounding)
        is_passed_on = any(
            weights.size == x.size and ((claimed == weights.ravel()) | (claimed == 0)).all() for weights in upstream
        )
        return InputTested(
            position,
            tuple(derivatives),
            noise,
            is_withheld=grad is None,
            is_passed_on=is_passed_on and bool(claimed.any()),
        )

    def _differences(
        self, position: int, direction: Array, step: float, results: list[Array], upstream: list[Array]
    ) -> tuple[list[float], float]:
        """Return the finite differences to the left and the right along a direction, and how much of them may be
        rounding.

        The list is empty if the step is lost to rounding, or changes the shape of a result.
        """
        flat = self._inputs[position].ravel()
        sides = []
        noise = 0.0
        for sign in (-1, 1):
            moved = flat + sign * step * direction
            taken = float(np.nan_to_num(moved - flat) @ direction) / (float(direction @ direction) or 1.0)
            changed = self._run(
                [
                    _like(x, moved) if other_position == position else x
                    for other_position, x in enumerate(self._arguments)
                ]
            )
            if not taken or [new.shape for new in changed] != [old.shape for old in results]:
                return [], noise
            compared = list(zip(changed, results, upstream))
            sides.append(
                sum(float(((new - old).astype(np.float64) * weights).sum()) for new, old, weights in compared) / taken
            )
            touched = sum(float(np.linalg.norm(old * weights * (new != old))) for new, old, weights in compared)
            noise = max(noise, 4 * torch.finfo(self._dtype).eps * touched / step)
        return sides, noise

    def _is_estimate(self, results: list[Array], upstream: list[Array], claimed: list[Any]) -> bool:
        """Do other random numbers give the same results, and other gradients?"""
        with same_random_state():
            torch.rand(1, device=self._device)  # seeding would also reach devices that have yet to start
            again, claimed_again = self._run(self._arguments), self._run(self._arguments, upstream)
        return all(map(np.array_equal, results, again)) and not _are_close(claimed, claimed_again)


def _like(tensor: Tensor, elements: Array) -> Tensor:
    """Make a tensor of these elements with the shape, type and device of another."""
    return torch.tensor(np.ravel(elements), dtype=tensor.dtype, device=tensor.device).reshape(tensor.shape)


def _are_close(grads: list[Array | None], others: list[Array | None]) -> bool:
    return all(grad is None or other is None or np.allclose(grad, other) for grad, other in zip(grads, others))


def _tangent_at(x: Array) -> Callable[[Array], Array]:
    """Return a function that projects a direction so that a step along it keeps `x` the kind of tensor that it is.

    That matters for a symmetric matrix, for probabilities and for unit vectors. What a backward claims in other
    directions is cancelled by the operation that made `x` so.
    """

    def projected(direction: Array) -> Array:
        change = direction.reshape(x.shape)
        if is_symmetric:
            change = (change + change.swapaxes(-1, -2)) / 2
        elif is_distribution:
            change = change - x * change.sum(-1, keepdims=True)
        elif is_unit:
            change = change - x * (x * change).sum(-1, keepdims=True)
        return change.ravel()

    has_rows = x.ndim > 0 and x.shape[-1] > 1
    is_square = has_rows and x.shape[-2:-1] == x.shape[-1:]
    is_symmetric = is_square and x.any() and np.allclose(x, x.swapaxes(-1, -2), atol=1e-6)
    is_distribution = has_rows and (x >= 0).all() and (np.abs(x.sum(-1) - 1) < 1e-5).all()
    is_unit = has_rows and (np.abs(np.square(x).sum(-1) - 1) < 1e-5).all()
    return projected


def _agree(claim: float, sides: Sequence[float]) -> bool:
    """Return whether both finite differences are within the share `_AGREEMENT` of the claimed derivative."""
    return all(abs(side - claim) <= _AGREEMENT * abs(claim) for side in sides)


def _distinct_share(array: Array) -> float:
    """Return the share of distinct magnitudes among the elements, leaving out the commonest.

    It is low after quantising.
    """
    _, counts = np.unique(np.abs(array.ravel()[:_MOST_FOR_LEVELS]), return_counts=True)
    if counts.sum() < _FEWEST_FOR_LEVELS:
        return 1.0
    rest = int(counts.sum() - counts.max())
    return (len(counts) - 1) / rest if rest else 0.0
