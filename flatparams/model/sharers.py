"""What else lies over the memory of parameters that are about to move. It moves along, or else they stay."""

from __future__ import annotations

import bisect
import contextlib
import gc
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.sharing import live_tensors, named_by_python, tensor_uses, tensors_over
from ..compat.tensors import as_plain_tensors, base_of
from ..memory.alias import Alias
from ..memory.layout import DIRECT, Segment
from ..memory.order import Ordered
from ..memory.owned import HANDED_OUT, use_of


def _bounds(start: int, shape: Iterable[int], strides: Iterable[int], size: int) -> tuple[int, int]:
    """The addresses that an array or a tensor spans. `strides` are in bytes."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides)]
    return start + sum(min(step, 0) for step in steps), start + size + sum(max(step, 0) for step in steps)


def _span(tensor: Tensor) -> tuple[int, int]:
    size = tensor.itemsize
    return _bounds(tensor.data_ptr(), tensor.shape, (stride * size for stride in tensor.stride()), size)


def _storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # sparse, lazy and transformed tensors have none
        return None


def _loaded_files() -> list[tuple[int, int]]:
    """The addresses of files that torch or safetensors mapped, where no NumPy array lends a tensor its memory.

    Python's mmap, which lies under every mapped array, keeps its file open. They do not.
    """
    try:
        opened = set()
        for entry in os.scandir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                opened.add(entry.stat().st_ino)
        with open("/proc/self/maps", "rb") as maps:
            rows = [line.split(maxsplit=5) for line in maps]
    except OSError:
        return []
    spans = (row[0].split(b"-") for row in rows if row[1] == b"rw-p" and int(row[4]) not in (0, *opened))
    return [(int(start, 16), int(end, 16)) for start, end in spans]


_searches: ContextVar[dict[Any, Any] | None] = ContextVar("searches", default=None)


@contextlib.contextmanager
def one_search() -> Iterator[None]:
    """For moving many models in a row. A search of all live objects takes tenths of a second, so they share one."""
    token = _searches.set({})
    try:
        yield
    finally:
        _searches.reset(token)


def _found(search: Callable[[], Any]) -> Any:
    known = _searches.get()
    if known is None:
        return search()
    if search not in known:
        known[search] = search()
    return known[search]


class Sharers:
    """Live objects are searched only if a storage has more users than these parameters, or may be an array's."""

    def __init__(self, segments: Sequence[Segment], parameters: Sequence[Tensor], leaving: bool = False) -> None:
        """With `leaving`, the parameters move in any case, so other Parameters go along too."""
        self._leaving = leaving
        self.anchors: dict[int, str] = {}  # by a parameter's id: what holds it in place
        self._followers: dict[int, list[tuple[Tensor, int]]] = {}  # by the same: views, and how many bytes in they lie
        pairs = zip(segments, parameters)
        # A model that was given a Vector's tensors gets copies, or training it would change its own snapshot.
        self._parameters = [p for s, p in pairs if s.access == DIRECT and s.count and use_of(p) != HANDED_OUT]
        storages = Counter(parameter.untyped_storage() for parameter in self._parameters)
        self._shared = {id(storage): storage for storage, count in storages.items() if tensors_over(storage) > count}
        # A storage that is lent to NumPy or borrowed from it cannot be resized. Neither can a loaded file's, or ours.
        fixed = [p for p in self._parameters if p.is_cpu and not p.untyped_storage().resizable()]
        borrowed = [p.data_ptr() for p in fixed if not use_of(p)]
        files = _loaded_files() if borrowed else []
        self._arrays = any(id(p.untyped_storage()) in self._shared for p in fixed) or not all(
            (at := bisect.bisect(files, (address + 1,))) and address < files[at - 1][1] for address in borrowed
        )
        if self._shared or self._arrays:
            with as_plain_tensors():
                self._search()
                if self.anchors:
                    # They may be garbage.
                    self.anchors, self._followers = {}, {}
                    (_searches.get() or {}).clear()
                    gc.collect()
                    self._search()
        self._shared = {}

    def _search(self) -> None:
        spans = sorted((*_span(parameter), index) for index, parameter in enumerate(self._parameters))
        reach = list(itertools.accumulate((end for _, end, _ in spans), max))

        def under(start: int, end: int) -> Iterator[tuple[Tensor, int, int]]:
            for low, high, index in spans[bisect.bisect_right(reach, start) : bisect.bisect_left(spans, (end,))]:
                if high > start:
                    yield self._parameters[index], low, high

        named, arrays = _found(named_by_python) if self._arrays else (set(), [])
        for array in arrays:
            bounds = _bounds(array.ctypes.data, array.shape, array.strides, array.itemsize) if array.size else (0, 0)
            self.anchors.update((id(parameter), "a NumPy array") for parameter, _, _ in under(*bounds))
        own = set(map(id, self._parameters))
        live = _found(live_tensors) if self._shared else []
        others = [t for t in live if id(t) not in own and id(_storage(t)) in self._shared and t.numel()]
        views = Counter(id(base_of(tensor)) for tensor in others)
        for tensor in others:
            start, end = _span(tensor)
            found = list(under(start, end))
            home = next(((p, start - low) for p, low, high in found if low <= start and end <= high), None)
            # A DLPack capsule or a NumPy array keeps the address of the tensor that it holds.
            unnamed = self._arrays and id(tensor) not in named and not views[id(tensor)]
            exported = (unnamed or tensor_uses(tensor) > 1 + views[id(tensor)]) and not tensor.requires_grad
            if home and not exported and (self._leaving or type(tensor) is Tensor or isinstance(tensor, Ordered)):
                self._followers.setdefault(id(home[0]), []).append((tensor, home[1]))
            else:
                kind = "another Parameter" if isinstance(tensor, nn.Parameter) else "a tensor"
                for parameter, _, _ in found:
                    self.anchors.setdefault(id(parameter), kind)

    def follow(self, parameter: Tensor) -> None:
        """Points the views of a parameter that has moved at its new memory."""
        for tensor, distance in self._followers.get(id(parameter), ()):
            with as_plain_tensors():
                offset = (parameter.storage_offset() * parameter.itemsize + distance) // tensor.itemsize
                with torch.inference_mode(tensor.is_inference()):
                    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                    tensor.data = empty.set_(parameter.untyped_storage(), offset, tensor.shape, tensor.stride())
                if isinstance(tensor, Alias):
                    tensor.link.followed()
