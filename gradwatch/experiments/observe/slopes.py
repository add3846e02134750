"""This module checks a custom Function's backward against finite differences, for `backwards.py`.

A *slope* is the derivative at one element of an input. The Function's results are weighted by random *upstream*
gradients and summed, so each slope is one number, which backward *claims* and a small step on either side measures.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwatch.experiments.events import InputTested, Slope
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
"""Where the slopes disagree, a step this many times larger is tried too."""
_SMALL = 2.0**-20
"""The upstream gradient is scaled by this, to see whether backward is linear in it."""


class Measured(NamedTuple):
    """These are the last fields of `BackwardTested`, where they are explained."""

    inputs: tuple[InputTested, ...]
    is_identity: bool
    has_few_levels: bool
    is_linear: bool
    keeps_zero: bool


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
            except _Raised as error:
                failure = str(error)
    raise CannotRun(failure)


class _Raised(Exception):
    """The program's code cannot work in this type."""


class _Trial:
    """A trial tests one call in one floating type. The Function runs on its own device, and the rest on the host."""

    def __init__(self, function: Any, arguments: Sequence[Any], dtype: torch.dtype) -> None:
        self._function, self._dtype = function, dtype
        try:
            self._arguments = [
                x.detach().to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments
            ]
        except TypeError:  # MPS has no float64
            raise _Raised(f"is on a device without {dtype}") from None
        positions = [at for at, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad]
        self._inputs = {at: reading.array(self._arguments[at]) for at in positions}
        self._device = self._arguments[positions[0]].device
        self._outputs: dict[int, torch.dtype] = {}
        """This holds the type of each floating result, by its place among all the results."""
        self._generator = torch.Generator().manual_seed(0)

    def _run(self, arguments: Sequence[Any], upstream: Sequence[Array] = ()) -> list[Any]:
        """Give the floating results, or the gradients for `upstream`. Every call starts from the same random state."""
        fresh = [
            x.clone().requires_grad_(at in self._inputs).clone() if isinstance(x, Tensor) else x
            for at, x in enumerate(arguments)
        ]
        try:
            with safety.quietly():
                made = self._function.apply(*fresh)
                made = made if isinstance(made, tuple) else (made,)
                if not (results := [x for x in made if isinstance(x, Tensor) and x.requires_grad]):
                    raise TypeError
                if upstream:
                    return self._backward(results[0].grad_fn, made, upstream)
                self._outputs = {result.output_nr: result.dtype for result in results}
                return list(map(reading.array, results))
        except own_failure() as error:
            raise _Raised(f"raised {type(error).__name__} when it was run again") from None

    def _backward(self, node: Any, made: tuple[Any, ...], upstream: Sequence[Array]) -> list[Array | None]:
        """Call the node's backward with the upstream gradients, and return the gradient it claims for each input."""
        each = iter(upstream)
        given = [
            (_like(x, next(each)) if x.requires_grad else torch.zeros_like(x)) if isinstance(x, Tensor) else None
            for x in made
        ]
        if not private.is_custom(node):
            raise TypeError
        with torch.no_grad():
            claimed = node.apply(*given)
        claimed = claimed if isinstance(claimed, tuple) else (claimed,)
        return [
            None if claimed[at] is None else reading.array(claimed[at].detach().sum_to_size(x.shape)).astype(np.float64)
            for at, x in self._inputs.items()
        ]

    def measure(self, used: Container[int] | None) -> Measured:
        """Make sure that the Function repeats itself, and then measure each input's slopes and the kind of backward."""
        results, again = self._run(self._arguments), self._run(self._arguments)
        if not all(np.isfinite(result).all() for result in results):
            raise CannotRun("gives values that are not finite")
        if not all(map(np.array_equal, results, again)):
            raise CannotRun("does not give the same result twice")
        if set(self._outputs.values()) != {self._dtype}:
            raise _Raised("works in too few bits for finite differences")
        upstream = []
        for result, index in zip(results, self._outputs):
            drawn = reading.array(torch.randn(result.shape, generator=self._generator, device="cpu"))
            upstream.append(drawn.astype(result.dtype) * (used is None or index in used))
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
            tuple(self._slopes(at, grad, results, upstream) for at, grad in tested if self._inputs[at].size),
            any(np.array_equal(result.ravel(), x.ravel()) for result in results for x in inputs),
            _distinct_share(results[0]) < 0.5 < _distinct_share(inputs[0]),
            all(np.linalg.norm(grad - other / _SMALL) <= 0.01 * np.linalg.norm(grad) for grad, other in pairs),
            not any(np.nan_to_num(grad).any() for grad in zero if grad is not None),
        )

    def _slopes(self, at: int, grad: Array | None, results: list[Array], upstream: list[Array]) -> InputTested:
        """Compare the claimed gradient `grad` of input number `at` with finite differences, at a few elements."""
        x = self._inputs[at]
        step = _STEPS[self._dtype] * (float(np.abs(x).mean()) or 1.0)
        claimed = np.zeros(x.size) if grad is None else grad.ravel()
        # Half where backward claims a slope, since a sparse one would otherwise never be met.
        order = reading.array(torch.randperm(x.size, generator=self._generator, device="cpu"))
        coordinates = [*order[claimed[order] != 0][: _COORDINATES // 2], *order[:_COORDINATES]]
        slopes: list[Slope] = []
        noise, tangent = 0.0, _tangent_at(x)
        for index in list(dict.fromkeys(coordinates))[:_COORDINATES]:
            direction = tangent((np.arange(x.size) == index).astype(x.dtype))
            claim = float(claimed @ direction)
            sides, rounding = self._sides(at, direction, step, results, upstream)
            if sides and not _agree(claim, sides):  # a solver's result moves in steps as large as its tolerance
                coarse = self._sides(at, direction, _COARSE * step, results, upstream)[0]
                sides = coarse if coarse and claim and _agree(claim, coarse) else sides
            if sides:
                slopes.append(Slope(claim, *sides))
            noise = max(noise, rounding)
        is_passed_on = any(
            weights.size == x.size and ((claimed == weights.ravel()) | (claimed == 0)).all() for weights in upstream
        )
        return InputTested(at, tuple(slopes), noise, grad is None, is_passed_on and bool(claimed.any()))

    def _sides(
        self, at: int, direction: Array, step: float, results: list[Array], upstream: list[Array]
    ) -> tuple[list[float], float]:
        """Give the slopes backwards and forwards along a direction, or none, and how much of them may be rounding."""
        flat, sides, noise = self._inputs[at].ravel(), [], 0.0
        for sign in (-1, 1):
            moved = flat + sign * step * direction
            taken = float(np.nan_to_num(moved - flat) @ direction) / (float(direction @ direction) or 1.0)
            changed = self._run([_like(x, moved) if place == at else x for place, x in enumerate(self._arguments)])
            if not taken or [new.shape for new in changed] != [old.shape for old in results]:
                return [], noise
            each = list(zip(changed, results, upstream))
            sides.append(
                sum(float(((new - old).astype(np.float64) * weights).sum()) for new, old, weights in each) / taken
            )
            touched = sum(float(np.linalg.norm(old * weights * (new != old))) for new, old, weights in each)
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
    """Are both measured slopes within 3% of the claimed one?"""
    return all(abs(side - claim) <= 0.03 * abs(claim) for side in sides)


def _distinct_share(array: Array) -> float:
    """Return the share of distinct magnitudes among the elements, leaving out the commonest.

    It is low after quantising.
    """
    counts = np.unique(np.abs(array.ravel()[:4096]), return_counts=True)[1]
    if counts.sum() < 16:
        return 1.0
    rest = int(counts.sum() - counts.max())
    return (len(counts) - 1) / rest if rest else 0.0
