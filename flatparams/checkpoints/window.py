"""A range of a file as a file of its own, for libraries that read an archive or an HDF5 file inside another."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any


class Window(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], Any], offset: int, size: int) -> None:
        """`read(offset, size)` gives bytes of the whole file."""
        self._read, self._offset, self._size, self._at = read, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = (0, self._at, self._size)[whence] + offset
        if at < 0:
            raise OSError("a position lies before the start")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._at)
        size = left if size is None or size < 0 else min(size, left)
        data = bytes(self._read(self._offset + self._at, size)) if size else b""
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
