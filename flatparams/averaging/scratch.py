"""Memory that one call of an ensemble hands to autograd as tensors, and the sequences that those come in."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout, Placement, Segment
from ..operand import Owned

_data = operator.attrgetter("data")


def _users(memory: Owned) -> list[tuple[int, int]]:
    """The address shows a move to shared memory, whose users are other processes."""
    return [(torch._C._storage_Use_Count(b.untyped_storage()._cdata), b.data_ptr()) for b in memory.buffers]


class Scratch:
    """Gives out memory of one layout. On a CPU it is the last call's again, once no tensor refers to that.

    New pages would cost more than the kernel that fills them. A GPU's allocator recycles by itself.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, spots = layout, layout.placement.spots
        self._buffers, self._offsets = [buffer for buffer, _ in spots], [offset for _, offset in spots]
        self._shapes, self._strides = [s.shape for s in layout.segments], [s.strides for s in layout.segments]
        self._recycles = all(device.type == "cpu" for device, _, _ in layout.placement.kinds)
        self._spare: dict[Owned, Any] = {}

    def take(self) -> tuple[Owned, list[Tensor]]:
        """The memory, and a tensor over each segment. None is a view to autograd, so each counts its own writes."""
        spare, self._spare = self._spare, {}
        memory, idle = spare.popitem() if spare else (None, None)
        if memory is None or _users(memory) != idle:
            memory = Owned.allocate(self.layout, zero=None)
            idle = _users(memory) if self._recycles else None
        buffers = map(memory.buffers.__getitem__, self._buffers)
        tensors = list(map(_data, map(Tensor.as_strided, buffers, self._shapes, self._strides, self._offsets)))
        if self._recycles:
            self._spare = {memory: idle}
        return memory, tensors


class Stacks:
    """Lays out copies of segments that are in the order of `Members.weights`, as one [K, ...] block for each name."""

    def __init__(self, segments: Sequence[Segment], count: int) -> None:
        firsts = segments[::count]
        blocks = Layout.of(
            s._replace(shape=(count, *s.shape), strides=(s.count, *s.strides))
            for s in Layout.of(firsts).fresh().segments
        )
        self.layout = Layout.of(
            s._replace(strides=firsts[index // count].dense_strides) for index, s in enumerate(segments)
        ).fresh()
        self.scratch, whole = Scratch(blocks), blocks.placement
        spots = [(b, offset + k * s.count) for s, (b, offset) in zip(firsts, whole.spots) for k in range(count)]
        self.placement = Placement(whole.kinds, whole.sizes, spots)

    def take(self) -> tuple[Owned, list[Tensor]]:
        """Memory, as an operand with a segment for each member, and as the blocks."""
        memory, blocks = self.scratch.take()
        return Owned(self.layout, memory.buffers, self.placement), blocks


def spaced(values: Iterable[Any], flags: Iterable[bool], filler: Any) -> Iterator[Any]:
    """The reverse of `compress`: the next of `values` for each true flag, and `filler` for each false one."""
    return map(next, map((repeat(filler), iter(values)).__getitem__, flags))


def present(values: Iterable[Any]) -> list[bool]:
    return list(map(operator.is_not, values, repeat(None)))


def unstacked(stacks: Iterable[Tensor], flags: Sequence[bool], count: int) -> Iterator[Tensor | None]:
    """The members' parts of the next of `stacks` for each true flag, and Nones for each false one."""
    return chain.from_iterable(spaced(map(Tensor.unbind, stacks), flags, (None,) * count))
