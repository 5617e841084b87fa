"""A Vector's arithmetic: each method picks a rule of arithmetic.py and runs it on its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..execution import ranks
from ..memory.layout import Layout
from ..memory.operand import DictOperand, from_array
from ..tracing.trace import Spread, split_seed
from . import arithmetic, coercion
from .arithmetic import NO_NUMBERS, Operation

Self = TypeVar("Self", bound="Algebra[Any]")
Result = TypeVar("Result")  # the class of a new Vector

_FILL, _ADD, _MUL = Operation(arithmetic.copy), Operation(arithmetic.add), Operation(arithmetic.mul)
_DIV, _POWER = Operation(arithmetic.div), Operation(arithmetic.power)
_LERP, _DOT = Operation(arithmetic.lerp), Operation(arithmetic.dot)
_SUM, _NORM, _NORMS = map(arithmetic.routine, (arithmetic.total_sum, arithmetic.norm, arithmetic.norms))
_EXTREMES = arithmetic.routine(arithmetic.extremes)
_PERTURB, _PERTURB_MANY = map(arithmetic.routine, (arithmetic.perturb, arithmetic.perturb_many))


def _is_list(value: Any) -> bool:
    return type(value) not in (float, int) and (isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0)


def _binary(name: str, covers: bool = True) -> Callable[[Algebra[Result], Any], Result]:
    operation = Operation(arithmetic.OPERATORS[name])

    def method(self: Algebra[Result], other: Any) -> Result:
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._like(self._apply(operation, other, {}, covers))

    return method


def _unary(name: str, covers: bool = True) -> Callable[[Algebra[Result]], Result]:
    routine = arithmetic.routine(arithmetic.OPERATORS[name])

    def method(self: Algebra[Result]) -> Result:
        return self._like(routine.run((self._covered if covers else self._weights,), NO_NUMBERS))

    return method


@untraced
class Algebra(coercion.Addressed, Generic[Result]):
    """In-place methods compute in float32 or wider, and store 16-bit results with `rounding`."""

    def _apply(self, operation: Operation, other: Any, numbers: dict[str, Any], covers: bool = True) -> Any:
        """Runs a rule of this Vector and `other`, which is a number or an operand."""
        if isinstance(other, Algebra):
            if not (covers and self._covers):
                return operation.on_operand.run((self._weights, other._weights), [numbers])
        elif isinstance(other, dict):
            return operation.on_operand.run((self._covered if covers else self._weights, DictOperand(other)), [numbers])
        elif type(other) is float or coercion.is_scalar(other):
            numbers["other"] = other if type(other) is float else from_array(other)
            return operation.on_number.run((self._covered if covers else self._weights,), [numbers])
        if covers:
            return operation.on_operand.run(coercion.gather(self, (other,)), [numbers])
        return operation.on_operand.run((self._weights, coercion.operand(other, self._weights)), [numbers])

    def _apply_several(
        self, function: Callable[..., Any], arguments: dict[str, Any], rounding: str, covers: bool = True
    ) -> None:
        """The same where each of `arguments` is a number, None or an operand."""
        names, others, numbers = ["x"], [], {"rounding": rounding}
        for name, value in arguments.items():
            if isinstance(value, Algebra) or not (value is None or coercion.is_scalar(value)):
                names.append(name)
                others.append(value)
            else:
                numbers[name] = from_array(value)
        if covers:
            operands = coercion.gather(self, others)
        else:
            operands = (self._weights, *[coercion.operand(other, self._weights) for other in others])
        arithmetic.routine(function, tuple(names)).run(operands, [numbers])

    def copy_(self: Self, other: Any) -> Self:
        """Copies the values of an operand, rounding to nearest."""
        if not isinstance(other, Algebra) and coercion.is_scalar(other):
            return self.fill_(other)
        arithmetic.COPY.run(coercion.gather(self, (other,)), NO_NUMBERS)
        return self

    def swap_(self: Self, other: Any) -> Self:
        """Exchanges values with `other`, and buffers too if either is a Snapshot. The dtypes must agree."""
        if isinstance(other, np.ndarray) and not np.shares_memory(other, from_array(other).numpy()):
            raise ValueError("The array is read-only or reversed, so it cannot take the weights. Pass its copy().")
        operands = coercion.gather(self, (other,), covers=getattr(other, "_covers", False))
        own, theirs = operands[0].check(), operands[1].check()
        if own is not theirs:
            own.derived(("swappable", theirs), lambda: _require_same_dtypes(own, theirs))
        arithmetic.SWAP.run(operands, NO_NUMBERS)
        return self

    def fill_(self: Self, value: Any) -> Self:
        if not coercion.is_scalar(value):
            raise TypeError(f"fill_ takes a number or a 0-d tensor; got {type(value).__name__}. Use copy_.")
        self._apply(_FILL, value, {})
        return self

    def add_(self: Self, other: Any, *, alpha: Any = 1, rounding: str = "stochastic") -> Self:
        self._apply(_ADD, other, {"alpha": alpha, "rounding": rounding})
        return self

    def sub_(self: Self, other: Any, *, alpha: Any = 1, rounding: str = "stochastic") -> Self:
        self._apply(_ADD, other, {"alpha": -alpha, "rounding": rounding})
        return self

    def mul_(self: Self, other: Any, *, rounding: str = "stochastic") -> Self:
        self._apply(_MUL, other, {"rounding": rounding})
        return self

    def div_(self: Self, other: Any, *, rounding: str = "stochastic") -> Self:
        self._apply(_DIV, other, {"rounding": rounding})
        return self

    def pow_(self: Self, exponent: Any, *, rounding: str = "stochastic") -> Self:
        self._apply(_POWER, exponent, {"rounding": rounding})
        return self

    def lerp_(self: Self, end: Any, weight: Any, *, rounding: str = "stochastic") -> Self:
        """Moves `weight` of the way to `end`. Each is a number or an operand."""
        if type(weight) is float:
            self._apply(_LERP, end, {"weight": weight, "rounding": rounding})
        else:
            self._apply_several(arithmetic.lerp, {"other": end, "weight": weight}, rounding)
        return self

    def clamp_(self: Self, min: Any = None, max: Any = None) -> Self:
        if min is None and max is None:
            raise ValueError("clamp_ needs min, max or both.")
        self._apply_several(arithmetic.clamp, {"min": min, "max": max}, "nearest")
        return self

    def masked_fill_(self: Self, mask: Any, value: Any) -> Self:
        """Sets the weights where `mask` is true to `value`, a number or an operand."""
        self._apply_several(arithmetic.masked_fill, {"mask": mask, "value": value}, "nearest", covers=False)
        return self

    def perturb_(self: Self, sigma: Any, *, seed: Any = None, rounding: str = "stochastic") -> Self:
        """Adds Gaussian noise of standard deviation `sigma` to the weights. The noise is never stored.

        With lists of sigmas and seeds, it adds the sum of their noises in one pass.
        """
        if not _is_list(sigma) and not _is_list(seed):
            # A sigma that lies on a GPU stays unread, so that the host does not wait for it.
            if not getattr(sigma, "is_cuda", False) and not math.isfinite(sigma):
                raise ValueError(f"sigma must be finite; got {sigma}.")
            _PERTURB.run((self._weights,), [{"sigma": sigma, "seed": seed, "rounding": rounding}])
            return self
        sigmas = torch.as_tensor(sigma, dtype=torch.float64)
        if not _is_list(seed) or sigmas.shape not in ((), (len(seed),)):
            seeds = len(seed) if _is_list(seed) else "no list of"
            raise ValueError(
                f"perturb_ takes one seed for each sigma; got sigmas of shape {tuple(sigmas.shape)} and {seeds} seeds."
            )
        if not sigmas.isfinite().all():
            raise ValueError(f"Every sigma must be finite; got {sigmas[~sigmas.isfinite()][0]}.")
        if len(seed):
            seeds = seed.tolist() if hasattr(seed, "tolist") else seed
            halves = torch.tensor(list(map(split_seed, seeds)), dtype=torch.float64, device="cpu").T
            columns = (Spread(values[None], members=True) for values in (sigmas.expand(len(seed)), *halves))
            numbers = dict(zip(("sigmas", "seeds_low", "seeds_high"), columns), rounding=rounding)
            _PERTURB_MANY.run((self._weights,), [numbers], members=len(seed))
        return self

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = add_, sub_, mul_, div_, pow_
    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__, __truediv__, __rtruediv__ = map(_binary, ("sub", "rsub", "div", "rdiv"))
    _pow, __rpow__ = _binary("pow"), _binary("rpow")
    __neg__, sqrt, square, sign = map(_unary, ("neg", "sqrt", "square", "sign"))
    __abs__ = abs = _unary("abs")
    __lt__, __le__, __gt__, __ge__ = (_binary(name, covers=False) for name in ("lt", "le", "gt", "ge"))
    __eq__: Any = _binary("eq", covers=False)
    __ne__: Any = _binary("ne", covers=False)
    __and__ = __rand__ = _binary("bitwise_and", covers=False)
    __or__ = __ror__ = _binary("bitwise_or", covers=False)
    __xor__ = __rxor__ = _binary("bitwise_xor", covers=False)
    __invert__ = _unary("bitwise_not", covers=False)
    isfinite, isnan, isinf = (_unary(name, covers=False) for name in ("isfinite", "isnan", "isinf"))
    __hash__ = object.__hash__
    __array_ufunc__ = None

    def __pow__(self, exponent: Any) -> Result:
        shortcut = {2: self.square, 0.5: self.sqrt}.get(exponent) if type(exponent) in (int, float) else None
        return shortcut() if shortcut else self._pow(exponent)

    # Reductions, over the weights. They are 0-d tensors on the first weight's device, in float32 or wider.

    def sum(self) -> Tensor:
        return _SUM.run((self._weights,), NO_NUMBERS)

    def mean(self) -> Tensor:
        """Of a mask, the share that is true."""
        return self.sum() / self._weights.layout.whole_numel

    def max(self) -> Tensor:
        """The largest value, or NaN if there is one."""
        return self._extremes(largest=True).max()

    def min(self) -> Tensor:
        """The smallest value, or NaN if there is one."""
        return self._extremes(largest=False).min()

    def _extremes(self, largest: bool) -> Tensor:
        if not self._weights.check().whole_numel:
            raise ValueError("The Vector has no elements, so none is the largest or the smallest.")
        return _EXTREMES.run((self._weights,), [{"largest": largest}])

    def any(self) -> Tensor:
        """Whether some value is true, or not zero."""
        return self.norm(0) > 0

    def all(self) -> Tensor:
        """Whether every value is true, or not zero."""
        return self.norm(0) == self._weights.layout.whole_numel

    def dot(self, other: Any) -> Tensor:
        return self._apply(_DOT, other, {}, covers=False)

    def norm(self, p: float = 2) -> Tensor:
        if math.isinf(p):
            return self.norms(p).max() if p > 0 else self.norms(p).min()
        return _NORM.run((self._weights,), [{"p": p}])

    def kthvalue(self, k: int, *, magnitude: bool = False) -> Tensor:
        """The k-th smallest value, or magnitude, counting from 1. It selects, and neither sorts nor copies.

        >>> flat = fp.flatten(torch.nn.Linear(2, 1)).load_vector(torch.tensor([2.0, -3.0, 1.0]))
        >>> flat.kthvalue(1), flat.kthvalue(1, magnitude=True)
        (tensor(-3.), tensor(1.))
        """
        return ranks.kthvalue(self._weights, k, magnitude)

    def norms(self, p: float = 2) -> Tensor:
        """One norm for each name."""
        return _NORMS.run((self._weights,), [{"p": p}])


def _require_same_dtypes(own: Layout, theirs: Layout) -> bool:
    for segment, entry in zip(own.segments, own.pair(theirs)):
        if segment.dtype != theirs.segments[entry].dtype:
            raise TypeError(
                f"{segment.name!r} is {segment.dtype} here and {theirs.segments[entry].dtype} in the other, "
                "so swapping would round one of them. Use `with flat.preserved(): flat.copy_(other)`."
            )
    return True
