"""What a merge must know of whole tensors before it writes: of many in memory, or of one that comes in pieces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..execution import ranks
from ..execution.routine import Routine
from ..memory.operand import Operand
from ..tracing.trace import Spread

Inputs = Sequence[int | None]  # sources by their index, and the base as None


def _table(sums: Sequence[Tensor]) -> Tensor:
    return torch.stack(tuple(sums)).cpu()[..., None]


class Whole(NamedTuple):
    out: Operand
    base: Operand | None
    sources: Sequence[Operand]

    @property
    def sizes(self) -> list[int]:
        return [segment.count for segment in self.out.check().segments]

    def cut(self, density: Tensor) -> ranks.Cut:
        """`density` has a column for each source, and one row or a row for each tensor."""
        assert self.base
        layout = self.out.check()
        each: Any = density.numpy()
        each = each.ravel() if len(each) > 1 else each.repeat(len(layout.segments), 0).ravel()
        return ranks.cut_each(layout, self.sources, self.base, each)

    def sums(self, routine: Routine, inputs: Inputs, numbers: Mapping[str, Any]) -> Tensor:
        """Each sum that the routine returns, as a column with a row for each tensor."""
        operands: Any = (self.base if index is None else self.sources[index] for index in inputs)
        found, layout = _table(routine.run((self.out, *operands), [numbers])), self.out.layout
        # A routine returns no sums for buffers.
        rows = layout.derived("rows of weights", lambda: torch.tensor(layout.weights, dtype=torch.int64, device="cpu"))
        return found.new_zeros(len(found), len(layout.segments), 1).index_copy_(1, rows, found)


class Pieces(NamedTuple):
    """`Whole` for one tensor, with only a piece of a few inputs in memory at a time."""

    read: ranks.Reader
    pieces: Sequence[slice]
    operand: Callable[[Tensor, slice], Operand]  # says where a piece lies in its tensor

    @property
    def sizes(self) -> list[int]:
        return [self.pieces[-1].stop]

    def cut(self, density: Tensor) -> ranks.Cut:
        def of(source: int, share: float) -> ranks.Cut:
            return ranks.cut_pieces(
                lambda own, at: self.read(None if own is None else source, at), self.pieces, 1, share
            )

        limits, lasts, wide = zip(*map(of, range(density.shape[1]), density[0].tolist()))
        limit, last = (Spread(torch.cat([each.values for each in part], 1), True) for part in (limits, lasts))
        return limit, last, any(wide)

    def sums(self, routine: Routine, inputs: Inputs, numbers: Mapping[str, Any]) -> Tensor:
        def of(piece: slice) -> Tensor:
            operands = [self.operand(self.read(index, piece), piece) for index in inputs]
            return _table(routine.run((operands[0], *operands), [numbers]))

        return torch.stack(list(map(of, self.pieces))).sum(0)


Tensors = Whole | Pieces
