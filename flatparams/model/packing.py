"""Moves parameters into one buffer per device and dtype, and knows whether they are still there."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import wrappers
from ..execution.staging import copy_into
from ..memory.alias import Alias, Link, normal_mode
from ..memory.clock import Clock
from ..memory.layout import OPAQUE, Layout, Segment, describe, mark_overlaps
from ..memory.modules import Contents, ParametersOperand
from ..memory.operand import Borrowed
from ..memory.order import Trail, memory_orders, over_memory
from ..memory.owned import Owned
from ..vectors.rounding import rounding
from .sharers import Sharers

# By id of the parameter. An id may have been reused, so `holds` has the last word.
_owners: weakref.WeakValueDictionary[int, Packing] = weakref.WeakValueDictionary()
_packings: weakref.WeakValueDictionary[Hashable, Packing] = weakref.WeakValueDictionary()
# Held while parameters move. A fork waits for it, so that no child gets a half-moved model or a lock that stays shut.
moving = threading.RLock()
os.register_at_fork(before=moving.acquire, after_in_parent=moving.release, after_in_child=moving.release)

# glibc keeps freed blocks of up to 32 MB for itself, which doubled the resident memory of flattening a loaded model.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
_MAX_TRIMS, _MIN_TRIM_BYTES = 64, 2 << 20


def _source(operand: Borrowed) -> Hashable:
    """Equal for operands over the same parameters. A packing holds them, so their ids stay theirs while it lives."""
    if isinstance(operand, ParametersOperand):
        return id(operand.module), operand.wanted, operand.align
    return tuple(map(id, operand.named.values())), tuple(operand.named), operand.align


def shared(packing: Packing) -> Packing:
    """The packing that these parameters have already, or else this one."""
    return _packings.setdefault(_source(packing.operand), packing)


def owner_of(parameter: Tensor) -> Packing | None:
    owner = _owners.get(id(parameter))
    return owner if owner is not None and owner.holds(parameter) else None


def _to_the_end(action: Callable[[], Any]) -> None:
    """Runs an action that may be repeated. If Ctrl-C or an exception cuts it short, it is finished first."""
    try:
        action()
    except BaseException:
        action()
        raise


def _move(
    segments: Sequence[Segment], parameters: Sequence[Tensor], targets: Sequence[Tensor], sharers: Sharers
) -> None:
    """One at a time, so that memory peaks at one tensor. Those that share memory are swapped together."""
    clusters: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for segment, pair in zip(segments, zip(parameters, targets)):
        clusters.setdefault(segment.shares[0] if segment.shares else segment.name, []).append(pair)
    freed, batch = 0, max(_MIN_TRIM_BYTES, sum(target.nbytes for target in targets) // _MAX_TRIMS)
    with normal_mode():
        for cluster in clusters.values():
            for parameter, target in cluster:
                if not parameter.is_set_to(target):
                    copy_into(target, parameter.detach())
            for parameter, target in cluster:
                Clock.hand_over(parameter, target)
                parameter.data = target
                sharers.follow(parameter)
                freed += target.nbytes if target.is_cpu else 0
            if freed >= batch:
                _trim_heap(0)
                freed = 0


def _gaps(memory: Owned) -> Iterable[Tensor]:
    """The stretches of the buffers that lie between the segments."""
    filled = [(buffer, size, size) for buffer, size in enumerate(memory.placement.sizes)]
    for segment, (buffer, offset) in zip(memory.layout.segments, memory.placement.spots):
        filled.append((buffer, offset, offset + segment.span))
    reached = [0] * len(memory.buffers)
    for buffer, start, end in sorted(filled):
        if start > reached[buffer]:
            yield memory.buffers[buffer][reached[buffer] : start]
        reached[buffer] = max(reached[buffer], end)


def aliases_of(
    views: Sequence[Tensor], link: Link, layout: Layout, clock: Clock, trails: list[Trail]
) -> tuple[Tensor, ...]:
    """What users get for the buffers of a layout."""
    link = rounding(link, clock) if layout.narrow else link
    pairs = zip(views, memory_orders(layout))
    return tuple([over_memory(Alias.of(view, link, kept=True), order, trails) for view, order in pairs])


class Packing:
    """The memory that the parameters of one `flatten` were moved to."""

    def __init__(self, operand: Borrowed, neighbours: Sequence[Tensor] = ()) -> None:
        """`neighbours` are tensors that stay where they are, besides those of the operand's module."""
        self.operand, self.neighbours = operand, neighbours
        self.home: Owned | None = None
        self.vectors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # its FlatParams, by id
        self.released = False
        self._slices: dict[int, tuple[Callable[[], Any], int]] = {}  # by parameter: its storage, weakly, and address
        self._whole_at = -1

    def holds(self, parameter: Tensor) -> bool:
        storage, address = self._slices.get(id(parameter), (lambda: None, 0))
        return storage() is not None and parameter.data_ptr() == address

    def forget(self) -> None:
        """Lets go of the buffers, which then live only as long as some parameter lies in them."""
        self.home, self._whole_at = None, -1
        self.operand.watchers.clear()
        for vector in list(self.vectors.values()):
            vector._aliases = None, ()

    def _sharers(self) -> Sharers:
        return Sharers(self.operand.layout.segments, self.operand.objects)

    def _obstacles(self, sharers: Sharers | None = None) -> dict[str, str]:
        """Why some parameters must stay where they are."""
        operand, sharers = self.operand, sharers or self._sharers()
        segments, found = operand.layout.segments, {}
        recurrent: set[int] = set()
        bucketed = wrappers.zero_bucketed()
        outside = list(self.neighbours)
        if isinstance(operand, ParametersOperand):
            contents, own = Contents(operand.module), set(map(id, operand.objects))
            outside += [tensor for tensor in (*contents.named.values(), *contents.others) if id(tensor) not in own]
            layers = (module for module in operand.module.modules() if isinstance(module, nn.RNNBase))
            recurrent = {id(parameter) for layer in layers for parameter in layer.parameters()}
        outside = [t for t in outside if type(t) in (Tensor, nn.Parameter) and not t.is_meta and not t.is_quantized]
        everything = [*segments, *(describe(f" {index}", tensor) for index, tensor in enumerate(outside))]
        marked = mark_overlaps(everything, [*operand.objects, *outside])
        kinds = Counter(first for first, _ in {(s.shares[0], s.dtype) for s in marked if s.shares})
        anchored = {segment.shares[0] for segment in marked[len(segments) :] if segment.shares}
        for segment, parameter in zip(marked, operand.objects):
            cluster = segment.shares[0] if segment.shares else None
            if segment.shard:
                reason = "is a shard of a DTensor"
            elif parameter.layout is not torch.strided or (
                segment.access == OPAQUE and segment.device.type in ("cpu", "cuda")
            ):
                reason = "is sparse or a lazy view"
            elif owner_of(parameter) not in (None, self):
                reason = "belongs to another FlatParams or Ensemble (call its release() first)"
            elif parameter.is_cpu and parameter.is_shared():
                reason = "lies in memory shared between processes"
            elif parameter.is_cuda and (id(parameter) in recurrent or self._in_foreign_block(parameter, segment)):
                reason = "lies in a block that cuDNN or another library laid out"
            elif id(parameter) in bucketed:
                reason = "lies in a bucket of a ZeroRedundancyOptimizer"
            elif parameter.is_inference():
                reason = "was created in inference mode"
            elif cluster and (cluster in anchored or kinds[cluster] > 1):
                reason = "shares memory with a tensor that is not flattened with it"
            elif id(parameter) in sharers.anchors:
                reason = f"shares memory with {sharers.anchors[id(parameter)]} that is not flattened with it"
            else:
                continue
            found[segment.name] = reason
        stuck = {segment.shares[0] for segment in segments if segment.shares and segment.name in found}
        for segment in segments:
            if segment.shares and segment.shares[0] in stuck:
                found.setdefault(segment.name, "shares memory with a parameter that cannot move")
        return found

    def _in_foreign_block(self, parameter: Tensor, segment: Segment) -> bool:
        """Without the module, an RNN's weights show only by lying inside a larger storage."""
        larger = parameter.untyped_storage().nbytes() > segment.span * segment.dtype.itemsize
        return larger and not segment.shares and not isinstance(self.operand, ParametersOperand)

    def _holds_just(self, names: Iterable[str]) -> bool:
        """Whether the buffers hold these parameters and nothing else."""
        home = self.home
        if home is None or home.layout.names != tuple(names):
            return False
        now = dict(zip((segment[:5] for segment in self.operand.layout.segments), self.operand.table.pointers))
        return [now.get(segment[:5]) for segment in home.layout.segments] == home.table.pointers

    def is_whole(self) -> bool:
        """Whether the buffers hold every parameter and nothing else."""
        if (table := self.operand.table).refresh() and table.stamp == self._whole_at:
            return True
        if whole := self._holds_just(self.operand.check().names):
            self._whole_at = self.operand.table.stamp
        return whole

    def pack(self, into: Owned | None = None) -> dict[str, str]:
        """Moves what may move, and returns why the rest may not. `into` is memory with the operand's layout.

        The memory is always new: a replaced layer or a saved `p.data` may still be a view of the old.
        """
        with moving:
            if self.is_whole() and into is None:
                return {}
            operand, sharers = self.operand, self._sharers()
            obstacles = self._obstacles(sharers)
            if into is not None and obstacles:
                raise ValueError("{!r} {}, so it cannot move.".format(*next(iter(obstacles.items()))))
            indices = [index for index, name in enumerate(operand.layout.names) if name not in obstacles]
            layout = Layout.of(operand.layout.segments[index] for index in indices)
            if into is None and self._holds_just(layout.names):
                return obstacles
            home = into or Owned.allocate(layout, zero=None)
            parameters = [operand.objects[index] for index in indices]
            targets = list(map(home.carve_segment, range(len(indices))))
            for segment, target in zip(layout.segments, targets):
                if segment.strides != segment.dense_strides:
                    target.as_strided((segment.span,), (1,)).zero_()
            _to_the_end(lambda: self._settle(home, parameters, targets, sharers))
            return obstacles

    def _settle(self, home: Owned, parameters: list[Tensor], targets: list[Tensor], sharers: Sharers) -> None:
        itself = weakref.ref(self)

        def left(_: object) -> None:
            # A parameter has left, as in model.half(). The next packing is in new memory, so this can go.
            if (packing := itself()) is not None:
                packing.forget()

        self._slices = {}
        self.forget()
        _move(home.layout.segments, parameters, targets, sharers)
        # Only now, since touching a gap commits the whole page around it.
        for gap in _gaps(home):
            gap.zero_()
        self._slices = {id(p): (weakref.ref(p.untyped_storage(), left), p.data_ptr()) for p in parameters}
        _owners.update(dict.fromkeys(self._slices, self))
        _packings[_source(self.operand)] = self
        self.home, self.released = home, False

    def release(self) -> None:
        """Gives every parameter that lies in the buffers ordinary storage, keeping what shared memory shared."""
        with moving:
            layout = self.operand.check()
            chosen = [pair for pair in zip(layout.segments, self.operand.objects) if self.holds(pair[1])]
            segments, parameters = [segment for segment, _ in chosen], [parameter for _, parameter in chosen]
            spots = [segment.shares or (segment.name, 0) for segment in segments]
            extents: Counter[str] = Counter()
            for segment, (first, offset) in zip(segments, spots):
                extents[first] = max(extents[first], offset + segment.span)
            blocks, targets = {}, []
            with normal_mode():
                for segment, (first, offset) in zip(segments, spots):
                    if first not in blocks:
                        blocks[first] = torch.zeros(extents[first], dtype=segment.dtype, device=segment.device)
                    targets.append(blocks[first].as_strided(segment.shape, segment.strides, offset).detach())

            sharers = Sharers(segments, parameters, leaving=True)

            def leave() -> None:
                self._slices, self.released = {}, True
                self.forget()
                _move(segments, parameters, targets, sharers)

            _to_the_end(leave)

    def aliases(self, views: Sequence[Tensor], link: Link, packings: Sequence[Packing]) -> tuple[Tensor, ...]:
        """What users get for tensors whose rows are the buffers of `packings`, which are laid out like this one."""
        trails = [packing.operand.trail for packing in packings]
        return aliases_of(views, link, self.operand.check(), self.operand.clock, trails)

    def _evict(self) -> None:
        """Frees its parameters from packings that live on only in a kept `tensor`, which nobody could release."""
        with moving:
            for owner in set(map(owner_of, self.operand.objects)):
                if owner is not None and owner is not self and not owner.vectors:
                    owner._slices = {}
                    owner.forget()

    def memory(self) -> Owned:
        """The buffers, with every parameter in them. Raises, naming one, if that cannot be."""
        if not self.is_whole():
            if self.released:
                raise RuntimeError("This FlatParams was released. Call fp.flatten again to get one tensor.")
            self._evict()
            for name, reason in self.pack().items():
                raise RuntimeError(
                    f"{name!r} {reason}, so no one tensor holds the weights. Use to_vector() and load_vector()."
                )
        assert self.home is not None
        return self.home


class Window(Link):
    """Links a stretch of a packing's buffers to the parameters in it."""

    def __init__(self, packing: Packing, operand: Borrowed, memory: Owned) -> None:
        self.packing, self.operand = packing, operand
        self.pointers, self.views, self.buffers = memory.table.pointers, memory.watchers, memory.buffers
        self._verified_at = -1

    def verify(self) -> None:
        if (table := self.operand.table).refresh() and table.stamp == self._verified_at:
            return
        names, now = self.operand.check().names, self.operand.table.pointers
        if now != self.pointers:
            name = next((name for name, a, b in zip(names, now, self.pointers) if a != b), names[-1])
            raise RuntimeError(
                f"{name!r} has moved since this tensor was taken from flat.tensor. Take flat.tensor again."
            )
        self._verified_at = self.operand.table.stamp

    def watchers(self) -> list[Tensor]:
        return [*self.operand.objects, *self.views]

    def written(self) -> None:
        self.operand.table.touch()

    def aliases(self, memory: Owned) -> tuple[Tensor, ...]:
        views = memory.flat_views()
        self.operand.watchers[:] = self.views
        return aliases_of(views, self, self.operand.check(), self.operand.clock, [self.operand.trail])
