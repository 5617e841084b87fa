"""What a rule sees for each of its keywords, and the seed and tick that a call draws when it first needs them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import ir
from ..kernels.cuda.engine import current_stream
from ..kernels.ir import F64, I64, STORAGE
from . import kinds
from .constants import is_plain
from .errors import FALLBACK, UntraceableType
from .numbers import Number
from .values import Tracer, Value, typed

# A call's context is a list of these. The seed and the tick are drawn when first needed, then kept for the call.
OPERANDS, SEED, TICK, EXTRA = range(4)
# Among a call's numbers: the names of the keywords that were given as {glob: value}.
GLOBBED = "(globbed)"
# In a param group: which stream of bits it rounds with.
STREAM = "rounding_stream"


class Spread:
    """A keyword with a value for each parameter (rows), each member of a stack (columns), or both.

    The kernel reads it from memory, so it may be the result of earlier work on a GPU. The caller sees to its size.
    """

    def __init__(self, values: Tensor, members: bool) -> None:
        self.values = values.detach().to(torch.float64).contiguous()
        self.members = members
        self.stride = self.values.shape[1] if len(self.values) > 1 else 0
        self._copies: dict[tuple[torch.device, int], Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device == self.values.device:
            return self.values
        # One for each stream: another would not wait for this copy to arrive.
        key = device, current_stream(device)
        if key not in self._copies:
            gpu = device.type == "cuda"
            self._copies[key] = self.values.to(device, non_blocking=True) if gpu else self.values.cpu()
        return self._copies[key]


class Listed(tuple[Any, ...]):
    """A keyword that was given as a list: a tuple, which also passes for a list."""

    __class__ = property(kinds.apparent_class)
    __hash__ = tuple.__hash__

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Listed(item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __add__(self, other: Any) -> Any:
        return [*self, *other] if isinstance(other, list) else super().__add__(other)

    def __radd__(self, other: Any) -> Any:
        return type(other)([*other, *self])

    def __ne__(self, other: object) -> bool:
        return not self == other


def split_seed(seed: Any) -> tuple[int, int]:
    high, low = divmod(operator.index(seed) % (1 << 64), 1 << 32)
    return low, high


def seed_of(given: Mapping[str, Any], context: list[Any]) -> tuple[int, int]:
    seed = given.get("seed")
    if seed is None:
        if context[SEED] is None:
            context[SEED] = int(torch.randint((1 << 63) - 1, (), device="cpu"))
        seed = context[SEED]
    return split_seed(seed)


def tick_of(context: list[Any], position: int) -> int:
    if context[TICK] is None:
        context[TICK] = context[OPERANDS][position].clock.tick()
    return context[TICK]


def proxy(trace: Tracer, name: str, found: Number) -> Any:
    """What the rule sees for a value that is looked up at every call."""
    recorder, value = trace.recorder, found.value
    if type(value) in (int, float):
        recorder.guard("type({0}) is float or type({0}) is int", found)
        return found
    recorder.guard("type({}) is {}", found, type(value))
    if value is None or isinstance(value, (bool, str, torch.dtype)):
        recorder.branch("{} == {}", found, value)
        recorder.volatile |= not is_plain(value)
        return value
    if isinstance(value, (tuple, list)):
        recorder.guard("len({}) == {}", found, len(value))
        items = [proxy(trace, name, recorder.let("{}[{}]", found, index)) for index in range(len(value))]
        if hasattr(value, "_fields"):
            recorder.volatile |= not is_plain(value)
            return getattr(value, "_make")(items)  # noqa: B009
        return Listed(items) if isinstance(value, list) else tuple(items)
    if isinstance(value, Spread):
        recorder.guard("{}.members == {}", found, value.members)
        offset = ir.field("segment") * recorder.scalar(recorder.let("{}.stride", found)).to(I64)
        offset = offset + ir.node("member", I64) if value.members else offset
        table = recorder.scalar(recorder.let("{}.on(site.device)", found))
        return Value(ir.node("peek", F64, table, offset), torch.float32, False)
    if isinstance(value, Tensor) and value.numel() == 1:
        same = "{0}.numel() == 1 and {0}.is_cuda == {1} and {0}.dtype == {2}"
        recorder.guard(same, found, value.is_cuda, value.dtype)
        if trace.on_device and value.is_cuda and value.dtype in (torch.float32, torch.float64):
            trace.peeked = True
            address = recorder.scalar(recorder.let("{}.to(site.device)", found))
            peeked = ir.node("peek", STORAGE[value.dtype][0], address, ir.const(0, I64))
            return typed(peeked, value.dtype, False).as_number()
    elif not isinstance(value, np.generic):
        raise UntraceableType(
            f"{name}={value!r:.80} is not a number, a 0-d tensor, a boolean, a string, None, a tuple of these or a "
            f"{{glob: number}} dict. Pass a Vector as a positional argument. {FALLBACK}"
        )
    return proxy(trace, name, recorder.let("{}.item()", found))
