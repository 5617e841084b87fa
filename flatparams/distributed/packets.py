"""Packs a model to be sent between ranks, and makes sure first that every rank has the same one.

A collective whose sizes differ between ranks hangs or aborts, so the first always has a size that all ranks know.
"""

from __future__ import annotations

import hashlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..averaging.kinds import kinds_of
from ..averaging.sources import complete
from ..memory.layout import Layout, Segment, contiguous_strides, plain_name
from ..memory.operand import Operand
from ..memory.owned import Owned
from ..vectors import arithmetic

_CPU = torch.device("cpu")
# Up to this size, packets on the CPU are kept for the group's next call: receiving into new pages is a third slower.
_KEPT_BYTES = 32 << 20
# Up to this size, two ranks compare models by swapping their kept packets, which saves a round trip if they fit again.
_CARRIER_BYTES = 1 << 20
_kept: weakref.WeakKeyDictionary[Any, list[Packet]] = weakref.WeakKeyDictionary()


class _Header(NamedTuple):
    """What a rank tells the others, as float64 values. All zeros if it cannot go on."""

    call: float = 0
    contents: float = 0
    strides: float = 0
    number: float = 0
    carried: float = 0  # whether its model came in the same message


class _Wire(NamedTuple):
    """How a model's tensors lie in a packet: by name, so that their order does not matter."""

    layout: Layout
    described: list[str]
    contents: float
    strides: float


class Packet(NamedTuple):
    """A header and a copy of a model in one run of bytes, which any backend can send."""

    data: Tensor
    header: Tensor
    memory: Owned

    @classmethod
    def allocate(cls, layout: Layout, device: torch.device) -> Packet:
        dtypes = [torch.float64, *(dtype for _, dtype, _ in layout.placement.kinds)]
        sizes = [len(_Header._fields), *layout.placement.sizes]
        spans = [-(-size * dtype.itemsize // 64) * 64 for dtype, size in zip(dtypes, sizes)]
        (data,) = Owned.allocate(Layout.of([Segment("the model", (sum(spans),), (1,), torch.uint8, device)])).buffers
        header, *buffers = (part.view(dtype)[:size] for part, dtype, size in zip(data.split(spans), dtypes, sizes))
        return cls(data, header, Owned(layout, buffers))


class Agreement(NamedTuple):
    model: Operand
    packets: list[Packet]
    numbers: list[float]  # one from each rank
    swapped: bool  # whether the packets hold both ranks' models already


def _digest(value: object) -> float:
    """48 bits, which a float64 holds, and never zero."""
    return 1.0 + int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=6).digest(), "little")


def _described(segment: Segment) -> str:
    shard = f", a shard from element {segment.shard.origin} of {segment.shard.shape}" if segment.shard else ""
    return f"{plain_name(segment.name)!r} ({segment.shape}, {segment.dtype}, {segment.device.type}{shard})"


def _wire(model: Layout, device: torch.device, row_major: bool) -> _Wire:
    def make() -> _Wire:
        segments = [
            s._replace(strides=contiguous_strides(s.shape) if row_major else s.strides, align=1, buffer=s.inert)
            for s in sorted(model.fresh(device=device).segments, key=lambda segment: plain_name(segment.name))
        ]
        described = list(map(_described, segments))
        return _Wire(Layout.of(segments), described, _digest(described), _digest([s.strides for s in segments]))

    return model.derived(("wire", device, row_major), make)


def _reachable(group: Any, preferred: torch.device) -> torch.device:
    """`preferred` if the group can send from there, or else the current device of a kind that it can."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return preferred if preferred.type in kinds else torch.empty(0, device=kinds[0]).device


def swap(packets: Sequence[Packet], group: Any) -> None:
    """In a group of two, sends each rank's own packet to the other."""
    rank, sizes = group.rank(), [len(packets[0].data)] * 2
    sizes[rank] = 0
    dist.all_to_all_single(packets[1 - rank].data, packets[rank].data, sizes, sizes, group=group)


def _share(header: _Header, group: Any, device: torch.device, carriers: Sequence[Packet]) -> list[_Header]:
    if carriers:
        carriers[group.rank()].header.numpy()[:] = header
        swap(carriers, group)
        return [_Header(*packet.header.tolist()) for packet in carriers]
    sent = torch.tensor([header] * group.size(), dtype=torch.float64, device=device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return list(itertools.starmap(_Header, received.tolist()))


def agree(
    call: str, model: Any, group: Any, count: int, own: int | None, number: Callable[[Layout], float]
) -> Agreement:
    """Gives `count` packets, with the model in packet `own`. If one rank cannot go on, every rank raises."""
    kept = _kept.get(group, [])
    carriers = kept if len(kept) == 2 and len(kept[0].data) <= _CARRIER_BYTES else []

    def packed(wire: _Wire) -> list[Packet]:
        fits = len(kept) == count and kept[0].memory.layout is wire.layout
        packets = kept if fits else [Packet.allocate(wire.layout, home) for _ in range(count)]
        if own is not None:
            arithmetic.COPY.run((packets[own].memory, operand), arithmetic.NO_NUMBERS)
        return packets

    device, described, failure = _reachable(group, _CPU), None, None
    try:
        operand = complete(model, written=True)
        layout = operand.check()
        home = _reachable(group, layout.segments[0].device if layout.segments else _CPU)
        device, wire = home if home.type == device.type else device, _wire(layout, home, row_major=False)
        described, packets = wire.described, packed(wire)
        digest = wire.contents
        if kinds := kinds_of(operand):
            described = [*described, *sorted({f"{plain_name(name)!r} set apart from the mean" for name in kinds.reads})]
            digest = _digest(described)
        header = _Header(_digest(call), digest, wire.strides, number(layout), packets is carriers)
    except Exception as error:
        failure, header = error, _Header()
    calls, contents, strides, numbers, carried = zip(*_share(header, group, device, carriers))
    if failure or len({*zip(calls, contents)}) > 1:
        reports: list[Any] = [None] * group.size()
        dist.all_gather_object(reports, (call, described, failure and str(failure)), group=group)
        raise failure or ValueError(f"{_disagreement(reports, group)} No model was changed.")
    alike = len(set(strides)) == 1
    if not alike:
        del packets
        packets = packed(_wire(layout, home, row_major=True))
    _kept[group] = packets if home == _CPU and len(packets[0].data) <= _KEPT_BYTES else []
    return Agreement(operand, packets, list(numbers), alike and all(carried))


def _disagreement(reports: list[tuple[str, list[str], str | None]], group: Any) -> str:
    ranks = dist.get_process_group_ranks(group)
    for rank, (call, _, failure) in zip(ranks, reports):
        if failure is not None:
            return f"Rank {rank} could not start {call}: {failure}"
    first = reports[0]
    rank, (call, described, _) = next(pair for pair in zip(ranks, reports) if pair[1] != first)
    if call != first[0]:
        return f"Rank {ranks[0]} called {first[0]}, and rank {rank} called {call}."
    pairs = itertools.zip_longest(first[1], described, fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return f"The ranks' models differ: rank {ranks[0]} has {ours} where rank {rank} has {theirs}."
