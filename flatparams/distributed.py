"""Averages and copies a model between the processes of a `torch.distributed` group.

The ranks first compare models. They then send packed copies, so a failed transfer leaves each model as it was.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import arithmetic, coercion
from .averaging.average import average
from .dynamo import untraced
from .layout import Layout, Segment, contiguous_strides, is_computed, plain_name
from .operand import Operand, Owned
from .vector import snapshot_of

__all__ = ["average_", "broadcast_"]

Model = TypeVar("Model")
_FAILED = -1.0
# Up to this size, a call's memory on the CPU is kept for the next: receiving into new pages is a third slower.
_KEPT_BYTES = 32 << 20
_kept: list[_Packet] = []


class _Wire(NamedTuple):
    """How a model's tensors lie in the buffers that are sent: by name, so that their order does not matter."""

    layout: Layout
    contents: list[str]
    digest: float
    strides_digest: float


class _Packet(NamedTuple):
    """A copy of a model with all its dtypes in one run of bytes, which any backend can send."""

    data: Tensor
    memory: Owned

    @classmethod
    def take(cls, layout: Layout) -> _Packet:
        with contextlib.suppress(IndexError):
            if (packet := _kept.pop()).memory.layout is layout:
                return packet
        kinds, sizes = layout.placement.kinds, layout.placement.sizes
        spans = [-(-size * dtype.itemsize // 16) * 16 for (_, dtype, _), size in zip(kinds, sizes)]
        whole = Segment("the model", (sum(spans),), (1,), torch.uint8, kinds[0][0] if kinds else torch.device("cpu"))
        (data,) = Owned.allocate(Layout.of([whole])).buffers
        parts = zip(data.split(spans) if kinds else (), kinds, sizes)
        return cls(data, Owned(layout, [part.view(dtype)[:size] for part, (_, dtype, _), size in parts]))


def _keep(packets: list[_Packet]) -> None:
    _kept[:] = [packet for packet in packets if packet.data.is_cpu and packet.data.nbytes <= _KEPT_BYTES]


def _digest(value: object) -> float:
    """48 bits, which a float64 holds."""
    return float(int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=6).digest(), "little"))


def _described(segment: Segment) -> str:
    shard = f", a shard from element {segment.shard.origin} of {segment.shard.shape}" if segment.shard else ""
    return f"{plain_name(segment.name)!r} ({segment.shape}, {segment.dtype}, {segment.device.type}{shard})"


def _wire(model: Layout, device: torch.device, row_major: bool = False) -> _Wire:
    def make() -> _Wire:
        segments = [
            s._replace(strides=contiguous_strides(s.shape) if row_major else s.strides, align=1, buffer=s.inert)
            for s in sorted(model.fresh(device=device).segments, key=lambda segment: plain_name(segment.name))
        ]
        contents = list(map(_described, segments))
        return _Wire(Layout.of(segments), contents, _digest(contents), _digest([s.strides for s in segments]))

    return model.derived(("wire", device, row_major), make)


def _device(group: Any, preferred: torch.device) -> torch.device:
    """`preferred` if the group can send from there."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return preferred if preferred.type in kinds else torch.empty(0, device=kinds[0]).device


def _agree(
    call: str, model: Any, group: Any, copies: int, number: Callable[[Layout], float]
) -> tuple[Operand, list[_Packet], list[float]]:
    """The model, memory for copies of it, and each rank's `number`. If one rank cannot go on, every rank raises."""
    device, wire, failure = _device(group, torch.device("cpu")), None, None
    try:
        operand = coercion.source(model)
        layout = operand.check()
        home = _device(group, layout.segments[0].device if layout.segments else device)
        device, wire = home if home.type == device.type else device, _wire(layout, home)
        packets = [_Packet.take(wire.layout) for _ in range(copies)]
        header = [wire.digest, _digest(call), wire.strides_digest, number(layout)]
    except Exception as error:
        failure, header = error, [_FAILED] * 4
    size = dist.get_world_size(group)
    sent = torch.tensor([header] * size, dtype=torch.float64, device=device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    digests, calls, strides, numbers = received.T.tolist()
    if _FAILED in digests or len({*zip(digests, calls)}) > 1:
        reports: list[Any] = [None] * size
        dist.all_gather_object(reports, (call, wire and wire.contents, failure and str(failure)), group=group)
        raise failure or ValueError(f"{_disagreement(reports, group)} No model was changed.")
    if len(set(strides)) > 1:
        del packets
        packets = [_Packet.take(_wire(layout, home, row_major=True).layout) for _ in range(copies)]
    return operand, packets, numbers


def _disagreement(reports: list[tuple[str, list[str], str | None]], group: Any) -> str:
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    for rank, (call, _, failure) in zip(ranks, reports):
        if failure is not None:
            return f"Rank {rank} could not start {call}: {failure}"
    first = reports[0]
    rank, (call, contents, _) = next(pair for pair in zip(ranks, reports) if pair[1] != first)
    if call != first[0]:
        return f"Rank {ranks[0]} called {first[0]}, and rank {rank} called {call}."
    pairs = itertools.zip_longest(first[1], contents, fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return f"The ranks' models differ: rank {ranks[0]} has {ours} where rank {rank} has {theirs}."


def _average_slices(buffer: Tensor, weights: list[float], group: Any) -> None:
    """The two halves of an all-reduce, with `average` between them: each rank averages one slice for all.

    A backend's own sum rounds at every hop, so it needs 16-bit weights widened, and it changes equal values.
    """
    size = len(weights)
    sizes = [(len(buffer) + rank) // size for rank in range(size)]
    slices = buffer.new_empty(size, sizes[dist.get_rank(group)])
    dist.all_to_all_single(slices.view(-1), buffer, [slices.shape[1]] * size, sizes, group=group)
    sources = [{"slice": row} for row in slices]
    average(sources, weights, out=sources[0])
    slices[1:] = slices[0]
    dist.all_to_all_single(buffer, slices.view(-1), sizes, [slices.shape[1]] * size, group=group)


def _require_floating(layout: Layout) -> bool:
    for segment in layout.segments:
        if not (segment.buffer or is_computed(segment.dtype)):
            raise TypeError(f"{segment.name!r} holds {segment.dtype}, which cannot be averaged.")
    return True


@untraced
def average_(model: Model, group: Any = None, weight: float = 1.0) -> Model:
    """Makes the model on every rank what `fp.average` gives for the ranks' models, bit for bit.

    model: a module, a Vector or a state dict. Floating buffers are averaged, and integers come from the last rank.
    weight: this rank's, such as its number of samples. The weights are divided by their sum.

    >>> torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    >>> fp.distributed.average_({"bias": torch.ones(2)}, weight=32)
    {'bias': tensor([1., 1.])}
    >>> torch.distributed.destroy_process_group()
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        return model

    def checked_weight(layout: Layout) -> float:
        layout.derived("floating", lambda: _require_floating(layout))
        return float(weight)

    operand, packets, weights = _agree("average_", model, group, 2 if size == 2 else 1, checked_weight)
    own = packets[rank if size == 2 else 0]
    arithmetic.COPY.run((own.memory, operand), [{}])
    if size == 2:
        # Swapping whole copies moves as many bytes as averaging halves would, in one collective.
        sizes = [len(own.data) * (other != rank) for other in range(2)]
        dist.all_to_all_single(packets[1 - rank].data, own.data, sizes, sizes, group=group)
        average([snapshot_of(packet.memory) for packet in packets], weights, out=model)
    else:
        for buffer in own.memory.buffers:
            if is_computed(buffer.dtype):
                _average_slices(buffer, weights, group)
            else:
                dist.broadcast(buffer.view(torch.uint8), group=group, group_src=size - 1)
        arithmetic.COPY.run((operand, own.memory), [{}])
    _keep(packets)
    return model


@untraced
def broadcast_(model: Model, src: int = 0, group: Any = None) -> Model:
    """Copies the weights and buffers of the module, Vector or state dict on global rank `src` to every rank's.

    >>> torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    >>> fp.distributed.broadcast_({"bias": torch.ones(2)}, src=0)
    {'bias': tensor([1., 1.])}
    >>> torch.distributed.destroy_process_group()
    """
    if dist.get_rank(group) < 0:
        return model

    def checked_source(_: Layout) -> float:
        if src not in dist.get_process_group_ranks(group or dist.group.WORLD):
            raise ValueError(f"src={src!r} is not the global rank of a member of the group.")
        return src

    operand, (packet,), _ = _agree(f"broadcast_(src={src})", model, group, 1, checked_source)
    if dist.get_rank() == src:
        arithmetic.COPY.run((packet.memory, operand), [{}])
    dist.broadcast(packet.data, src, group=group)
    if dist.get_rank() != src:
        arithmetic.COPY.run((operand, packet.memory), [{}])
    _keep([packet])
    return model
