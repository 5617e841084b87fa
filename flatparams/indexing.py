"""Positions across many parameters, read and written in one operation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import arithmetic
from .kernels.ir import NARROW
from .layout import OPAQUE, Layout, Segment, contiguous_strides
from .operand import Gradients, Listed, Operand, Owned


class _Block(NamedTuple):
    """The positions that lie in one stretch of memory."""

    memory: Tensor  # 1-D
    offsets: Tensor
    order: Tensor | None  # which of the index's positions these are, if not all


def _positions(segment: Segment, index: Any) -> Tensor:
    """Row-major positions, found by indexing each coordinate so that nothing of the parameter's size is made."""
    if isinstance(index, tuple):
        index = tuple(item.cpu() if isinstance(item, Tensor) else item for item in index)
    elif isinstance(index, Tensor):
        index = index.cpu()
    shape = segment.shape
    try:
        positions = torch.zeros((), dtype=torch.int64, device="cpu").expand(shape)[index].reshape(-1)
        for dim, stride in enumerate(contiguous_strides(shape)):
            steps = torch.arange(shape[dim], device="cpu").mul_(stride).view(-1, *[1] * (len(shape) - dim - 1))
            positions = positions + steps.expand(shape)[index].reshape(-1)
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise IndexError(f"The index for {segment.name!r}, of shape {shape}, is not valid: {error}") from None
    return positions


class Index:
    """Elements of named parameters. `Vector.index` makes one, and it fits any Vector with those names and shapes."""

    def __init__(self, layout: Layout, indices: Mapping[str, Any]) -> None:
        self.parts: list[tuple[Segment, Tensor]] = []
        for name, index in indices.items():
            entry = layout.find(name)
            if entry is None:
                raise KeyError(f"There is no parameter {name!r}.")
            self.parts.append((layout.segments[entry], _positions(layout.segments[entry], index)))
        self._size = sum(len(positions) for _, positions in self.parts)
        self._resolved: tuple[int, list[_Block], list[Tensor]] = (-1, [], [])

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Index({self._size} positions in {len(self.parts)} parameters)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_resolved": (-1, [], [])}

    def _entries(self, layout: Layout) -> list[int]:
        entries = list(Layout.of(segment for segment, _ in self.parts).pair(layout))
        for segment in (layout.segments[entry] for entry in entries):
            if segment.shard or (segment.access == OPAQUE and segment.device.type in ("cpu", "cuda")):
                raise ValueError(f"{segment.name!r} is sharded or sparse, so its elements cannot be indexed.")
        return entries

    def _resolve(self, operand: Operand, home: Owned | None) -> tuple[list[_Block], list[Tensor]]:
        """The blocks, and the tensors whose version a write changes. `home` is memory that the tensors may lie in."""
        layout = operand.check()
        stamp, blocks, touched = self._resolved
        if stamp == operand.table.stamp:
            return blocks, touched
        home = operand if isinstance(operand, Owned) else home
        spots = dict(zip(home.table.pointers, home.placement.spots)) if home else {}
        pointers, tensors = operand.table.pointers, None if home is operand else operand.tensors()
        found: dict[Any, tuple[Tensor, list[Tensor], list[Tensor]]] = {}
        touched, first = [], 0
        for entry, (_, positions) in zip(self._entries(layout), self.parts):
            segment, order = layout.segments[entry], torch.arange(first, first + len(positions), device="cpu")
            first += len(positions)
            if not pointers[entry] or not len(positions):
                continue
            if not segment.walks(contiguous_strides(segment.shape)):
                coordinates = torch.unravel_index(positions, segment.shape)
                positions = sum(
                    (coordinate * stride for coordinate, stride in zip(coordinates, segment.strides)), positions * 0
                )
            if home and (home is operand or (segment.access != OPAQUE and pointers[entry] in spots)):
                key, start = home.placement.spots[entry] if home is operand else spots[pointers[entry]]
                memory = home.buffers[key]
            else:
                assert tensors is not None
                key, start, memory = -1 - entry, 0, tensors[entry].detach().as_strided((segment.span,), (1,))
            _, offsets, orders = found.setdefault(key, (memory, [], []))
            offsets.append(positions + start)
            orders.append(order)
            touched += [] if tensors is None else [tensors[entry]]
        whole = len(found) == 1 and sum(map(len, next(iter(found.values()))[1])) == self._size
        blocks = [
            _Block(memory, torch.cat(offsets).to(memory.device), None if whole else torch.cat(orders))
            for memory, offsets, orders in found.values()
        ]
        # Gradients are not kept, since that would hold their memory past zero_grad().
        if not isinstance(operand, Gradients):
            self._resolved = operand.table.stamp, blocks, touched
        return blocks, touched

    def gather(self, operand: Operand, home: Owned | None) -> Tensor:
        blocks, _ = self._resolve(operand, home)
        if len(blocks) == 1 and blocks[0].order is None:
            return blocks[0].memory.index_select(0, blocks[0].offsets)
        segments = [
            operand.layout.segments[entry] for entry in self._entries(operand.layout)
        ] or operand.layout.segments
        dtype = segments[0].dtype
        for segment in segments:
            dtype = torch.promote_types(dtype, segment.dtype)
        values = torch.zeros(self._size, dtype=dtype, device=segments[0].device)
        for memory, offsets, order in blocks:
            values[order] = memory.index_select(0, offsets).to(values)
        return values

    def scatter(
        self, operand: Operand, home: Owned | None, values: Any, alpha: Any = None, rounding: str = "stochastic"
    ) -> None:
        """Stores `values`, or with `alpha` adds that multiple of them."""
        values = (
            values.detach() if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.float64, device="cpu")
        )
        if values.shape not in ((), (1,), (self._size,)) or values.is_complex():
            raise ValueError(
                f"Expected one real value or {self._size}, one for each position; got shape {tuple(values.shape)}."
            )
        if isinstance(operand, Gradients):
            operand.create(self._entries(operand.check()))
        blocks, touched = self._resolve(operand, home)
        values = values.expand(self._size)
        for memory, offsets, order in blocks:
            part = (values if order is None else values[order]).to(memory.device)
            if alpha is None:
                memory.index_copy_(0, offsets, part.to(memory.dtype, copy=torch._C._is_alias_of(part, memory)))  # type: ignore[attr-defined]
            elif memory.dtype not in NARROW:
                memory.index_add_(0, offsets, (part * alpha).to(memory.dtype))
            else:
                offsets, inverse = offsets.unique(return_inverse=True)
                narrow = memory.index_select(0, offsets)
                target = Listed({"values": narrow})
                target.clock = operand.clock
                wide = narrow.float().index_add_(0, inverse, part.float() * alpha)
                arithmetic.STORE.run((target, Listed({"values": wide})), [{"rounding": rounding}])
                memory.index_copy_(0, offsets, narrow)
        torch.autograd.graph.increment_version([*touched, *getattr(operand, "watchers", ())])
        torch.clear_autocast_cache()
