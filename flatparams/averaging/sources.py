"""The arguments that averages and merges share: sources, their weights, and where the result goes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..memory import modules
from ..memory.operand import GradientOperand, Operand
from ..memory.owned import Owned
from ..vectors import coercion
from ..vectors.vector import Vector, like


def checked_weights(weights: Any, count: int | None) -> tuple[float, ...]:
    values = tuple(map(float, weights.tolist() if hasattr(weights, "tolist") else weights))
    if count is not None and len(values) != count:
        raise ValueError(f"There are {len(values)} weights for {count} sources.")
    if not all(map(math.isfinite, values)):
        raise ValueError(f"The weights must be finite; got {next(v for v in values if not math.isfinite(v))}.")
    return values


def lacks_buffers(source: Any) -> bool:
    return isinstance(source, Vector) and source._whole is None


def readable(source: Any) -> Operand:
    """Gradients are copied, since every member of a stack needs a tensor for each name."""
    if isinstance(source, nn.Module):
        return modules.whole(source)
    operand = coercion.source(source)
    return source.clone()._weights if type(operand) is GradientOperand else operand


def destination(out: Any, sources: Sequence[Any]) -> Operand:
    return out._weights if isinstance(out, Vector) and any(map(lacks_buffers, sources)) else coercion.source(out)


def combining(sources: Sequence[Any], out: Any) -> tuple[Operand, tuple[Operand, ...], bool]:
    """The operand for the result, those of the sources, and whether they must all have the same names."""
    operands = tuple(map(readable, sources))
    lead = next(filter(lacks_buffers, sources), sources[0]) if out is None else out
    target: Operand
    if out is None:
        target = Owned.allocate(like(coercion.source(lead).check()), lender=operands[0])
    else:
        target = destination(out, sources)
    # A Vector may be a subset by intent. Whole models must agree on every name.
    return target, operands, not isinstance(lead, Vector)
