"""Shapes and views. A rule's tensors have the parameter's shape, or that shape flattened, or none."""

from __future__ import annotations

import math
from typing import Any

import torch

from .. import keywords, kinds
from ..errors import FALLBACK, Unfusable
from ..values import Value, current
from .elementwise import is_literal
from .table import fuses

_WHOLE = f"A fused rule sees each parameter as a whole. {FALLBACK}"


class Size(tuple[Any, ...]):
    """A torch.Size of Numbers."""

    __class__ = property(kinds.apparent_class)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item

    def numel(self) -> Any:
        return math.prod(self)


@fuses("shape", "size")
def _shape(input: Value, dim: int | None = None) -> Any:
    shape = Size([numel(input)] if input.flat else current.trace.shape()) if input.elementwise else torch.Size()
    return shape if dim is None else shape[dim]


@fuses("ndim", "dim", "ndimension")
def ndim(input: Value) -> Any:
    return 1 if input.flat else current.trace.measure(len) if input.elementwise else 0


@fuses("numel", "nelement")
def numel(input: Value) -> Any:
    return current.trace.measure(math.prod) if input.elementwise else 1


def shaped(sizes: Any) -> tuple[bool, bool]:
    """Whether a tensor of these sizes is elementwise, and whether it is flat."""
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
    if not isinstance(sizes, Size) and all(is_literal(size, 1) for size in sizes):
        return False, False
    if len(sizes) == 1 and (is_literal(sizes[0], -1) or sizes[0] is current.trace.measure(math.prod)):
        return True, True
    own = current.trace.shape()
    if len(own) != len(sizes) or any(a is not b for a, b in zip(own, sizes)):
        raise Unfusable("makes a tensor of another shape than the parameter's", _WHOLE)
    return True, False


def _viewed(input: Value, elementwise: bool, flat: bool) -> Value:
    if elementwise != input.elementwise:
        raise Unfusable("gives a tensor another number of elements", _WHOLE)
    return input.alias(flat)


@fuses("contiguous")
def contiguous(input: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    """Torch copies a tensor that lies in another order."""
    if not input.elementwise or input.flat:
        return input
    lies_so = memory_format == torch.contiguous_format and keywords.all_contiguous(current.trace)
    return input if lies_so else input.view_or_copy(input.alias())


def _view(input: Value, elementwise: bool, flat: bool) -> Value:
    if flat and not keywords.all_contiguous(current.trace):
        current.trace.captures.refuse_handler()  # torch raises there
    return _viewed(input, elementwise, flat)


def _reshaped(input: Value, elementwise: bool, flat: bool) -> Value:
    return _viewed(contiguous(input) if flat else input, elementwise, flat)


fuses("view", shapes=True)(lambda input, *shape: _view(input, *shaped(shape)))
fuses("reshape", shapes=True)(lambda input, *shape: _reshaped(input, *shaped(shape)))
fuses("flatten", "ravel", shapes=True)(lambda input: _reshaped(input, True, True))
fuses("view_as", shapes=True)(lambda input, other: _view(input, other.elementwise, other.flat))
fuses("reshape_as", shapes=True)(lambda input, other: _reshaped(input, other.elementwise, other.flat))
fuses("detach")(lambda input: input.alias())
fuses("positive")(lambda input: input)
fuses("device")(lambda input: current.trace.device())
fuses("is_cuda")(lambda input: current.trace.device().type == "cuda")
fuses("is_floating_point")(lambda input: input.dtype.is_floating_point)
fuses("is_complex")(lambda input: input.dtype.is_complex)
