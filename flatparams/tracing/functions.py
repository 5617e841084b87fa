"""The torch functions that fuse, written on the ops of kernels/ops.py. Each also serves as a method, in place too."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..kernels import ir
from ..kernels.ir import BOOL, F32, F64, FLOATS, I64, MEMBER, NARROW, STORAGE, Node
from .errors import FALLBACK, Unfusable
from .numbers import Number
from .values import FUNCTIONS, Value, as_value, current, promote, typed

F = TypeVar("F", bound=Callable[..., Any])


def fuses(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def compute(formula: Callable[..., Node], *sources: Any, floating: bool = False) -> Value:
    values = promote(*sources, floating=floating)
    result = formula(*(value.node for value in values))
    return Value(result, torch.bool if result.type == BOOL else values[0].dtype, values[0].elementwise)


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


def _magnitude(x: Node) -> Node:
    return abs(x) if x.type in FLOATS else x if x.type == BOOL else ir.where(x < 0, -x, x)


def _ordered(formula: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    """As one signed bit, True would be less than False."""
    return lambda a, b: formula(a.to(I64), b.to(I64)) if a.type == BOOL else formula(a, b)


for _name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid"):
    FUNCTIONS[_name] = _unary(_op(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    FUNCTIONS[_name] = _unary(_on_floats(_name), floating=False)
for _names, _function in {
    "rsqrt": _unary(lambda x: 1 / x.apply("sqrt")),
    "reciprocal": _unary(lambda x: 1 / x),
    "log2": _unary(lambda x: x.apply("log") / math.log(2)),
    "log10": _unary(lambda x: x.apply("log") / math.log(10)),
    "exp2": _unary(lambda x: x.like(2).apply("pow", x)),
    "frac": _unary(lambda x: x - x.apply("trunc")),
    "isnan": _unary(Node.isnan),
    "isinf": _unary(lambda x: abs(x).eq(math.inf)),
    "isfinite": _unary(lambda x: abs(x) < math.inf),
    "square": _unary(lambda x: x * x, floating=False),
    "neg negative": _unary(operator.neg, floating=False),
    "abs absolute fabs": _unary(_magnitude, floating=False),
    "sign sgn": _unary(lambda x: x if x.type == BOOL else x.apply("sign"), floating=False),
    "relu": _unary(lambda x: x.apply("maximum", 0), floating=False),
    "logical_not": _unary(_truth(operator.invert), floating=False),
    "bitwise_not": _unary(operator.invert, floating=False),
    "mul multiply": _binary(operator.mul),
    "maximum": _binary(lambda a, b: a | b if a.type == BOOL else a.apply("maximum", b)),
    "minimum": _binary(lambda a, b: a & b if a.type == BOOL else a.apply("minimum", b)),
    "atan2 arctan2": _binary(_op("atan2"), floating=True),
    "copysign": _binary(_op("copysign"), floating=True),
    "lt less": _binary(_ordered(operator.lt)),
    "le less_equal": _binary(_ordered(operator.le)),
    "gt greater": _binary(_ordered(operator.gt)),
    "ge greater_equal": _binary(_ordered(operator.ge)),
    "eq": _binary(Node.eq),
    "ne not_equal": _binary(Node.ne),
    "logical_and": _binary(_truth(operator.and_)),
    "logical_or": _binary(_truth(operator.or_)),
    "logical_xor": _binary(_truth(operator.xor)),
}.items():
    fuses(*_names.split())(_function)


def _bitwise(name: str) -> Callable[..., Value]:
    def function(*sources: Any) -> Value:
        if promote(*sources)[0].dtype.is_floating_point:
            raise Unfusable("uses & | ^ or ~ on floating-point values", "Compare them first, to get booleans.")
        return compute(operator.invert if name == "not" else _op(name), *sources)

    return function


for _name in ("and", "or", "xor", "not"):
    FUNCTIONS[f"bitwise_{_name}"] = _bitwise(_name)


def _is(number: Any, literal: float) -> bool:
    return type(number) in (int, float) and number == literal


@fuses("add")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Value:
    if _is(alpha, 1):
        return compute(lambda a, b: a | b if a.type == BOOL else a + b, input, other)
    return compute(lambda a, b, c: b.apply("fma", c, a) if a.type in FLOATS else a + b * c, input, other, alpha)


@fuses("sub", "subtract")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Value:
    if promote(input, other)[0].dtype == torch.bool:
        raise Unfusable("subtracts booleans", "Use ^ or ~, or convert them with .float().")
    return compute(operator.sub, input, other) if _is(alpha, 1) else _add(input, other, alpha=-alpha)


@fuses("div", "divide", "true_divide")
def _div(input: Any, other: Any) -> Value:
    return compute(operator.truediv, input, other, floating=True)


@fuses("pow")
def _pow(input: Any, exponent: Any) -> Value:
    shortcuts: dict[float, Callable[[Node], Node]] = {
        1: lambda x: x,
        2: lambda x: x * x,
        3: lambda x: x * x * x,
        4: lambda x: (x * x) * (x * x),
        0.5: _op("sqrt"),
        -0.5: lambda x: 1 / x.apply("sqrt"),
        -1: lambda x: 1 / x,
        -2: lambda x: 1 / (x * x),
    }
    if type(exponent) in (int, float) and exponent in shortcuts:
        return compute(shortcuts[exponent], input, floating=True)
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
def _where(condition: Any, input: Any, other: Any) -> Value:
    test = as_value(condition)
    if test.dtype != torch.bool:
        raise Unfusable(f"chooses by a {test.dtype} condition", "Compare it first, to get booleans.")
    _, a, b = promote(test, input, other)
    return Value(ir.where(test.node, a.node, b.node), a.dtype, a.elementwise)


# As a method, `where` takes the tensor before the condition.
setattr(Value, "where", lambda self, condition, other: torch.where(condition, self, other))  # noqa: B010


@fuses("masked_fill")
def _masked_fill(input: Value, mask: Any, value: Any) -> Value:
    return _where(mask, _full_like(input, value), input)


@fuses("clamp", "clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        raise ValueError("clamp needs min or max.")
    result = input if min is None else FUNCTIONS["maximum"](input, min)
    return result if max is None else FUNCTIONS["minimum"](result, max)


fuses("clamp_min")(lambda input, min: _clamp(input, min=min))
fuses("clamp_max")(lambda input, max: _clamp(input, max=max))


@fuses("nan_to_num")
def _nan_to_num(input: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    def formula(x: Node, nan: Node, high: Node, low: Node) -> Node:
        return ir.where(x.isnan(), nan, ir.where(x.eq(math.inf), high, ir.where(x.eq(-math.inf), low, x)))

    largest = torch.finfo(promote(input, floating=True)[0].dtype).max
    defaults = zip((nan, posinf, neginf), (0.0, largest, -largest))
    return compute(formula, input, *(default if given is None else given for given, default in defaults), floating=True)


# Casts, copies and tensors like another


@fuses("to", "type")
def cast(input: Any, *targets: Any, dtype: torch.dtype | None = None, copy: bool = False, **_: Any) -> Value:
    value = as_value(input)
    for target in targets:
        dtype = target.dtype if isinstance(target, Value) else target if isinstance(target, torch.dtype) else dtype
    if dtype is None or dtype == value.dtype:
        return _clone(value) if copy else value
    if dtype not in STORAGE:
        raise Unfusable(f"converts to {dtype}", FALLBACK)
    promote(value)
    exact = STORAGE[dtype][0] == STORAGE[dtype][1]
    return typed(
        value.node.to(STORAGE[dtype][1]) if exact else ir.decode(ir.encode(value.node, dtype), dtype),
        dtype,
        value.elementwise,
    )


def _cast_to(dtype: torch.dtype) -> Callable[[Any], Value]:
    return lambda input: cast(input, dtype)


for _name in ("float", "double", "half", "bfloat16", "bool", "long", "int"):
    FUNCTIONS[_name] = _cast_to(getattr(torch, _name))
fuses("type_as")(lambda input, other: cast(input, other))
fuses("detach", "contiguous", "positive")(lambda input, **_: input)
fuses("is_floating_point")(lambda input: input.dtype.is_floating_point)
fuses("is_complex")(lambda input: input.dtype.is_complex)


@fuses("clone", "tensor", "as_tensor", "scalar_tensor")
def _clone(input: Any, dtype: torch.dtype | None = None, **_: Any) -> Value:
    value = cast(input, dtype=dtype)
    return Value(value.node, value.dtype, value.elementwise)


@fuses("item")
def _item(input: Value) -> Value:
    return _clone(input) if not input.elementwise else float(input)  # type: ignore[return-value]


@fuses("copy_")
def _copy(input: Value, other: Any, non_blocking: bool = False) -> Value:
    floats = input.dtype.is_floating_point or input.node.type == ir.OTHER
    return input.assign(other if floats else cast(other, input.dtype))


@fuses("full_like", "fill")
def _full_like(input: Value, fill_value: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    filled = cast(fill_value, dtype) if dtype in NARROW else as_value(fill_value)
    return typed(filled.node, dtype or input.dtype, input.elementwise)


fuses("zeros_like", "empty_like", "zero")(lambda input, **options: _full_like(input, 0, **options))
fuses("ones_like")(lambda input, **options: _full_like(input, 1, **options))


def _noise(kind: str) -> Callable[..., Value]:
    def draw(input: Value, *, dtype: torch.dtype | None = None, device: Any = None, memory_format: Any = None) -> Value:
        if not input.elementwise:
            raise Unfusable("draws one random number for a whole parameter", f"Pass it in as a keyword. {FALLBACK}")
        return cast(Value(current.trace.noise(kind), torch.float32, True), dtype or input.dtype)

    return draw


FUNCTIONS["randn_like"], FUNCTIONS["rand_like"] = _noise("normal"), _noise("uniform")
fuses("normal_")(lambda input, mean=0.0, std=1.0: input.assign(torch.randn_like(input) * std + mean))
fuses("uniform_")(lambda input, a=0.0, b=1.0: input.assign(torch.rand_like(input) * (b - a) + a))
fuses("bernoulli")(lambda input, p=None: cast(torch.rand_like(input) < (input if p is None else p), input.dtype))


# Shapes


@fuses("shape", "size")
def _shape(input: Value, dim: int | None = None) -> Any:
    shape = current.trace.shape() if input.elementwise else ()
    return shape if dim is None else shape[dim]


fuses("ndim", "dim", "ndimension")(lambda input: current.trace.measure(len) if input.elementwise else 0)
fuses("numel", "nelement")(lambda input: current.trace.measure(math.prod) if input.elementwise else 1)
fuses("device")(lambda input: current.trace.device())
fuses("flatten", "ravel")(lambda input: input)
fuses("view_as", "reshape_as", "expand_as")(
    lambda input, other: input if input.elementwise else _full_like(other, input)
)


@fuses("view", "reshape")
def _view(input: Value, *shape: Any) -> Value:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    own = _shape(input) if not (len(sizes) == 1 and _is(sizes[0], -1)) else sizes
    if len(own) != len(sizes) or any(a is not b for a, b in zip(own, sizes)):
        raise Unfusable("gives a tensor another shape", f"A fused rule sees each parameter as a whole. {FALLBACK}")
    return input


# Reductions, each over one parameter


def _reduce(kind: str, input: Any, dim: Any, dtype: torch.dtype | None = None) -> Value:
    (value,) = promote(cast(input, dtype=dtype))
    if dim is not None:
        if kind == "sum" and _is(dim, 0) and value.node.axes & MEMBER:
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


@fuses("sum")
def _sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _reduce("sum", input, dim, dtype)


def _count(input: Value) -> Value:
    return typed(ir.field("numel") if input.elementwise else ir.const(1, I64), torch.int64, False)


@fuses("mean")
def _mean(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _div(_sum(input, dim, dtype=dtype), _count(input))


@fuses("max", "amax")
def _max(input: Any, other: Any = None, keepdim: bool = False, *, dim: Any = None) -> Value:
    if isinstance(other, (Value, Number, torch.Tensor)):
        return FUNCTIONS["maximum"](input, other)
    return _reduce("max", input, dim if other is None else other)


@fuses("min", "amin")
def _min(input: Any, other: Any = None, keepdim: bool = False, *, dim: Any = None) -> Value:
    if isinstance(other, (Value, Number, torch.Tensor)):
        return FUNCTIONS["minimum"](input, other)
    flip = _unary(lambda x: ~x if x.type == BOOL else -x, floating=False)
    return flip(_max(flip(input), other, dim=dim))


@fuses("norm", "vector_norm")
def _norm(
    input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, ord: Any = None
) -> Value:
    order = p if ord is None else ord
    (value,) = promote(cast(input, dtype=dtype), floating=True)
    if order is None or order == "fro" or order == 2:
        return FUNCTIONS["sqrt"](_sum(_pow(value, 2), dim))
    if isinstance(order, str):
        raise Unfusable(f"takes the {order!r} norm", FALLBACK)
    magnitude = FUNCTIONS["abs"](value)
    if order == 1:
        return _sum(magnitude, dim)
    if order == 0:
        return cast(_sum(FUNCTIONS["ne"](value, 0), dim), value.dtype)
    if order == math.inf:
        return _clamp(_max(magnitude, dim=dim), min=0)
    return _min(magnitude, dim=dim) if order == -math.inf else _pow(_sum(_pow(magnitude, order), dim), 1 / order)


@fuses("var")
def _var(
    input: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Value:
    lost = int(unbiased) if correction is None else correction
    return _div(_sum(_pow(_sub(input, _mean(input, dim)), 2)), _clamp(_sub(_count(input), lost), min=0))


fuses("std")(lambda *args, **kwargs: FUNCTIONS["sqrt"](_var(*args, **kwargs)))
fuses("dot", "vdot", "inner")(lambda input, other: _sum(FUNCTIONS["mul"](input, other)))
fuses("count_nonzero")(lambda input: _sum(cast(input, torch.bool)))
fuses("any")(lambda input: FUNCTIONS["gt"](_sum(cast(input, torch.bool)), 0))
fuses("all")(lambda input: FUNCTIONS["eq"](_sum(FUNCTIONS["logical_not"](input)), 0))


def total(value: Any) -> Any:
    """Inside a rule, the sum of `value` over the whole model: over every element, or every parameter if it is 0-d.

    >>> @fp.rule
    ... def normalize(g):
    ...     g /= fp.total(g * g).sqrt()
    """
    if not isinstance(value, (Value, Number, int, float)) or not hasattr(current, "trace"):
        raise RuntimeError("fp.total works only inside a fused rule. Outside one, use Vector.sum().")
    current.trace.note_call((value,), {})
    summed = _sum(value)
    part = summed.node.args[0] if summed.node.op == "cast" else summed.node
    if part.op != "reduce" or part.attr[0] != "sum":
        part = ir.node("reduce", F64, summed.node.to(F64), attr=("sum", False))
    return typed(current.trace.total(part), summed.dtype, False)


def ranked_sum(stack: Any, low: int, high: int) -> Any:
    """In float64, the sum of the members ranked from `low` up to `high`, element by element. None may be NaN."""
    (value,) = promote(stack, floating=True)
    return Value(ir.node("ranked", F64, value.node, attr=(current.trace.members, low, high)), torch.float64, True)


def seeded_normal(seed_low: Any, seed_high: Any) -> Any:
    """What a rule's first `randn_like` gives under the seed with these two 32-bit halves."""
    return Value(
        current.trace.noise("normal", (as_value(seed_low).node, as_value(seed_high).node)), torch.float32, True
    )
