"""A map says where each element of a walk lies in an array. It is what broadcasts, transposes and reductions share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

Axis = tuple[int, int]  # a size and a stride


class Map(NamedTuple):
    """The walk is row-major over `sizes`. Strides and the offset count the array's elements."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, axes: Iterable[Axis], offset: int = 0) -> Map:
        axes = list(axes)
        return cls(tuple(size for size, _ in axes), tuple(stride for _, stride in axes), offset)

    @classmethod
    def dense(cls, sizes: Sequence[int]) -> Map:
        return cls(tuple(sizes), tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def axes(self) -> list[Axis]:
        return list(zip(self.sizes, self.strides))

    @property
    def in_step(self) -> bool:
        """Whether the elements follow each other in the array."""
        return self.numel <= 1 or self.merged().strides == (1,)

    def merged(self) -> Map:
        """The same map along the fewest axes, and at least one."""
        axes: list[Axis] = []
        for size, stride in self.axes if self.numel else [(0, 1)]:
            if axes and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size != 1:
                axes.append((size, stride))
        return Map.of(axes or [(1, 1)], self.offset)

    def resized(self, size: Callable[[int], int]) -> Map:
        return Map.of(((size(each), size(stride)) for each, stride in self.axes if each != 1), self.offset)

    def split(self, shape: Sequence[int]) -> list[list[Axis]] | None:
        """For each axis of a walk of that shape, the axes of this map that it covers. None if one straddles two."""
        pending, groups = self.merged().axes[::-1], []
        for wanted in shape:
            group = []
            while wanted > 1:
                size, stride = pending.pop()
                taken = min(size, wanted)
                if size % taken or wanted % taken:
                    return None
                group.append((taken, stride * (size // taken)))
                pending += [(size // taken, stride)] if size > taken else []
                wanted //= taken
            groups.append(group)
        return groups

    def reordered(self, shape: Sequence[int], order: Sequence[int]) -> Map | None:
        """For a walk over the axes of `shape` in this order."""
        groups = self.split(shape)
        return None if groups is None else Map.of((axis for at in order for axis in groups[at]), self.offset)

    def by_rows(self, rows: int) -> Map | None:
        """With a first axis of that size."""
        groups = self.split((rows, self.numel // rows))
        if groups is None or len(groups[0]) > 1:
            return None
        return Map.of([*(groups[0] or [(1, 0)]), *groups[1]], self.offset)

    def within_rows(self, rows: int, length: int) -> bool:
        """Whether, with the walk cut into that many rows, row i lies in row i of an array with rows of that length."""
        map = self.by_rows(rows) if self.numel and not self.numel % rows else None
        if map is None:
            return False
        return (
            map.strides[0] == length and map.offset + sum((size - 1) * stride for size, stride in map.axes[1:]) < length
        )
