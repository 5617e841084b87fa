"""The rules behind a Vector's methods and operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..execution.routine import Routine
from ..tracing.functions import seeded_normal, total


def copy(x: Tensor, other: Tensor) -> None:
    x.copy_(other)


def swap(x: Tensor, other: Tensor) -> None:
    kept = x.clone()
    x.copy_(other)
    other.copy_(kept)


def store(x: Tensor, other: Tensor) -> None:
    """A copy that counts as arithmetic, and so rounds stochastically."""
    x.copy_(other * 1)


def add(x: Tensor, other: Tensor, *, alpha: float) -> None:
    x.add_(other, alpha=alpha)


def sub(x: Tensor, other: Tensor, *, alpha: float) -> None:
    x.sub_(other, alpha=alpha)


def addcmul(x: Tensor, first: Tensor, second: Tensor, *, value: float) -> None:
    x += value * first * second


def addcdiv(x: Tensor, first: Tensor, second: Tensor, *, value: float) -> None:
    x += value * first / second


def mul(x: Tensor, other: Tensor) -> None:
    x.mul_(other)


def div(x: Tensor, other: Tensor) -> None:
    x.div_(other)


def lerp(x: Tensor, other: Tensor, weight: Tensor) -> None:
    x.lerp_(other, weight)


def clamp(x: Tensor, min: Tensor | None, max: Tensor | None) -> None:
    x.clamp_(min, max)


def _boolean(mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise TypeError(f"The mask holds {mask.dtype}, not booleans. Compare it first, as in mask != 0.")
    return mask


def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> None:
    x.copy_(torch.where(_boolean(mask), value, x))


def mark(x: Tensor, mask: Tensor) -> None:
    x.copy_(_boolean(mask))


def perturb(x: Tensor, *, sigma: float) -> None:
    x += sigma * torch.randn_like(x)


def perturb_many(x: Tensor, *, sigmas: Tensor, seeds_low: Tensor, seeds_high: Tensor) -> None:
    x += (sigmas * seeded_normal(seeds_low, seeds_high).to(x.dtype)).sum(0)


def _narrowed(result: Any, *sources: Any) -> Any:
    """Gives a floating result the dtype that torch would, had the sources not been widened."""
    floats = [
        source.stored for source in sources if getattr(source, "elementwise", False) and source.stored.is_floating_point
    ]
    return result.to(functools.reduce(torch.promote_types, floats)) if floats and result.is_floating_point() else result


def _operator(name: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def binary(x: Tensor, other: Tensor) -> Tensor:
        return _narrowed(function(other, x) if reflected else function(x, other), x, other)

    def unary(x: Tensor) -> Tensor:
        return _narrowed(function(x), x)

    chosen = unary if name in _UNARY else binary
    chosen.__name__ = name
    return chosen


_UNARY = ("neg", "abs", "sqrt", "square", "sign", "bitwise_not", "isfinite", "isnan", "isinf")
_BINARY = "add sub mul div pow lt le gt ge eq ne bitwise_and bitwise_or bitwise_xor"
OPERATORS = {name: _operator(name, getattr(torch, name)) for name in (*_UNARY, *_BINARY.split())}
OPERATORS |= {f"r{name}": _operator(name, getattr(torch, name), reflected=True) for name in ("sub", "div", "pow")}


def power(x: Tensor, other: Tensor) -> None:
    x.pow_(other)


def total_sum(x: Tensor) -> Tensor:
    return total(x)


def extremes(x: Tensor, *, largest: bool) -> Tensor:
    x = x if x.is_floating_point() else x.double()
    return x.max() if largest else x.min()


def dot(x: Tensor, other: Tensor) -> Tensor:
    return total(x * other)


def norm(x: Tensor, *, p: float) -> Tensor:
    if p == 2:
        return total(x * x).sqrt()
    if p == 0:
        return total(x != 0)
    if p == 1:
        return total(x.abs())
    return total(x.abs() ** p) ** (1 / p)


def norms(x: Tensor, *, p: float) -> Tensor:
    return x.norm(p)


@functools.cache
def routine(function: Callable[..., Any], names: tuple[str, ...] = ("x",)) -> Routine:
    """`function` with Vectors for `names` and numbers for its other arguments."""
    if function in (copy, swap) and len(names) > 1:
        return Routine(function, rounding="nearest", copies=True)
    return Routine(function, names=names, integers_from=1 if "other" in names else None)


class Operation:
    """A rule of `x` and `other`, for either kind of `other`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.on_number, self.on_operand = routine(function), routine(function, ("x", "other"))


NO_NUMBERS: list[Any] = [{}]
COPY, SWAP = (routine(function, ("x", "other")) for function in (copy, swap))
STORE, MARK = Routine(store), Routine(mark)
