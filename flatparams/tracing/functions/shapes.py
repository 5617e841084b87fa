"""Shapes, and the views that only regroup or repeat elements. stages.py finds the other views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...kernels.maps import Map
from .. import kinds
from ..errors import NoKernel
from ..sizes import Shape
from ..values import Value, as_value, current, expanded
from .table import fuses


class Size(tuple[Any, ...]):
    """A torch.Size of Numbers."""

    __class__ = property(kinds.apparent_class)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item

    def numel(self) -> Any:
        return math.prod(self)

    def __repr__(self) -> str:
        return repr(torch.Size([int(size) for size in self]))


@fuses("shape", "size")
def _shape(input: Value, dim: int | None = None) -> Any:
    sizes = current.trace.sizes
    if not input.elementwise:
        shape: Any = torch.Size(input.sizes)
    else:
        shape = Size(sizes.shape() if input.extent is None else map(sizes.number, input.sizes))
    return shape if dim is None else shape[dim]


@fuses("ndim", "dim", "ndimension")
def ndim(input: Value) -> Any:
    return current.trace.sizes.ndim() if input.like_parameter else len(input.sizes)


@fuses("numel", "nelement")
def numel(input: Value) -> Any:
    sizes = current.trace.sizes
    return sizes.numel() if input.like_parameter else sizes.number(input.count)


def axis_of(dim: Any, shape: Shape) -> int:
    axis, axes = dim.__index__(), max(len(shape), 1)
    if not -axes <= axis < axes:
        raise current.trace.sizes.misfit(f"asks for axis {axis} of shape {shape}", "Branch on ndim first.")
    return axis % axes


def _items(sizes: Sequence[Any]) -> Sequence[Any]:
    items = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
    if any(isinstance(item, torch.dtype) for item in items):
        raise NoKernel
    return items


def given_shape(sizes: Sequence[Any]) -> Shape | None:
    """From the arguments of a function such as `zeros`. None stands for the parameter's."""
    items, known = _items(sizes), current.trace.sizes
    if isinstance(items, Size) or any(type(item) is not int for item in items):
        own = known.shape()
        if len(own) == len(items) and all(a is b for a, b in zip(own, items)):
            return None
    return tuple(map(known.size, items))


@fuses("contiguous")
def contiguous(input: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    """Torch copies a tensor that lies in another order."""
    if not input.elementwise or (memory_format == torch.contiguous_format and _row_major(input)):
        return input
    if memory_format == torch.contiguous_format and input.window and _lies_as_traced(input):
        return input if input.window.is_dense(current.trace.sizes) else input.copied()
    return input.view_or_copy(input.copied())


def _lies_as_traced(input: Value) -> bool:
    """Whether torch's strides are sure to be those of its window."""
    return current.trace.accesses.is_operand(input) and current.trace.sizes.contiguous()


def _row_major(input: Value) -> bool:
    """Whether torch's tensor is sure to be."""
    trace = current.trace
    if input.window or not input.elementwise or (input.extent is not None and len(input.sizes) == 1):
        return not input.window
    return trace.sizes.contiguous() and (not trace.sizes.reordered or trace.accesses.is_operand(input))


def _completed(input: Value, shape: Shape | None) -> Shape:
    sizes = current.trace.sizes
    asked = whole = sizes.of() if shape is None else shape
    if asked.count(-1) == 1 and (part := sizes.product([size for size in asked if size != -1])):
        whole = tuple(sizes.quotient(input.count, part) if size == -1 else size for size in asked)
    if -1 in whole or sizes.product(whole) != input.count:
        raise sizes.misfit(f"reshapes {input.sizes} to {asked}", "The numbers of elements must be equal.")
    return whole


def reshaped(input: Value, shape: Shape | None, copies: bool = True) -> Value:
    """Without `copies` it is torch's `view`, which raises where `reshape` would copy."""
    if shape is None and input.like_parameter:
        return input.alias()
    whole, sizes = _completed(input, shape), current.trace.sizes
    if not input.count:
        return Value.of_shape(input.node, input.dtype, whole)
    if [size for size in whole if size != 1] == [size for size in input.sizes if size != 1]:
        strides = (stride for size, stride in input.seen().map.axes if size != 1)
        return input.through(
            Map.of(((size, 0 if size == 1 else next(strides)) for size in whole), input.seen().map.offset)
        )
    if not _row_major(input):
        groups = None
        if input.window:
            sizes.pin()
            groups = input.window.map.split(whole)
        if groups and all(len(group) <= 1 for group in groups):
            map = Map.of(((group or [(1, 0)])[0] for group in groups), input.seen().map.offset)
            if not copies or _lies_as_traced(input):
                return input.through(map)
        if copies and input.window and _lies_as_traced(input):
            input = input.copied()
        elif copies or input.window:
            input = input.view_or_copy(input.copied())
        else:
            current.trace.captures.refuse_handler()  # torch may raise there
    return input.through(Map(whole, sizes.strides(whole)))


def _shape_of(other: Any) -> Shape | None:
    return None if as_value(other).like_parameter else as_value(other).sizes


@fuses("flatten", "ravel", views=True)
def _flatten(input: Value, start_dim: Any = 0, end_dim: Any = -1) -> Value:
    shape = input.sizes
    first, last = axis_of(start_dim, shape), axis_of(end_dim, shape) + 1
    if first >= last:
        raise NoKernel
    return reshaped(input, (*shape[:first], current.trace.sizes.product(shape[first:last]), *shape[last:]))


@fuses("expand", "broadcast_to", views=True)
def _expand(input: Value, *sizes: Any, size: Any = None) -> Value:
    shape = given_shape(sizes if size is None else [size])
    if shape is not None and -1 in shape:
        own = (*[-1] * (len(shape) - len(input.sizes)), *input.sizes)
        shape = tuple(old if new == -1 else new for old, new in zip(own, shape))
    return expanded(input, shape)


fuses("view", views=True)(lambda input, *shape: reshaped(input, given_shape(shape), copies=False))
fuses("reshape", views=True)(lambda input, *sizes, shape=None: reshaped(input, given_shape(sizes or [shape])))
fuses("view_as", views=True)(lambda input, other: reshaped(input, _shape_of(other), copies=False))
fuses("reshape_as", views=True)(lambda input, other: reshaped(input, _shape_of(other)))
fuses("expand_as", views=True)(lambda input, other: expanded(input, _shape_of(other)))
fuses("detach")(lambda input: input.alias())
fuses("cpu", "cuda")(lambda input, *_, **__: input.view_or_copy(input.copied()))
fuses("positive")(lambda input: input)
fuses("device")(lambda input: current.trace.device())
fuses("is_cuda")(lambda input: current.trace.device().type == "cuda")
fuses("is_cpu")(lambda input: current.trace.device().type == "cpu")
fuses("layout")(lambda input: torch.strided)
fuses("is_floating_point")(lambda input: input.dtype.is_floating_point)
fuses("is_complex")(lambda input: input.dtype.is_complex)
