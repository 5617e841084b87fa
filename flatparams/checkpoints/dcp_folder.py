"""What torch.distributed.checkpoint writes: chunks as torch.save would, in files that a pickled `.metadata` lists.

torch's reader runs that pickle and loads whole chunks, so it is not used.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from . import dcp_metadata, nesting, roles, torch_file
from .checkpoint import Format, Output
from .chunks import Box, Chunked, blocks
from .containers import copy_folder, is_hosted, parsing, window
from .contents import Branch, Contents, Leaf
from .dcp_metadata import Index, Place, Revision
from .entries import File, Form, Stored
from .parsing import listing
from .replacing import create
from .unpickling import Call, named

_METADATA, _DATA = dcp_metadata.NAME, "__0_0.distcp"
_WHAT = "distributed checkpoint"
_CHUNK_BYTES = 16 << 20  # of an output; a rank that loads it reads each chunk that it needs a part of
_UNCUT_BYTES = 1 << 16  # a chunk's own records take 1.5 kB
_HEAD_BYTES = 1 << 16
_LOADERS = ("dataloader", "train_state")  # torchtitan's, which lie beside the weights
_PLAIN = Call.__new__(named("torch", "Tensor"))


class _Layout(NamedTuple):
    """Of what torch.save wrote for a chunk."""

    head: bytes  # all that comes before the values
    strides: tuple[int, ...]


def _parse(file: File, offset: int, length: int, form: Form) -> Stored:
    with parsing(file.path, _WHAT):
        _, call, extents = torch_file.read_archive(file, window(file, offset, length), offset)
        if any(start + size > offset + length for start, size in extents.values()):
            raise EOFError("a chunk is cut short")
        entry = Contents(file, extents).tensor(call)
        if not isinstance(entry, Stored) or entry.form != form:
            raise TypeError(f"a chunk is not the plain tensor that {_METADATA} describes")
        return entry


class _Chunks:
    """The files of one checkpoint."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.files: dict[str, File] = {}
        self._layouts: dict[tuple[Form, int], _Layout] = {}  # by a chunk's form and length
        for name, size in index.sizes.items():
            if not (folder / name).is_file():
                raise ValueError(f"{folder}: it lacks {name!r}. Gather the files of all ranks in this folder.")
            self.files[name] = File(folder / name)
            if self.files[name].size < size:
                raise EOFError(f"{name!r} has {self.files[name].size} bytes, and a chunk ends at byte {size}")

    def entry(self, place: Place, form: Form) -> Stored:
        """Layers and ranks repeat a few shapes, and comparing a head is far quicker than parsing it."""
        file, (_, offset, length) = self.files[place.file], place
        known = self._layouts.get((form, length))
        if known and file.read_bytes(offset, len(known.head)) == known.head:
            return Stored(form, known.strides, file, offset + len(known.head))
        entry = _parse(file, offset, length, form)
        if entry.offset - offset <= _HEAD_BYTES:
            self._layouts[form, length] = _Layout(file.read_bytes(offset, entry.offset - offset), entry.strides)
        return entry


def _tree(path: Path, index: Index, chunks: _Chunks) -> Branch:
    """The state as it was nested before it was saved."""
    tree = Branch()
    for name, (*route, last) in index.routes.items():
        if route and route[0] in _LOADERS:
            continue
        branch = functools.reduce(lambda branch, key: branch.setdefault(key, Branch()), route, tree)
        found = index.tensors.get(name)
        entry: Any = found and Chunked(path, *found, chunks.entry, chunks.files.values())
        branch[last] = entry and Leaf(entry, _PLAIN, None, name)
    return tree


class Dcp(nesting.Nested):
    format = "dcp"

    def __init__(self, path: Path, keys: Sequence[str]) -> None:
        with parsing(path, _WHAT):
            self.index = Index.of(File(path / _METADATA))
            self.chunks = _Chunks(path, self.index)
            sets = nesting.find(_tree(path, self.index, self.chunks), keys, path)
        super().__init__(path, sets)


def read(path: Path, keys: Sequence[str] = ()) -> Dcp:
    if not (path / _METADATA).is_file():
        if any(path.glob(f"__*{_METADATA}")):
            raise ValueError(f"{path}: each rank has its own metadata. Save it without use_collectives=False.")
        raise ValueError(f"{path}: it has .distcp files, but no {_METADATA}. Was its save cut short, or its copy?")
    return Dcp(path, keys)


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


def _save(form: Form, cuts: Sequence[int], pieces: Iterator[memoryview], stream: IO[bytes]) -> dict[Box, Place]:
    boxes = list(blocks(form.shape, _CHUNK_BYTES // form.dtype.itemsize, cuts if form.nbytes > _UNCUT_BYTES else ()))
    chunks = {}
    for box, data in zip(boxes, _regrouped(pieces, (box.numel * form.dtype.itemsize for box in boxes))):
        values = torch.frombuffer(data, dtype=form.dtype) if data else torch.empty(0, dtype=form.dtype, device="cpu")
        offset = stream.tell()
        torch.save(values.view(box.shape), stream)
        chunks[box] = Place(_DATA, offset, stream.tell() - offset)
    return chunks


def _copy(chunks: _Chunks, place: Place, stream: IO[bytes]) -> Place:
    offset = stream.tell()
    stream.writelines(chunks.files[place.file].pieces(place.offset, place.length))
    return Place(_DATA, offset, place.length)


def _is_own(path: Path) -> bool:
    return path.suffix == ".distcp" or _METADATA in path.name


def write(output: Output, path: Path) -> list[str]:
    """All goes into one file. The weights are cut at the template's rows, so that its ranks read only their own."""
    template = output.template
    assert isinstance(template, Dcp)
    leaves, index, revision = template.sets.leaves, template.index, Revision(template.index)
    weights, sources = {leaf.key for leaf in leaves.values()}, {file.path for file in template.chunks.files.values()}
    copy_folder(template.path, path, lambda each: each in sources or _is_own(each) or roles.is_weights(each))
    with create(path / _DATA, sum(form.nbytes for form in output.forms.values())) as stream:
        for name, pieces in output.tensors(output.forms):
            form, route = output.forms[name], (*template.route, name)
            stored = leaves[name].key if name in leaves else nesting.dotted(route)
            cuts = [box.corner[0] for box in index.tensors[stored][1] if box.corner] if name in leaves else []
            revision.add_tensor(stored, route, form, _save(form, cuts, pieces, stream))
        for name, (form, chunks) in index.tensors.items():
            if name not in weights:
                copies = {box: _copy(template.chunks, place, stream) for box, place in chunks.items()}
                revision.add_tensor(name, index.routes[name], form, copies)
        for name, place in index.objects.items():
            revision.add_object(name, _copy(template.chunks, place, stream))
    with parsing(template.path, _WHAT):
        pickled = revision.pickled()
    (path / _METADATA).write_bytes(pickled)
    return _notes(template)


def _notes(template: Dcp) -> list[str]:
    notes = []
    if len(template.index.routes) > len(template.sets.leaves):
        among = f", {listing(map(repr, template.sets.rest))} too" if template.sets.rest else ""
        notes.append(f"All but the weights is copied from {template.path}{among}.")
    names = (call.name for call in template.index.names.values())
    foreign = [name for name in names if not name.startswith(("torch.", "pathlib."))]
    return notes + torch_file.unrun(foreign, template.path)


def recognise(path: Path, start: bytes) -> Path | None:
    if start:
        return path.parent if path.name == _METADATA or path.suffix == ".distcp" else None
    return path if ((path / _METADATA).is_file() or any(path.glob("*.distcp"))) and not is_hosted(path) else None


def stale(path: Path) -> Iterable[Path]:
    return filter(_is_own, path.iterdir())


FORMAT = Format("dcp", recognise, read, write, (), "folder", True, stale=stale)
