"""Copies that stand in for tensors that a kernel cannot walk in step with the others.

That is one on another device, in another memory order, sparse, or sharing memory with another segment.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memory.layout import Segment


class Staged(NamedTuple):
    operand: int
    segment: int
    entry: int
    form: Segment  # of the copy
    sharers: tuple[tuple[int, Segment], ...] = ()  # for a gradient: the parameters over the same memory, its own first
    into: tuple[int, int] | None = None  # (operand, entry) of a destination that can take the copy itself


def copy_into(target: Tensor, source: Tensor) -> None:
    """`copy_`, also where the target is expanded: an element that it repeats gets the first of its values."""
    if 0 in target.stride():
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in target.stride())
        target, source = target[once], source[once]
    target.copy_(source)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()


def _summed_gradient(gradients: Sequence[Any], sharers: tuple[tuple[int, Segment], ...], form: Segment) -> Tensor:
    """Memory that several parameters share has the sum of their gradients, as a tied weight does."""
    offsets = [segment.shares[1] for _, segment in sharers if segment.shares]
    size = max(offset + segment.span for offset, (_, segment) in zip(offsets, sharers))
    memory = torch.zeros(size, dtype=form.dtype, device=form.device)
    views = [
        memory.as_strided(segment.shape, segment.strides, offset) for offset, (_, segment) in zip(offsets, sharers)
    ]
    for view, (entry, _) in zip(views, sharers):
        if gradients[entry] is not None:
            view += _dense(gradients[entry]).to(form.device)
    return views[0]


def stage(items: Sequence[Staged], tensors: dict[int, Sequence[Any]]) -> list[Tensor | None]:
    copies: list[Tensor | None] = []
    for item in items:
        source, form = tensors[item.operand][item.entry], item.form
        if source is None:
            copies.append(None)
            continue
        if item.into:
            copy = tensors[item.into[0]][item.into[1]].detach()
        else:
            copy = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
        copies.append(
            copy.copy_(_summed_gradient(tensors[item.operand], item.sharers, form) if item.sharers else _dense(source))
        )
    return copies
