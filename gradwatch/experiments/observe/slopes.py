"""Measures a custom Function's slopes by finite differences, beside those that its backward claims."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwatch.experiments.events import InputTested, Slope
from gradwatch.experiments.observe import safety
from gradwatch.experiments.observe.safety import CannotRun
from gradwatch.model.errors import own_failure
from gradwatch.observe import private
from gradwatch.observe.random_state import same_random_state

_COORDINATES = 12
_MOST_INPUTS = 6
_STEPS = {torch.float64: 3e-4, torch.float32: 2e-3}
"""Relative to an input's typical size. A Function may work in float32 whatever it is given, so neither is tiny."""
_COARSE = 30
_SMALL = 2.0**-20


class Measured(NamedTuple):
    inputs: tuple[InputTested, ...]
    is_identity: bool
    has_few_levels: bool
    is_linear: bool
    keeps_zero: bool


def backward_code(function: Any) -> CodeType | None:
    code: CodeType | None = getattr(inspect.unwrap(function.backward), "__code__", None)
    return code


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def measure(function: Any, arguments: Sequence[Any], used: Container[int] | None) -> Measured:
    """In float64, or in float32 for a Function that cannot work in that. Only the `used` results count, if known."""
    failure = "has no floating result"
    with (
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
    def __init__(self, function: Any, arguments: Sequence[Any], dtype: torch.dtype) -> None:
        self._function, self._dtype = function, dtype
        self._positions = [at for at, one in enumerate(arguments) if isinstance(one, Tensor) and one.requires_grad]
        self._arguments = [
            one.detach().to(dtype) if isinstance(one, Tensor) and one.is_floating_point() else one for one in arguments
        ]
        self._outputs: list[int] = []
        """The place of each floating result among all the results."""
        self._generator = torch.Generator().manual_seed(0)

    def _run(self, arguments: Sequence[Any], upstream: Sequence[Tensor] = ()) -> list[Any]:
        """The floating results, or the gradients for `upstream`. Every call starts from the same random state."""
        fresh = [
            one.clone().requires_grad_(at in self._positions).clone() if isinstance(one, Tensor) else one
            for at, one in enumerate(arguments)
        ]
        try:
            with safety.quietly():
                made = self._function.apply(*fresh)
                tensors = [one for one in (made if isinstance(made, tuple) else (made,)) if isinstance(one, Tensor)]
                if not (results := [one for one in tensors if one.requires_grad]):
                    raise TypeError
                if not upstream:
                    self._outputs = [one.output_nr for one in results]
                    return [one.detach().clone() for one in results]
                given = iter(upstream)
                grads = [next(given).clone() if one.requires_grad else None for one in tensors]
                return self._backward(results[0].grad_fn, made, grads)
        except own_failure() as error:
            raise _Raised(f"raised {type(error).__name__} when it was run again") from None

    def _backward(self, node: Any, made: Any, grads: list[Tensor | None]) -> list[Tensor | None]:
        each = iter(grads)
        results = made if isinstance(made, tuple) else (made,)
        given = [
            (grad if (grad := next(each)) is not None else torch.zeros_like(one)) if isinstance(one, Tensor) else None
            for one in results
        ]
        if not private.is_custom(node):
            raise TypeError
        with torch.no_grad():
            claimed = node.apply(*given)
        claimed = claimed if isinstance(claimed, tuple) else (claimed,)
        return [
            None
            if claimed[at] is None
            else claimed[at].detach().sum_to_size(self._arguments[at].shape).double().clone()
            for at in self._positions
        ]

    def measure(self, used: Container[int] | None) -> Measured:
        results, again = self._run(self._arguments), self._run(self._arguments)
        if not all(bool(one.isfinite().all()) for one in results):
            raise CannotRun("gives values that are not finite")
        if not all(map(torch.equal, results, again)):
            raise CannotRun("does not give the same result twice")
        if any(one.dtype is not self._dtype for one in results):
            raise _Raised("works in too few bits for finite differences")
        upstream = [torch.randn(one.shape, generator=self._generator, device="cpu").to(one) for one in results]
        upstream = [one * (used is None or index in used) for one, index in zip(upstream, self._outputs)]
        claimed, small, zero = (self._run(self._arguments, [it * one for one in upstream]) for it in (1, _SMALL, 0))
        if not all(bool(one.isfinite().all()) for one in claimed if one is not None):
            raise CannotRun("gives gradients that are not finite")
        if not _are_close(claimed, self._run(self._arguments, upstream)):
            raise CannotRun("does not give the same gradient twice")
        if self._is_estimate(results, upstream, claimed):
            raise CannotRun("estimates its gradient at random, which is taken as meant")
        inputs = [self._arguments[at] for at in self._positions]
        pairs = [(one, other) for one, other in zip(claimed, small) if one is not None and other is not None]
        tested = zip(self._positions[:_MOST_INPUTS], claimed)
        return Measured(
            tuple(self._slopes(at, grad, results, upstream) for at, grad in tested if self._arguments[at].numel()),
            any(
                one.numel() == x.numel() and torch.equal(one.flatten(), x.flatten()) for one in results for x in inputs
            ),
            _levels(results[0]) < 0.5 < _levels(inputs[0]),
            all(float((one - other / _SMALL).norm()) <= 0.01 * float(one.norm()) for one, other in pairs),
            not any(bool(one.nan_to_num(0.0).any()) for one in zero if one is not None),
        )

    def _slopes(self, at: int, grad: Tensor | None, results: list[Tensor], upstream: list[Tensor]) -> InputTested:
        x = self._arguments[at]
        step = _STEPS[self._dtype] * (float(x.abs().mean()) or 1.0)
        claimed = torch.zeros_like(x).flatten() if grad is None else grad.flatten()
        # Half where backward claims a slope, since a sparse one would otherwise never be met.
        order = torch.randperm(x.numel(), generator=self._generator, device="cpu").to(x.device)
        coordinates = [*order[claimed[order] != 0][: _COORDINATES // 2].tolist(), *order[:_COORDINATES].tolist()]
        slopes: list[Slope] = []
        noise, tangent = 0.0, _tangent_at(x)
        for index in list(dict.fromkeys(coordinates))[:_COORDINATES]:
            direction = tangent(torch.zeros_like(claimed, dtype=x.dtype).index_fill_(0, order.new_tensor([index]), 1))
            claim = float(claimed.double() @ direction.double())
            sides, rounding = self._sides(at, direction, step, results, upstream)
            if sides and not _agree(claim, sides):  # a solver's result moves in steps as large as its tolerance
                coarse = self._sides(at, direction, _COARSE * step, results, upstream)[0]
                sides = coarse if coarse and claim and _agree(claim, coarse) else sides
            slopes, noise = slopes + ([Slope(claim, *sides)] if sides else []), max(noise, rounding)
        is_passed_on = grad is not None and any(
            one.numel() == grad.numel() and bool(((claimed == one.flatten()) | (claimed == 0)).all())
            for one in upstream
        )
        return InputTested(at, tuple(slopes), noise, grad is None, is_passed_on and bool(claimed.any()))

    def _sides(
        self, at: int, direction: Tensor, step: float, results: list[Tensor], upstream: list[Tensor]
    ) -> tuple[list[float], float]:
        """The slopes backwards and forwards along a direction, or none, and how much of them may be rounding."""
        x, sides, noise = self._arguments[at], [], 0.0
        for sign in (-1, 1):
            moved = x.flatten() + sign * step * direction
            taken = float((moved - x.flatten()).nan_to_num() @ direction) / (float(direction @ direction) or 1.0)
            changed = self._run([moved.view(x.shape) if it == at else one for it, one in enumerate(self._arguments)])
            if not taken or [one.shape for one in changed] != [one.shape for one in results]:
                return [], noise
            each = list(zip(changed, results, upstream))
            sides.append(sum(float(((new - old).double() * v).sum()) for new, old, v in each) / taken)
            touched = sum(float((old * v * (new != old)).norm()) for new, old, v in each)
            noise = max(noise, 4 * torch.finfo(self._dtype).eps * touched / step)
        return sides, noise

    def _is_estimate(self, results: list[Tensor], upstream: list[Tensor], claimed: list[Any]) -> bool:
        """Do other random numbers give the same results, and other gradients?"""
        with same_random_state():
            torch.rand(1, device=results[0].device)  # seeding would also reach devices that have yet to start
            again, claimed_again = self._run(self._arguments), self._run(self._arguments, upstream)
        return all(map(torch.equal, results, again)) and not _are_close(claimed, claimed_again)


def _are_close(grads: list[Tensor | None], others: list[Tensor | None]) -> bool:
    return all(grad is None or other is None or torch.allclose(grad, other) for grad, other in zip(grads, others))


def _tangent_at(x: Tensor) -> Callable[[Tensor], Tensor]:
    """Keeps a flat direction among the symmetric matrices, the distributions or the unit vectors, if `x` is one.

    What a backward claims across such a set is cancelled by the operation that put `x` on it.
    """

    def projected(direction: Tensor) -> Tensor:
        change = direction.view(x.shape)
        if is_symmetric:
            return ((change + change.mT) / 2).flatten()
        if is_distribution:
            return (change - x * change.sum(-1, keepdim=True)).flatten()
        return (change - x * (x * change).sum(-1, keepdim=True)).flatten() if is_unit else direction

    has_rows = x.ndim > 0 and x.shape[-1] > 1
    is_symmetric = has_rows and x.shape[-2:-1] == x.shape[-1:] and bool(x.any()) and torch.allclose(x, x.mT, atol=1e-6)
    is_distribution = has_rows and bool((x >= 0).all() and ((x.sum(-1) - 1).abs() < 1e-5).all())
    is_unit = has_rows and bool(((x.square().sum(-1) - 1).abs() < 1e-5).all())
    return projected


def _agree(claim: float, sides: Sequence[float]) -> bool:
    return all(abs(side - claim) <= 0.03 * abs(claim) for side in sides)


def _levels(tensor: Tensor) -> float:
    """The share of its elements other than the commonest that have a size of their own."""
    counts = tensor.flatten()[:4096].abs().unique(return_counts=True)[1]
    if int(counts.sum()) < 16:
        return 1.0
    rest = int(counts.sum() - counts.max())
    return (len(counts) - 1) / rest if rest else 0.0
