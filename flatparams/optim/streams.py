"""Gives each param group its own stream of bits for stochastic rounding, beside the parameter's name and count.

A new optimizer counts from 1 again, and every parameter that is alone in one is called "0". The stream depends only on
the order in which a program makes its optimizers, so it is the same on every rank. It is saved with the group.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..kernels.ir import NARROW
from ..memory.clock import Clock
from ..tracing.keywords import STREAM
from .bound import is_ordinary

_waiting = 0  # how many optimizers of one nameless parameter have been made since any optimizer began to round


def enter_lone() -> int:
    """The first stream of such an optimizer."""
    global _waiting
    _waiting += 1
    return (_waiting - 1) << 16


def choose(groups: Iterable[dict[str, Any]], first: int) -> None:
    global _waiting
    _waiting = 0
    for group in groups:
        clocks = [
            Clock.of(parameter) for parameter in group["params"] if parameter.dtype in NARROW and is_ordinary(parameter)
        ]
        unused = max((first if clock.streams is None else clock.streams for clock in clocks), default=first)
        if group.get(STREAM) is None:
            group[STREAM] = unused
        for clock in clocks:
            clock.streams = max(unused, group[STREAM] + 1)
