"""An ensemble's models as they are at one moment, checked to have the same tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn

from .. import _runtime, modules
from ..layout import Layout, Placement, Segment
from ..operand import Listed, Owned

_data = operator.attrgetter("data")


def _require_same_tensors(first: Layout, other: Layout, member: int) -> None:
    for own, theirs, holder, lacker in ((first, other, 0, member), (other, first, member, 0)):
        for name in own.positions:
            if theirs.find(name) is None:
                raise ValueError(f"Member {holder} has {name!r} and member {lacker} does not. Is it another model?")
    for index, segment in enumerate(first.segments):
        if {other.find(name) for name in (segment.name, *segment.aliases)} != {index}:
            raise ValueError(f"{segment.name!r} is tied or ordered differently in members 0 and {member}.")
        for field in ("shape", "dtype", "device"):
            own, theirs = getattr(segment, field), getattr(other.segments[index], field)
            if own != theirs:
                raise ValueError(f"{segment.name!r} has {field} {own} in member 0 and {theirs} in member {member}.")
        if segment.buffer != other.segments[index].buffer:
            raise ValueError(f"{segment.name!r} is a parameter in only one of members 0 and {member}.")


class Members:
    """`weights` has every member's version of the first weight, then of the second, and so on."""

    def __init__(self, models: tuple[nn.Module, ...]) -> None:
        if not models:
            raise ValueError("An Ensemble needs at least one member.")
        self.models, self.count = models, len(models)
        self.operands = tuple(map(modules.whole, models))
        self.layout = layout = self.operands[0].check()
        for member, operand in enumerate(self.operands):
            if operand.check() is not layout:
                _require_same_tensors(layout, operand.layout, member)
        if not layout.weights:
            raise ValueError("The members have no parameters.")
        layout.require_whole("Ensemble")
        self.names = tuple(layout.names[index] for index in layout.weights)
        self.weights = tuple(operand.objects[index] for index in layout.weights for operand in self.operands)
        self._tables = [operand.table for operand in self.operands]
        owners: dict[int, int] = {}
        for position, weight in enumerate(self.weights):
            if (earlier := owners.setdefault(id(weight), position)) != position:
                raise ValueError(
                    f"Members {earlier % self.count} and {position % self.count} share the parameter "
                    f"{self.names[position // self.count]!r}. Each needs its own: use copy.deepcopy."
                )

    def holds(self) -> bool:
        """Whether every name still points to the same tensor and memory."""
        return all(map(_runtime.Table.refresh, self._tables))

    def listed(self, names: Iterable[str], tensors: Iterable[Tensor]) -> Listed:
        """Tensors in the order of `weights`, as one operand."""
        return Listed(dict(zip((f"{k}.{name}" for name in names for k in range(self.count)), tensors)))


def views(memory: Owned) -> list[Tensor]:
    """A tensor over each segment. Autograd takes none for a view, so writing to one does not disturb the others."""

    def columns() -> tuple[Any, ...]:
        spots, segments = memory.placement.spots, memory.layout.segments
        return tuple(zip(*((b, s.shape, s.strides, offset) for s, (b, offset) in zip(segments, spots))))

    if not memory.buffers:
        return []
    buffers, *geometry = memory.layout.derived(("views", memory.placement), columns)
    return list(map(_data, map(Tensor.as_strided, map(memory.buffers.__getitem__, buffers), *geometry)))


def spaced(values: Iterable[Any], flags: Iterable[bool], filler: Any) -> Iterator[Any]:
    """The reverse of `compress`: the next of `values` for each true flag, and `filler` for each false one."""
    return map(next, map((repeat(filler), iter(values)).__getitem__, flags))


def present(values: Iterable[Any]) -> list[bool]:
    return list(map(operator.is_not, values, repeat(None)))


def unstacked(stacks: Iterable[Tensor], flags: Sequence[bool], count: int) -> Iterator[Tensor | None]:
    """The members' parts of the next of `stacks` for each true flag, and Nones for each false one."""
    return chain.from_iterable(spaced(map(Tensor.unbind, stacks), flags, (None,) * count))


class Stacks:
    """Lays out copies of segments that are in the order of `Members.weights`, as one [K, ...] block for each name."""

    def __init__(self, segments: Sequence[Segment], count: int) -> None:
        firsts = segments[::count]
        self.blocks = Layout.of(
            s._replace(shape=(count, *s.shape), strides=(s.count, *s.strides))
            for s in Layout.of(firsts).fresh().segments
        )
        self.layout = Layout.of(
            s._replace(strides=firsts[index // count].dense_strides) for index, s in enumerate(segments)
        ).fresh()
        whole = self.blocks.placement
        spots = [(b, offset + k * s.count) for s, (b, offset) in zip(firsts, whole.spots) for k in range(count)]
        self.placement = Placement(whole.kinds, whole.sizes, spots)

    def allocate(self) -> tuple[Owned, list[Tensor]]:
        """New memory, as an operand with a segment for each member, and as the blocks."""
        memory = Owned.allocate(self.blocks)
        return Owned(self.layout, memory.buffers, self.placement), views(memory)
