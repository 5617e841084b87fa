"""Elementary functions in primitive operations.

LLVM turns vector `exp` and `log` into scalar library calls and Triton's interpreter has no libdevice, so both
engines use these. The series are Taylor's, on ranges short enough that truncation stays under half an ulp.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from .ir import F32, F64, FLOATS, I32, I64, Node, where


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    short: int  # a constant of this many bits has an exact product with any exponent
    exp_terms: int
    log_terms: int
    atan_terms: int


_FORMATS = {
    F32: _Format(I32, 23, 127, 9, 7, 5, 10),
    F64: _Format(I64, 52, 1023, 32, 13, 11, 21),
}


# The logarithm of 2 in each base.
_LOG_OF_TWO = {
    math.e: Fraction("0.69314718055994530941723212145818"),
    2: Fraction(1),
    10: Fraction("0.30102999566398119521373889472449"),
}


def _log_of_two(base: float, form: _Format) -> tuple[float, float]:
    """As a short part and the rest."""
    high = Fraction(round(_LOG_OF_TWO[base] * 2**form.short), 2**form.short)
    return float(high), float(_LOG_OF_TWO[base] - high)


def polynomial(x: Node, coefficients: Iterable[float]) -> Node:
    *lower, highest = coefficients
    result = x.like(highest)
    for coefficient in reversed(lower):
        result = result.apply("fma", x, coefficient)
    return result


def negative(x: Node) -> Node:
    """Whether the sign bit is set."""
    return x.bits(_FORMATS[x.type].integer) < 0


def copysign(magnitude: Node, sign: Node) -> Node:
    return where(negative(sign), -abs(magnitude), abs(magnitude))


def maximum(a: Node, b: Node) -> Node:
    return where((a > b) | a.isnan() if a.type in FLOATS else a > b, a, b)


def minimum(a: Node, b: Node) -> Node:
    return where((a < b) | a.isnan() if a.type in FLOATS else a < b, a, b)


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, x.like(0)))


def lerp(a: Node, b: Node, weight: Node) -> Node:
    """Starts from the nearer end, as torch does, so that a weight of 1 gives `b`."""
    near = abs(weight) < 0.5
    return where(near, weight, weight - 1).apply("fma", b - a, where(near, a, b))


def rint(x: Node) -> Node:
    whole = 2.0 ** _FORMATS[x.type].mantissa
    return where(abs(x) < whole, copysign(abs(x) + whole - whole, x), x)


def floor(x: Node) -> Node:
    nearest = rint(x)
    return where(nearest > x, nearest - 1, nearest)


def ceil(x: Node) -> Node:
    return -floor(-x)


def trunc(x: Node) -> Node:
    return copysign(floor(abs(x)), x)


def _power_of_two(exponent: Node) -> Node:
    form = _FORMATS[exponent.type]
    return ((exponent + form.bias).to(I32).to(form.integer) << form.mantissa).bits(exponent.type)


def _exp_parts(x: Node, base: float = math.e) -> tuple[Node, Node, Node]:
    """(q, s, t) such that base ** x = (1 + q) * s * t. Two factors reach subnormals and infinity."""
    form = _FORMATS[x.type]
    high, low = _log_of_two(base, form)
    limit = (form.bias + form.mantissa + 3) * (high + low)
    shift = 1.5 * 2.0**form.mantissa
    bounded = where(x > -limit, where(x < limit, x, limit), -limit)
    n = bounded.apply("fma", 1 / (high + low), shift) - shift
    r = (bounded - n) * math.log(2) if base == 2 else n.apply("fma", -low, n.apply("fma", -high, bounded))
    q = (r * r).apply("fma", polynomial(r, (1 / math.factorial(k) for k in range(2, form.exp_terms + 1))), r)
    half = n.apply("fma", 0.5, shift) - shift
    return where(x.isnan(), x, q), _power_of_two(half), _power_of_two(n - half)


def exp(x: Node) -> Node:
    q, s, t = _exp_parts(x)
    return (q + 1) * s * t


def exp2(x: Node) -> Node:
    q, s, t = _exp_parts(x, 2)
    return (q + 1) * s * t


def expm1(x: Node) -> Node:
    q, s, t = _exp_parts(x)
    return where(x > 40, exp(x), (s * t).apply("fma", q, s * t - 1))


def log_of_normal(x: Node, scaled_by: Node | None = None, base: float = math.e) -> Node:
    """log(x / 2**scaled_by) for a positive, finite x that is not subnormal. It is exact at the powers of 2 and 10."""
    form = _FORMATS[x.type]
    # Moves the boundary between exponents to sqrt(1/2), so that the mantissa lies around 1.
    offset = round((1 - math.sqrt(0.5)) * 2 ** (form.mantissa + 1))
    bits = x.bits(form.integer) + offset
    exponent = (bits >> form.mantissa).to(I32).to(x.type) - form.bias
    if scaled_by is not None:
        exponent = exponent - scaled_by
    mantissa = ((bits & (1 << form.mantissa) - 1) + ((form.bias << form.mantissa) - offset)).bits(x.type)
    s = (mantissa - 1) / (mantissa + 1)
    series = s * polynomial(s * s, (2 / (2 * k + 1) / math.log(base) for k in range(form.log_terms)))
    high, low = _log_of_two(base, form)
    return exponent.apply("fma", high, exponent.apply("fma", low, series)) if low else exponent + series


def log(x: Node, base: float = math.e) -> Node:
    subnormal = x < 2.0 ** (1 - _FORMATS[x.type].bias)
    regular = log_of_normal(where(subnormal, x * 2.0**64, x), where(subnormal, x.like(64), 0), base)
    return where(x > 0, where(x < math.inf, regular, x), where(x.eq(0), -math.inf, x.like(math.nan)))


def log2(x: Node) -> Node:
    return log(x, 2)


def log10(x: Node) -> Node:
    return log(x, 10)


def log1p(x: Node) -> Node:
    u = x + 1
    return where(u.eq(1) | x.eq(math.inf), x, log(u) * (x / (u - 1)))


def tanh(x: Node) -> Node:
    grown = expm1(where(abs(x) > 20, 40, abs(x) * 2))
    return copysign(grown / (grown + 2), x)


def sigmoid(x: Node) -> Node:
    return 1 / (exp(-x) + 1)


def atan2(y: Node, x: Node) -> Node:
    small, large = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    ratio = where(small.eq(large), where(large.eq(0), 0, x.like(1)), small / large)
    far = ratio > math.tan(math.pi / 8)
    t = where(far, (ratio - 1) / (ratio + 1), ratio)
    series = t * polynomial(t * t, ((-1) ** k / (2 * k + 1) for k in range(_FORMATS[x.type].atan_terms)))
    angle = where(far, series + math.pi / 4, series)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(negative(x), math.pi - angle, angle), y)


def power(base: Node, exponent: Node) -> Node:
    """Through float64, since the logarithm's error is multiplied by the exponent."""
    magnitude = exp2(exponent.to(F64) * log2(abs(base).to(F64))).to(base.type)
    magnitude = where(abs(base).eq(1) & ~exponent.isnan(), 1, magnitude)
    whole = rint(exponent).eq(exponent)
    odd = whole & rint(exponent * 0.5).ne(exponent * 0.5)
    result = where(odd & negative(base), -magnitude, magnitude)
    result = where((base < 0) & (base > -math.inf) & ~whole, math.nan, result)
    return where(exponent.eq(0) | base.eq(1), 1, result)
