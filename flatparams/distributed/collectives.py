"""Averages and copies a model between the processes of a `torch.distributed` group.

The ranks first compare models. They then send packed copies, so a failed transfer leaves each model as it was.
"""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..averaging.average import average
from ..averaging.kinds import kinds_of, reader, settling
from ..compat.dynamo import untraced
from ..memory.layout import Layout, is_computed
from ..memory.operand import DictOperand
from ..vectors import arithmetic
from ..vectors.vector import snapshot_of
from .packets import agree, swap

Model = TypeVar("Model")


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

    model: a module, a Vector or a state dict. What is not averaged, such as integers, comes from the last rank.
        LoRA factors are averaged as any other weight, as DistributedDataParallel would keep them.
    weight: this rank's, such as its number of samples. The weights are divided by their sum.

    >>> fp.distributed.average_(model, weight=len(my_data))  # doctest: +SKIP
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        return model
    group = group or dist.group.WORLD

    def checked_weight(layout: Layout) -> float:
        layout.derived("floating", lambda: _require_floating(layout))
        return float(weight)

    if size == 2:
        # Swapping whole copies moves as many bytes as averaging halves would, in one collective.
        _, packets, weights, swapped = agree("average_", model, group, 2, rank, checked_weight)
        if not swapped:
            swap(packets, group)
        return average([snapshot_of(packet.memory) for packet in packets], weights, out=model, lora="factors")
    operand, (packet,), weights, _ = agree("average_", model, group, 1, 0, checked_weight)
    settle = None
    if kinds := kinds_of(operand):
        read = reader(operand)
        last = {name: read(name).clone() for name in kinds.reads}
        broadcast_(last, dist.get_global_rank(group, size - 1), group)
        settle = settling(operand, [DictOperand(last)], like=operand)
    for buffer in packet.memory.buffers:
        if is_computed(buffer.dtype):
            _average_slices(buffer, weights, group)
        else:
            dist.broadcast(buffer.view(torch.uint8), group=group, group_src=size - 1)
    arithmetic.COPY.run((operand, packet.memory), arithmetic.NO_NUMBERS)
    if settle:
        settle()
    return model


@untraced
def broadcast_(model: Model, src: int = 0, group: Any = None) -> Model:
    """Copies the weights and buffers of the module, Vector or state dict on global rank `src` to every rank's.

    >>> fp.distributed.broadcast_(model, src=0)  # doctest: +SKIP
    """
    if dist.get_rank(group) < 0:
        return model
    group, sends = group or dist.group.WORLD, dist.get_rank() == src

    def checked_source(_: Layout) -> float:
        if src not in dist.get_process_group_ranks(group):
            raise ValueError(f"src={src!r} is not the global rank of a member of the group.")
        return src

    operand, (packet,), _, _ = agree(f"broadcast_(src={src})", model, group, 1, 0 if sends else None, checked_source)
    dist.broadcast(packet.data, src, group=group)
    if not sends:
        arithmetic.COPY.run((operand, packet.memory), arithmetic.NO_NUMBERS)
    return model
