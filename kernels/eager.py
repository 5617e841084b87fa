"""The eager engine: runs a Pass on one segment with torch operations.

It serves devices and dtypes that the compiled engines do not, and CUDA without Triton.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import codec, lowering, ops
from .emitter import LOOPS
from .ir import DTYPES, F64, I64, OTHER, Node, node, walk
from .ops import BLOCK, ELEMENT, MEMBER, QUAD
from .schedule import Pass
from .script import Sweep

_CPU = torch.device("cpu")


@functools.lru_cache(maxsize=1024)
def _lowered(work: Pass) -> Pass:
    return work.lowered(lowering.EAGER)


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64, nor have some of Intel's."""
    lacks = device.type == "mps" or (device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64)
    return torch.float32 if lacks else torch.float64


class Evaluator:
    """Elementwise values are flat, in logical order. The others are 0-d and live on the CPU."""

    def __init__(
        self,
        tensors: Sequence[Any],
        device: torch.device,
        fields: Mapping[str, int],
        scalars: Sequence[Any],
        reduced: Tensor,
    ) -> None:
        self.tensors, self.device, self.fields, self.scalars = tensors, device, fields, scalars
        self.reduced, self.totals = reduced[fields["segment"]], reduced[-1]
        self.values: dict[Node, Any] = {}
        self.widest = widest_float(device)

    def evaluate(self, work: Pass, totals: int) -> None:
        work = _lowered(work)
        self.values, self.block = {}, work.block
        # Copied, because a value that was only read is a view of memory that another store may change.
        stored = [self.value(store.raw).clone() for store in work.stores]
        for slot, kind, value, elementwise in work.reductions:
            whole = self.value(value)
            if elementwise:
                whole = self._reduce(kind, whole.expand(self.fields["count"]))
            self.reduced[slot] = whole.cpu()
            self.totals[slot] = self.reduced[slot] + (self.totals[slot] if slot < totals else 0)
        for store, result in zip(work.stores, stored):
            target = self.tensors[store.port.position].detach()
            if not store.port.block:
                target.copy_(result.view(target.shape) if result.ndim else result.to(target.dtype))
            elif store.raw.axes & BLOCK:
                target[..., : codec.HEADER] = result.view(torch.int8).view(*target.shape[:-1], codec.HEADER)
            else:
                target[..., codec.HEADER :] = self._in_blocks(result).view(*target.shape[:-1], self.block)

    def sweep(self, sweep: Sweep, arrays: Sequence[Any], member: int, totals: int) -> None:
        """Runs one of a script's sweeps, fitted to row-major operands. `member` is this segment's row of the arrays."""
        tensors, count = [], sweep.domain.count
        for route in sweep.routes:
            tensor = self.tensors[route.port.position] if route.port else arrays[route.array][member]
            if route.reduces:
                tensor = tensor.new_empty(count)
            elif route.map and not (route.port and (route.port.block or tensor.numel() == count)):
                flat = tensor.detach().contiguous()
                tensor = flat.as_strided(*route.map[:2], flat.storage_offset() + route.map.offset)
            tensors.append(tensor)
        own = copy.copy(self)
        own.tensors, own.fields = tensors, {**self.fields, "count": count, "origin": sweep.origin}
        own.evaluate(sweep.work, totals)
        for route, terms in zip(sweep.routes, tensors):
            if route.reduces and route.map:
                result, axes = arrays[route.array][member], [at + 1 for at, s in enumerate(route.map.strides) if not s]
                if count:
                    terms = terms.view(1, *route.map.sizes)
                    result.copy_((torch.sum if route.move == "add" else torch.amax)(terms, [0, *axes]).view(-1))
                else:
                    result.fill_(0 if route.move == "add" else -torch.inf)

    def _reduce(self, kind: str, lanes: Tensor) -> Tensor:
        if kind == "max":
            return lanes.max() if len(lanes) else torch.tensor(-torch.inf)
        # In float32, a count would stop being exact at 2**24.
        return lanes.sum(dtype=self.widest)

    def value(self, root: Node) -> Tensor:
        for value in walk([root], lambda value: value in self.values or value.op in LOOPS):
            if value not in self.values:
                compute = getattr(self, f"_{value.op}") if ops.OPS[value.op].structural else self._arithmetic
                self.values[value] = compute(value)
        return self.values[root]

    def _dtype(self, value: Node) -> torch.dtype:
        return self.widest if value.type == F64 and value.axes & ELEMENT else DTYPES[value.type]

    def _arguments(self, value: Node) -> list[Tensor]:
        arguments = [self.values[arg] for arg in value.args]
        if not value.axes & (ELEMENT | QUAD | BLOCK):
            return arguments
        # Cast first: a device without float64 cannot even receive one.
        return [(each.to(self.widest) if each.dtype == torch.float64 else each).to(self.device) for each in arguments]

    def _arithmetic(self, value: Node) -> Tensor:
        meaning = ops.OPS[value.op].meaning
        assert meaning is not None
        return meaning(*self._arguments(value))

    def _const(self, value: Node) -> Tensor:
        return torch.tensor(value.attr, dtype=DTYPES[value.type], device=_CPU)

    def _scalar(self, value: Node) -> Tensor:
        scalar = self.scalars[value.attr]
        return scalar if isinstance(scalar, Tensor) else torch.tensor(scalar, dtype=torch.float64, device=_CPU)

    def _field(self, value: Node) -> Tensor:
        return torch.tensor(self.fields[value.attr], device=_CPU)

    def _members(self, value: Node) -> Tensor:
        return torch.tensor(self.fields["members"], device=_CPU)

    def _reduced(self, value: Node) -> Tensor:
        return self.reduced[value.attr].cpu()

    def _total(self, value: Node) -> Tensor:
        return self.totals[value.attr].cpu()

    def _peek(self, value: Node) -> Tensor:
        table, offset = self._arguments(value)
        return table.detach().reshape(-1)[int(offset)].cpu()

    def _single(self, value: Node) -> Tensor:
        return self.tensors[value.attr.position].detach().reshape(()).cpu()

    def _read(self, value: Node) -> Tensor:
        member = int(self.values[value.args[0]]) if value.args else 0
        tensor = self.tensors[value.attr.position + member].detach()
        if value.attr.block:
            return tensor[..., codec.HEADER :].reshape(-1)[: self.fields["count"]].to(self.device)
        return tensor.reshape(-1).to(self.device)

    def _header(self, value: Node) -> Tensor:
        return self.tensors[value.attr.position].view(torch.int32)[..., 0].reshape(-1).to(self.device)

    def _in_blocks(self, lanes: Tensor) -> Tensor:
        count = self.fields["count"]
        return torch.nn.functional.pad(lanes.expand(count), (0, -count % self.block)).view(-1, self.block)

    def _block_max(self, value: Node) -> Tensor:
        sign = torch.iinfo(torch.int32).min
        return (self._in_blocks(self._arguments(value)[0]) ^ sign).amax(1) ^ sign

    def _spread(self, value: Node) -> Tensor:
        return self._arguments(value)[0][:, None].expand(-1, self.block).reshape(-1)[: self.fields["count"]]

    def _cast(self, value: Node) -> Tensor:
        return self._arguments(value)[0].to(self._dtype(value))

    def _bitcast(self, value: Node) -> Tensor:
        return self._arguments(value)[0].view(DTYPES[value.type])

    def _decode(self, value: Node) -> Tensor:
        return self._arguments(value)[0] if value.type == OTHER else self._cast(value)

    def _encode(self, value: Node) -> Tensor:
        return self._arguments(value)[0].to(value.attr)

    def _span(self, per: int) -> Tensor:
        origin = self.fields["origin"]
        return torch.arange(origin // per, -(-(origin + self.fields["count"]) // per), device=self.device)

    def _index(self, value: Node) -> Tensor:
        return self._span(1).to(DTYPES[value.type])

    def _quad(self, value: Node) -> Tensor:
        return self._span(4).int()

    def _weave(self, value: Node) -> Tensor:
        return torch.stack(self._arguments(value), 1).view(-1)[self.fields["origin"] % 4 :][: self.fields["count"]]

    def _member_value(self, term: Node, member: int) -> Tensor:
        outer = self.values
        self.values = {known: tensor for known, tensor in outer.items() if not known.axes & MEMBER}
        self.values[node("member", I64)] = torch.tensor(member, device=_CPU)
        result = self.value(term)
        self.values = outer
        return result

    def _fold(self, value: Node) -> Tensor:
        terms = (self._member_value(value.args[0], member) for member in range(self.fields["members"]))
        return functools.reduce(torch.add, terms)

    def _ranked(self, value: Node) -> Tensor:
        count, low, high = value.attr
        members = torch.stack([self._member_value(value.args[0], member) for member in range(count)])
        return members.sort(0).values[low:high].to(self._dtype(value)).sum(0)
