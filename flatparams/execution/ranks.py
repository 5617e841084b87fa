"""The k-th smallest value or magnitude, of a whole operand or of each tensor, with no sort and no copy of the values.

Equal values are ranked by position, which is the order in which a kernel walks the first operand. So a value and a
position, a *cut*, separate exactly k elements from the others, and a rule can apply it with `beyond`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _runtime
from ..kernels import ir
from ..memory.layout import OPAQUE, Layout, Segment
from ..memory.operand import Operand
from ..tracing.trace import Spread
from ..tracing.values import Value, as_value
from . import engines, staging

FLOATS = tuple(getattr(torch, name) for name in _runtime.FLOATS)
# The last three arguments of `beyond`.
Cut = tuple[Spread, Spread, bool]
# Gives a piece of a source's flat elements, by the source's index, or of the base's for None.
Reader = Callable[[int | None, slice], Tensor]
_check, _pointers, _stamp = operator.methodcaller("check"), *map(operator.attrgetter, ("table.pointers", "table.stamp"))


def difference(value: Tensor, base: Tensor) -> Tensor:
    """`value - base`, and zero between equal infinities, such as those of an attention mask."""
    return torch.where(value == base, 0, value - base)


def beyond(value: Tensor, limit: Tensor, last: Tensor, wide: bool) -> Tensor:
    """In a rule, whether each magnitude ranks above a cut. With `wide`, the limit may be wider than `value`."""
    magnitude = torch.where(value.abs() < math.inf, value.abs(), math.inf)
    magnitude = magnitude.double() if wide else magnitude
    position: Any = Value(ir.node("index", ir.I64), torch.int64, True)
    # `last.long()` may round to float32 first, as torch would.
    tied_last = Value(as_value(last).node.to(ir.I64), torch.int64, False)
    return (magnitude > limit) | ((magnitude == limit) & (position > tied_last))


def _is_wide(segments: Iterable[Segment]) -> bool:
    """Whether they are ranked in float64. Raises unless they can be ranked."""
    wide = False
    for segment in segments:
        if segment.dtype not in FLOATS:
            raise TypeError(f"{segment.name!r} is {segment.dtype}; selection takes floats of 16 bits or more.")
        wide |= segment.dtype == torch.float64
    return wide


def _on_cpu(parts: np.ndarray, ranks: np.ndarray, magnitude: bool, wide: bool, load: Any = None) -> np.ndarray:
    return np.frombuffer(_runtime.select_ranks(parts.ravel(), ranks, magnitude, wide, load))


class _Batch:
    """What one device ranks in one precision. A part is one segment of one source, less that of the base."""

    def __init__(
        self, lead: Layout, layouts: Sequence[Layout], chosen: Container[int], device: torch.device, wide: bool
    ) -> None:
        """One layout is ranked as a whole. Of several, the last is the base and each part is ranked alone.

        Segments that are not `chosen` count as empty.
        """
        self.device, self.wide, self.each = device, wide, len(layouts) > 1
        pairs = {layout: lead.pair(layout) for layout in set(layouts)}
        # A place is an index into all the operands' segments, end to end. The one after those holds nothing.
        *firsts, nothing = itertools.accumulate((len(layout.segments) for layout in layouts), initial=0)
        members = len(layouts) - self.each
        self.places = np.full((len(lead.segments) * members, 2), nothing)
        self.parts = np.zeros((len(self.places), 5), dtype=np.int64)  # Part in csrc/keys.h
        self.staged: list[staging.Staged] = []
        self.staged_at: list[int] = []
        for index, own in enumerate(lead.segments):
            if index not in chosen:
                continue
            rows, places, kinds = slice(index * members, (index + 1) * members), [], []
            for position, layout in enumerate(layouts):
                entry = pairs[layout][index]
                segment = layout.segments[entry]
                places.append(firsts[position] + entry)
                kinds.append(FLOATS.index(segment.dtype))
                if segment.device != device or segment.access == OPAQUE or not segment.walks(own.dense_strides):
                    form = segment._replace(strides=own.dense_strides, device=device)
                    self.staged.append(staging.Staged(position, index, entry, form))
                    self.staged_at.append(places[-1])
            self.parts[rows, 4] = own.count
            self.places[rows, 0], self.parts[rows, 2] = places[:members], kinds[:members]
            if self.each:
                self.places[rows, 1], self.parts[rows, 3] = places[-1], kinds[-1]
        self.counts = self.parts[:, 4]
        self.radix: Any = None
        # Some tables' stamps, and the parts with their addresses.
        self._placed: tuple[list[int], np.ndarray] = [], self.parts

    def select(self, operands: Sequence[Operand], ranks: np.ndarray, magnitude: bool, ties: bool) -> Any:
        """In float64, the value for each rank, and then the position for each: a tensor, or from a CPU an array."""
        engine = engines.choose(self.device, ())
        tensors = dict(enumerate(each.tensors() for each in operands)) if self.staged or engine == "eager" else {}
        copies = staging.stage(self.staged, tensors) if self.staged else []
        if engine == "eager":
            found = [*itertools.chain.from_iterable(tensors.values()), None]
            for place, copy in zip(self.staged_at, copies):
                found[place] = copy
            return self._select_eagerly(found, ranks, magnitude)
        stamps, (known, parts) = list(map(_stamp, operands)), self._placed
        if copies or stamps != known:
            pointers = [*itertools.chain.from_iterable(map(_pointers, operands)), 0]
            for place, copy in zip(self.staged_at, copies):
                pointers[place] = 0 if copy is None else copy.data_ptr()
            parts = self.parts.copy()
            parts[:, :2] = np.array(pointers).take(self.places)
            self._placed = stamps, parts
        if engine == "cuda":
            from ..kernels.cuda.radix import Radix

            if self.radix is None:
                dtypes = [(FLOATS[own], FLOATS[base] if self.each else None) for own, base in self.parts[:, 2:4]]
                self.radix = Radix(self.counts, dtypes, len(ranks), self.wide, self.device)
            return self.radix(parts[:, :2], ranks, magnitude, ties)
        return _on_cpu(parts, ranks, magnitude, self.wide)

    def cuts(self, operands: Sequence[Operand], ranks: np.ndarray) -> Tensor:
        found = self.select(operands, ranks, magnitude=True, ties=True)
        return found if isinstance(found, Tensor) else torch.from_numpy(found)

    def _select_eagerly(self, tensors: Sequence[Tensor | None], ranks: np.ndarray, magnitude: bool) -> Tensor:
        dtype = torch.float64 if self.wide else torch.float32

        def read(place: int, count: int) -> Tensor:
            tensor = tensors[place]
            if tensor is None:
                return torch.zeros(count, dtype=dtype, device=self.device)
            return tensor.detach().reshape(-1).to(dtype)

        parts = (
            difference(read(own, count), read(base, count))
            for (own, base), count in zip(self.places.tolist(), self.counts.tolist())
        )
        cuts = []
        for values, rank in zip(parts if self.each else [torch.cat(list(parts))], ranks.tolist()):
            values = values.abs().nan_to_num(math.inf, math.inf) if magnitude else values
            limit = values.kthvalue(rank).values.item() if rank else -math.inf
            ties = (values == limit).nonzero()[: rank - int((values < limit).sum())]
            cuts.append((limit, int(ties[-1]) if len(ties) else -1))
        return torch.tensor(cuts, dtype=torch.float64, device="cpu").T.flatten()


def _whole(layout: Layout) -> _Batch:
    def plan() -> _Batch:
        layout.require_whole("selection by rank")
        segments = layout.segments
        return _Batch(layout, [layout], range(len(segments)), segments[0].device, _is_wide(segments))

    return layout.derived("selection", plan)


def kthvalue(operand: Operand, k: int, magnitude: bool = False) -> Tensor:
    """The `k`-th smallest element, counting from 1, as a 0-d tensor in float32 or wider.

    NaN is the largest value, as in `torch.kthvalue`. With `magnitude`, absolute values are ranked and NaN is infinite.
    """
    layout = operand.check()
    batch = _whole(layout)
    if not 1 <= operator.index(k) <= layout.numel:
        raise ValueError(f"k={k} is out of range: it counts from 1, and there are {layout.numel} elements.")
    value = batch.select([operand], np.array([k], dtype=np.int64), magnitude, ties=False)[0]
    dtype = torch.float64 if batch.wide else torch.float32
    if isinstance(value, float):
        return torch.scalar_tensor(value, dtype=dtype, device=batch.device)
    return value.to(dtype, copy=True).to(batch.device)


def cut_whole(operand: Operand, k: int) -> Cut:
    """Cuts off the `k` smallest magnitudes of all the segments together."""
    layout = operand.check()
    batch = _whole(layout)
    limit, last = batch.cuts([operand], np.array([k], dtype=np.int64)).view(2, 1, 1)
    starts = layout.derived(
        ("starts", last.device), lambda: torch.from_numpy(batch.counts.cumsum() - batch.counts)[:, None].to(last)
    )
    return Spread(limit, False), Spread(last - starts, False), batch.wide


def _batches(lead: Layout, layouts: Sequence[Layout]) -> list[_Batch]:
    lead.require_whole("selection by rank")
    pairs = {layout: lead.pair(layout) for layout in set(layouts)}
    groups: dict[tuple[torch.device, bool], set[int]] = {}
    for index, segment in enumerate(lead.segments):
        wide = not segment.inert and _is_wide(layout.segments[found[index]] for layout, found in pairs.items())
        groups.setdefault((segment.device, wide), set()).update(() if segment.inert else [index])
    return [_Batch(lead, layouts, chosen, *kind) for kind, chosen in groups.items()]


def _dropped(counts: Any, density: float) -> np.ndarray:
    return counts - (density * counts).astype(np.int64)


def _per_member(table: Tensor, members: int) -> Cut:
    limit, last = table.view(2, -1, members)
    return Spread(limit, True), Spread(last, True), False


def cut_each(lead: Layout, sources: Sequence[Operand], base: Operand, density: float) -> Cut:
    """Keeps, in each tensor of each source, the `int(density * numel)` largest changes from `base`."""
    operands = (*sources, base)
    layouts = tuple(map(_check, operands))
    batches = lead.derived(("selection", layouts), lambda: _batches(lead, layouts))
    tables = [batch.cuts(operands, _dropped(batch.counts, density)) for batch in batches]
    # A part that a batch leaves out has the lowest possible cut there.
    return _per_member(functools.reduce(lambda a, b: a.maximum(b.to(a.device)), tables), len(sources))


def cut_pieces(read: Reader, pieces: Sequence[slice], members: int, density: float) -> Cut:
    """`cut_each` for one tensor on the CPU, with one piece of one source and of the base in memory at a time."""
    *kinds, base_kind = (FLOATS.index(read(member, pieces[0]).dtype) for member in (*range(members), None))
    wide, held = FLOATS.index(torch.float64) in (*kinds, base_kind), list[Tensor]()

    def load(member: int, index: int) -> list[int]:
        held.clear()
        held.extend(read(source, pieces[index]).contiguous() for source in (member, None))
        for tensor, kind in zip(held, (kinds[member], base_kind)):
            if (tensor.numel(), tensor.dtype, tensor.device.type) != (counts[index], FLOATS[kind], "cpu"):
                raise ValueError(f"Piece {index} is not {counts[index]} elements of {FLOATS[kind]} on the CPU.")
        return [tensor.data_ptr() for tensor in held]

    counts = np.array([piece.stop - piece.start for piece in pieces], dtype=np.int64)
    ranks, tables = _dropped(counts.sum(keepdims=True), density), []
    for member, kind in enumerate(kinds):
        parts = np.array([(0, 0, kind, base_kind, count) for count in counts], dtype=np.int64)
        tables.append(_on_cpu(parts, ranks, True, wide, functools.partial(load, member)))
    return _per_member(torch.from_numpy(np.stack(tables, axis=1)), members)
