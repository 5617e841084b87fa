"""Gives back the pages that freed gradients leave in glibc's heap.

An aligned block does not fit the hole of an equal one, so gradients wander through the heap and leave it resident.
Adafactor in bfloat16 took 5.2 bytes a parameter that way.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence

_STATM = "/proc/self/statm"
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if os.access(_STATM, os.R_OK) else None
_MAPPED = 32 << 20  # bytes. A larger block gets pages of its own, unless a hole fits it.
_STEP = 2 << 20  # bytes that are not worth a system call


def _resident() -> int:
    with open(_STATM, "rb", buffering=0) as file:
        return int(file.read(64).split()[1]) * mmap.PAGESIZE


class Trimmer:
    """Trims only where the process would pass the peak that it needs, since each page must then be faulted in again."""

    def __init__(self, sizes: Sequence[int]) -> None:
        """`sizes` are the bytes that each parameter's gradient takes on the host."""
        self.sizes = sizes
        # Gradients that recur settle in about three holes. With room for two, a step took a quarter longer.
        self.room = 4 * max((size for size in sizes if size < _MAPPED), default=0)
        self.largest = max(sizes, default=0)
        self.peak = self.unchecked = 0

    def begin(self, coming: Sequence[int]) -> None:
        """What the rest of the program has made resident is no waste of ours."""
        if _trim and self.largest >= _STEP:
            self.peak = max(self.peak, _resident() - _STEP)
        self.between((), coming)

    def between(self, freed: Sequence[int], coming: Sequence[int]) -> None:
        """Is told whose gradients have been freed, and whose come next. If that is not known, it may be the largest."""
        self.unchecked += sum(map(self.sizes.__getitem__, freed))
        mapped = sum(size for size in [self.sizes[index] for index in coming] or [self.largest] if size >= _MAPPED)
        if _trim and (mapped or self.unchecked >= _STEP):
            self.unchecked = 0
            if _resident() + mapped > self.peak + _STEP:
                _trim(0)
                self.peak = max(self.peak, _resident() + max(mapped, self.room))
