"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...kernels import elementary, ir
from ...kernels.ir import BOOL, FLOATS, Node
from ..errors import NoKernel, Unfusable
from ..values import Value, as_held, as_value, expanded, promote, typed_like
from .table import FUNCTIONS, fuses


def compute(formula: Callable[..., Node], *sources: Any, floating: bool = False) -> Value:
    """`formula` on the sources in their common dtype, which with `floating` is no integer."""
    values = promote(*sources, floating=floating)
    result = formula(*(value.node for value in values))
    return typed_like(result, torch.bool if result.type == BOOL else values[0].dtype, values[0])


def held(source: Any) -> Value:
    """A 0-d tensor without its extra precision, for a function whose result jumps."""
    value = as_value(source)
    if value.number or value.elementwise:
        return value
    return Value(as_held(value, value.dtype), value.dtype, False, value.extent)


def _jumping(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda input: function(held(input))


def _unary(formula: Callable[[Node], Node], floating: bool = True) -> Callable[..., Value]:
    return lambda input: compute(formula, input, floating=floating)


def _binary(formula: Callable[[Node, Node], Node], floating: bool = False) -> Callable[..., Value]:
    return lambda input, other: compute(formula, input, other, floating=floating)


def _op(name: str) -> Callable[..., Node]:
    return lambda first, *others: first.apply(name, *others)


def _on_floats(name: str) -> Callable[[Node], Node]:
    return lambda x: x.apply(name) if x.type in FLOATS else x


def _truth(formula: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *nodes: formula(*(node.to(BOOL) for node in nodes))


def _comparison(formula: Callable[[Node, Node], Node]) -> Callable[..., Value]:
    def compare(input: Any, other: Any) -> Value:
        # A number is rounded to a 16-bit tensor's dtype first. As one signed bit, True would be less than False.
        a, b = (
            typed_like(each.node, torch.int64 if each.dtype == torch.bool else each.dtype, each)
            for each in promote(held(input), held(other))
        )
        return typed_like(formula(a.node, b.node), torch.bool, a)

    return compare


def _magnitude(x: Node) -> Node:
    return abs(x) if x.type in FLOATS else x if x.type == BOOL else ir.where(x < 0, -x, x)


def _ignoring_nan(name: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: ir.where(a.isnan(), b, ir.where(b.isnan(), a, a.apply(name, b)))


for _name in ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sigmoid"):
    FUNCTIONS[_name] = _unary(_op(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    FUNCTIONS[_name] = _unary(_on_floats(_name), floating=False)
for _names, _function in {
    "expit": FUNCTIONS["sigmoid"],
    "fix": FUNCTIONS["trunc"],
    "rsqrt": _unary(lambda x: 1 / x.apply("sqrt")),
    "reciprocal": _unary(lambda x: 1 / x),
    "frac": _unary(lambda x: x - x.apply("trunc")),
    "atan arctan": _unary(lambda x: x.apply("atan2", 1)),
    "isnan": _unary(Node.isnan),
    "isinf": _unary(lambda x: abs(x).eq(math.inf)),
    "isposinf": _unary(lambda x: x.eq(math.inf)),
    "isneginf": _unary(lambda x: x.eq(-math.inf)),
    "isfinite": _unary(lambda x: abs(x) < math.inf),
    "signbit": _unary(elementary.negative),
    "square": _unary(lambda x: x if x.type == BOOL else x * x, floating=False),
    "neg negative": _unary(operator.neg, floating=False),
    "abs absolute": _unary(_magnitude, floating=False),
    "sign sgn": _unary(lambda x: x if x.type == BOOL else x.apply("sign"), floating=False),
    "relu": _unary(lambda x: x.apply("maximum", 0), floating=False),
    "logical_not": _unary(_truth(operator.invert), floating=False),
    "mul multiply": _binary(lambda a, b: a & b if a.type == BOOL else a * b),
    "maximum": _binary(lambda a, b: a | b if a.type == BOOL else a.apply("maximum", b)),
    "minimum": _binary(lambda a, b: a & b if a.type == BOOL else a.apply("minimum", b)),
    "fmax": _binary(_ignoring_nan("maximum"), floating=True),
    "fmin": _binary(_ignoring_nan("minimum"), floating=True),
    "atan2 arctan2": _binary(_op("atan2"), floating=True),
    "copysign": _binary(_op("copysign"), floating=True),
    "lt less": _comparison(operator.lt),
    "le less_equal": _comparison(operator.le),
    "gt greater": _comparison(operator.gt),
    "ge greater_equal": _comparison(operator.ge),
    "eq": _comparison(Node.eq),
    "ne not_equal": _comparison(Node.ne),
    "logical_and": _binary(_truth(operator.and_)),
    "logical_or": _binary(_truth(operator.or_)),
    "logical_xor": _binary(_truth(operator.xor)),
}.items():
    fuses(*_names.split())(_function)
_JUMPING = "floor ceil trunc fix round frac sign sgn isinf isposinf isneginf isfinite logical_not"
for _name in _JUMPING.split():
    FUNCTIONS[_name] = _jumping(FUNCTIONS[_name])


def _bitwise(name: str) -> Callable[..., Value]:
    def function(*sources: Any) -> Value:
        if promote(*sources)[0].dtype.is_floating_point:
            raise Unfusable("uses & | ^ or ~ on floating-point values", "Compare them first, to get booleans.")
        return compute(operator.invert if name == "not" else _op(name), *sources)

    return function


for _name in ("and", "or", "xor", "not"):
    FUNCTIONS[f"bitwise_{_name}"] = _bitwise(_name)


def is_literal(number: Any, literal: float) -> bool:
    return type(number) in (int, float) and number == literal


@fuses("add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Value:
    if is_literal(alpha, 1):
        return compute(lambda a, b: a | b if a.type == BOOL else a + b, input, other)
    return compute(lambda a, b, c: b.apply("fma", c, a) if a.type in FLOATS else a + b * c, input, other, alpha)


@fuses("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Value:
    if promote(input, other)[0].dtype == torch.bool:
        raise Unfusable("subtracts booleans", "Use ^ or ~, or convert them with .float().")
    return compute(operator.sub, input, other) if is_literal(alpha, 1) else add(input, other, alpha=-alpha)


fuses("rsub")(lambda input, other, *, alpha=1: sub(other, input, alpha=alpha))


@fuses("div", "divide", "true_divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise NoKernel
    return compute(operator.truediv, input, other, floating=True)


_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: _op("sqrt"),
    -0.5: lambda x: 1 / x.apply("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@fuses("pow")
def power(input: Any, exponent: Any) -> Value:
    if type(exponent) in (int, float) and exponent in _POWERS:
        whole = type(exponent) is int and exponent > 0 and as_value(input).dtype != torch.bool
        return compute(_POWERS[exponent], input, floating=not whole)
    return compute(_op("pow"), input, exponent, floating=True)


@fuses("lerp")
def _lerp(input: Any, end: Any, weight: Any) -> Value:
    return compute(_op("lerp"), input, end, weight, floating=True)


@fuses("addcmul")
def _addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Value:
    return compute(lambda a, b, c, v: (v * b).apply("fma", c, a), input, tensor1, tensor2, value, floating=True)


@fuses("addcdiv")
def _addcdiv(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Value:
    return compute(lambda a, b, c, v: a + v * b / c, input, tensor1, tensor2, value, floating=True)


@fuses("where")
def where(condition: Any, input: Any, other: Any) -> Value:
    test = as_value(condition)
    if test.dtype != torch.bool:
        raise Unfusable(f"chooses by a {test.dtype} condition", "Compare it first, to get booleans.")
    _, a, b = promote(test, input, other)
    if test.elementwise and test.extent != a.extent:
        test = expanded(test, a.sizes)
    return typed_like(ir.where(test.node, a.node, b.node), a.dtype, a)


@fuses("clamp", "clip")
def clamp(input: Any, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        raise ValueError("clamp needs min or max.")
    result = input if min is None else FUNCTIONS["maximum"](input, min)
    return result if max is None else FUNCTIONS["minimum"](result, max)


fuses("clamp_min")(lambda input, min: clamp(input, min=min))
fuses("clamp_max")(lambda input, max: clamp(input, max=max))
fuses("hardtanh")(lambda input, min_val=-1.0, max_val=1.0: clamp(input, min_val, max_val))
fuses("softshrink")(lambda input, lambd=0.5: sub(input, clamp(input, -lambd, lambd)))


@fuses("nan_to_num")
def _nan_to_num(input: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    def formula(x: Node, nan: Node, high: Node, low: Node) -> Node:
        return ir.where(x.isnan(), nan, ir.where(x.eq(math.inf), high, ir.where(x.eq(-math.inf), low, x)))

    # That of float32 would be stored as infinity again.
    stored = as_value(input).stored
    largest = torch.finfo(stored if stored in ir.NARROW else promote(input, floating=True)[0].dtype).max
    defaults = zip((nan, posinf, neginf), (0.0, largest, -largest))
    return compute(formula, input, *(default if given is None else given for given, default in defaults), floating=True)
