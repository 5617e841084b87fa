"""Gives each param group its own stream of bits for stochastic rounding, beside the parameter's name and count.

A new optimizer counts from 1 again, and every parameter that is alone in one is called "0". The stream depends only on
the order in which a program makes its optimizers and on such a parameter's first values, so it is the same on every
rank. It is saved with the group.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..kernels.ir import NARROW
from ..memory.clock import Clock
from ..memory.shards import is_dtensor
from ..tracing.keywords import STREAM
from .bound import is_ordinary

_waiting = 0  # how many optimizers of one nameless parameter have been made since any optimizer began to round


def enter_lone() -> int:
    """A number for such an optimizer."""
    global _waiting
    _waiting += 1
    return _waiting


def _first(parameter: Tensor, lone: int) -> int:
    """Optimizers that are made and stepped in turn all have the first number, so their parameters tell them apart."""
    plain = is_ordinary(parameter) and not is_dtensor(parameter)
    sample = parameter.detach().flatten()[:: parameter.numel() // 61 + 1].tolist() if plain else None
    return zlib.crc32(repr((lone, tuple(parameter.shape), sample)).encode())


def choose(groups: Iterable[dict[str, Any]], lone: int | None) -> None:
    global _waiting
    _waiting = 0
    for group in groups:
        clocks = [
            Clock.of(parameter) for parameter in group["params"] if parameter.dtype in NARROW and is_ordinary(parameter)
        ]
        unused = max((clock.streams for clock in clocks), default=0)
        if group.get(STREAM) is None:
            group[STREAM] = unused or (_first(group["params"][0], lone) if lone and clocks else 0)
        for clock in clocks:
            clock.streams = max(unused, group[STREAM] + 1)
