"""All that needs h5py, as jobs for a worker: HDF5 can crash or spin on a damaged file. Values never pass through it."""

# mypy: disable-error-code="import-untyped, import-not-found"

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from .window import Window

_PATIENCE = 3  # seconds of CPU time for one group or dataset, which takes well under a millisecond
Place = tuple[str, int, int]  # the file, the offset and the size of an HDF5 file, which may lie in an archive


def _allow(seconds: float) -> None:
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)


@contextmanager
def _opened(path: str, offset: int, size: int) -> Iterator[Any]:
    def read(at: int, count: int) -> bytes:
        stream.seek(at)
        return stream.read(count)

    _allow(_PATIENCE)
    try:
        with open(path, "rb") as stream, h5py.File(Window(read, offset, size), "r") as file:
            yield file
    finally:
        _allow(0)


def _walk(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    _allow(_PATIENCE)
    yield name, node
    for key in node if isinstance(node, h5py.Group) else ():
        if not isinstance(node.get(key, getlink=True), h5py.HardLink):
            raise ValueError(f"{key!r} is a link, which Keras does not write")
        yield from _walk(node[key], f"{name}/{key}" if name else key)


def _dtype(dataset: Any) -> str:
    """Keras stores bfloat16 as two opaque bytes."""
    return "bfloat16" if dataset.dtype.str == "|V2" else dataset.dtype.str


def describe(place: Place) -> dict[str, Any]:
    """Each dataset's dtype, shape and offset, and each group's attributes that are text."""
    datasets, groups = {}, {}
    with _opened(*place) as file:
        for name, node in _walk(file):
            attributes = dict(node.attrs)
            if isinstance(node, h5py.Group):
                groups[name] = {key: value for key, value in attributes.items() if isinstance(value, str)}
            elif node.dtype.kind not in "OS":
                whole = not node.external and node.id.get_storage_size() == node.nbytes
                datasets[name] = _dtype(node), node.shape, node.id.get_offset() if whole else None
    return {"datasets": datasets, "groups": groups}


def _copy_attributes(source: Any, target: Any) -> None:
    for key, value in source.attrs.items():
        target.attrs.create(key, value, dtype=source.attrs.get_id(key).dtype)


def pack(place: Place, path: str, forms: dict[str, tuple[str, list[int]]]) -> dict[str, int | None]:
    """Copies a file, with room for a (dtype, shape) in place of each of some datasets. Returns their offsets."""
    offsets = {}
    with _opened(*place) as source, h5py.File(path, "w-") as target:
        for name, node in _walk(source):
            if isinstance(node, h5py.Group):
                _copy_attributes(node, target.require_group(name or "/"))
            elif name not in forms:
                _allow(0)
                source.copy(node, target, name)
            else:
                dtype, shape = forms[name]
                early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                early.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
                made = target.create_dataset(name, shape, np.dtype("V2" if dtype == "bfloat16" else dtype), dcpl=early)
                _copy_attributes(node, made)
                made.attrs.pop("dtype", None)
                if dtype == "bfloat16":
                    made.attrs["dtype"] = dtype
                offsets[name] = made.id.get_offset()
    return offsets


JOBS = {"describe": describe, "pack": pack}
