"""What torch.save writes: a zip archive of one pickle and the storages, or before torch 1.6 the same in a row."""

from __future__ import annotations

import collections
import io
import itertools
import mmap
import operator
import pickle
import struct
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from ..compat.tensors import rebuilder
from ..memory.layout import contiguous_strides
from . import nesting
from .checkpoint import Checkpoint, Format, Output
from .entries import Entry, File, Form
from .parsing import MAX_HEADER, check_header, listing
from .replacing import create
from .unpickling import STORAGES, Foreign, Rebuilder, Recorder, Storage

_MAGIC = 0x1950A86A20F9469CFC6C
_ALIGNMENT = 64
_COPIED_ELEMENTS = 1 << 22
_STORAGE_TYPES = {dtype: getattr(torch, name) for name, dtype in STORAGES.items()}

Extents = dict[str, tuple[int, int]]


class TorchFile(Checkpoint):
    format = "torch"

    def __init__(self, path: Path, tree: Any, key: str | None) -> None:
        self.tree, self.home = tree, nesting.locate(tree, key, path)
        found = nesting.weights(tree, self.home, path)
        super().__init__(path, {name: entry for name, (_, entry) in found.items()})
        self.routes = {name: route for name, (route, _) in found.items()}
        self.key = nesting.dotted(self.home) if self.home else None


def _refuse_big_endian(path: Path) -> None:
    raise ValueError(f"{path}: it is big-endian. Load it with torch and save it again.")


def _read_archive(stream: IO[bytes], path: Path) -> tuple[Any, Extents]:
    with zipfile.ZipFile(stream) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in records:
            raise ValueError(f"{path}: it is a TorchScript program. Save its state_dict().")
        if "data.pkl" not in records:
            raise ValueError(f"{path}: it is a zip archive, but not one that torch.save wrote.")
        if any(info.compress_type != zipfile.ZIP_STORED for info in records.values()):
            raise ValueError(f"{path}: it has been compressed. Load it with torch and save it again.")
        extents = {}
        for name, info in records.items():
            stream.seek(info.header_offset + 26)
            extents[name] = info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4))), info.file_size
    # Read in place: torch may leave the checksums out, and zipfile would then refuse the record.
    contents = {}
    for name in {"data.pkl", "byteorder"} & extents.keys():
        check_header(extents[name][1], path)
        stream.seek(extents[name][0])
        contents[name] = stream.read(extents[name][1])
    if contents.get("byteorder") == b"big":
        _refuse_big_endian(path)
    storages = {name.removeprefix("data/"): extent for name, extent in extents.items()}
    return Recorder(io.BytesIO(contents["data.pkl"])).load(), storages


def _read_row(file: File) -> tuple[Any, Extents]:
    with (
        file.path.open("rb") as opened,
        mmap.mmap(opened.fileno(), min(file.size, MAX_HEADER), access=mmap.ACCESS_READ) as head,
    ):
        stream: Any = head
        if Recorder(stream).load() != _MAGIC:
            raise ValueError(f"{file.path}: it is a pickle, but not one that torch.save wrote.")
        _, system = Recorder(stream).load(), Recorder(stream).load()
        if not system["little_endian"]:
            _refuse_big_endian(file.path)
        recorder = Recorder(stream)
        records, keys, extents = recorder.load(), Recorder(stream).load(), {}
        end = stream.tell()
    for key in keys:
        # Each storage follows eight bytes that give its length.
        extents[key] = end + 8, recorder.storages[key].nbytes
        end = sum(extents[key])
    if end > file.size:
        raise EOFError(f"its tensors end at byte {end} of {file.size}")
    return records, extents


def recognise(path: Path, start: bytes) -> Path | None:
    return path if start.startswith((b"PK\x03\x04", b"\x80")) and len(start) > 8 else None


def read(path: Path, keys: Sequence[str] = ()) -> TorchFile:
    file = File(path)
    try:
        with path.open("rb") as stream:
            records, extents = _read_archive(stream, path) if stream.read(2) == b"PK" else _read_row(file)
        tree = Rebuilder(path, file, extents).value(records)
    except Exception as error:  # pickle documents no bound on what damaged input raises
        if str(error).startswith(f"{path}: "):
            raise
        cause = "its zip directory is missing" if "not a zip file" in str(error) else str(error) or type(error).__name__
        raise ValueError(f"{path}: it is a truncated or damaged torch file ({cause}).") from None
    return TorchFile(path, tree, keys[0] if keys else None)


class _Computed:
    """Marks the place of one of the output's tensors."""

    def __init__(self, name: str, form: Form) -> None:
        self.name, self.form = name, form


class _Pickler(pickle._Pickler):
    """Writes each tensor as torch.save would, with a contiguous storage of its own, and None for a Foreign."""

    def __init__(self, stream: IO[bytes], computed: dict[Entry, _Computed]) -> None:
        super().__init__(stream, protocol=2)  # the one that a default torch.load reads
        self.computed = computed  # a weight that the file also holds elsewhere changes there too
        self.keys: dict[Entry | _Computed, str] = {}

    def save(self, value: Any, *args: Any, **kwargs: Any) -> None:
        value = self.computed.get(value, value) if isinstance(value, Entry) else value
        super().save(None if isinstance(value, Foreign) else value, *args, **kwargs)  # type: ignore[misc]

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Storage:
            return None
        if value.dtype not in _STORAGE_TYPES:
            return "storage", torch.UntypedStorage, value.key, "cpu", value.nbytes
        return "storage", _STORAGE_TYPES[value.dtype], value.key, "cpu", value.nbytes // value.dtype.itemsize

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, (Entry, _Computed)):
            return NotImplemented
        form = value.form
        storage = Storage(self.keys.setdefault(value, str(len(self.keys))), form.dtype, form.nbytes)
        arguments: Any = storage, 0, form.shape, contiguous_strides(form.shape), False, collections.OrderedDict()
        if form.dtype in _STORAGE_TYPES:
            return rebuilder(2), arguments
        return rebuilder(3), (*arguments, form.dtype)


def _add(archive: zipfile.ZipFile, stream: IO[bytes], name: str, size: int, pieces: Iterable[Any]) -> None:
    info = zipfile.ZipInfo(f"archive/{name}")
    large = size >= 1 << 30
    # An extra field pads the record's header, as torch's does, so that torch.load(mmap=True) gets aligned tensors.
    padding = -(stream.tell() + 30 + len(info.filename) + 4 + 20 * large) % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=large) as record:
        for piece in pieces:
            record.write(piece)


def _copied(entry: Entry) -> Iterable[Any]:
    for start in range(0, entry.form.numel, _COPIED_ELEMENTS):
        yield entry.read(start, min(start + _COPIED_ELEMENTS, entry.form.numel)).view(torch.uint8).numpy().data


def write(output: Output, path: Path) -> list[str]:
    """Returns what the user should know about the parts of the first input that are not weights."""
    marks = {name: _Computed(name, form) for name, form in output.forms.items()}
    marks |= {name: marks[first] for name, first in output.ties.items()}
    tree: Any = marks
    notes, first = [], output.template
    computed = {entry: marks[name] for name, entry in reversed(first.entries.items())}
    if isinstance(first, TorchFile):
        routes = {name: first.routes.get(name, (*first.home, name)) for name in marks}
        tree = nesting.replaced(first.tree, {routes[name]: mark for name, mark in marks.items()})
        if others := nesting.candidates(tree, ignored=computed):
            loose = [(key,) for key, node in tree.items() if isinstance(node, Entry)] if () in others else []
            names = listing(repr(nesting.dotted(route)) for route in (*others, *loose) if route)
            notes.append(f"The tensors under {names} are copied from {first.path}, not combined.")
        if dropped := [(route, node) for route, node in nesting.walk(tree) if isinstance(node, Foreign)]:
            names = listing(f"{nesting.dotted(route)!r} ({node.kind})" for route, node in dropped)
            notes.append(f"None is written for objects that only their own code could rebuild: {names}.")
    pickled = io.BytesIO()
    pickler = _Pickler(pickled, computed)
    pickler.dump(tree)
    keys = {mark.name: key for mark, key in pickler.keys.items() if isinstance(mark, _Computed)}
    size = sum(mark.form.nbytes for mark in pickler.keys)
    with create(path, size) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, data in {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            _add(archive, stream, name, len(data), [data])
        for name, pieces in itertools.groupby(output.pieces(keys), operator.itemgetter(0)):
            _add(archive, stream, f"data/{keys[name]}", output.forms[name].nbytes, (data for _, data in pieces))
        for entry, key in pickler.keys.items():
            if isinstance(entry, Entry):
                _add(archive, stream, f"data/{key}", entry.form.nbytes, _copied(entry))
    return notes


FORMAT = Format("torch", recognise, read, write, suffixes=(".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar"))
