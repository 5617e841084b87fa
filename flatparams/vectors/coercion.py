"""Turns what users pass for a Vector into an operand."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..memory import modules
from ..memory.alias import Alias
from ..memory.layout import Layout
from ..memory.operand import DictOperand, Operand
from ..memory.owned import Owned


class Addressed:
    """What this layer needs of a Vector."""

    _weights: Operand
    _whole: Operand | None = None  # the weights and the model's buffers, if it has a model or is a Snapshot
    _covers = False  # whether arithmetic on it covers the buffers

    @property
    def _covered(self) -> Operand:
        return self._whole if self._covers and self._whole else self._weights

    def _like(self, memory: Owned) -> Any:
        """The Vector for an elementwise result."""
        raise NotImplementedError


def is_scalar(value: object) -> bool:
    return type(value) is float or (value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, numbers.Real))


def require_several(sources: Any, who: str) -> None:
    """Refuses one model where a list of them belongs. Most kinds of model can be iterated, so nothing else would."""
    single = isinstance(sources, nn.Module) and not isinstance(sources, nn.ModuleList)
    if single or isinstance(sources, (Addressed, Mapping, Tensor)):
        raise TypeError(f"{who} takes a list of sources, not one {type(sources).__name__}.")


def source(value: Any) -> Operand:
    """All that a Vector, a module or a state dict holds."""
    if isinstance(value, nn.Module):
        return modules.whole(value)
    if isinstance(value, Addressed):
        return value._whole or value._weights
    if isinstance(value, Mapping):
        return DictOperand(value)
    raise TypeError(f"Expected a module, a Vector or a state dict; got {type(value).__name__}.")


def operand(value: Any, like: Operand) -> Operand:
    """`value` as an operand that pairs with the weights `like`."""
    if isinstance(value, Addressed):
        return value._weights
    if isinstance(value, Tensor):
        return _flat(value, like.check())
    if isinstance(value, (nn.Module, Mapping)):
        return source(value)
    if not isinstance(value, Iterable) or isinstance(value, (str, bytes)):
        raise TypeError(
            "An operand is a Vector, a module, a state dict, a sequence of tensors or a 1-D tensor; "
            f"got {type(value).__name__}. A rule takes numbers by keyword."
        )
    tensors, names = tuple(value), like.check().names
    if len(tensors) != len(names):
        raise ValueError(f"Expected {len(names)} tensors, one for each name in order; got {len(tensors)}.")
    listed = DictOperand(dict(zip(names, tensors)))
    if len(listed.named) != len(names):
        name, item = next(pair for pair in zip(names, tensors) if pair[0] not in listed.named)
        raise TypeError(f"The item for {name!r} is a {type(item).__name__}, not a tensor.")
    return listed


def _flat(vector: Tensor, like: Layout) -> Operand:
    like.require_whole("a 1-D tensor of the weights", "Use Vectors, such as clone(), or state_dict().")
    if isinstance(vector, Alias):
        watchers = vector.link.watchers()
        vector = vector.plain()
    else:
        watchers = []
    if vector.ndim != 1 or vector.is_contiguous() or len(vector) != like.numel:
        return Owned.over(vector, like, [vector, *watchers])
    pieces = vector.detach().split([segment.count for segment in like.segments])
    return DictOperand({segment.name: piece.view(segment.shape) for segment, piece in zip(like.segments, pieces)})


def gather(lead: Addressed, others: Sequence[Any], covers: bool = False) -> tuple[Operand, ...]:
    """The operands of a call, with the buffers if `lead` covers them and every other argument has some to give."""
    if (lead._covers or covers) and lead._whole is not None:
        for other in others:
            if other._whole is None if isinstance(other, Addressed) else not isinstance(other, (nn.Module, Mapping)):
                break
        else:
            return (lead._whole, *map(source, others))
    weights = lead._weights
    return (weights, *[other._weights if isinstance(other, Addressed) else operand(other, weights) for other in others])
