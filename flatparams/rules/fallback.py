"""The plain loop that a rule with `fallback=True` runs as, when it cannot be fused."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..kernels.ir import NARROW
from ..memory.clock import Clock
from ..memory.layout import Layout
from ..memory.operand import Borrowed, Operand
from ..memory.owned import Owned
from ..vectors import arithmetic
from .widened import Redirected, has_a_branch_for_16_bits

looping = ContextVar("looping", default=False)


@contextlib.contextmanager
def seeded(seed: int | None, stream: str, device: torch.device) -> Iterator[None]:
    """With a seed, torch's generator gives the same numbers for the same `stream`, and is then put back."""
    gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if gpu else [], enabled=seed is not None):
        if seed is not None:
            generator = torch.cuda.default_generators[device.index] if gpu else torch.default_generator
            generator.manual_seed(zlib.crc32(f"{seed} {stream}".encode()))
        yield


def run_widened(
    body: Callable[[], Any], function: FunctionType, name: str, tensors: Sequence[Tensor], rounding: str, clock: Clock
) -> Any:
    """Calls `body`, computing on float32 copies of those of a parameter's tensors that are 16-bit, and stores changes.

    `function` is the rule that `body` calls.
    """
    # As in a kernel, a sparse gradient reads as its dense form, and a Vector passed twice is one tensor.
    dense = [tensor.detach().to_dense() for tensor in tensors]
    keys = [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in dense]
    targets = dict(zip(keys, dense))
    narrow = [key for key, tensor in targets.items() if tensor.dtype in NARROW]
    half = any(targets[key].dtype is torch.float16 for key in narrow)
    narrow = [] if narrow and has_a_branch_for_16_bits(function, half) else narrow
    wide = {key: tensor.float() if key in narrow else tensor.detach() for key, tensor in targets.items()}
    copies = {id(tensor): wide[key] for tensor, key in zip(tensors, keys)}
    largest = min((torch.finfo(targets[key].dtype).max for key in narrow), default=0.0)
    token = looping.set(True)
    try:
        with torch.no_grad(), Redirected(copies, map(wide.__getitem__, narrow), largest):
            returned = body()
    finally:
        looping.reset(token)
    for target, value in zip(targets.values(), wide.values()):
        # Version counters would miss a write through `.data`, and an assignment to it.
        if value.data_ptr() != target.data_ptr() and not torch.equal(value, target):
            stored = Borrowed({name: target})
            stored.clock = clock
            arithmetic.STORE.run((stored, Borrowed({name: value})), [{"rounding": rounding}])
    if isinstance(returned, (tuple, list)):
        return [copies.get(id(item), item) for item in returned]
    return copies.get(id(returned), returned)


def each_parameter(
    body: Callable[[int, str, Sequence[Any]], Any], operands: Sequence[Operand], free: Container[int]
) -> Any:
    """Calls `body(index, name, tensors)` for each parameter, and returns what a fused rule would."""
    lead = operands[0].check()
    lead.require_whole("a rule that runs as a plain loop", "Write it so that it fuses.")
    columns = []
    for position, operand in enumerate(operands):
        layout, tensors = operand.check(), operand.tensors()
        entries = [layout.find(s.name, *s.aliases) for s in lead.segments] if position in free else lead.pair(layout)
        columns.append([None if entry is None else tensors[entry] for entry in entries])
    returned = {}
    try:
        for index, (segment, row) in enumerate(zip(lead.segments, zip(*columns))):
            if not segment.inert and all(tensor is not None or at in free for at, tensor in enumerate(row)):
                before = list(map(_version, row))
                returned[index] = body(index, segment.name, row)
                for operand, tensor, version in zip(operands, row, before):
                    if isinstance(operand, Owned) and version != _version(tensor):
                        operand.table.touch()
    finally:
        torch.clear_autocast_cache()
    return collected(lead, returned)


def collected(lead: Layout, returned: Mapping[int, Any]) -> Any:
    """What the runs of the loop returned, by the parameter's index, in the form that a fused rule gives."""
    sample = next(iter(returned.values()), None)
    if isinstance(sample, (tuple, list)):
        return tuple(_collect(lead, dict(zip(returned, column))) for column in zip(*returned.values()))
    return None if sample is None else _collect(lead, returned)


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def _collect(lead: Layout, values: Mapping[int, Any]) -> Tensor | Owned:
    """One value from each run of the loop, as a 1-D tensor or as a Vector's memory."""
    tensors = {index: torch.as_tensor(value) for index, value in values.items()}
    sample = next(iter(tensors.values()))
    if all(tensor.ndim == 0 for tensor in tensors.values()):
        return torch.stack([tensors.get(index, torch.zeros_like(sample)).to(sample.device) for index in lead.weights])
    for index, tensor in tensors.items():
        segment = lead.segments[index]
        if tensor.shape != segment.shape and tensor.shape != (segment.count,):
            raise ValueError(
                f"The rule returned shape {tuple(tensor.shape)} for {segment.name!r}, which has {segment.shape}. "
                "Return one number for each parameter, or one for each element."
            )
    layout = lead.fresh(lambda segment: tensors.get(lead.positions[segment.name], sample).dtype)
    result = Owned.allocate(layout, zero=True)
    for index, target in enumerate(result.tensors()):
        if index in tensors:
            target.copy_(tensors[index].detach().view(target.shape))
    return result
