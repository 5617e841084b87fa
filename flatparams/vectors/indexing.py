"""Positions across many parameters, read and written in one operation."""

from __future__ import annotations

import difflib
import functools
import operator
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..compat.tensors import storage_at
from ..kernels.ir import NARROW
from ..memory.alias import announce, normal_mode
from ..memory.layout import OPAQUE, Layout, Segment, contiguous_strides, describe
from ..memory.operand import Borrowed, GradientOperand, Operand, from_array
from ..recent import Recent, cached_property
from ..versioning import Format
from .coercion import fills, is_scalar
from .rounding import Gathered, gathered, store

# An Index remembers where its positions lie in this many Vectors, such as weights, gradients and a snapshot.
_REMEMBERED = 4
_grad = operator.attrgetter("grad")
_CPU = torch.device("cpu")


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    parts = state["_parts"]
    return {"parts": [([part[0], *part[7]], part[1], torch.from_numpy(positions)) for part, positions in parts]}


FORMAT = Format("Index", _from_format_1)
# Format 1 names this class for each parameter. Its first two fields are the name and shape, and its eighth the ties.
sys.modules["flatparams.layout"] = types.ModuleType("flatparams.layout")
vars(sys.modules["flatparams.layout"])["Segment"] = type("Segment", (), {"__new__": lambda _, *fields: fields})


def refuse_shard(segment: Segment) -> None:
    if segment.distributed:
        raise ValueError(
            f"{segment.name!r} is sharded across ranks, so an index would mean other elements on each. "
            "Use the DTensor in state_dict(), or select()."
        )


def refuse_name(name: str, names: Sequence[str]) -> NoReturn:
    near = [each for each in names if each.startswith(f"{name}.")] or difflib.get_close_matches(str(name), names)
    hint = f"The nearest are {', '.join(near[:3])}" if near else f"The names start with {', '.join(names[:3])}"
    raise KeyError(f"There is no parameter {name!r}. {hint}.")


def require_indexable(name: str, tensor: Tensor) -> None:
    if type(tensor) is not torch.nn.Parameter or not tensor.data_ptr():
        refuse_shard(describe(name, tensor))


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _positions(segment: Segment, index: Any) -> Tensor:
    """Row-major positions, found by applying the index to each coordinate in turn."""
    shape = segment.shape
    items = [item.cpu() if isinstance(item, Tensor) else item for item in _as_tuple(index)]
    try:
        positions = torch.zeros((), dtype=torch.int64, device="cpu").expand(shape)[tuple(items)].reshape(-1)
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise IndexError(f"The index for {segment.name!r}, of shape {shape}, is not valid: {error}") from None
    if not len(positions):
        return positions
    axes = _narrow_axes(shape, items)
    sizes = tuple(map(len, axes))
    for dim, (axis, stride) in enumerate(zip(axes, contiguous_strides(shape))):
        steps = (axis * stride).view(-1, *[1] * (len(shape) - dim - 1))
        positions = positions + steps.expand(sizes)[tuple(items)].reshape(-1)
    return positions


def _narrow_axes(shape: tuple[int, ...], items: list[Any]) -> list[Tensor]:
    """The coordinates along each axis, so few that a long axis costs nothing. It rewrites `items` to index these."""
    axes: dict[int, Tensor] = {}
    for dim, item in enumerate(items):
        if isinstance(item, slice):
            axes[dim], items[dim] = torch.arange(*item.indices(shape[dim]), device="cpu"), slice(None)
            continue
        chosen = None if item is None or item is Ellipsis else torch.as_tensor(item, device="cpu")
        if chosen is None or chosen.dtype not in (torch.int32, torch.int64):
            break
        if chosen.numel() < shape[dim]:
            axes[dim] = chosen.reshape(-1).long() % shape[dim]
            items[dim] = torch.arange(chosen.numel(), device="cpu").view(chosen.shape)
    return [axes[dim] if dim in axes else torch.arange(size, device="cpu") for dim, size in enumerate(shape)]


class _Group(NamedTuple):
    """The positions in tensors of one device and dtype. Each array has an item for each position."""

    like: Segment
    entries: np.ndarray
    offsets: np.ndarray  # in bytes, within the entry's tensor
    order: np.ndarray  # which of the index's positions it is

    def reordered(self, places: np.ndarray) -> _Group:
        moved = np.argsort(order := places[self.order])
        return _Group(self.like, self.entries[moved], self.offsets[moved], order[moved])


class _Reach(NamedTuple):
    """What an Index touches in any operand of one layout."""

    groups: list[_Group]
    entries: list[int]
    dtype: torch.dtype
    device: torch.device
    narrow: bool  # whether some of the tensors are 16-bit
    on_gpu: bool


class _Block:
    """Positions as offsets into one 1-D tensor."""

    def __init__(self, memory: Tensor, offsets: np.ndarray, order: np.ndarray | None) -> None:
        self.memory, self._offsets = memory, offsets
        self.offsets = self._upload(offsets)
        self.order = None if order is None else self._upload(order)  # None if it has all of them

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.memory.device, non_blocking=self.memory.is_cuda)

    @cached_property
    def distinct(self) -> tuple[Tensor, ...]:
        """The offsets without repeats, and which of them each position has."""
        return tuple(map(self._upload, np.unique(self._offsets, return_inverse=True)))


def _spanning(like: Segment, first: int, last: int) -> Tensor:
    """A tensor from one address to another, so that one torch call reaches tensors that lie apart.

    It owns nothing, and the memory between those tensors may not even be mapped: only ever index it.
    """
    size = last - first + like.dtype.itemsize
    storage = storage_at(first, like.device, size)
    with normal_mode():
        return torch.empty(0, dtype=like.dtype, device=like.device).set_(storage)


def _located(layout: Layout, given: np.ndarray) -> tuple[list[tuple[Segment, np.ndarray]], np.ndarray]:
    """Positions in `to_vector` order by weight, and where in the list each of those stood."""
    order = np.argsort(given, kind="stable")
    starts = np.cumsum([0, *(segment.count for segment in layout.segments)])
    pieces = np.split(given[order], np.searchsorted(given[order], starts[1:-1]))
    return [(s, piece - start) for s, piece, start in zip(layout.segments, pieces, starts) if len(piece)], order


class Index:
    """Elements of named parameters. `Vector.index` makes one, and it fits any Vector with those names and shapes.

    >>> flat = fp.flatten(torch.nn.Linear(3, 2))
    >>> len(flat.index({"weight": (slice(None), [0, 2]), "bias": 1}))
    5
    """

    __module__ = "flatparams"

    def __init__(self, layout: Layout, indices: Mapping[str, Any] | np.ndarray) -> None:
        self._parts: list[tuple[Segment, np.ndarray]] = []
        self._order: np.ndarray | None = None  # where each of the parts' positions stands among the values
        if not isinstance(indices, Mapping):
            (self._parts, self._order), indices = _located(layout, indices), {}
        for name, index in indices.items():
            entry = layout.find(name)
            if entry is None:
                refuse_name(name, layout.names)
            refuse_shard(layout.segments[entry])
            self._parts.append((layout.segments[entry], _positions(layout.segments[entry], index).numpy()))
        self._start()

    def _start(self) -> None:
        self._size = sum(len(positions) for _, positions in self._parts)
        self._reaches: Recent[Layout, _Reach] = Recent(_REMEMBERED)
        self._blocks: Recent[int, list[_Block]] = Recent(_REMEMBERED)  # by a table's stamp, which follows its pointers

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Index({self._size} positions in {len(self._parts)} parameters)"

    def __getstate__(self) -> dict[str, Any]:
        parts = [([s.name, *s.aliases], list(s.shape), torch.from_numpy(positions)) for s, positions in self._parts]
        order = {} if self._order is None else {"order": torch.from_numpy(self._order)}
        return {"format": FORMAT.number, "parts": parts, **order}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parts = [
            (Segment(name, tuple(shape), (), torch.float32, _CPU, aliases=tuple(aliases)), positions.cpu().numpy())
            for (name, *aliases), shape, positions in FORMAT.opened(state)["parts"]
        ]
        self._order = state["order"].cpu().numpy() if "order" in state else None
        self._start()

    def _reach(self, layout: Layout) -> _Reach:
        if (known := self._reaches.get(layout)) is not None:
            return known
        entries = list(Layout.of(segment for segment, _ in self._parts).pair(layout))
        rows: dict[Any, list[Any]] = {}
        first = 0
        for entry, (_, positions) in zip(entries, self._parts):
            segment, count = layout.segments[entry], len(positions)
            refuse_shard(segment)
            if segment.access == OPAQUE and segment.device.type in ("cpu", "cuda"):
                raise ValueError(f"{segment.name!r} is sparse or a lazy view, so its elements cannot be indexed.")
            if not count:
                continue
            if not segment.walks(contiguous_strides(segment.shape)):
                positions = np.dot(segment.strides, np.unravel_index(positions, segment.shape))
            # Tensors on a device without addresses are reached one by one.
            key = entry if segment.access == OPAQUE else (segment.device, segment.dtype)
            offsets, order = positions * segment.dtype.itemsize, np.arange(first, first + count)
            rows.setdefault(key, []).append((np.full(count, entry), offsets, order))
            first += count
        groups = [_Group(layout.segments[row[0][0][0]], *map(np.concatenate, zip(*row))) for row in rows.values()]
        if self._order is not None:
            groups = [group.reordered(self._order) for group in groups]
        kinds = [group.like for group in groups] or layout.segments[:1]
        dtype = functools.reduce(torch.promote_types, (segment.dtype for segment in kinds))
        device, narrow = kinds[0].device, any(segment.dtype in NARROW for segment in kinds)
        reach = _Reach(groups, entries, dtype, device, narrow, device.type == "cuda")
        self._reaches[layout] = reach
        return reach

    def _locate(self, operand: Operand, reach: _Reach) -> list[_Block]:
        table = operand.table
        if (known := self._blocks.get(table.stamp)) is not None:
            return known
        blocks, pointers = [], np.array(table.pointers, dtype=np.int64)
        for like, entries, offsets, order in reach.groups:
            starts, size = pointers[entries], like.dtype.itemsize
            if not (present := starts != 0).all():
                starts, offsets, order = starts[present], offsets[present], order[present]
            if not len(order):
                continue
            if like.access == OPAQUE:
                memory = operand.tensors()[entries[0]].detach().as_strided((like.span,), (1,))
            else:
                if (starts % size).any():
                    name = operand.layout.names[entries[present][np.argmax(starts % size)]]
                    raise ValueError(f"{name!r} starts at a misaligned address, so it cannot be indexed. Clone it.")
                offsets = offsets + (starts - (first := int(starts.min())))
                memory = _spanning(like, first, first + int(offsets.max()))
            blocks.append(_Block(memory, offsets // size, None if len(order) == self._size else order))
        if all(group.like.access != OPAQUE for group in reach.groups):
            self._blocks[table.stamp] = blocks
        return blocks

    def gather(self, operand: Operand) -> Tensor:
        reach = self._reach(operand.check())
        blocks = self._locate(operand, reach)
        if blocks and blocks[0].order is None:
            values = blocks[0].memory.index_select(0, blocks[0].offsets)
        else:
            values = torch.zeros(self._size, dtype=reach.dtype, device=reach.device)
            for block in blocks:
                part = block.memory.index_select(0, block.offsets)
                values[block.order.to(reach.device)] = part.to(values)  # type: ignore[union-attr]
        return gathered(values, operand.clock) if reach.narrow else values

    def scatter(self, operand: Operand, values: Any, alpha: Any = None, rounding: str = "nearest") -> None:
        """Stores `values`, or with `alpha` adds that multiple of them."""
        unrounded, filled = type(values) is Gathered and values.unrounded, alpha is None and fills(values)
        values = values if filled else self._checked(values)
        if alpha is not None and not is_scalar(alpha):
            raise TypeError(f"alpha is a number or a 0-d tensor; got {type(alpha).__name__}.")
        reach = self._reach(operand.check())
        if isinstance(operand, GradientOperand) and 0 in map(operand.table.pointers.__getitem__, reach.entries):
            operand.create(reach.entries)
            reach = self._reach(operand.check())
        blocks = self._locate(operand, reach)
        if filled:
            announce(_written(operand, reach.entries))
            for block in blocks:
                block.memory.index_fill_(0, block.offsets, values)
            return
        if reach.on_gpu and values.is_cpu:
            # From memory that is not pinned, this copy is safe and does not wait for the GPU.
            values = values.clone().to(reach.device, non_blocking=True)
        # Every part is a copy, made before the first write: `values` may be a view of what is written.
        parts = [values.clone() if block.order is None else _pick(values, block.order) for block in blocks]
        announce(_written(operand, reach.entries))
        for block, part in zip(blocks, parts):
            memory = block.memory
            if alpha is None:
                if unrounded and memory.dtype in NARROW:
                    part = store(memory.new_empty(len(part)), part.to(memory.device), operand.clock)
                memory.index_copy_(0, block.offsets, _as(part, memory.dtype, memory.device))
                continue
            part = _as(part, torch.float32 if memory.dtype in NARROW else memory.dtype, memory.device)
            if isinstance(alpha, Tensor) or alpha != 1:
                part = (part * (alpha.detach() if isinstance(alpha, Tensor) else alpha)).to(part.dtype)
            if memory.dtype in NARROW:
                offsets, inverse = block.distinct
                narrow = memory.index_select(0, offsets)
                wide = narrow.float().index_add_(0, inverse, part)
                memory.index_copy_(0, offsets, store(narrow, wide, operand.clock, rounding))
            else:
                memory.index_add_(0, block.offsets, part)

    def _checked(self, values: Any) -> Tensor:
        if not isinstance(values, Tensor) and not isinstance(values := from_array(values), Tensor):
            values = torch.tensor(values, dtype=torch.float64, device="cpu")
        if (shape := values.shape) not in ((self._size,), (), (1,)) or values.is_complex():
            raise ValueError(
                f"Expected one real value or {self._size}, one for each position; got shape {tuple(shape)}."
            )
        values = values.detach() if values.requires_grad else values
        return values if shape == (self._size,) else values.expand(self._size)


def _as(values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`to` takes a microsecond to find that it has nothing to do."""
    return values if values.dtype is dtype and values.device == device else values.to(device, dtype)


def _pick(values: Tensor, order: Tensor) -> Tensor:
    return values.to(order.device).index_select(0, order)


def _written(operand: Operand, entries: list[int]) -> list[Tensor]:
    """The tensors whose version a write to these segments changes."""
    owner = operand.source if isinstance(operand, GradientOperand) else operand
    if not isinstance(owner, Borrowed) or not entries:
        return getattr(owner, "watchers", [])
    # One entry is given twice, since itemgetter returns a tuple only for several.
    tensors = operator.itemgetter(*entries, entries[0])(owner.objects)
    return [*tensors, *owner.watchers] if owner is operand else list(map(_grad, tensors))


torch.serialization.add_safe_globals([Index])
