"""A tensor that is stored as boxes which tile it, and the boxes that make up a range of its elements."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..memory.layout import contiguous_strides, strided_span
from .entries import Entry, File, Form, temporary

Shape = tuple[int, ...]
_MOST_CUT_AXES = 8


class Box(NamedTuple):
    corner: Shape
    shape: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def common(self, other: Box) -> Box:
        corner = tuple(map(max, self.corner, other.corner))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other))
        return Box(corner, tuple(max(0, end - start) for start, end in zip(corner, ends)))

    def position(self, outer: Box) -> int:
        """Of its first element among those of a box around it."""
        return sum((a - b) * step for a, b, step in zip(self.corner, outer.corner, contiguous_strides(outer.shape)))


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest that hold a range of elements, in order."""
    if not shape:
        yield whole(())
        return
    steps = contiguous_strides(shape)
    while start < stop:
        corner = tuple(start // step % size for step, size in zip(steps, shape))
        axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        count = min((stop - start) // steps[axis], shape[axis] - corner[axis])
        yield Box(corner, (*(1,) * axis, count, *shape[axis + 1 :]))
        start += count * steps[axis]


def blocks(shape: Shape, most: int, cuts: Sequence[int] = ()) -> Iterator[Box]:
    """Boxes of at most `most` elements that hold a tensor in order. One starts at each of the rows in `cuts`."""
    if not shape or not math.prod(shape):
        yield whole(shape)
        return
    row = math.prod(shape[1:])
    if row > most:
        for at, inner in itertools.product(range(shape[0]), list(blocks(shape[1:], most))):
            yield Box((at, *inner.corner), (1, *inner.shape))
        return
    for first, last in itertools.pairwise(sorted({0, shape[0], *(cut for cut in cuts if cut < shape[0])})):
        for at in range(first, last, most // row):
            yield Box((at, *(0,) * len(shape[1:])), (min(most // row, last - at), *shape[1:]))


def tile(parts: Sequence[Box], shape: Shape) -> bool:
    """Whether each element is in exactly one: then their corners, counted with signs, cancel but for the tensor's."""
    if any(len(part.corner) != len(shape) or len(part.shape) != len(shape) for part in parts):
        return False
    cut = [axis for axis, size in enumerate(shape) if any((p.corner[axis], p.shape[axis]) != (0, size) for p in parts)]
    if len(cut) > _MOST_CUT_AXES:
        return False
    counts: collections.Counter[Shape] = collections.Counter()
    for sign, box in ((-1, whole(shape)), *((1, part) for part in parts)):
        for ends in itertools.product((0, 1), repeat=len(cut)):
            counts[tuple(box.corner[a] + end * box.shape[a] for a, end in zip(cut, ends))] += sign * (-1) ** sum(ends)
    return not any(counts.values())


@functools.lru_cache(maxsize=256)
def _parts(shape: Shape, chunks: tuple[Box, ...], start: int, stop: int) -> list[tuple[Box, int, int, Shape]]:
    """Each chunk that a range meets, where their common part starts in that chunk and in the range, and its shape.

    A box of a range has whole rows below one axis, so its part of a chunk is a range of that chunk.
    """
    met = ((chunk, box.common(chunk)) for box in boxes(shape, start, stop) for chunk in chunks)
    top = whole(shape)
    return [(chunk, part.position(chunk), part.position(top) - start, part.shape) for chunk, part in met if part.numel]


class Chunked(Entry):
    def __init__(
        self,
        path: Path,
        form: Form,
        chunks: Mapping[Box, Any],
        entry: Callable[[Any, Form], Entry],
        files: Iterable[File] = (),
    ) -> None:
        """`entry` takes what `chunks` has for a box, and its form."""
        self.form, self._path, self.chunks, self._entry, self._files = form, path, chunks, entry, files

    @property
    def path(self) -> Path:
        return self._path

    @property
    def files(self) -> Iterable[File]:
        return self._files

    def read(self, start: int, stop: int) -> Tensor:
        return self.fill(start, temporary(stop - start, self.form.dtype))

    def fill(self, start: int, out: Tensor) -> Tensor:
        (dtype, shape), strides = self.form, contiguous_strides(self.form.shape)
        for chunk, first, at, part in _parts(shape, tuple(self.chunks), start, start + len(out)) if len(out) else ():
            entry, count = self._entry(self.chunks[chunk], Form(dtype, chunk.shape)), math.prod(part)
            if strided_span(part, strides) != count:
                out[at:].as_strided(part, strides).copy_(entry.read(first, first + count).view(part))
            elif (found := entry.fill(first, place := out[at : at + count])) is not place:
                place.copy_(found)
        return out


def stack(path: Path, columns: Sequence[Sequence[Entry]]) -> Entry | None:
    """Each column stacked, and those joined along their second axis. None unless all have one form."""
    forms = {entry.form for column in columns for entry in column}
    if len(forms) != 1 or len(set(map(len, columns))) != 1 or not (form := forms.pop()).shape:
        return None
    rows, *rest = form.shape
    chunks = {
        Box((at, number * rows, *[0] * len(rest)), (1, *form.shape)): entry
        for number, column in enumerate(columns)
        for at, entry in enumerate(column)
    }
    joined = Form(form.dtype, (len(columns[0]), len(columns) * rows, *rest))
    return Chunked(path, joined, chunks, lambda entry, _: entry)
