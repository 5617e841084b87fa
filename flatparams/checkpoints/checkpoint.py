"""What every format is read into, a list of where each tensor lies, and what every format is written from."""

from __future__ import annotations

import functools
import json
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memory.layout import MAX_NUMEL, contiguous_strides

MAX_HEADER = 100_000_000  # bytes of JSON or pickle; the safetensors format has the same limit
MAX_DEPTH = 64
LFS_START = b"version https://git-lfs"
LFS_POINTER = "it is a Git LFS pointer, not the file itself. Run 'git lfs pull'."
# Less than this is read and not mapped: a mapping holds a file descriptor, and costs more than a short copy.
_MAPPED_BYTES = 1 << 20
_PRIVATE: dict[str, Any] = {"access": mmap.ACCESS_COPY}
if sys.platform == "linux":
    # Otherwise Linux refuses a private mapping that is larger than its memory. Python names the flag from 3.13.
    _PRIVATE = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def listing(names: Iterable[object], most: int = 5) -> str:
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def check_header(size: int, path: Path) -> None:
    if size > MAX_HEADER:
        raise ValueError(f"{path}: its header takes {size} bytes; the limit is {MAX_HEADER}.")


def check_depth(depth: int, path: Path) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path}: its contents are nested more than {MAX_DEPTH} deep, which is the limit.")


def parse_json(text: bytes, path: Path) -> Any:
    try:
        found = json.loads(text)
    except RecursionError:
        check_depth(MAX_DEPTH + 1, path)
    except ValueError as error:
        cause = LFS_POINTER if text.startswith(LFS_START) else f"its JSON is malformed ({error})."
        raise ValueError(f"{path}: {cause}") from None
    level: list[Any] = [[found]]
    depth = 0
    while level:
        check_depth(depth, path)
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level, depth = [value for value in values if isinstance(value, (dict, list))], depth + 1
    return found


def json_object(text: bytes, path: Path) -> dict[str, Any]:
    found = parse_json(text, path)
    if not isinstance(found, dict):
        raise ValueError(f"{path}: its JSON is malformed: it is not an object.")
    return found


class File:
    """The bytes that tensors lie in. It is open only while it is read, so any number of files can be inputs."""

    def __init__(self, path: Path) -> None:
        self.path, self._location = path, path.absolute()
        self._stamp = self._stamp_of(path.stat())
        self.size = self._stamp[0]

    @staticmethod
    def _stamp_of(status: os.stat_result) -> tuple[int, ...]:
        return status.st_size, status.st_ino, status.st_mtime_ns

    def read(self, offset: int, size: int) -> Tensor:
        """Some of the bytes. They count as resident until the tensor is dropped; writes do not reach the file."""
        with self._location.open("rb", buffering=0) as stream:
            if self._stamp_of(os.fstat(stream.fileno())) != self._stamp:
                raise ValueError(f"{self.path}: it changed while it was being read. Is a run still writing it?")
            if size < _MAPPED_BYTES:
                data = torch.empty(size, dtype=torch.uint8, device="cpu")
                stream.seek(offset)
                stream.readinto(data.numpy().data)
                return data
            lead = offset % mmap.ALLOCATIONGRANULARITY
            window = mmap.mmap(stream.fileno(), lead + size, offset=offset - lead, **_PRIVATE)
            return torch.frombuffer(window, dtype=torch.uint8, offset=lead)

    @functools.cached_property
    def whole(self) -> Tensor:
        return self.read(0, self.size)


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


class Entry(NamedTuple):
    """One tensor in a file. Tied tensors have equal entries."""

    form: Form
    strides: tuple[int, ...]
    file: File
    offset: int  # in bytes

    @classmethod
    def of(cls, file: File, offset: int, dtype: torch.dtype, shape: Any, strides: Any = None) -> Entry:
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
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.form.shape, self.strides))
        return self.offset + (span * self.form.dtype.itemsize if self.form.numel else 0)

    def _typed(self, data: Tensor) -> Tensor:
        size = self.form.dtype.itemsize
        if not len(data):
            return data.new_empty(0, dtype=self.form.dtype)
        return (data.clone() if data.data_ptr() % size else data).view(self.form.dtype)

    def tensor(self) -> Tensor:
        """All of it, with a storage of its own in a mapping of the whole file."""
        data = torch.from_numpy(self.file.whole.numpy()[self.offset : self.end])
        return self._typed(data).as_strided(self.form.shape, self.strides)

    def read(self, start: int, stop: int) -> Tensor:
        """A range of its elements in logical order, as a contiguous 1-D tensor."""
        shape, size = self.form.shape, self.form.dtype.itemsize
        if start == stop or self.strides == contiguous_strides(shape):
            return self._typed(self.file.read(self.offset + start * size, (stop - start) * size))
        row = math.prod(shape[1:])
        first, last = start // row, -(-stop // row)
        offset, step = self.offset + first * self.strides[0] * size, self.strides[0] * size
        start, stop = start - first * row, stop - first * row
        if last - first <= 2:
            # Rows may be far longer than the range, so only the parts of them that it covers are read.
            inner = Entry(Form(self.form.dtype, shape[1:]), self.strides[1:], self.file, offset)
            tail = inner._replace(offset=offset + step).read(0, max(0, stop - row))
            return torch.cat([inner.read(start, min(stop, row)), tail])
        rows = Entry(Form(self.form.dtype, (last - first, *shape[1:])), self.strides, self.file, offset)
        values = self._typed(self.file.read(offset, rows.end - offset)).as_strided(rows.form.shape, self.strides)
        return values.reshape(-1)[start:stop].contiguous()


class Checkpoint(Mapping[str, Tensor]):
    """A state dict whose values stay on disk until they are used. `fp.checkpoints.open` makes one."""

    format: str
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, path: Path, entries: dict[str, Entry], metadata: Mapping[str, str] | None = None) -> None:
        self.path, self.entries, self.metadata = path, entries, dict(metadata or {})
        self.key: str | None = None  # where the weights are, in a file that holds more
        self.config: dict[str, Any] | None = None  # a Hugging Face model's
        # Names that stand for another name's tensor. safetensors' save_model records those that it leaves out.
        self.ties = {name: kept for name, kept in self.metadata.items() if str(kept) in entries and name not in entries}
        self._tensors: dict[Entry, Tensor] = {}
        firsts: dict[Entry, str] = {}
        for name, entry in entries.items():
            if entry.end > entry.file.size:
                raise ValueError(
                    f"{entry.file.path}: it is truncated: {name!r} ends at byte {entry.end} of {entry.file.size}."
                )
            if entry.form.numel and firsts.setdefault(entry, name) != name:
                self.ties[name] = firsts[entry]
        if not entries:
            raise ValueError(f"{path}: it holds no tensors.")

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        if entry not in self._tensors:
            self._tensors[entry] = entry.tensor()
        return self._tensors[entry]

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r}: {self.format}, {len(self)} tensors>"


class Output(NamedTuple):
    """A checkpoint that is computed as it is written."""

    first: Checkpoint  # gives all that is not a weight
    forms: dict[str, Form]
    ties: dict[str, str]  # names with the same values as an earlier name
    # The bytes of the named tensors in turn, in one or more pieces each. A piece is valid until the next is asked for.
    pieces: Callable[[Iterable[str]], Iterator[tuple[str, memoryview]]]
    metadata: dict[str, str]
    settings: dict[str, Any]  # what a Hugging Face config must now say
