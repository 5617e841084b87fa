"""Reductions: over one parameter, over the whole model, and over the members of a stack."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...kernels import ir
from ...kernels.ir import BOOL, DTYPES, F32, F64, I64, NARROW
from ...kernels.maps import Map
from ...kernels.ops import MEMBER
from ...kernels.script import Along
from ...kernels.stages import Form
from .. import stages
from ..errors import NoKernel, Unfusable
from ..numbers import Number
from ..values import Selection, Value, as_value, current, promote, typed
from .creation import cast
from .elementwise import clamp, compute, div, is_literal, power, sub
from .shapes import axis_of, ndim
from .table import FUNCTIONS, fuses


def _axes(value: Value, dim: Any) -> set[int] | None:
    """None stands for all."""
    dims = dim if isinstance(dim, (tuple, list, range)) else [dim]
    if dim is None or not dims:
        return None
    if not all(isinstance(each, Number) or hasattr(type(each), "__index__") for each in dims):
        raise NoKernel
    axes = {axis_of(each, value.sizes) for each in dims}
    if len(axes) < len(dims):
        raise NoKernel
    return axes


def _filled(value: Value, selection: Selection, kind: str) -> Value:
    """With the reduction's identity in place of the elements that are not selected."""
    lowest = -math.inf if value.dtype.is_floating_point else 0 if value.dtype == torch.bool else -(1 << 63)
    node = ir.where(selection.mask, value.node, 0 if kind == "sum" else lowest)
    return Value(node, value.dtype, True, selection.extent)


def _reduce(kind: str, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    (value,) = promote(input)
    if isinstance(value.extent, Selection) and dim is None and not keepdim:
        return _reduce(kind, _filled(value, value.extent, kind))
    if kind == "sum" and is_literal(dim, 0) and value.node.axes & MEMBER:
        (term,) = promote(value, floating=True)
        return Value(ir.node("fold", term.node.type, term.node), term.dtype, term.elementwise)
    dtype = value.dtype if value.dtype.is_floating_point or kind == "max" else torch.int64
    axes, sizes = _axes(value, dim), current.trace.sizes
    if axes is None:
        shape = (1,) * int(ndim(value)) if keepdim else ()
    else:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(value.sizes))
        shape = kept if keepdim else tuple(size for axis, size in enumerate(kept) if axis not in axes)
    if not value.elementwise:
        return typed(value.node, dtype, False, shape or None)
    if all(size == 1 for size in shape):
        summed = value.node.to({BOOL: F32, I64: F64}.get(value.node.type, value.node.type))
        other = () if value.extent is None or value.count == sizes.product(sizes.of()) else (value.count,)
        return typed(ir.node("reduce", F64, summed, attr=(kind, True, *other)), dtype, False, shape or None)
    node = value.node
    if kept != value.sizes:
        sizes.product(value.sizes)
        strides = (0 if size == 1 else stride for size, stride in zip(kept, sizes.strides(kept)))
        along, node = (
            Along(kind, sizes.product(kept), Map(value.sizes, tuple(strides))),
            node.to(F32 if node.type == F32 else F64),
        )
        node = ir.decode(ir.node("along", node.type, node, attr=along), DTYPES[node.type])
    return Value.of_shape(typed(node, dtype, True).node, dtype, shape)


def _rounded_once(reduction: Callable[[Value], Value], input: Any, dtype: torch.dtype | None = None) -> Value:
    """As in torch, a reduction of 16-bit values works in float32."""
    value = cast(input, dtype)
    return cast(reduction(cast(value, torch.float32)), value.dtype) if value.dtype in NARROW else reduction(value)


@fuses("sum")
def _sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _reduce("sum", cast(input, dtype), dim, keepdim)


def _count(input: Value, dim: Any) -> Value:
    axes, sizes = _axes(input, dim), current.trace.sizes
    if isinstance(input.extent, Selection):
        return _sum(Value(input.extent.mask, torch.bool, True, input.extent.extent))
    if axes is None and input.like_parameter:
        return typed(ir.field("numel"), torch.int64, False)
    reduced = [size for axis, size in enumerate(input.sizes) if axes is None or axis in axes]
    count = sizes.number(sizes.product(reduced)) if input.elementwise else 1
    if is_literal(count, 1):
        return typed(ir.const(1, I64), torch.int64, False)
    # A scalar for each set of axes, so that square matrices number theirs as others do, and take the same code.
    recorder = current.trace.recorder
    own = recorder.let("({}, {})[0]", count, str(sorted(axis - len(input.sizes) for axis in axes or ())))
    return typed(recorder.scalar(own), torch.int64, False)


@fuses("mean")
def _mean(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _rounded_once(lambda x: div(_sum(x, dim, keepdim), _count(x, dim)), input, dtype)


@fuses("amax")
def _amax(input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    return _reduce("max", input, dim, keepdim)


@fuses("amin")
def _amin(input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    def flip(value: Any) -> Value:
        return compute(lambda x: -x if x.type in ir.FLOATS else ~x, value)

    return flip(_amax(flip(input), dim, keepdim))


def _extreme(name: str, pairwise: str, whole: Callable[..., Value]) -> Callable[..., Any]:
    """`max` and `min` take another tensor or a dimension. An int keyword is the latter."""

    def function(input: Any, other: Any = None, keepdim: bool = False, *, dim: Any = None) -> Any:
        if isinstance(other, (Value, torch.Tensor)) or (isinstance(other, Number) and type(other.value) is float):
            return FUNCTIONS[pairwise](input, other)
        if isinstance(other, float):
            raise Unfusable("compares a tensor with a number by max or min", "Use clamp(min=) or clamp(max=).")
        dim = dim if other is None else other
        if dim is None:
            return whole(input)
        values, sizes = whole(input, operator.index(dim), keepdim), current.trace.sizes
        # Most rules use the values alone, and then the stage never runs.
        reordered, axis = sizes.reordered, axis_of(dim, input.sizes) - max(len(input.sizes), 1)
        forms = [Form(values.sizes, torch.int64)]
        (indices,) = stages.known(
            f"arg{name}", getattr(torch, f"arg{name}"), (input, axis, keepdim), forms, bool(input.sizes)
        )
        sizes.reordered = reordered
        return getattr(torch.return_types, name)((values, indices))

    return function


fuses("max")(_extreme("max", "maximum", _amax))
fuses("min")(_extreme("min", "minimum", _amin))


def _norm_of(value: Value, order: Any, *along: Any) -> Value:
    if order is None or order == "fro" or order == 2:
        return FUNCTIONS["sqrt"](_sum(power(value, 2), *along))
    if isinstance(order, str):
        raise NoKernel
    magnitude = FUNCTIONS["abs"](value)
    if order == 1:
        return _sum(magnitude, *along)
    if order == 0:
        return cast(_sum(FUNCTIONS["ne"](value, 0), *along), value.dtype)
    if order == math.inf:
        return clamp(_amax(magnitude, *along), min=0)
    return _amin(magnitude, *along) if order == -math.inf else power(_sum(power(magnitude, order), *along), 1 / order)


@fuses("norm")
def _norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _rounded_once(lambda x: _norm_of(promote(x, floating=True)[0], p, dim, keepdim), input, dtype)


@fuses("linalg_vector_norm")
def _vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _norm(x, ord, dim, keepdim, dtype=dtype)


@fuses("linalg_norm")
def _linalg_norm(input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if ord is not None and ord != "fro":
        axes = ndim(as_value(input)) if dim is None else len(dim) if isinstance(dim, (tuple, list)) else 1
        if axes > 1:
            raise NoKernel
    return _norm(input, ord, dim, keepdim, dtype=dtype)


@fuses("linalg_matrix_norm")
def _matrix_norm(
    input: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Value:
    return _linalg_norm(input, ord, dim, keepdim, dtype=dtype)


def _spread(finish: Callable[[Value], Value]) -> Callable[..., Value]:
    def function(
        input: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Value:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        degrees = clamp(sub(_count(input, dim), int(unbiased) if correction is None else correction), min=0)

        def spread(x: Value) -> Value:
            return finish(div(_sum(power(sub(x, _mean(x, dim, dim is not None)), 2), dim, keepdim), degrees))

        return _rounded_once(spread, input)

    return function


def _counted(comparison: str, term: Callable[[Any], Value]) -> Callable[..., Value]:
    def function(input: Value, dim: Any = None, keepdim: bool = False) -> Value:
        if isinstance(dim, (tuple, list)) and not dim:  # these two then reduce nothing
            raise NoKernel
        return FUNCTIONS[comparison](_sum(term(input), dim, keepdim), 0)

    return function


fuses("var")(_spread(lambda variance: variance))
fuses("std")(_spread(FUNCTIONS["sqrt"]))
fuses("dot", "vdot")(lambda input, other: _rounded_once(lambda x: _sum(FUNCTIONS["mul"](x, other)), input))
fuses("dist")(lambda input, other, p=2: _norm(sub(input, other), p))
fuses("count_nonzero")(lambda input, dim=None: _sum(cast(input, torch.bool), dim))
fuses("any")(_counted("gt", lambda input: cast(input, torch.bool)))
fuses("all")(_counted("eq", FUNCTIONS["logical_not"]))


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
