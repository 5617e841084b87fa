"""`fp.orthogonalize`, and the functions of matrices that are reductions and broadcasts underneath."""

from __future__ import annotations

import operator
from typing import Any

import torch

from ...kernels.orthogonal import Coefficients, newton_schulz
from ...kernels.stages import Form
from .. import stages
from ..errors import NoKernel
from ..numbers import is_number
from ..values import Value, as_value, call
from .elementwise import clamp, div
from .shapes import reshaped
from .table import FUNCTIONS, fuses

JORDAN = (3.4445, -4.775, 2.0315)
# Amsel et al. (2025): each step's best quintic for the interval that singular values from 0.001 to 1 have reached.
_POLAR_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
]
_CONVERGED = (1.875, -1.25, 0.375)
# Rounding may lift a singular value past the interval, from where it would diverge.
_SAFETY = 1.01


def _schedule(coefficients: Any, steps: int) -> tuple[Coefficients, float]:
    """The coefficients of each step, and the factor on the norm."""
    scale, rows = 1.0, list[Any]()
    if isinstance(coefficients, str) and coefficients == "polar_express":
        scale, rows = (
            _SAFETY,
            [*((a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS), _CONVERGED],
        )
    else:
        rows = list(coefficients) if isinstance(coefficients, (tuple, list)) else []
        rows = [tuple(rows)] if rows and is_number(rows[0]) else rows
    if not rows or not all(
        isinstance(row, (tuple, list)) and len(row) == 3 and all(map(is_number, row)) for row in rows
    ):
        raise ValueError(
            f"coefficients={coefficients!r} is not 'polar_express', three numbers, or a list of three for each step."
        )
    if steps < 0:
        raise ValueError(f"steps={steps} is negative.")
    return [rows[min(step, len(rows) - 1)] for step in range(steps)], scale


def orthogonalize(x: Any, steps: int = 5, coefficients: Any = JORDAN, *, eps: float = 1e-7) -> Any:
    """Pushes the singular values of each matrix in the last two axes toward one, in a rule or on a plain tensor.

    It divides by the Frobenius norm, or by `eps` if that is larger, and repeats x <- a x + b x x' x + c (x x')^2 x.
    It computes in x's dtype: pass `x.bfloat16()` for Muon's speed and precision.

    coefficients: (a, b, c), a list of those whose last one repeats, or "polar_express" (Amsel et al., 2025), which
        converges in eight steps. The default is Muon's, and leaves singular values between about 0.7 and 1.2.

    >>> x = torch.tensor([[3.0, 0.0], [0.0, 0.1]])
    >>> fp.orthogonalize(x, 8, "polar_express").round(decimals=3)
    tensor([[1., 0.],
            [0., 1.]])
    """
    schedule, scale = _schedule(coefficients, operator.index(steps))
    if not isinstance(x, (Value, torch.Tensor)) or not x.dtype.is_floating_point:
        raise TypeError(f"orthogonalize takes a floating-point tensor, not {getattr(x, 'dtype', type(x).__name__)}.")
    shape = x.sizes if isinstance(x, Value) else tuple(x.shape)
    if len(shape) < 2:
        raise ValueError(f"orthogonalize takes matrices, not shape {shape}. Branch on ndim, or leave that tensor out.")
    if isinstance(x, Value):
        return call("orthogonalize", x, schedule, scale, eps)
    with torch.autocast(x.device.type, enabled=False):
        return newton_schulz(x, schedule, scale, eps)


@fuses("orthogonalize")
def _orthogonalize(x: Value, *settings: Any) -> Value:
    return stages.known("orthogonalize", newton_schulz, (x, *settings), [Form(x.sizes, x.dtype)], True)[0]


@fuses("matmul", "mm")
def _matmul(input: Any, other: Any) -> Value:
    left, right = as_value(input), as_value(other)
    a, b = left.sizes, right.sizes
    if left.dtype == right.dtype and left.dtype.is_floating_point and len(a) == len(b) > 0:
        if len(a) == 1 and a == b:
            return FUNCTIONS["dot"](left, right)
        if len(a) > 1 and (*a[:-2], a[-1]) == b[:-1]:
            return stages.known("matmul", torch.matmul, (left, right), [Form((*a[:-1], b[-1]), left.dtype)], True)[0]
    raise NoKernel


@fuses("outer", "ger")
def _outer(input: Value, vec2: Value) -> Value:
    if (len(as_value(input).sizes), len(as_value(vec2).sizes)) != (1, 1):
        raise NoKernel
    return FUNCTIONS["mul"](reshaped(input, (*input.sizes, 1)), vec2)


@fuses("normalize")
def _normalize(input: Value, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Value:
    return div(input, clamp(FUNCTIONS["norm"](input, p, dim, True), min=eps))


@fuses("cosine_similarity")
def _cosine_similarity(x1: Value, x2: Value, dim: Any = 1, eps: Any = 1e-8) -> Value:
    if as_value(x1).sizes != as_value(x2).sizes:
        raise NoKernel
    return FUNCTIONS["sum"](FUNCTIONS["mul"](_normalize(x1, 2, dim, eps), _normalize(x2, 2, dim, eps)), dim)


@fuses("renorm")
def _renorm(input: Value, p: Any, dim: Any, maxnorm: Any) -> Value:
    axes = len(input.sizes)
    if axes < 2 or not -axes <= (axis := operator.index(dim)) < axes:
        raise NoKernel
    norms = FUNCTIONS["norm"](input, p, [other for other in range(axes) if other != axis % axes], True)
    return FUNCTIONS["mul"](input, FUNCTIONS["where"](norms > maxnorm, div(maxnorm, norms + 1e-7), 1.0))
