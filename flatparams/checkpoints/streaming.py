"""Cuts the work on matched tensors into batches, so that only a bounded part of the files is ever in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..memory.layout import Layout, Shard, describe
from ..memory.operand import DictOperand, Operand
from ..memory.owned import Owned
from .entries import Entry, Stored

BATCH_BYTES = 48 << 20  # of all the inputs and the output together
_BATCH_TENSORS = 2048  # likewise; each costs a few kilobytes of Python objects, and plans keep them
_HELD_FILES = 64  # each takes a file descriptor
_GRAIN = 1024  # pieces start at a multiple of this many elements

Row = tuple[Entry, ...]  # one tensor in each input
Progress = Callable[[int, int], None]  # takes the elements that are done, and their number in all


class Piece(NamedTuple):
    """A range of a tensor's elements in logical order."""

    name: str
    start: int
    stop: int
    numel: int  # of the whole tensor

    @property
    def whole(self) -> bool:
        return self.stop - self.start == self.numel


def _cost(row: Row, extra: int) -> int:
    """Bytes per element. A kernel reads its sources in one dtype, so narrower ones are widened in a copy."""
    sizes = [entry.form.dtype.itemsize for entry in row]
    mixed = len({entry.form.dtype for entry in row}) > 1
    return sum(sizes) + mixed * len(sizes) * max(4, *sizes) + extra


def cut(name: str, row: Row, extra: int) -> list[Piece]:
    """`extra` is the memory that the caller needs for each element, beside the inputs."""
    numel = row[0].form.numel
    step = max(1, BATCH_BYTES // _cost(row, extra) // _GRAIN) * _GRAIN
    return [Piece(name, start, min(start + step, numel), numel) for start in range(0, max(numel, 1), step)]


def batches(rows: Mapping[str, Row], extra: Callable[[str], int]) -> Iterator[list[Piece]]:
    """Each is some whole tensors, or one piece of a large one."""
    batch: list[Piece] = []
    size = 0
    for name, row in rows.items():
        pieces = cut(name, row, extra(name))
        needed = row[0].form.numel * _cost(row, extra(name))
        if batch and (len(pieces) > 1 or size + needed > BATCH_BYTES or len(batch) * len(row) >= _BATCH_TENSORS):
            yield batch
            batch, size = [], 0
        if len(pieces) > 1:
            yield from ([piece] for piece in pieces)
        else:
            batch += pieces
            size += needed
    if batch:
        yield batch


def as_real(values: Tensor) -> Tensor:
    """Kernels see a complex number as two real ones."""
    return torch.view_as_real(values).view(-1) if values.is_complex() else values


def read(entry: Entry, piece: Piece) -> Tensor:
    """Within `lent`, the result must not outlive the block."""
    return _values(entry, piece.start, piece.stop, None)


def _values(entry: Entry, start: int, stop: int, out: Tensor | None) -> Tensor:
    found = entry.mapped(start, stop) if isinstance(entry, Stored) else None
    if found is None:
        found = entry.read(start, stop) if out is None else entry.fill(start, out)
    return as_real(found)


@contextmanager
def lent(reads: Sequence[tuple[Entry, int, Tensor]]) -> Iterator[list[Tensor]]:
    """What `Entry.fill` gives for each entry, start and buffer, for the length of the block."""
    with ExitStack() as stack:
        files = list(dict.fromkeys(file for entry, *_ in reads for file in entry.files))
        for file in files[:_HELD_FILES]:
            stack.enter_context(file.held())
        yield [_values(entry, start, start + len(out), out) for entry, start, out in reads]


def operand(pieces: Sequence[Piece], values: Sequence[Tensor]) -> Operand:
    """A piece of a large tensor says where it lies in the whole, since noise and ties in rank go by position."""
    piece = pieces[0]
    if piece.whole:
        return DictOperand({piece.name: tensor for piece, tensor in zip(pieces, values)})
    width = len(values[0]) // (piece.stop - piece.start)
    shard = Shard((piece.numel * width,), piece.start * width, None, ())
    return Owned(Layout.of([describe(piece.name, values[0])._replace(shard=shard)]), [values[0]])


class Meter:
    def __init__(self, rows: Iterable[Row], progress: Progress | None) -> None:
        self.done, self.total, self.progress = 0, sum(row[0].form.numel for row in rows), progress

    def count(self, pieces: Iterable[Piece]) -> None:
        self.done += sum(piece.stop - piece.start for piece in pieces)
        if self.progress:
            self.progress(self.done, self.total)
