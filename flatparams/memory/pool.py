"""Where buffers come from. Large ones are recycled, since new pages cost more than the kernel that fills them."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque

import torch
from torch import Tensor

from .. import _runtime
from ..recent import cached_property
from .alias import normal_mode

# In bytes. Below this, malloc recycles well enough, and a buffer would have few huge pages.
LARGE = 4 << 20
_MAX_IDLE = 3
_CPU = torch.device("cpu")


def new_buffer(size: int, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> Tensor:
    if torch.is_inference_mode_enabled():
        with normal_mode():
            return new_buffer(size, dtype, device, pinned)
    buffer = torch.empty(size, dtype=dtype, device=device, pin_memory=pinned)
    if size * dtype.itemsize >= LARGE and device == _CPU and not pinned:
        _runtime.use_huge_pages(buffer.data_ptr(), buffer.nbytes)
    return buffer


class Pool:
    """Keeps the last few CPU buffers that it lent and that nothing refers to any more.

    The system may take their pages back whenever it is short of memory. A GPU's allocator recycles by itself.
    """

    def __init__(self) -> None:
        self.idle: deque[Tensor] = deque(maxlen=_MAX_IDLE)

    def lend(self, size: int, dtype: torch.dtype) -> Tensor:
        block = self._take(size * dtype.itemsize)
        # The tensor's storage keeps this array alive, as does every slice of that storage.
        loan = block.numpy()
        weakref.finalize(loan, _give_back, weakref.ref(self), block).atexit = False
        with normal_mode():
            return torch.frombuffer(loan, dtype=dtype)

    def _take(self, nbytes: int) -> Tensor:
        # Another thread may empty the queue meanwhile.
        with contextlib.suppress(IndexError):
            for _ in range(len(self.idle)):
                block = self.idle.pop()
                if len(block) == nbytes:
                    return block
                self.idle.appendleft(block)
        return new_buffer(nbytes, torch.uint8, _CPU)


class Lender:
    @cached_property
    def pool(self) -> Pool:
        """Shared by the Vectors that are computed from this, and freed with the last of them."""
        return Pool()


def _give_back(lender: weakref.ref[Pool], block: Tensor) -> None:
    if (pool := lender()) is not None:
        _runtime.offer_pages(block.data_ptr(), block.nbytes)
        pool.idle.append(block)
