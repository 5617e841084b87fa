"""State in 8 bits: which tensors get it, how they lie, and the way to floats and back."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..execution.routine import Routine
from ..kernels import codec, ir
from ..memory.alias import normal_mode
from ..memory.layout import Layout, Segment, contiguous_strides, describe
from ..memory.operand import Borrowed, dense, table_of
from ..memory.shards import distribute, is_dtensor, local
from ..tracing.errors import RuleError
from ..tracing.trace import Trace
from ..tracing.values import Memory, as_value

# Biases and the scales of norms are below this. They are a small part of a model, and sensitive.
SMALLEST = 4096
SHAPE = "coded_shape"  # in a saved entry with 8-bit state: that of its parameter, which the blocks do not show
# In elements. A header adds 3% to the longest block, 12% to a short one, and doubles the shortest.
_BLOCK, _SHORT_BLOCK, _SHORTEST_BLOCK = 128, 32, 4


def _shape(shape: tuple[int, ...], by_rows: bool) -> tuple[int, ...] | None:
    """That of the bytes. It must not depend on the number of ranks, so blocks keep within rows where they can."""
    row = math.prod(shape[1:])
    block = math.gcd(row, _BLOCK)
    if block >= (_SHORTEST_BLOCK if by_rows else _SHORT_BLOCK):
        return shape[0], row // block, block + codec.HEADER
    return None if by_rows else (-(-math.prod(shape) // _BLOCK), _BLOCK + codec.HEADER)


def _laid_out(like: Segment, whole: tuple[int, ...]) -> Segment:
    shape, shard = whole, like.shard
    if shard and shard.split:
        if not shard.consecutive or len(whole) < 3:
            raise ValueError(
                f"{like.name!r} is placed as {shard.placements}, which cuts through the blocks of 8-bit state. That "
                "needs Shard(0), as fully_shard gives. Put it in a group with another state_dtype."
            )
        shape = like.shape[0], *whole[1:]
    if shard:
        shard = shard._replace(shape=whole, origin=shard.origin // math.prod(shard.shape[1:]) * math.prod(whole[1:]))
    changes: dict[str, Any] = {"shape": shape, "strides": contiguous_strides(shape), "shard": shard, "align": 1}
    return dense(like, dtype=torch.int8, block=whole[-1] - codec.HEADER)._replace(**changes)


def segment(floats: Segment, by_rows: bool) -> Segment:
    """State of a parameter's shape in 8 bits, or as it is. `by_rows`: rows may be stepped without their neighbours."""
    if math.prod(floats.whole_shape) < SMALLEST:
        return floats
    whole = _shape(floats.whole_shape, by_rows or bool(floats.shard and floats.shard.split))
    return floats if whole is None else _laid_out(floats, whole)


def found(value: Any, floats: Segment | None) -> Segment | None:
    """If `value` is the state that `floats` describes in 8 bits, how it would lie beside that."""
    if not (isinstance(value, Tensor) and value.dtype is torch.int8 and floats and floats.dtype.is_floating_point):
        return None
    forms = [_shape(floats.whole_shape, by_rows) for by_rows in (False, True)] if floats.whole_shape else []
    return _laid_out(floats, tuple(value.shape)) if value.shape in forms else None


def record_shapes(groups: Sequence[Mapping[str, Any]], saved: dict[str, Any], stacked: bool = False) -> None:
    """Adds them to a state dict of these groups. Each is a tensor, since a distributed checkpoint may hold no list."""
    for own, group in zip(groups, saved["param_groups"]):
        for parameter, number in zip(own["params"], group["params"]):
            entry = saved["state"].get(number, {})
            if any(_is_coded(value, parameter.shape) for value in entry.values()):
                shape = [parameter.shape[1:]] * len(parameter) if stacked else parameter.shape
                saved["state"][number] = entry | {SHAPE: torch.tensor(shape, dtype=torch.int64, device="cpu")}


def require_shape(what: str, recorded: Tensor | None, shape: tuple[int, ...]) -> None:
    if recorded is None:
        raise ValueError(f"{what} is 8-bit, and the state dict lacks its {SHAPE!r}. Save with state_dict().")
    if (its := tuple(recorded.tolist())) != shape:
        raise ValueError(f"The state dict is for another model: {what} is 8-bit, and not for {shape} but for {its}.")


def _is_coded(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.int8 and value.shape != shape


def refuse_weights(trace: Trace, rule: str, keys: Sequence[str]) -> None:
    """For a branch that the rule's trial did not reach."""
    weights = {trace.accesses.initial[0], trace.operands[0].node}
    for key, port, operand, initial in zip(keys, trace.ports, trace.operands, trace.accesses.initial):
        value: Any = operand.node if port.block else initial
        if value is not initial and not weights.isdisjoint(value.args[:2] if value.op == "lerp" else [value]):
            error = RuleError(
                f"rule {rule!r} keeps the weights in {key!r}, and 8 bits are too few for them. Nothing was changed.\n"
                f"Declare it as {key}=fp.state(torch.zeros_like, exact=True)."
            )
            error.mistake = True
            raise error


def seal(trace: Trace, position: int | None = None) -> None:
    """Gives each changed 8-bit operand the count that it is rounded by. `position` stands in for the operand's."""
    for port, operand, initial in zip(trace.ports, trace.operands, trace.accesses.initial):
        if port.block and operand.node is not initial:
            value, tick = ir.encode(operand.node, port.dtype), as_value(trace._tick(0)).node
            raw = ir.node("coded", ir.F32, value, tick, attr=position or port.position)
            operand.memory = Memory(ir.decode(raw, port.dtype))


class _Transcoding(Routine):
    def body(self, trace: Trace) -> None:
        trace.step = trace.keyword("tick")
        super().body(trace)
        seal(trace, operator.index(trace.keyword("position")))


def _encode(values: Any, codes: Any) -> None:
    codes.copy_(values)


def _decode(values: Any, codes: Any) -> None:
    values.copy_(codes)


_ENCODE, _DECODE = (_Transcoding(function, free=[1]) for function in (_encode, _decode))


class _Codes(Borrowed):
    def rebind(self) -> None:
        super().rebind()
        self.layout = Layout.of(each._replace(block=each.shape[-1] - codec.HEADER) for each in self.layout.segments)
        self.table = table_of(self.layout, self.objects)


def _run(routine: Routine, values: Tensor, codes: Tensor, tick: int = 0, position: int = 0) -> None:
    if values.numel():
        routine.run(
            (Borrowed({"state": values}), _Codes({"state": local(codes)})), [{"tick": tick, "position": position}]
        )


def encode(codes: Tensor, values: Tensor, tick: int = 0, position: int = 0) -> None:
    _run(_ENCODE, local(values).detach().to(local(codes).device, torch.float32).contiguous(), codes, tick, position)


def decode(codes: Tensor, like: Segment) -> Tensor:
    """Contiguous float32, on the device of the codes."""
    with normal_mode():
        values = torch.empty(like.shape, dtype=torch.float32, device=local(codes).device)
    _run(_DECODE, values, codes)
    return distribute(values, like.shard) if is_dtensor(codes) else values


def blank_tensor(blank: Segment) -> Tensor:
    with normal_mode():
        made = torch.empty_strided(blank.shape, blank.strides, dtype=blank.dtype, device=blank.device)
        return distribute(made.zero_() if blank.block else made, blank.shard)


def converted(value: Tensor, floats: Segment, blank: Segment) -> Tensor:
    """One tensor of state, in 8 bits or not, in the form that `blank` describes."""
    result = blank_tensor(blank)
    with normal_mode(), torch.no_grad():
        if (own := found(value, floats)) and own.whole_shape != blank.whole_shape:
            value = decode(blank_tensor(own).copy_(value), floats)
        if blank.block and value.is_floating_point():
            encode(result, blank_tensor(floats).copy_(value) if is_dtensor(value) else value)
            return result
        return result.copy_(value)


def decoded_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Any]:
    """`optimizer.state[parameter]`, with a new float32 tensor of the parameter's shape for each one that is in 8 bits.

    >>> weight = torch.ones(64, 128, requires_grad=True)
    >>> optimizer = fp.optim.SGD([weight], lr=0.1, momentum=0.9, state_dtype=torch.int8)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> fp.optim.decoded_state(optimizer, weight)["momentum_buffer"][0, :2]
    tensor([1., 1.])
    """
    if not any(parameter is each for group in optimizer.param_groups for each in group["params"]):
        raise ValueError("That tensor is not one of the optimizer's parameters.")
    return {key: _readable(value, parameter) for key, value in optimizer.state.get(parameter, {}).items()}


def _readable(value: Any, parameter: Tensor) -> Any:
    if not _is_coded(value, parameter.shape):
        return value
    if found(value, like := describe("the parameter", parameter)):
        return decode(value, like)
    # On an ensemble's stack, each member has blocks of its own.
    stacked = value.ndim > 2 and value.shape[:1] == parameter.shape[:1] and not is_dtensor(value)
    if stacked and found(value[0], like := describe("a member", parameter.detach()[0])):
        return torch.stack([decode(member, like) for member in value])
    return value
