"""Runs a mean or a merge over matched tensors batch by batch, and refuses a result that a bad value has spoilt."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..averaging.average import WEIGHTED_MEAN, mean_numbers
from ..execution.routine import Routine
from ..memory.operand import DictOperand
from ..tracing.functions import total
from . import streaming
from .entries import Form, overflow
from .streaming import Meter, Piece, Row

_ALIGNMENT = 64


class Method(Protocol):
    hides: bool  # whether it can give a finite result where an input is not finite

    def compute(self, pieces: Sequence[Piece], out: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]]) -> None:
        """`out` has a tensor for each piece, and `inputs` has the same for each input."""


class Mean:
    def __init__(self, weights: tuple[float, ...], normalize: bool = True) -> None:
        self.numbers, self.hides = mean_numbers(weights, normalize), 0 in weights

    def compute(self, pieces: Sequence[Piece], out: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]]) -> None:
        # Named by position, the batches of a model's repeated layers share a plan.
        names = list(map(str, range(len(pieces))))
        WEIGHTED_MEAN.run(tuple(DictOperand(dict(zip(names, tensors))) for tensors in (out, *inputs)), self.numbers)


def not_finite(x: Tensor) -> Tensor:
    return total(x * 0)


_NOT_FINITE = Routine(not_finite)


def _finite(tensors: Iterable[Tensor]) -> bool:
    return bool(_NOT_FINITE.run((DictOperand({str(at): tensor for at, tensor in enumerate(tensors)}),), [{}]) == 0)


def _refuse_bad_values(name: str, out: Tensor, inputs: Sequence[Tensor], row: Row) -> None:
    """An infinity or NaN that every input has, as in an attention mask, is no fault."""
    somewhere = torch.zeros_like(out, dtype=torch.bool)
    for values in inputs:
        somewhere |= values.isfinite()
    for values, entry in zip(inputs, row):
        if (bad := somewhere & ~values.isfinite()).any():
            found = "NaN" if values[bad][0].isnan() else "an infinity"
            raise ValueError(
                f"{entry.path}: {name!r} holds {found} where another input is finite. Did this run diverge?"
            )
    if (somewhere & ~out.isfinite()).any():
        raise overflow(name, out.dtype)


@dataclass
class Computation:
    rows: Mapping[str, Row]  # integers are copied from the last entry of each
    forms: Mapping[str, Form]
    ties: Mapping[str, str]
    methods: Mapping[str, Method]
    meter: Meter
    _buffer: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8, device="cpu"))

    def pieces(self, names: Iterable[str]) -> Iterator[tuple[str, memoryview]]:
        for tied, group in itertools.groupby(names, lambda name: name in self.ties and (name,)):
            # A tied tensor is computed again under its first name, which decides its noise.
            rows = {self.ties.get(name, name): self.rows[name] for name in group}
            for batch in streaming.batches(rows, lambda name: self.forms[name].dtype.itemsize):
                computed = self._compute([p for p in batch if self.forms[p.name].averaged and p.numel])
                for name, start, stop, _ in batch:
                    values = computed[name] if name in computed else rows[name][-1].read(start, stop)
                    data = values.view(torch.uint8).numpy().data if len(values) else memoryview(b"")
                    yield tied[0] if tied else name, data
                self.meter.count(batch)

    def tensor(self, name: str) -> Tensor:
        """One whole result."""
        data = bytearray()
        for _, piece in self.pieces([name]):
            data += piece
        return torch.frombuffer(data, dtype=self.forms[name].dtype).view(self.forms[name].shape)

    def _slots(self, wanted: Sequence[tuple[Piece, torch.dtype]]) -> Iterator[Tensor]:
        """Slices of one buffer that every batch reuses, since fresh memory costs a page fault for every 4 kB."""
        sizes = [(piece.stop - piece.start) * dtype.itemsize for piece, dtype in wanted]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        if len(self._buffer) < sum(padded):
            self._buffer = self._buffer.new_empty(max(sum(padded), streaming.BATCH_BYTES))
        slots = self._buffer[: sum(padded)].split(padded)
        return (slot[:size].view(dtype) for slot, size, (_, dtype) in zip(slots, sizes, wanted))

    def _compute(self, pieces: Sequence[Piece]) -> dict[str, Tensor]:
        if not pieces:
            return {}
        reads = [(piece, entry) for piece in pieces for entry in self.rows[piece.name]]
        wanted = [(piece, self.forms[piece.name].dtype) for piece in pieces]
        slots = self._slots(wanted + [(piece, entry.form.dtype) for piece, entry in reads])
        out = {piece.name: streaming.as_real(next(slots)) for piece in pieces}
        with streaming.lent([(entry, piece.start, slot) for (piece, entry), slot in zip(reads, slots)]) as lent:
            values = iter(lent)
            self._run(pieces, out, {p.name: list(itertools.islice(values, len(self.rows[p.name]))) for p in pieces})
        return out

    def _run(self, pieces: Sequence[Piece], out: Mapping[str, Tensor], read: Mapping[str, list[Tensor]]) -> None:
        for method in dict.fromkeys(self.methods[piece.name] for piece in pieces):
            own = [piece for piece in pieces if self.methods[piece.name] is method]
            results = [out[piece.name] for piece in own]
            inputs = list(zip(*(read[piece.name] for piece in own)))
            method.compute(own, results, inputs)
            if not _finite(results) or (method.hides and not all(map(_finite, inputs))):
                for piece, result in zip(own, results):
                    _refuse_bad_values(piece.name, result, read[piece.name], self.rows[piece.name])
