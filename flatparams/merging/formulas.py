"""The arithmetic of the merges, as rules over one tensor of each model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..averaging.average import counted, weighted_mean
from ..execution.ranks import beyond, difference
from ..tracing import values

# Closer to parallel than this, SLERP is a straight line, as in mergekit.
_PARALLEL = 0.9995


def _kept(changes: Tensor, cut: Any, seeds: Any, density: Any) -> Tensor:
    """The changes beyond a cut, or a random share of them. The others are zero."""
    if cut is not None:
        return torch.where(beyond(changes, *cut), changes, 0)
    low, high = (values.as_value(half).node for half in seeds)
    uniform: Any = values.Value(values.current.trace.noise("uniform", (low, high)), torch.float32, True)
    return changes * (uniform < density)


def _agrees(changes: Tensor) -> Tensor:
    """Which changes have the sign of their sum."""
    return torch.where(changes.sum(0) >= 0, changes, -changes) > 0


def _elected(changes: Tensor, weights: Tensor, normalize: bool | None) -> Tensor:
    """Of the changes with the elected sign: the mean, as in peft, or as in mergekit the weighted mean or sum."""
    weighted = weights * changes
    agrees = _agrees(changes if normalize is None else weighted)
    total = (weighted * agrees).sum(0)
    if normalize is None:
        return total / agrees.sum(0).clamp(min=1)
    if not normalize:
        return total
    divisor = (weights * agrees).sum(0)
    return total / torch.where(divisor == 0, 1, divisor)


def add_changes(
    out: Tensor,
    base: Tensor,
    sources: Tensor,
    *,
    weights: Tensor,
    unused: bool = False,
    cut: Any = None,
    seeds: Any = None,
    density: Any = None,
    boost: Any = None,
    elects: bool = False,
    normalize: bool | None = None,
    gain: Any = None,
    divides: bool = False,
) -> None:
    """out <- base + gain * a combination of the sources' changes from it.

    Task arithmetic (Ilharco et al., 2023) sums them. TIES (Yadav et al., 2023) keeps the largest of each source and
    averages those that agree in sign. DARE (Yu et al., 2024) keeps a random share. `boost` scales what is kept;
    `divides` divides the whole by a density that the sources share, so that changes which cancel do so exactly.
    """
    if cut is None and seeds is None:
        changes = difference(sources.double(), base.double())
    else:
        changes = _kept(difference(sources, base), cut, seeds, density)
    changes = changes if boost is None else changes * boost
    changes = counted(changes, weights) if unused else changes
    change = _elected(changes, weights, normalize) if elects else (weights * changes).sum(0)
    change = change if gain is None else change * gain
    out.copy_(base + (change / density if divides else change))


def masses(
    lead: Tensor, base: Tensor, source: Tensor, *, cut: Any = None, seeds: Any = None, density: Any = None
) -> Any:
    """The L1 norms of one source's changes, and of those that are kept. They are walked in the order of `lead`."""
    changes = difference(source, base)
    return changes.abs().double().sum(), _kept(changes, cut, seeds, density).abs().double().sum()


def products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    a, b = a.double(), b.double()
    return (a * b).sum(), (a * a).sum(), (b * b).sum()


def source_products(lead: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return products(a, b)


def change_products(lead: Tensor, base: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return products(difference(a.double(), base.double()), difference(b.double(), base.double()))


def linear(out: Tensor, sources: Tensor, *, weights: Tensor, unused: bool, divisor: Any, normalized: bool) -> None:
    """out <- sum(weights * sources) / divisor."""
    general = {"power_of_two": False, "convex": False}
    weighted_mean(out, sources, weights=weights, divisor=divisor, unused=unused, normalized=normalized, **general)


def _sinc(x: Any) -> Any:
    """sin(x) / x by its series, which has converged in float64 up to 2 pi."""
    rest = 1
    for k in range(42, 0, -2):
        rest = 1 - rest * x * x / (k * (k + 1))
    return rest


def slerp(out: Tensor, a: Tensor, b: Tensor, *, t: Any, unused: bool, sums: Any = None, floor: float = 0.0) -> None:
    """out <- (sin((1 - t) w) a + sin(t w) b) / sin(w), where w is the angle between the two (Shoemake, 1985)."""
    dot, a_squared, b_squared = products(a, b) if sums is None else (each.double() for each in sums)
    cosine = dot / (a_squared.sqrt() * b_squared.sqrt()).clamp(min=floor)
    # An angle of zero gives the straight line. That also serves a tensor of zeros, whose cosine is NaN.
    angle = torch.where(cosine.abs() <= _PARALLEL, torch.atan2((1 - cosine * cosine).sqrt(), cosine), 0)
    first, second = (share * _sinc(share * angle) / _sinc(angle) for share in (1 - t.double(), t.double()))
    x, y = (counted(each.double(), share) if unused else each.double() for each, share in ((a, first), (b, second)))
    out.copy_(torch.where((a == b) & (angle == 0), a, first * x + second * y))
