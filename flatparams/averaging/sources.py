"""The arguments that averages and merges share: sources, their weights, and where the result goes."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..memory import modules
from ..memory.layout import Layout
from ..memory.operand import DictOperand, GradientOperand, Operand
from ..memory.owned import Owned
from ..vectors import coercion
from ..vectors.vector import Vector, copied, like, snapshot_of

_DICTS, _MODULES, _TENSORS = (dict, OrderedDict), itertools.repeat(nn.Module), itertools.repeat(Tensor)


def checked_weights(weights: Any, count: int | None) -> tuple[float, ...]:
    if isinstance(weights, (Mapping, set, frozenset, str)):
        raise ValueError(f"The weights must be a list in the order of the sources; got a {type(weights).__name__}.")
    values = tuple(map(float, weights.tolist() if hasattr(weights, "tolist") else weights))
    if count is not None and len(values) != count:
        raise ValueError(f"There are {len(values)} weights for {count} sources.")
    if not all(map(math.isfinite, values)):
        raise ValueError(f"The weights must be finite; got {next(v for v in values if not math.isfinite(v))}.")
    return values


def lacks_buffers(source: Any) -> bool:
    return isinstance(source, Vector) and source._whole is None


def _as_tensor(name: Any, value: Any, written: bool) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        if (
            value.flags.writeable
            and value.flags.aligned
            and value.dtype.isnative
            and min(value.strides, default=0) >= 0
        ):
            return torch.from_numpy(value)
        if not written:
            return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
        raise ValueError(f"{name!r} is an array that torch cannot write to. Pass a copy() of it.")
    raise TypeError(
        f"{name!r} is a {type(value).__name__}, which cannot be combined. Pass dicts of tensors or arrays alone, "
        "such as checkpoint['model']. fp.checkpoints combines whole checkpoints."
    )


def complete(value: Any, written: bool = False) -> Operand:
    """All that a module, a Vector or a dict holds. No entry is left out but a module's extra state."""
    operand = DictOperand(value) if type(value) in _DICTS else coercion.source(value)
    if type(operand) is not DictOperand:
        return operand
    # It has a copy of an array that torch cannot write to.
    if len(operand.named) == len(value) and (not written or all(map(isinstance, value.values(), _TENSORS))):
        return operand
    given: Mapping[Any, Any] = {
        name: each for name, each in value.items() if isinstance(each, Tensor) or not str(name).endswith("_extra_state")
    }
    # Nested weights are what the caller most likely meant, so they are named first.
    order = sorted(given, key=lambda name: not isinstance(given[name], Mapping))
    tensors = {id(given[name]): _as_tensor(name, given[name], written) for name in order}
    return DictOperand({name: tensors[id(each)] for name, each in given.items()})


def kept(source: Any) -> Vector:
    """A copy of what an iterator has yielded, which may be one model that is trained again each time."""
    return Vector(source) if lacks_buffers(source) else snapshot_of(copied(complete(source)))


def readable(source: Any) -> Operand:
    """Gradients are copied, since every member of a stack needs a tensor for each name."""
    operand = complete(source)
    return source.clone()._weights if type(operand) is GradientOperand else operand


def destination(out: Any, sources: Sequence[Any]) -> Operand:
    target = out._weights if isinstance(out, Vector) and any(map(lacks_buffers, sources)) else complete(out, True)
    if type(target) is not DictOperand or not target.layout.sharers:
        return target
    # A state dict has a view for each name of a tied weight. As one object, they are seen to be tied.
    named, views = dict(target.named), {}  # type: ignore[var-annotated]
    for index, _, _ in target.layout.sharers:
        segment = target.layout.segments[index]
        named[segment.name] = views.setdefault((segment.shares, *segment[1:4]), target.objects[index])
    return DictOperand(named)


def untied_in(layout: Layout, source: Operand) -> list[tuple[str, str]]:
    """The pairs of names that `layout` ties, and that have different values in `source`."""
    return source.differing(layout.doubled(source.check()))


def _untied(layout: Layout, sources: Sequence[Operand]) -> Layout:
    """A result keeps only the ties that hold in every source."""
    broken = {name for source in sources for name, _ in untied_in(layout, source)}
    if not broken:
        return layout
    segments = []
    for segment in layout.segments:
        parts = [segment._replace(name=name, aliases=()) for name in (segment.name, *segment.aliases)]
        segments += parts if segment.name in broken else [segment]
    return Layout.of(segments)


def combining(sources: Sequence[Any], out: Any) -> tuple[Operand, tuple[Operand, ...], bool]:
    """The operand for the result, those of the sources, and whether they must all have the same names."""
    if all(map(isinstance, sources, _MODULES)):
        operands: tuple[Operand, ...] = tuple(map(modules.whole, sources))
        if isinstance(out, nn.Module):
            return modules.whole(out), operands, True
    else:
        operands = tuple(map(readable, sources))
    lead = next(filter(lacks_buffers, sources), sources[0]) if out is None else out
    target: Operand
    if out is None:
        layout = complete(lead).check()
        target = Owned.allocate(like(_untied(layout, operands) if layout.tied else layout), lender=operands[0])
    else:
        target = destination(out, sources)
    # A Vector may be a subset by intent. Whole models must agree on every name.
    return target, operands, not isinstance(lead, Vector)
