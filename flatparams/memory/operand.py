"""Operands: named tensors with a layout, and a table of pointers that the runtime checks on every call."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _runtime
from ..compat import fsdp
from ..compat.dtensor import placement_holders
from ..recent import Recent, cached_property
from .alias import normal_mode
from .clock import Clock
from .layout import DIRECT, OPAQUE, Layout, Segment, describe, mark_overlaps
from .order import Trail
from .pool import Lender
from .shards import local

_grad = operator.attrgetter("grad")


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


class Operand(Lender):
    layout: Layout
    table: _runtime.Table

    @cached_property
    def clock(self) -> Clock:
        return Clock()

    @cached_property
    def trail(self) -> Trail:
        return Trail()

    def tensors(self) -> Sequence[Any]:
        """Each segment's memory, or None. For use inside the library: writes to them notify nobody."""
        raise NotImplementedError

    def _tensor(self, index: int) -> Any:
        return self.tensors()[index]

    def differing(self, pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Those pairs of its names that have different values."""
        found = []
        for pair in pairs:
            first, second = (self._tensor(self.layout.find(name) or 0) for name in pair)
            if first is not None and second is not None and not _same(first.detach(), second.detach().to(first)):
                found.append(pair)
        return found

    def subset(self, indices: tuple[int, ...]) -> Operand:
        """Some of the segments, in the same memory."""
        raise NotImplementedError

    def rebind(self) -> None:
        """Looks at the tensors again, after the runtime found them changed."""

    def check(self) -> Layout:
        if not self.table.refresh():
            self.rebind()
        return self.layout


def from_array(value: Any) -> Any:
    """A NumPy array of real numbers as a tensor, over the same memory if torch can. Anything else is returned."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
        return value
    if (
        not (value.flags.writeable and value.flags.aligned and value.dtype.isnative)
        or min(value.strides, default=0) < 0
    ):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value)


def table_of(
    layout: Layout,
    tensors: Iterable[Any],
    guard: _runtime.Guard | None = None,
    watchers: list[Tensor] | None = None,
    versioned: bool = True,
) -> _runtime.Table:
    watchers = [] if watchers is None else watchers
    gradients = layout.parameters is not None
    return _runtime.Table(layout.forms, tuple(tensors), gradients, guard, layout.matches, watchers, versioned)


class Borrowed(Operand):
    """Tensors that someone else owns, read where they lie. A tensor given under several names is one segment."""

    guard: _runtime.Guard | None = None
    align = 0  # in bytes: the gaps that copies of it get

    def __init__(self, named: Mapping[str, Any], buffers: Iterable[str] = ()) -> None:
        self.named, self.buffer_names = dict(named), frozenset(buffers)
        self.watchers: list[Tensor] = []
        self.rebind()

    def rebind(self) -> None:
        ties: dict[int, list[str]] = {}
        for name, tensor in self.named.items():
            ties.setdefault(id(tensor), []).append(name)
        objects = tuple(self.named[names[0]] for names in ties.values())
        segments = []
        for (name, *aliases), tensor in zip(ties.values(), objects):
            segment = describe(name, tensor, name in self.buffer_names)
            if aliases or self.align:
                segment = segment._replace(aliases=tuple(aliases), align=max(1, self.align // segment.dtype.itemsize))
            segments.append(segment)
        layout = Layout.of(mark_overlaps(segments, objects))
        guard = self.guard or (fsdp.reshard_owners(objects) if layout.distributed else None)
        table = table_of(layout, objects, guard, self.watchers)
        if not table.refresh():
            raise ValueError(f"The memory of one of {', '.join(layout.names[:3])}, ... cannot be read.")
        self.objects, self.layout, self.table = objects, layout, table

    @cached_property
    def clock(self) -> Clock:
        self.check()
        return Clock.of(self.objects[0]) if self.objects else Clock()

    def tensors(self) -> Sequence[Any]:
        return list(map(local, self.objects))

    def _tensor(self, index: int) -> Any:
        return local(self.objects[index])

    def subset(self, indices: tuple[int, ...]) -> Borrowed:
        buffers = (segment.name for segment in self.layout.segments if segment.buffer)
        return Borrowed({name: self.named[name] for name in self.keys(indices)}, buffers)

    def keys(self, indices: Iterable[int]) -> list[str]:
        segments = self.layout.segments
        return [name for index in indices for name in (segments[index].name, *segments[index].aliases)]


class DictOperand(Borrowed):
    """A state dict or a sequence, for the length of one call.

    It borrows the layout of the last one with the same keys, which the runtime checks, so that no Python loop runs.
    """

    _layouts: Recent[Hashable, list[Layout]] = Recent(64)

    def __init__(self, named: Mapping[str, Any], hint: Hashable = None) -> None:
        """`hint` tells layouts apart where the same keys serve many."""
        self.hint = hint
        self.named, self.watchers = named, []  # type: ignore[assignment]
        key, self.objects, tensors = _runtime.ties(named)
        for layout in self._layouts.get((key, hint), ()) if tensors else ():
            self.layout, self.table = layout, table_of(layout, self.objects)
            if self.table.refresh() and (not layout.sharers or layout.overlaps_at(self.table.pointers)):
                return
        self.rebind()

    def rebind(self) -> None:
        # A module's extra state can be any object. Integers in a state dict are counters and indices, not weights.
        values = zip(self.named, map(from_array, self.named.values()))
        self.named = {name: value for name, value in values if isinstance(value, Tensor)}
        self.buffer_names = frozenset(
            name for name, value in self.named.items() if not (value.is_floating_point() or value.is_complex())
        )
        super().rebind()
        # The runtime does not check how a DTensor is placed.
        if not self.layout.distributed:
            key = _runtime.ties(self.named)[0], self.hint
            others = [layout for layout in self._layouts.get(key, ()) if layout is not self.layout]
            self._layouts[key] = [self.layout, *others[:3]]


def dense(segment: Segment, **changes: Any) -> Segment:
    """The segment of a new tensor like this one."""
    access = segment.access if segment.access != OPAQUE or segment.device.type not in ("cpu", "cuda") else DIRECT
    return segment._replace(strides=segment.dense_strides, access=access, shares=None, **changes)


def _placed_alike(parameters: Sequence[Any], layout: Layout, outer: _runtime.Guard | None) -> _runtime.Guard | None:
    """A gradient whose sum over ranks is pending looks like a replicated one, so the runtime cannot tell."""
    replicated = [(p, s.shard) for p, s in zip(parameters, layout.segments) if s.shard and s.shard.replicated]
    if not replicated:
        return outer
    objects, expected = [parameter for parameter, _ in replicated], [shard.placements for _, shard in replicated]
    holders = placement_holders()

    def holds() -> bool:
        placements = map(getattr, holders(map(_grad, objects)), itertools.repeat("placements"), expected)
        return list(placements) == expected and (outer is None or outer.holds())

    return _runtime.Guard([], [], holds)


class GradientOperand(Operand):
    """Each parameter's `.grad`, wherever autograd left it."""

    def __init__(self, source: Borrowed) -> None:
        self.source = source
        self.rebind()

    @cached_property
    def clock(self) -> Clock:
        return self.source.clock.fork()

    @cached_property
    def trail(self) -> Trail:
        return self.source.trail

    def rebind(self) -> None:
        parameters = self.source.check()
        gradients = [parameter.grad for parameter in self.source.objects]
        segments = [
            dense(like)
            if gradient is None
            else describe(like.name, gradient)._replace(aliases=like.aliases, align=like.align)
            for like, gradient in zip(parameters.segments, gradients)
        ]
        layout, guard = Layout.of(mark_overlaps(segments, gradients), parameters), self.source.guard
        if parameters.distributed:
            parameters.pair(layout)
            guard = _placed_alike(self.source.objects, parameters, guard)
        table = table_of(layout, self.source.objects, guard)
        table.refresh()
        self.layout, self.table = layout, table

    def check(self) -> Layout:
        if self.source.check() is not self.layout.parameters or not self.table.refresh():
            self.rebind()
        return self.layout

    def tensors(self) -> Sequence[Any]:
        return [local(parameter.grad) for parameter in self.source.objects]

    def subset(self, indices: tuple[int, ...]) -> GradientOperand:
        return GradientOperand(self.source.subset(indices))

    def create(self, indices: Iterable[int]) -> None:
        """Gives zero gradients to those of these parameters that have none."""
        with normal_mode():
            for parameter in (self.source.objects[index] for index in indices):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype, requires_grad=False)
