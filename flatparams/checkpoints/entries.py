"""Tensors whose values are read a range at a time: those that lie in a file, and those made from others."""

from __future__ import annotations

import math
import mmap
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from .. import _runtime
from ..memory.layout import MAX_NUMEL, contiguous_strides, strided_span
from ..memory.pool import LARGE
from .parsing import MAX_DEPTH

# Less than this is copied even so, which costs less than a mapping.
_MAPPED_BYTES = 1 << 20
COPIED_BYTES = 16 << 20
_COPIED_ELEMENTS = 1 << 22
_DERIVED_ELEMENTS = 1 << 19
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
_PRIVATE: dict[str, Any] = {"access": mmap.ACCESS_COPY}
if sys.platform == "linux":
    import fcntl

    # Otherwise Linux refuses a private mapping that is larger than its memory. Python names the flag from 3.13.
    _PRIVATE = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def overflow(name: str, dtype: torch.dtype) -> ValueError:
    remedy = "Choose a wider one with --dtype."
    return ValueError(f"The result for {name!r} is beyond the range of {dtype_name(dtype)}. {remedy}")


def temporary(count: int, dtype: torch.dtype) -> Tensor:
    """A large one goes back to the system when it is freed. The C allocator kept 190 MB of those of one merge."""
    if count * dtype.itemsize < LARGE:
        return torch.empty(count, dtype=dtype, device="cpu")
    values = torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype)
    _runtime.use_huge_pages(values.data_ptr(), values.nbytes)
    return values


class File:
    """The bytes that tensors lie in. It is open only while it is read, so any number of files can be inputs."""

    lease: BinaryIO | None = None  # while it is `held`

    def __init__(self, path: Path) -> None:
        self.path, self._location = path, path.absolute()
        self._stamp = self._stamp_of(path.stat())
        self.size = self._stamp[0]

    @staticmethod
    def _stamp_of(status: os.stat_result) -> tuple[int, ...]:
        return status.st_size, status.st_ino, status.st_mtime_ns

    @property
    def on_disk(self) -> bool:
        """A subclass makes its bytes in `read`, as by unpacking them."""
        return type(self) is File

    def _opened(self) -> AbstractContextManager[BinaryIO]:
        return nullcontext(self.lease) if self.lease else self._checked()

    @contextmanager
    def _checked(self) -> Iterator[BinaryIO]:
        try:
            with self._location.open("rb") as stream:
                yield stream
                if self._stamp_of(os.fstat(stream.fileno())) == self._stamp:
                    return
        except FileNotFoundError:
            pass
        raise ValueError(f"{self.path}: it changed after it was opened. Is a run still writing it?")

    def fill(self, offset: int, out: Tensor) -> None:
        """Copies bytes into a contiguous tensor. A mapping would end the process if a run saved over the file."""
        with self._opened() as stream:
            stream.seek(offset)
            stream.readinto(out.view(torch.uint8).numpy().data if len(out) else bytearray())  # type: ignore[attr-defined]

    def read(self, offset: int, size: int) -> Tensor:
        self.fill(offset, data := temporary(size, torch.uint8))
        return data

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Of a file that is on disk."""
        with self._opened() as stream:
            stream.seek(offset)
            return stream.read(size)

    def pieces(self, offset: int, size: int) -> Iterator[bytes]:
        return (self.read_bytes(offset + at, min(COPIED_BYTES, size - at)) for at in range(0, size, COPIED_BYTES))

    def require_unchanged(self) -> None:
        self.read_bytes(0, 0)

    def map(self, offset: int, size: int) -> Tensor:
        """For a range that is too large to copy, or while the file is `held`. Writes do not reach the file."""
        if size < _MAPPED_BYTES or not self.on_disk:
            return self.read(offset, size)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        # A mapping of the leased descriptor would keep the lease.
        with self._checked() as stream:
            if os.fstat(stream.fileno()).st_size == self.size:
                window = mmap.mmap(stream.fileno(), lead + size, offset=offset - lead, **_PRIVATE)
        return torch.frombuffer(window, dtype=torch.uint8, offset=lead)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes any process that opens the file to write wait for the block's end, if it can.

        Linux grants such a lease to a file's owner. Mapping is then safe, and an average is 1.6x faster.
        """
        with ExitStack() as stack:
            if sys.platform == "linux" and self.on_disk:
                with suppress(OSError):
                    stream = stack.enter_context(self._location.open("rb"))
                    # The holder is told of a writer by a signal. The default one would end this process.
                    fcntl.fcntl(stream, fcntl.F_SETSIG, signal.SIGURG)
                    fcntl.fcntl(stream, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                    # Otherwise each read opens it, and raises.
                    if self._stamp_of(os.fstat(stream.fileno())) == self._stamp:
                        stack.callback(setattr, self, "lease", None)
                        self.lease = stream
            yield
            if self.lease:
                # The system ends a lease after 45 s, as when this process has been suspended.
                self.lease = None
                self.require_unchanged()


class Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def averaged(self) -> bool:
        """Whether arithmetic computes on it. Integers and booleans are copied."""
        return self.dtype.is_floating_point or self.dtype.is_complex


class Entry(ABC):
    """One tensor of a checkpoint. Tied tensors have equal entries."""

    form: Form

    @property
    @abstractmethod
    def path(self) -> Path:
        """What an error about its values names."""

    @property
    def files(self) -> Iterable[File]:
        """Those that are worth holding while it is read."""
        return ()

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """A range of its elements in logical order, as a contiguous 1-D tensor."""

    def fill(self, start: int, out: Tensor) -> Tensor:
        """The same for as many elements as `out` has. It may use `out`, whose memory is warm, for the result."""
        return self.read(start, start + len(out))

    def tensor(self) -> Tensor:
        """All of it, in memory of its own."""
        values = torch.empty(self.form.numel, dtype=self.form.dtype, device="cpu")
        for start in range(0, len(values), _COPIED_ELEMENTS):
            part = values[start : start + _COPIED_ELEMENTS]
            part.copy_(self.fill(start, part))
        return values.view(self.form.shape)


class Derived(Entry):
    """A tensor that is computed when it is read: `rows(first, last)` gives that slice of its first axis."""

    def __init__(self, form: Form, path: Path, rows: Callable[[int, int], Tensor]) -> None:
        self.form, self._path, self._rows = form, path, rows

    @property
    def path(self) -> Path:
        return self._path

    def read(self, start: int, stop: int) -> Tensor:
        if start == stop:
            return torch.empty(0, dtype=self.form.dtype, device="cpu")
        width = math.prod(self.form.shape[1:])
        first = start // width
        values = self._rows(first, -(-stop // width)).reshape(-1)
        return values[start - first * width : stop - first * width].to(self.form.dtype).contiguous()

    def fill(self, start: int, out: Tensor) -> Tensor:
        """A few rows at a time, since the allocator keeps much of the memory that large temporaries have had."""
        step = max(_DERIVED_ELEMENTS, 8 * math.prod(self.form.shape[1:]))
        for at in range(0, len(out), step):
            out[at : at + step] = self.read(start + at, start + min(at + step, len(out)))
        return out


@dataclass(frozen=True)
class Stored(Entry):
    """A tensor that lies in a file."""

    form: Form
    strides: tuple[int, ...]
    file: File
    offset: int  # in bytes

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def files(self) -> Iterable[File]:
        return (self.file,)

    @classmethod
    def of(cls, file: File, offset: int, dtype: torch.dtype, shape: Any, strides: Any = None) -> Stored:
        """Raises TypeError unless the numbers, which come from a file, can describe a tensor."""
        numbers = (offset, *shape, *(strides or ()))
        if len(shape) > MAX_DEPTH or not all(type(n) is int and 0 <= n < 1 << 62 for n in numbers):
            raise TypeError("a tensor has an impossible shape or position")
        form = Form(dtype, tuple(shape))
        if math.prod(filter(None, shape)) > MAX_NUMEL:
            raise TypeError(f"a tensor has shape {form.shape}, and the limit is 2**34 elements")
        if strides is not None and len(strides) != len(shape):
            raise TypeError("a tensor's strides do not fit its shape")
        return cls(form, contiguous_strides(form.shape) if strides is None else tuple(strides), file, offset)

    @property
    def end(self) -> int:
        return self.offset + strided_span(self.form.shape, self.strides) * self.form.dtype.itemsize

    def _typed(self, data: Tensor) -> Tensor:
        size = self.form.dtype.itemsize
        if not len(data):
            return data.new_empty(0, dtype=self.form.dtype)
        return (data.clone() if data.data_ptr() % size else data).view(self.form.dtype)

    def fill(self, start: int, out: Tensor) -> Tensor:
        if self.strides != contiguous_strides(self.form.shape) or not self.file.on_disk:
            return super().fill(start, out)
        self.file.fill(self.offset + start * self.form.dtype.itemsize, out)
        return out

    def mapped(self, start: int, stop: int) -> Tensor | None:
        """What `read` gives, without a copy, if the range lies in order in a file that is held."""
        size = self.form.dtype.itemsize
        if self.strides != contiguous_strides(self.form.shape) or not self.file.lease:
            return None
        return self._typed(self.file.map(self.offset + start * size, (stop - start) * size))

    def tensor(self) -> Tensor:
        """One that memory could not hold is mapped."""
        if 2 * self.form.nbytes < _MEMORY:
            return super().tensor()
        return self._typed(self.file.map(self.offset, self.end - self.offset)).as_strided(self.form.shape, self.strides)

    def read(self, start: int, stop: int) -> Tensor:
        shape, size = self.form.shape, self.form.dtype.itemsize
        if start == stop or self.strides == contiguous_strides(shape):
            return self._typed(self.file.read(self.offset + start * size, (stop - start) * size))
        row = math.prod(shape[1:])
        first, last = start // row, -(-stop // row)
        offset, step = self.offset + first * self.strides[0] * size, self.strides[0] * size
        start, stop = start - first * row, stop - first * row
        if last - first <= 2:
            # Rows may be far longer than the range, so only the parts of them that it covers are read.
            inner = Stored(Form(self.form.dtype, shape[1:]), self.strides[1:], self.file, offset)
            tail = replace(inner, offset=offset + step).read(0, max(0, stop - row))
            return torch.cat([inner.read(start, min(stop, row)), tail])
        rows = Stored(Form(self.form.dtype, (last - first, *shape[1:])), self.strides, self.file, offset)
        values = self._typed(self.file.map(offset, rows.end - offset)).as_strided(rows.form.shape, self.strides)
        return values.reshape(-1)[start:stop].contiguous()
