"""Hyperparameters and state with a value for each member."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...model.each import Each


def varies(value: Any) -> bool:
    return type(value) is Each or (type(value) in (tuple, list) and any(map(varies, value)))


def pick(value: Any, member: int, count: int) -> Any:
    """One member's version of a hyperparameter, such as `betas=(fp.each(...), 0.99)`."""
    if type(value) is Each:
        return value.require(count)[member]
    return type(value)(pick(item, member, count) for item in value) if varies(value) else value


def joined(values: Sequence[Any]) -> Any:
    """The reverse of `pick`."""
    first = values[0]
    return first if all(not isinstance(value, Tensor) and value == first for value in values) else Each(values)


def as_numbers(value: Any) -> Any:
    if type(value) is not Each:
        return value
    return Each(item.item() if isinstance(item, Tensor) else item for item in value)


def rows(key: str, value: Any, count: int) -> Sequence[Any]:
    """Each member's part of some state. Torch's optimizers keep one count for the whole stack."""
    if not isinstance(value, Tensor):
        return [pick(value, member, count) for member in range(count)]
    if not value.ndim:
        return value.expand(count).clone().unbind()
    if len(value) != count:
        raise ValueError(
            f"The state {key!r} has shape {tuple(value.shape)}, so it is not that of a stack of {count} members."
        )
    return value.unbind()


def stack(values: Sequence[Any]) -> Any:
    """The reverse of `rows`, with zeros for a member that has none. Each row keeps its memory order."""
    like = next((value for value in values if isinstance(value, Tensor)), None)
    if like is None:
        return joined(values)
    whole = torch.stack([torch.zeros_like(like) if value is None else value for value in values])
    if like.is_contiguous():
        return whole
    return whole.new_empty_strided(whole.shape, (like.numel(), *like.stride())).copy_(whole)
