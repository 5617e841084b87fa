"""Memory that one call of an ensemble hands to autograd as tensors, and the sequences that those come in."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from torch import Tensor

from ..memory.layout import Layout, Placement, Segment
from ..memory.owned import Owned
from ..memory.pool import Lender

_data = operator.attrgetter("data")


class Scratch(Lender):
    """Gives out memory of one layout, from a pool of its own."""

    def __init__(self, layout: Layout) -> None:
        self.layout, spots = layout, layout.placement.spots
        self._buffers, self._offsets = [buffer for buffer, _ in spots], [offset for _, offset in spots]
        self._shapes, self._strides = [s.shape for s in layout.segments], [s.strides for s in layout.segments]

    def take(self) -> tuple[Owned, list[Tensor]]:
        """The memory, and a tensor over each segment. None is a view to autograd, so each counts its own writes."""
        memory = Owned.allocate(self.layout, zero=None, lender=self)
        buffers = map(memory.buffers.__getitem__, self._buffers)
        tensors = list(map(_data, map(Tensor.as_strided, buffers, self._shapes, self._strides, self._offsets)))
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
