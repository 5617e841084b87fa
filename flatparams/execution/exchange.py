"""Completes a pass's reductions over the ranks that hold a tensor's other shards.

Each segment's slots become what the whole tensor would have given, so a total is the sum of a column on every rank.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _runtime
from ..memory.layout import Layout
from ..recent import Recent

_MAX_SCHEDULES = 16


class _Message(NamedTuple):
    """Slots of one device that are combined over some dimensions of one mesh."""

    memory: Any  # which of a call's matrices of slots
    mesh: Any
    dims: tuple[int, ...]
    positions: Tensor
    maxima: Tensor | None  # which of them are not sums, if any
    muted: Tensor | None  # those that only the first rank contributes to, on the other ranks

    def send(self, slots: Tensor) -> None:
        flat = slots.view(-1)
        values = flat.index_select(0, self.positions)
        if self.muted is not None:
            values.masked_fill_(self.muted, 0)
        values = values.to(self.mesh.device_type)
        for dim in self.dims:
            group = self.mesh.get_group(dim)
            if self.maxima is None:
                dist.all_reduce(values, group=group)
                continue
            # One reduction cannot both add and compare, and the backends' maximum drops NaN.
            gathered = values.new_empty(self.mesh.size(dim), len(values))
            dist.all_gather(list(gathered), values, group=group)
            values = torch.where(self.maxima, gathered.amax(0), gathered.sum(0))
        flat.index_copy_(0, self.positions, values.to(flat.device))


class Exchange:
    """The collectives of one plan: for each pass that reduces over elements, one for each way of sharding."""

    def __init__(self, lead: Layout, compiled: Mapping[int, Any], ready: tuple[int, ...]) -> None:
        self.compiled, self.ready = compiled, ready
        shards = (segment.shard if segment.distributed else None for segment in lead.segments)
        self.spans = [(shard.mesh, shard.split) if shard and shard.split else None for shard in shards]
        self._schedules: Recent[Hashable, list[list[_Message]]] = Recent(_MAX_SCHEDULES)

    def complete(self, call: _runtime.Call, index: int, reduced: Mapping[Any, Tensor]) -> None:
        """Leaves in each device's last row its share of the totals that pass `index` completed."""
        key = tuple(identity for identity, _ in call.rows()), tuple(call.row_of())
        if key not in self._schedules:
            kernels = [self.compiled[key[0][row]] for row in key[1]]
            self._schedules[key] = [self._messages(kernels, at, reduced) for at in range(call.passes)]
        for message in self._schedules[key][index]:
            message.send(reduced[message.memory])
        for slot, ready in enumerate(self.ready):
            for slots in reduced.values() if ready == index + 1 else ():
                slots[-1, slot] = slots[:-1, slot].sum()

    def _messages(self, kernels: Sequence[Any], index: int, reduced: Mapping[Any, Tensor]) -> list[_Message]:
        first = next(filter(None, self.spans), None)
        entries: dict[Any, list[tuple[int, bool, bool]]] = {}
        for segment, (kernel, span) in enumerate(zip(kernels, self.spans)):
            memory = kernel.place.device if kernel.place.engine == "cuda" else None
            for slot, kind, _, elementwise in kernel.passes[index].reductions if index < len(kernel.passes) else ():
                # A total takes an unsharded tensor from the first rank, so ranks agree even if their copies do not.
                borrowed = span is None and first is not None and slot < len(self.ready)
                if borrowed or (span and elementwise):
                    position = segment * reduced[memory].shape[1] + slot
                    entries.setdefault((memory, span or first), []).append((position, kind == "max", borrowed))
        messages = []
        for (memory, (mesh, dims)), rows in entries.items():
            (positions, maxima, borrowed), device = zip(*rows), reduced[memory].device
            follower = any(mesh.get_local_rank(dim) for dim in dims)
            messages.append(
                _Message(
                    memory,
                    mesh,
                    dims,
                    torch.tensor(positions, device=device),
                    torch.tensor(maxima, device=mesh.device_type) if any(maxima) else None,
                    torch.tensor(borrowed, device=device) if follower and any(borrowed) else None,
                )
            )
        return messages
