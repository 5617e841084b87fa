"""What torch.distributed.checkpoint writes: chunks as torch.save would, in files that a pickled `.metadata` lists.

torch's reader runs that pickle and loads whole chunks, so the records are read here, and written back with new places.
"""

from __future__ import annotations

import functools
import io
import itertools
import operator
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

import torch

from . import nesting, pickling, roles
from .checkpoint import Checkpoint, Format, Output
from .chunks import Box, Chunked, blocks, tile
from .containers import COPIED_BYTES, copy_folder, is_hosted, offset_of, parsing, window
from .contents import Branch, Contents, Leaf
from .entries import File, Form, Stored, dtype_name
from .parsing import check_header, listing
from .replacing import create
from .unpickling import Call, Recorder, named

_METADATA, _DATA = ".metadata", "__0_0.distcp"
_WHAT = "distributed checkpoint"
_CHUNK_BYTES = 16 << 20  # of an output; a rank that loads it reads each chunk that it needs a part of
_HEAD_BYTES = 1 << 16
_LOADERS = ("dataloader", "train_state")  # torchtitan's, which lie beside the weights
_PLAIN = Call.__new__(named("torch", "Tensor"))


class _Layout(NamedTuple):
    """Of what torch.save wrote for a chunk."""

    head: bytes  # all that comes before the values
    strides: tuple[int, ...]


def _parse(file: File, offset: int, length: int, form: Form) -> Stored:
    with parsing(file.path, _WHAT), zipfile.ZipFile(window(file, offset, length)) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        extents = {name: (offset + offset_of(archive, each), each.file_size) for name, each in members.items()}
        if any(start + size > offset + length for start, size in extents.values()):
            raise EOFError("a chunk is cut short")
        if "byteorder" in extents and window(file, *extents["byteorder"]).read() != b"little":
            raise TypeError("a chunk is not little-endian")
        check_header(extents["data.pkl"][1], file.path)
        call = Recorder(io.BytesIO(window(file, *extents["data.pkl"]).read())).load()
        entry = Contents(file, {name.removeprefix("data/"): each for name, each in extents.items()}).tensor(call)
        if not isinstance(entry, Stored) or entry.form != form:
            raise TypeError(f"a chunk is not the plain tensor that {_METADATA} describes")
        return entry


class _Chunk(NamedTuple):
    box: Box
    dtype: torch.dtype
    file: File
    offset: int
    length: int
    layouts: dict[tuple[Form, int], _Layout]  # by a chunk's form and length, for the whole checkpoint

    def entry(self) -> Stored:
        """Layers and ranks repeat a few shapes, and comparing a head is far quicker than parsing it."""
        form, file, offset = Form(self.dtype, self.box.shape), self.file, self.offset
        known = self.layouts.get((form, self.length))
        if known and window(file, offset, len(known.head)).read() == known.head:
            return Stored(form, known.strides, file, offset + len(known.head))
        entry = _parse(file, offset, self.length, form)
        if entry.offset - offset <= _HEAD_BYTES:
            self.layouts[form, self.length] = _Layout(window(file, offset, entry.offset - offset).read(), entry.strides)
        return entry


class Dcp(Checkpoint):
    format = "dcp"
    index: File  # read again for an output, since its records take kilobytes for each chunk
    files: dict[str, File]
    stored: dict[str, str]  # the name that each of the entries has in the checkpoint
    route: nesting.Route  # to the weights
    rest: list[str]


def _records(index: File) -> tuple[Recorder, Call]:
    check_header(index.size, index.path)
    recorder = Recorder(io.BytesIO(window(index).read()))
    return recorder, recorder.load()


def _numbers(size: Call | None) -> tuple[int, ...]:
    numbers = () if size is None else tuple(size.args[0])
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise TypeError("a size or an offset is impossible")
    return numbers


def _files(path: Path, places: Iterable[Call]) -> dict[str, File]:
    files: dict[str, File] = {}
    for place in places:
        name, offset, length = (place.state[key] for key in ("relative_path", "offset", "length"))
        if transforms := place.state.get("transform_descriptors"):
            raise ValueError(f"{path}: its chunks are encoded ({listing(transforms)}). Save it without extensions.")
        if name not in files:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise ValueError(f"{path}: its {_METADATA} points outside its folder, to {name!r}.")
            if not (path / name).is_file():
                raise ValueError(f"{path}: it lacks {name!r}. Gather the files of all ranks in this folder.")
            files[name] = File(path / name)
        if not (type(offset) is type(length) is int and 0 <= offset <= offset + length <= files[name].size):
            raise EOFError(f"{name!r} has {files[name].size} bytes, and a chunk ends at byte {offset + length}")
    return files


def _tensors(path: Path, metadata: dict[str, Any], files: dict[str, File]) -> dict[str, Chunked]:
    places = {
        (key.state["fqn"], _numbers(key.state.get("offset"))): place.state
        for key, place in metadata["storage_data"].items()
    }
    tensors, shared, layouts = {}, functools.cache(Box), dict[tuple[Form, int], _Layout]()
    for name, record in metadata["state_dict_metadata"].items():
        if record.name.endswith(".BytesStorageMetadata"):
            continue
        properties = record.state["properties"].state  # a dict before torch 2.3
        kind = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
        if not isinstance(dtype := vars(torch).get(kind.removeprefix("torch.")), torch.dtype):
            raise TypeError(f"{name!r} has the unknown dtype {kind}")
        form = Form(dtype, _numbers(record.state["size"]))
        found = (
            shared(_numbers(each.state["offsets"]), _numbers(each.state["sizes"])) for each in record.state["chunks"]
        )
        boxes = [box for box in dict.fromkeys(found) if box.numel]
        if form.numel and not tile(boxes, form.shape):
            raise TypeError(f"the chunks of {name!r} do not make up its shape {form.shape}")
        chunks = []
        for box in boxes:
            place = places[name, box.corner]
            if box.numel * dtype.itemsize > place["length"]:
                raise EOFError(f"a chunk of {name!r} is shorter than its shape")
            chunks.append(_Chunk(box, dtype, files[place["relative_path"]], place["offset"], place["length"], layouts))
        tensors[name] = Chunked(form, path, chunks)
    return tensors


def _tree(metadata: dict[str, Any], tensors: dict[str, Chunked]) -> Branch:
    """The state as it was nested before it was saved."""
    tree, routes = Branch(), metadata.get("planner_data")
    for name in metadata["state_dict_metadata"]:
        *route, last = routes.get(name, [name]) if isinstance(routes, dict) else [name]
        if route and route[0] in _LOADERS:
            continue
        branch = functools.reduce(lambda branch, key: branch.setdefault(key, Branch()), route, tree)
        entry: Any = tensors.get(name)
        branch[last] = entry and Leaf(entry, _PLAIN, None, name)
    return tree


def read(path: Path, keys: Sequence[str] = ()) -> Dcp:
    if not (path / _METADATA).is_file():
        if any(path.glob(f"__*{_METADATA}")):
            raise ValueError(f"{path}: each rank has its own metadata. Save it without use_collectives=False.")
        raise ValueError(f"{path}: it has .distcp files, but no {_METADATA}. Was its save cut short, or its copy?")
    index = File(path / _METADATA)
    with parsing(path, _WHAT):
        metadata = _records(index)[1].state
        files = _files(path, metadata["storage_data"].values())
        sets = nesting.find(_tree(metadata, _tensors(path, metadata, files)), keys, path)
    checkpoint = Dcp(path, {name: leaf.entry for name, leaf in sets.leaves.items()})
    checkpoint.index, checkpoint.files, checkpoint.rest, checkpoint.beside = index, files, sets.rest, sets.beside
    checkpoint.stored = {name: leaf.key for name, leaf in sets.leaves.items()}
    checkpoint.route = sets.homes[0] if len(sets.homes) == 1 else ()
    checkpoint.key = nesting.dotted(checkpoint.route) if checkpoint.route else None
    checkpoint.choices = list(map(nesting.dotted, sets.homes)) if len(sets.homes) > 1 else []
    return checkpoint


def _like(record: Call, **fields: Any) -> Call:
    """Another object of a recorded class."""
    made = Call.__new__(type(record), *record.args)
    made.callee, made.state = record.callee, record.state | fields if isinstance(record.state, dict) else record.state
    return made


def _size(numbers: Iterable[int]) -> Call:
    size = Call.__new__(named("torch", "Size"), tuple(numbers))
    size.callee = type(size)
    return size


def _regrouped(pieces: Iterator[memoryview], sizes: Iterable[int]) -> Iterator[Any]:
    """The same bytes, cut into other sizes."""
    left = memoryview(b"")
    for size in sizes:
        joined = bytearray()
        while len(joined) + len(left) < size:
            joined += left
            left = next(pieces)
        taken, left = left[: size - len(joined)], left[size - len(joined) :]
        yield joined.__iadd__(taken) if joined else taken


def _save(
    form: Form, boxes: Sequence[Box], pieces: Iterator[memoryview], stream: IO[bytes]
) -> Iterator[tuple[int, int]]:
    """Gives the offset and the length of each chunk."""
    for box, data in zip(boxes, _regrouped(pieces, (box.numel * form.dtype.itemsize for box in boxes))):
        values = torch.frombuffer(data, dtype=form.dtype) if data else torch.empty(0, dtype=form.dtype, device="cpu")
        offset = stream.tell()
        torch.save(values.view(box.shape), stream)
        yield offset, stream.tell() - offset


def _copy(source: File, offset: int, length: int, stream: IO[bytes]) -> None:
    for start in range(0, length, COPIED_BYTES):
        stream.write(source.read(offset + start, min(COPIED_BYTES, length - start)).numpy().data)


def _described(like: Call, form: Form, boxes: Sequence[Box]) -> Call:
    dtype, properties = named("torch", dtype_name(form.dtype)), like.state["properties"]
    properties = _like(properties, dtype=dtype)
    if isinstance(properties.state, tuple):
        properties.state = dtype, *properties.state[1:]
    chunks = [_like(like.state["chunks"][0], offsets=_size(box.corner), sizes=_size(box.shape)) for box in boxes]
    return _like(like, properties=properties, size=_size(form.shape), chunks=chunks)


def _is_own(path: Path) -> bool:
    return path.suffix == ".distcp" or _METADATA in path.name


def write(output: Output, path: Path) -> list[str]:
    """All goes into one file. The weights are cut at the template's rows, so that its ranks read only their own."""
    template = output.template
    assert isinstance(template, Dcp)
    with parsing(template.path, _WHAT):
        recorder, metadata = _records(template.index)
    described, places, routes = map(metadata.state.get, ("state_dict_metadata", "storage_data", "planner_data"))
    replaced = {stored: described[stored] for stored in template.stored.values()}
    some_tensor = max(replaced.values(), key=lambda record: bool(record.state["chunks"]))
    some_key, some_place = next(iter(places.items()))
    for name, stored in template.stored.items():
        if name not in output.forms:
            del described[stored]
            if isinstance(routes, dict):
                routes.pop(stored, None)
    sources = {template.path / name for name in template.files}
    copy_folder(template.path, path, lambda each: each in sources or _is_own(each) or roles.is_weights(each))
    moved = metadata.state["storage_data"] = {}
    with create(path / _DATA, sum(form.nbytes for form in output.forms.values())) as stream:
        for name, pieces in itertools.groupby(output.pieces(output.forms), operator.itemgetter(0)):
            form, route = output.forms[name], (*template.route, name)
            stored = template.stored.get(name, nesting.dotted(route))
            if isinstance(routes, dict):
                routes.setdefault(stored, route)
            old = replaced.get(stored)
            corners = [_numbers(chunk.state["offsets"]) for chunk in old.state["chunks"]] if old else []
            boxes = list(blocks(form.shape, _CHUNK_BYTES // form.dtype.itemsize, [each[0] for each in corners if each]))
            described[stored] = _described(old if old and corners else some_tensor, form, boxes)
            for at, (offset, length) in enumerate(_save(form, boxes, (data for _, data in pieces), stream)):
                key = _like(some_key, fqn=stored, offset=_size(boxes[at].corner), index=at)
                moved[key] = _like(some_place, relative_path=_DATA, offset=offset, length=length)
        for key, place in places.items():
            if key.state["fqn"] not in replaced:
                moved[key] = _like(place, relative_path=_DATA, offset=stream.tell())
                _copy(
                    template.files[place.state["relative_path"]], place.state["offset"], place.state["length"], stream
                )
    with parsing(template.path, _WHAT):
        pickled, _ = pickling.dumps(metadata, recorder.names, recorder.effects)
    (path / _METADATA).write_bytes(pickled)
    return _notes(template, recorder, len(described) > len(output.forms))


def _notes(template: Dcp, recorder: Recorder, copied: bool) -> list[str]:
    notes = []
    if copied:
        among = f", {listing(map(repr, template.rest))} too" if template.rest else ""
        notes.append(f"All but the weights is copied from {template.path}{among}.")
    if foreign := [call.name for call in recorder.names.values() if not call.name.startswith(("torch.", "pathlib."))]:
        notes.append(
            f"The output's {_METADATA} has the pickled objects of {template.path}, which were not run: "
            f"{listing(foreign)}. Load it only if you would load that checkpoint."
        )
    return notes


def recognise(path: Path, start: bytes) -> Path | None:
    if start:
        return path.parent if path.name == _METADATA or path.suffix == ".distcp" else None
    return path if ((path / _METADATA).is_file() or any(path.glob("*.distcp"))) and not is_hosted(path) else None


def stale(path: Path) -> Iterable[Path]:
    return filter(_is_own, path.iterdir())


FORMAT = Format("dcp", recognise, read, write, (), "folder", True, stale=stale)
