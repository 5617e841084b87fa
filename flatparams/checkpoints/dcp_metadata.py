"""The pickled `.metadata` of a distributed checkpoint, which says where each chunk lies. It is recorded, never run."""

from __future__ import annotations

import functools
import hashlib
import io
import pickletools
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from . import pickling
from .chunks import Box, tile
from .entries import File, Form, dtype_name
from .nesting import Route
from .parsing import check_header, listing
from .unpickling import Call, Recorder, made, named

NAME = ".metadata"
_IDENTITY = b"\x8c\x0cstorage_meta"  # the field that tells one save from the next; it follows those that matter
_FIELDS = ["state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"]


class Place(NamedTuple):
    file: str
    offset: int
    length: int


def _keys(contents: bytes) -> tuple[Any, Any]:
    """One for these contents, and one for all that differ only in the save's path and id, if those can be found."""
    before, _, after = contents.rpartition(_IDENTITY)
    exact = hashlib.sha256(contents).digest()
    if b"StorageMeta" not in after or b"storage_data" not in before or b"storage_data" in after:
        return exact, exact
    return exact, (hashlib.sha256(before).digest(), *(opcode.code for opcode, *_ in pickletools.genops(after)))


def _numbers(size: Call | None) -> tuple[int, ...]:
    numbers = () if size is None else tuple(size.args[0])
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise TypeError("a size or an offset is impossible")
    return numbers


def _place(record: Call, folder: Path) -> Place:
    if transforms := record.state.get("transform_descriptors"):
        raise ValueError(f"{folder}: its chunks are encoded ({listing(transforms)}). Save it without extensions.")
    place = Place(record.state["relative_path"], record.state["offset"], record.state["length"])
    if not all(type(number) is int and number >= 0 for number in place[1:]):
        raise TypeError("the place of a chunk is impossible")
    return place


def _form(name: str, record: Call) -> Form:
    properties = record.state["properties"].state  # a dict in older checkpoints
    kind = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
    if not isinstance(dtype := vars(torch).get(kind.removeprefix("torch.")), torch.dtype):
        raise TypeError(f"{name!r} has the unknown dtype {kind}")
    return Form(dtype, _numbers(record.state["size"]))


class Index:
    """What a `.metadata` says, checked. Its records take kilobytes for each chunk, so few are kept."""

    _known: weakref.WeakValueDictionary[Any, Index] = weakref.WeakValueDictionary()

    def __init__(self, contents: bytes, folder: Path) -> None:
        recorder = Recorder(io.BytesIO(contents))
        self.record, self.names, self.effects = recorder.load(), recorder.names, recorder.effects
        fields = self.record.state
        places = {
            (key.state["fqn"], _numbers(key.state.get("offset"))): _place(record, folder)
            for key, record in fields["storage_data"].items()
        }
        self.sizes: dict[str, int] = {}  # the least that each file can have
        for file, offset, length in places.values():
            self.sizes[file] = max(self.sizes.get(file, 0), offset + length)
        for file in self.sizes:
            if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
                raise ValueError(f"{folder}: its {NAME} points outside its folder, to {file!r}.")
        nested = fields["planner_data"] if isinstance(fields.get("planner_data"), dict) else {}
        self.routes: dict[str, Route] = {
            name: tuple(nested.get(name, [name])) for name in fields["state_dict_metadata"]
        }
        self.tensors: dict[str, tuple[Form, dict[Box, Place]]] = {}
        shared, tiles = functools.cache(Box), functools.cache(tile)
        for name, record in fields["state_dict_metadata"].items():
            if record.name.endswith(".BytesStorageMetadata"):
                continue
            form, states = _form(name, record), (each.state for each in record.state["chunks"])
            boxes = (shared(_numbers(state["offsets"]), _numbers(state["sizes"])) for state in states)
            chunks = {box: places[name, box.corner] for box in boxes if box.numel}
            if form.numel and not tiles(tuple(chunks), form.shape):
                raise TypeError(f"the chunks of {name!r} do not make up its shape {form.shape}")
            if any(box.numel * form.dtype.itemsize > place.length for box, place in chunks.items()):
                raise EOFError(f"a chunk of {name!r} is shorter than its shape")
            self.tensors[name] = form, chunks
        self.objects = {name: places[name, ()] for name in self.routes if name not in self.tensors}
        # An output's records are made like these.
        lists = [fields["state_dict_metadata"][name].state["chunks"] for name in self.tensors]
        self.some_chunk = next((chunks[0] for chunks in lists if chunks), None)
        self.some_key, self.some_place = next(iter(fields["storage_data"].items()))
        for held in (*lists, fields["storage_data"], type(self.record).calls):
            held.clear()

    @classmethod
    def of(cls, file: File) -> Index:
        """The steps of a run mostly have the same one, and parsing it can take longer than reading their weights."""
        check_header(file.size, file.path)
        exact, shared = _keys(contents := file.read_bytes(0, file.size))
        if (index := cls._known.get(exact) or cls._known.get(shared)) is None:
            index = cls(contents, file.path.parent)
            cls._known[shared if list(index.record.state) in (_FIELDS, _FIELDS[:-1]) else exact] = index
        return index


def _like(record: Call, **fields: Any) -> Call:
    """Another object of a recorded class."""
    like = made(type(record), *record.args)
    like.callee, like.state = record.callee, record.state | fields if isinstance(record.state, dict) else record.state
    return like


def _size(numbers: Iterable[int]) -> Call:
    return made(named("torch", "Size"), tuple(numbers))


class Revision:
    """A `.metadata` that starts with no tensors or objects, and has all else of another."""

    def __init__(self, index: Index) -> None:
        self._index, self._old = index, index.record.state["state_dict_metadata"]
        self._described: dict[str, Call] = {}
        self._places: dict[Call, Call] = {}
        self._routes: dict[str, Route] = {}
        self._size = functools.cache(_size)  # a pickle has one record of each, however often it is used

    def _place(self, place: Place, **key: Any) -> None:
        fields = {"relative_path": place.file, "offset": place.offset, "length": place.length}
        self._places[_like(self._index.some_key, **key)] = _like(self._index.some_place, **fields)

    def add_object(self, name: str, place: Place) -> None:
        self._described[name], self._routes[name] = self._old[name], self._index.routes[name]
        self._place(place, fqn=name, offset=None, index=None)

    def add_tensor(self, name: str, route: Route, form: Form, chunks: Mapping[Box, Place]) -> None:
        index, dtype = self._index, named("torch", dtype_name(form.dtype))
        like, records = self._old[name if name in index.tensors else next(iter(index.tensors))], []
        properties = _like(like.state["properties"], dtype=dtype)
        if isinstance(properties.state, tuple):
            properties.state = dtype, *properties.state[1:]
        for at, (box, place) in enumerate(chunks.items()):
            assert index.some_chunk
            records.append(_like(index.some_chunk, offsets=self._size(box.corner), sizes=self._size(box.shape)))
            self._place(place, fqn=name, offset=self._size(box.corner), index=at)
        self._described[name] = _like(like, properties=properties, size=self._size(form.shape), chunks=records)
        self._routes[name] = index.routes.get(name, route)

    def pickled(self) -> bytes:
        """Without the path and the id of the other's save."""
        index = self._index
        record = _like(index.record, state_dict_metadata=self._described, storage_data=self._places, storage_meta=None)
        if isinstance(record.state.get("planner_data"), dict):
            others = {key: value for key, value in record.state["planner_data"].items() if key not in self._old}
            record.state["planner_data"] = others | self._routes
        return pickling.dumps(record, index.names, index.effects)[0]
