"""Counts the calls that round stochastically, so that each has new random bits and every rank has the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..kernels.noise import STREAM_STRIDE
from .shards import local

_clocks: Any = WeakIdKeyDictionary()


def spaced(start: int, stream: int | None) -> int:
    """Where the counts of the `stream`-th successor of something begin."""
    return (start + (stream or 0) * STREAM_STRIDE) % (1 << 32)


def _key(holder: nn.Module | Tensor) -> Any:
    """Not the tensor itself: a state dict has new ones each time, and `swap_tensors` refuses weakly held ones."""
    return local(holder).untyped_storage() if isinstance(holder, Tensor) and holder.layout is torch.strided else holder


class Clock:
    """A copy of a Vector forks its clock, or a loop that rounds a new copy each time would always round alike.

    A fork takes its number when it first ticks. So a snapshot that only one rank keeps leaves the ranks in step.
    """

    origin: Clock | None = None
    forks = 0
    streams = 0  # of a parameter: the first stream that no optimizer has rounded it with

    def __init__(self, ticks: int = 0) -> None:
        self.ticks = ticks

    @staticmethod
    def of(holder: nn.Module | Tensor) -> Clock:
        """The clock that lives as long as this module, or as this tensor's storage."""
        return _clocks.get(key := _key(holder)) or _clocks.setdefault(key, Clock())

    def attach(self, tensor: Tensor) -> None:
        _clocks[_key(tensor)] = self

    @staticmethod
    def hand_over(old: Tensor, new: Tensor) -> None:
        """For a parameter that moves to new memory."""
        if _clocks and (clock := _clocks.get(_key(old))) is not None:
            clock.attach(new)

    def fork(self) -> Clock:
        child = Clock()
        child.origin = self.origin or self
        return child

    def _now(self) -> int:
        return self.ticks if self.origin is None else spaced(self.origin.ticks, self.origin.forks + 1)

    def tick(self) -> int:
        if (origin := self.origin) is not None:
            self.ticks, self.origin = self._now(), None
            origin.forks += 1
        self.ticks += 1
        return self.ticks

    def state(self) -> dict[str, int]:
        return {"tick": self._now(), "forks": self.forks}

    def load(self, state: Mapping[str, Any]) -> None:
        self.ticks, self.forks, self.origin = state["tick"], state.get("forks", 0), None
