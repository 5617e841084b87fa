"""The operand whose segments lie in buffers of its own, and the tensors that users get over those."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from ..compat.sharing import refuse_cuda_sharing
from ..compat.tensors import slice_storage
from ..recent import cached_property
from .alias import normal_mode
from .layout import Layout, Placement, Segment, contiguous_strides, describe
from .operand import Operand, table_of
from .order import Order, logical_order
from .pool import LARGE, Lender, new_buffer
from .shards import distribute

# Part of a buffer: which buffer, and the offset, span, shape and strides in elements.
Piece = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]
# What a storage object that is a slice of a buffer notes about itself.
_USE, CARVED, HANDED_OUT = "flatparams_use", "carved", "handed out"


def use_of(tensor: Tensor) -> str | None:
    return vars(tensor.untyped_storage()).get(_USE)


class Owned(Operand):
    """Segments of private buffers. Users get only slices with storage objects of their own, never the buffers."""

    def __init__(
        self,
        layout: Layout,
        buffers: list[Tensor],
        placement: Placement | None = None,
        watchers: list[Tensor] | None = None,
    ) -> None:
        self.layout, self.buffers = layout, buffers
        self.placement = placement or layout.placement
        self.watchers = [] if watchers is None else watchers
        self._handed_out: dict[Any, tuple[Tensor, int]] = {}
        addresses = list(map(Tensor.data_ptr, buffers))
        self.table = _runtime.Table(layout.forms, self.placement.offsets, addresses, self.watchers)

    @classmethod
    def allocate(cls, layout: Layout, zero: bool | None = False, lender: Lender | None = None) -> Owned:
        """Gaps between segments are zeroed, unless `zero` is None: then no page is touched.

        With `lender`, large CPU buffers come from its pool and go back to it, and the clock forks from its clock.
        """
        placement, pool = layout.placement, None
        gaps = sum(placement.sizes) != layout.numel
        zero = zero is not None and (zero or gaps)
        buffers = []
        for (device, dtype, pinned), size in zip(placement.kinds, placement.sizes):
            try:
                if lender and size * dtype.itemsize >= LARGE and device.type == "cpu" and not pinned:
                    buffer = (pool := lender.pool).lend(size, dtype)
                else:
                    buffer = new_buffer(size, dtype, device, pinned)
            except RuntimeError as error:
                largest = max(layout.segments, key=lambda segment: segment.span).name
                raise (type(error) if isinstance(error, torch.OutOfMemoryError) else MemoryError)(
                    f"Could not allocate {size * dtype.itemsize} bytes on {device} for {len(layout.segments)} tensors, "
                    f"of which {largest!r} is the largest. Nothing was changed."
                ) from error
            buffers.append(buffer.zero_() if zero else buffer)
        memory = cls(layout, buffers)
        if pool:
            memory.pool = pool
        if layout.narrow and isinstance(lender, Operand):
            memory.clock = lender.clock.fork()
        if (gaps or layout.scrambled) and isinstance(lender, Operand):
            memory.trail = lender.trail
        return memory

    @classmethod
    def over(cls, vector: Tensor, like: Layout, watchers: list[Tensor], order: Order | None = None) -> Owned:
        """A contiguous 1-D tensor, read as the tensors of `like` in `order`, by default that of `to_vector`."""
        # The runtime checks that the tensor is like the last one sooner than `describe` can look at it.
        last: list[tuple[Layout, Layout, Placement]] = like.derived(order or "last 1-D tensor", list)
        known = last[0] if last and not (vector.is_neg() or vector.is_conj()) else None
        if known is None or not table_of(known[0], (vector,)).refresh():
            known = _laid_over(describe("the 1-D tensor", vector), like, order or logical_order(like))
            last[:] = [known]
        return cls(known[1], [vector.detach() if vector.requires_grad else vector], known[2], watchers)

    @cached_property
    def vector(self) -> Tensor | None:
        """The buffer, if it is just the segments in `to_vector` order, and torch is the fastest way to copy it."""

        def is_vector() -> bool:
            starts = itertools.accumulate((segment.count for segment in segments), initial=0)
            return (
                len(buffer) == self.layout.numel
                # A large buffer of ours has huge pages, and fills faster than a clone's.
                and (not buffer.is_cpu or buffer.nbytes < LARGE)
                and all(spot == (0, start) for spot, start in zip(self.placement.spots, starts))
                and all(segment.walks(contiguous_strides(segment.shape)) and not segment.shard for segment in segments)
            )

        if len(self.buffers) != 1:
            return None
        segments, buffer = self.layout.segments, self.buffers[0]
        return buffer if self.layout.derived(("is a vector", self.placement), is_vector) else None

    def tensors(self) -> Sequence[Tensor]:
        return list(map(self._tensor, range(len(self.layout.segments))))

    def _tensor(self, index: int) -> Tensor:
        segment, (buffer, offset) = self.layout.segments[index], self.placement.spots[index]
        return self.buffers[buffer][offset:].as_strided(segment.shape, segment.strides)

    def subset(self, indices: tuple[int, ...], names: tuple[str, ...] | None = None) -> Owned:
        def chosen() -> tuple[Layout, Placement]:
            segments = [self.layout.segments[index] for index in indices]
            if names:
                segments = [segment._replace(name=name, aliases=()) for segment, name in zip(segments, names)]
            spots = [self.placement.spots[index] for index in indices]
            return Layout.of(segments), Placement(self.placement.kinds, self.placement.sizes, spots)

        key = ("subset", self.placement, names, None if indices is self.layout.weights else indices)
        layout, placement = self.layout.derived(key, chosen)
        part = Owned(layout, self.buffers, placement, self.watchers)
        part.clock, part.trail, part._handed_out = self.clock, self.trail, self._handed_out
        return part

    def carve(self, pieces: Iterable[Piece]) -> list[Tensor]:
        """A new tensor over each piece. Its own storage object makes savers write that piece alone."""
        owners = [(owner, owner.untyped_storage(), owner.is_cpu or owner.is_cuda) for owner in self.buffers]
        carved = []
        with normal_mode():
            for buffer, offset, span, shape, strides in pieces:
                owner, storage, sliceable = owners[buffer]
                if not span:
                    carved.append(owner.new_empty_strided(shape, strides))
                elif not sliceable:
                    carved.append(owner[offset:].as_strided(shape, strides))
                else:
                    start, size = owner.storage_offset() + offset, owner.element_size()
                    part = slice_storage(storage, slice(start * size, (start + span) * size))
                    vars(part)[_USE] = CARVED
                    if owner.is_cuda:
                        refuse_cuda_sharing(part)
                    carved.append(owner.new_empty(0).set_(part, 0, shape, strides))
        return carved

    def _piece(self, index: int) -> Piece:
        segment = self.layout.segments[index]
        return *self.placement.spots[index], segment.span, segment.shape, segment.strides

    def carve_segment(self, index: int) -> Tensor:
        return self.carve([self._piece(index)])[0]

    def carve_segments(self) -> list[Tensor]:
        return self.carve(map(self._piece, range(len(self.layout.segments))))

    def _hand_out(
        self, buffer: int, offset: int, span: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        key = (buffer, offset, shape, strides)
        view, address = self._handed_out.get(key, (None, 0))
        # The user may have pointed the last one elsewhere, with share_memory_() or `.data =`, or put it in a graph.
        if view is None or view.grad_fn or (view.data_ptr(), view.shape, view.stride()) != (address, shape, strides):
            if view is not None:
                self.watchers[:] = [watcher for watcher in self.watchers if watcher is not view]
            (view,) = self.carve([(buffer, offset, span, shape, strides)])
            self._handed_out[key] = view, view.data_ptr()
            vars(view.untyped_storage())[_USE] = HANDED_OUT
            self.watchers.append(view)
            if self.layout.narrow:
                self.clock.attach(view)
        return view

    def view(self, index: int) -> Tensor:
        """A segment for users, as a DTensor if it is a shard: autograd notices when a kernel writes under it."""
        view, shard = self._hand_out(*self._piece(index)), self.layout.segments[index].shard
        return distribute(view, shard) if shard else view

    def stretches(self) -> list[tuple[int, int, int]]:
        """(buffer, offset, length) of the stretch that the segments fill in each buffer."""

        def measure() -> list[tuple[int, int, int]]:
            ends: dict[int, tuple[int, int]] = {}
            packed = Placement.of(self.layout.segments)
            for segment, (buffer, offset), (_, expected) in zip(
                self.layout.segments, self.placement.spots, packed.spots
            ):
                start, end = ends.get(buffer, (offset - expected, offset))
                if offset - expected != start:
                    raise ValueError(
                        f"{segment.name!r} does not follow the other selected tensors in memory, so no one tensor "
                        "holds just these. Use to_vector() and load_vector()."
                    )
                ends[buffer] = start, max(end, offset + segment.span)
            return [(buffer, start, end - start) for buffer, (start, end) in ends.items()]

        return self.layout.derived(("stretches", self.placement), measure)

    def flat_views(self) -> tuple[Tensor, ...]:
        self.layout.require_whole("`tensor`", "Use the Vector's methods, a rule, or state_dict().")
        return tuple(self._hand_out(buffer, start, size, (size,), (1,)) for buffer, start, size in self.stretches())


def _laid_over(whole: Segment, like: Layout, order: Order) -> tuple[Layout, Layout, Placement]:
    """The layout of a 1-D tensor, and the layout and placement of its parts."""
    like.require_whole("a 1-D tensor of the weights", "Use Vectors, such as clone(), or state_dict().")
    if whole.shape != (order.length,) or whole.shard:
        found = "a DTensor" if whole.shard else f"shape {whole.shape}"
        raise ValueError(f"Expected a 1-D tensor of {like.numel} elements, one for each weight; got {found}.")

    def lay_out() -> tuple[Layout, Layout, Placement]:
        segments = [
            Segment(s.name, s.shape, strides, whole.dtype, whole.device, whole.access)
            for s, (_, strides, _) in zip(like.segments, order.parts)
        ]
        placement = Placement(
            [(whole.device, whole.dtype, False)], [order.length], [(0, part[2]) for part in order.parts]
        )
        return Layout.of([whole]), Layout.of(segments), placement

    return like.derived(("over", whole, order), lay_out)
