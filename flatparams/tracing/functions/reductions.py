"""Reductions: over one parameter, over the whole model, and over the members of a stack."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...kernels import ir
from ...kernels.ir import BOOL, F32, F64, I64, NARROW
from ...kernels.ops import MEMBER
from ..errors import FALLBACK, Unfusable
from ..numbers import Number
from ..values import Value, as_value, current, promote, typed
from .creation import cast
from .elementwise import clamp, compute, div, is_literal, power, sub
from .shapes import ndim
from .table import FUNCTIONS, fuses


def _reduce(kind: str, input: Any, dim: Any = None) -> Value:
    (value,) = promote(input)
    if dim is not None:
        if kind == "sum" and is_literal(dim, 0) and value.node.axes & MEMBER:
            (term,) = promote(value, floating=True)
            return Value(ir.node("fold", term.node.type, term.node), term.dtype, term.elementwise)
        raise Unfusable(
            "reduces along a dimension", f"A fused reduction covers a whole parameter: drop dim=. {FALLBACK}"
        )
    dtype = value.dtype if value.dtype.is_floating_point or kind == "max" else torch.int64
    if not value.elementwise:
        return typed(value.node, dtype, False)
    summed = value.node.to({BOOL: F32, I64: F64}.get(value.node.type, value.node.type))
    return typed(ir.node("reduce", F64, summed, attr=(kind, True)), dtype, False)


def _rounded_once(reduction: Callable[[Value], Value], input: Any, dtype: torch.dtype | None = None) -> Value:
    """As in torch, a reduction of 16-bit values works in float32."""
    value = cast(input, dtype)
    return cast(reduction(cast(value, torch.float32)), value.dtype) if value.dtype in NARROW else reduction(value)


@fuses("sum")
def _sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _reduce("sum", cast(input, dtype), dim)


def _count(input: Value) -> Value:
    return typed(ir.field("numel") if input.elementwise else ir.const(1, I64), torch.int64, False)


@fuses("mean")
def _mean(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _rounded_once(lambda x: div(_sum(x, dim), _count(x)), input, dtype)


@fuses("amax")
def _amax(input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    return _reduce("max", input, dim)


@fuses("amin")
def _amin(input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    def flip(value: Any) -> Value:
        return compute(lambda x: -x if x.type in ir.FLOATS else ~x, value)

    return flip(_amax(flip(input), dim))


def _extreme(pairwise: str, whole: Callable[..., Value]) -> Callable[..., Value]:
    """`max` and `min` take another tensor or a dimension. An int keyword is the latter."""

    def function(input: Any, other: Any = None, keepdim: bool = False, *, dim: Any = None) -> Value:
        if isinstance(other, (Value, torch.Tensor)) or (isinstance(other, Number) and type(other.value) is float):
            return FUNCTIONS[pairwise](input, other)
        if isinstance(other, float):
            raise Unfusable("compares a tensor with a number by max or min", "Use clamp(min=) or clamp(max=).")
        return whole(input, dim if other is None else other)

    return function


fuses("max")(_extreme("maximum", _amax))
fuses("min")(_extreme("minimum", _amin))


def _norm_of(value: Value, order: Any, dim: Any) -> Value:
    if order is None or order == "fro" or order == 2:
        return FUNCTIONS["sqrt"](_sum(power(value, 2), dim))
    if isinstance(order, str):
        raise Unfusable(f"takes the {order!r} norm", FALLBACK)
    magnitude = FUNCTIONS["abs"](value)
    if order == 1:
        return _sum(magnitude, dim)
    if order == 0:
        return cast(_sum(FUNCTIONS["ne"](value, 0), dim), value.dtype)
    if order == math.inf:
        return clamp(_amax(magnitude, dim), min=0)
    return _amin(magnitude, dim) if order == -math.inf else power(_sum(power(magnitude, order), dim), 1 / order)


@fuses("norm")
def _norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _rounded_once(lambda x: _norm_of(promote(x, floating=True)[0], p, dim), input, dtype)


@fuses("linalg_vector_norm")
def _vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _norm(x, ord, dim, dtype=dtype)


@fuses("linalg_norm")
def _linalg_norm(input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if ord is not None and ord != "fro" and ndim(as_value(input)) > 1:
        remedy = f"For a norm over all elements, use x.norm(ord). {FALLBACK}"
        raise Unfusable("takes a matrix norm: torch.linalg.norm with an order is that", remedy)
    return _norm(input, ord, dim, dtype=dtype)


def _spread(finish: Callable[[Value], Value]) -> Callable[..., Value]:
    def function(
        input: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Value:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        degrees = clamp(sub(_count(input), int(unbiased) if correction is None else correction), min=0)
        return _rounded_once(lambda x: finish(div(_sum(power(sub(x, _mean(x, dim)), 2)), degrees)), input)

    return function


fuses("var")(_spread(lambda variance: variance))
fuses("std")(_spread(FUNCTIONS["sqrt"]))
fuses("dot", "vdot")(lambda input, other: _rounded_once(lambda x: _sum(FUNCTIONS["mul"](x, other)), input))
fuses("dist")(lambda input, other, p=2: _norm(sub(input, other), p))
fuses("count_nonzero")(lambda input, dim=None: _sum(cast(input, torch.bool), dim))
fuses("any")(lambda input, dim=None: FUNCTIONS["gt"](_sum(cast(input, torch.bool), dim), 0))
fuses("all")(lambda input, dim=None: FUNCTIONS["eq"](_sum(FUNCTIONS["logical_not"](input), dim), 0))


def total(value: Any) -> Any:
    """Inside a rule, the sum of `value` over the whole model: over every element, or every parameter if it is 0-d.

    >>> @fp.rule
    ... def normalize(g):
    ...     g /= fp.total(g * g).sqrt()
    >>> v = fp.Vector({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    >>> normalize(v)
    >>> v.to_vector()
    tensor([0.6000, 0.8000])
    """
    if not hasattr(current, "trace"):
        raise RuntimeError("fp.total works only inside a fused rule. Outside one, use Vector.sum().")
    term = as_value(value)
    summed = _sum(cast(term, torch.float32) if term.dtype in NARROW else term)
    part = summed.node.args[0] if term.elementwise and summed.node.op == "cast" else summed.node
    if part.op != "reduce" or part.attr[0] != "sum":
        part = ir.node("reduce", F64, summed.node.to(F64), attr=("sum", False))
    return typed(current.trace.total(part), summed.dtype, False)


def ranked_sum(stack: Any, low: int, high: int) -> Any:
    """In float64, the sum of the members ranked from `low` up to `high`, element by element. None may be NaN."""
    (value,) = promote(stack, floating=True)
    ranks = current.trace.members, int(low), int(high)
    return Value(ir.node("ranked", F64, value.node, attr=ranks), torch.float64, True)
