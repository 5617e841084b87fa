"""Numbers that change with any element of a tensor, and are the same on every engine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..execution.routine import Routine
from ..kernels import ir
from ..kernels.eager import widest_float
from ..memory.layout import DIRECT, OPAQUE, Layout, Segment
from ..memory.operand import Borrowed
from ..memory.owned import Owned
from ..tracing.values import Value, as_value
from ..vectors.arithmetic import NO_NUMBERS


def fingerprint(x: Tensor, out: Tensor) -> None:
    """Sums 19 bits that each element and its position hash to, which float64 does exactly for the largest tensor."""
    mixed = (as_value(x.float()).node.bits(ir.I32) ^ ir.node("index", ir.I32) * 0x9E3779B9) * 0x85EBCA6B
    hashed: Any = Value((((mixed ^ mixed >> 15) * 0xC2B2AE35) >> 13).to(ir.F64), torch.float64, True)
    out.copy_(hashed.sum())


_FINGERPRINT = Routine(fingerprint, singles=[1])


class Fingerprints:
    """Those of some weights. They go to memory of its own, since returning tensors takes 8x a small model's kernel."""

    def __init__(self, part: Borrowed) -> None:
        self.part, self._segments = part, part.check().segments
        singles = (
            Segment(
                each.name, (), (), widest_float(each.device), each.device, OPAQUE if each.access == OPAQUE else DIRECT
            )
            for each in self._segments
        )
        self._out = Owned.allocate(Layout.of(singles), zero=True)

    def read(self) -> list[list[float]]:
        """As they are now, for each device. The host waits for them."""
        if self._segments:
            _FINGERPRINT.run((self.part, self._out), NO_NUMBERS)
        return list(map(Tensor.tolist, self._out.buffers))

    def by_form(self, read: list[list[float]]) -> dict[tuple[Any, ...], float]:
        """By each weight's name, shape, strides and dtype."""
        return {each[:4]: read[buffer][at] for each, (buffer, at) in zip(self._segments, self._out.placement.spots)}
