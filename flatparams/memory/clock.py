"""Counts the calls that round stochastically, so that each has new random bits and every rank has the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ..kernels.noise import STREAM_STRIDE

_clocks: Any = WeakIdKeyDictionary()


def spaced(start: int, stream: int | None) -> int:
    """Where the counts of the `stream`-th successor of something begin."""
    return (start + (stream or 0) * STREAM_STRIDE) % (1 << 32)


class Clock:
    """A copy of a Vector forks its clock, or a loop that rounds a new copy each time would always round alike.

    A fork takes its number when it first ticks. So a snapshot that only one rank keeps leaves the ranks in step.
    """

    origin: Clock | None = None
    forks = 0

    def __init__(self, ticks: int = 0) -> None:
        self.ticks = ticks

    @staticmethod
    def of(*holders: Any) -> Clock:
        """The clock that lives as long as any of these modules, tensors or storages."""
        clock = next(filter(None, map(_clocks.get, holders)), None) or Clock()
        clock.attach(*holders)
        return clock

    def attach(self, *holders: Any) -> None:
        _clocks.update(dict.fromkeys(holders, self))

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
