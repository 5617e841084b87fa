"""Caches that belong to an object, which `functools.lru_cache` cannot hold."""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_MAX_GROWTH = 64


class cached_property(functools.cached_property[V]):
    """Without the lock that it has before Python 3.12, which a forked child could inherit from another thread."""

    def __init__(self, function: Callable[[Any], V]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()


class Recent(dict[K, V]):
    """Keeps the last `size` keys that were set. Reading is a plain dict's, since every call does it.

    A loop over more keys than that would miss every time. So it grows, up to 64-fold, while dropped keys keep coming
    back. A few keys that are pushed out by a stream of new ones are too few for that.
    """

    def __init__(self, size: int) -> None:
        self.size, self.limit = size, size * _MAX_GROWTH
        self._dropped = array("q")  # hashes, which keep nothing alive
        self._returns = 0  # how many of them have come back in a row

    def __setitem__(self, key: K, value: V) -> None:
        self.pop(key, None)
        if len(self) >= self.size:
            self._make_room(key)
        super().__setitem__(key, value)

    def _make_room(self, key: K) -> None:
        dropped = self._dropped
        self._returns = self._returns + 1 if hash(key) in dropped else 0
        if self.size < self.limit and 2 * self._returns > self.size:
            self.size += 1
        # A list, since another thread may be adding too.
        for oldest in list(self)[: max(0, len(self) + 1 - self.size)]:
            self.pop(oldest, None)
            dropped.append(hash(oldest))
        del dropped[: -self.limit]
