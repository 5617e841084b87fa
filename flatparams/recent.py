"""The one bounded cache, for what `functools.lru_cache` cannot hold: entries that belong to an object."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(dict[K, V]):
    """Keeps the last `size` keys that were set. Reading is a plain dict's, since every call does it."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __setitem__(self, key: K, value: V) -> None:
        self.pop(key, None)
        # A list, since another thread may be adding too.
        for oldest in list(self)[: 1 - self.size or None] if len(self) >= self.size else ():
            self.pop(oldest, None)
        super().__setitem__(key, value)
