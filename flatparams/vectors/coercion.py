"""Turns what users pass for a Vector into an operand."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat.tensors import as_plain_tensors
from ..memory import modules
from ..memory.alias import Alias
from ..memory.operand import DictOperand, Operand, from_array
from ..memory.order import Order, Ordered, Tag, found_in, logical_order, memory_orders, tag_of
from ..memory.owned import Owned

# A test against an abstract class is slow, so the concrete ones go first.
_MODELS = (dict, nn.Module, Mapping)
_FLOAT16_MAX = 65504
_SAY_WHICH = "This program uses `.tensor`. Say which, as in flat.clone().load_vector(tensor, memory_order=False)."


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
    if type(value) is float:
        return True
    return value.ndim == 0 if isinstance(value, (Tensor, np.ndarray)) else isinstance(value, numbers.Real)


def fills(value: object) -> bool:
    """Whether it is a number for torch's `fill_`, which refuses one that a copy would make infinite."""
    return (type(value) is float or type(value) is int) and abs(value) <= _FLOAT16_MAX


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
    if isinstance(value, (dict, Mapping)):
        return DictOperand(value)
    raise TypeError(f"Expected a module, a Vector or a state dict; got {type(value).__name__}.")


def operand(value: Any, like: Operand) -> Operand:
    """`value` as an operand that pairs with the weights `like`."""
    if isinstance(value, Addressed):
        return value._weights
    if isinstance(value, dict):
        return DictOperand(value)
    if isinstance(value := from_array(value), Tensor):
        return flat(value, like)
    if isinstance(value, _MODELS):
        return source(value)
    if not isinstance(value, Iterable) or isinstance(value, (str, bytes)):
        raise TypeError(
            "An operand is a Vector, a module, a state dict, a sequence of tensors or a 1-D tensor or array; "
            f"got {type(value).__name__}.{' A rule takes numbers by keyword.' if is_scalar(value) else ''}"
        )
    tensors, names = tuple(value), like.check().names
    if len(tensors) != len(names):
        raise ValueError(f"Expected {len(names)} tensors, one for each name in order; got {len(tensors)}.")
    listed = DictOperand(dict(zip(names, tensors)))
    if len(listed.named) != len(names):
        name, item = next(pair for pair in zip(names, tensors) if pair[0] not in listed.named)
        remedy = " Give torch.autograd.grad materialize_grads=True, or put zeros there." if item is None else ""
        raise TypeError(f"The item for {name!r} is a {type(item).__name__}, not a tensor.{remedy}")
    return listed


def order_of(vector: Tensor, like: Operand, memory_order: bool | None = None, declared: bool = False) -> Order:
    """The order of a 1-D tensor that meets `like`. `declared` is for a call that is known to take `to_vector` order."""
    layout = like.check()
    logical, own = logical_order(layout), memory_orders(layout.parameters or layout)
    if memory_order is not None:
        return _memory_order(own) if memory_order else logical
    if (tag := tag_of(vector)) is not None and vector.shape == (tag.order.length,):
        if tag.order.shapes == logical.shapes:
            return tag.order
        if tag.order.scrambled:
            raise ValueError("The 1-D tensor is in the memory order of weights with other shapes. Use to_vector().")
    trail, gaps = like.trail, len(own) == 1 and own[0].length != logical.length
    if gaps and vector.shape == (own[0].length,):
        return own[0]
    seen = trail.parted(trail.memory) or (not gaps and (trail.memory.whole if declared else trail.taken))
    if seen and layout.scrambled and vector.shape == (logical.length,):
        Tag(own[0], [trail]).require_alike(vector, _SAY_WHICH)
    return logical


def _memory_order(orders: list[Order]) -> Order:
    if len(orders) != 1:
        raise ValueError("The weights have several dtypes or devices, so no one tensor is in their memory order.")
    return orders[0]


def positions(given: Any, like: Operand, memory_order: bool | None) -> np.ndarray:
    """A tensor, array, list or slice of positions among the weights `like`, as they count in `to_vector` order."""
    layout, found = like.check(), found_in(given)
    layout.require_whole("an Index", "Use a mask, with masked_fill_.")
    own = memory_orders(layout.parameters or layout)
    order = _memory_order(own) if memory_order else logical_order(layout)
    if memory_order is None:
        order.require_key(found)
    if isinstance(given, Tensor) and given.dtype is torch.uint8:
        raise TypeError("A uint8 tensor could be a mask or positions. Say which, with .bool() or .long().")
    with as_plain_tensors():
        listed = given.numpy(force=True) if isinstance(given, Tensor) else given
    array = np.arange(*given.indices(order.length)) if isinstance(given, slice) else np.asarray(listed)
    if array.ndim > 1 or (array.dtype.kind not in "iu" and array.size):
        raise TypeError(
            "index takes a dict from names to indices, a mask, or a list of integer positions; "
            f"got {type(given).__name__} of {array.dtype} with shape {array.shape}."
        )
    if (outside := (array >= order.length) | (array.astype(np.int64) < -order.length)).any():
        raise IndexError(f"Position {array[outside].flat[0]} is out of range: there are {order.length} elements.")
    array = array.astype(np.int64).reshape(-1)
    if memory_order is None and not found and like.trail.taken:
        for each in own:
            each.require_alike(array)
    if not order.differs:
        return array % max(order.length, 1)
    if ((logical := order.logical_positions(array)) < 0).any():
        raise IndexError(f"Position {array[logical < 0][0]} is in a gap between two weights.")
    return logical


def flat(vector: Tensor, like: Operand, memory_order: bool | None = None, declared: bool = False) -> Operand:
    """A 1-D tensor as an operand that pairs with `like`."""
    layout = like.check()
    usual = type(vector) is Tensor and memory_order is None and not (vars(vector) or layout.scrambled)
    if usual and vector.numel() == layout.numel and vector.is_contiguous():
        return Owned.over(vector, layout, [vector])
    layout.require_whole("a 1-D tensor of the weights", "Use Vectors, such as clone(), or state_dict().")
    order = order_of(vector, like, memory_order, declared)
    watchers = vector.link.watchers() if isinstance(vector, Alias) else []
    vector = vector.plain() if isinstance(vector, Ordered) else vector
    if (order.overlaps or not vector.is_contiguous()) and vector.shape == (order.length,):
        step, start, vector = vector.stride(0), vector.storage_offset(), vector.detach()
        views = (
            vector.as_strided(shape, [step * stride for stride in strides], start + step * offset)
            for shape, strides, offset in order.parts
        )
        pieces = DictOperand(dict(zip(layout.names, views)))
        pieces.watchers += watchers
        return pieces
    return Owned.over(vector, layout, [vector, *watchers], order)


def gather(lead: Addressed, others: Sequence[Any], covers: bool = False) -> tuple[Operand, ...]:
    """The operands of a call, with the buffers if `lead` covers them and every other argument has some to give."""
    if (lead._covers or covers) and lead._whole is not None:
        for other in others:
            if other._whole is None if isinstance(other, Addressed) else not isinstance(other, _MODELS):
                break
        else:
            return (lead._whole, *map(source, others))
    weights = lead._weights
    return (weights, *[other._weights if isinstance(other, Addressed) else operand(other, weights) for other in others])
