"""What torch.save writes: a zip archive of one pickle and the storages, or before torch 1.6 the same in a row."""

from __future__ import annotations

import io
import mmap
import struct
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from . import nesting, pickling
from .checkpoint import Format, Output
from .containers import offset_of, parsing
from .contents import Contents, Extents, storage_for, tensor_call
from .entries import File
from .parsing import MAX_HEADER, NoWeights, check_header, listing
from .replacing import create
from .unpickling import Call, Recorder, Storage

_MAGIC = 0x1950A86A20F9469CFC6C
_ALIGNMENT = 64
# Modules whose names in a pickle are everyday data, and not worth a note.
_DATA = tuple(f"{module}." for module in ("torch", "collections", "numpy", "pathlib", "flatparams"))
_DATA += ("argparse.Namespace", "_codecs.encode")
_DATA += tuple(f"builtins.{name}" for name in ("set", "frozenset", "bytes", "complex", "dict", "list"))


class TorchFile(nesting.Nested):
    format = "torch"

    def __init__(self, recorder: Recorder, records: Any, contents: Contents, keys: Sequence[str]) -> None:
        self.recorder, self.records, self.contents, self.tree = recorder, records, contents, contents.view(records)
        super().__init__(contents.file.path, nesting.find(self.tree, keys, contents.file.path))


def _refuse_big_endian(path: Path) -> None:
    raise ValueError(f"{path}: it is big-endian. Load it with torch and save it again.")


def read_archive(file: File, stream: Any, offset: int = 0) -> tuple[Recorder, Any, Extents]:
    """`stream` has the archive, which starts at `offset` in the file."""
    path = file.path
    with zipfile.ZipFile(stream) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in records:
            raise ValueError(f"{path}: it is a TorchScript program. Save torch.jit.load(path).state_dict() instead.")
        if "data.pkl" not in records:
            raise ValueError(f"{path}: it is a zip archive, but not one that torch.save wrote.")
        if any(info.compress_type != zipfile.ZIP_STORED for info in records.values()):
            raise ValueError(f"{path}: it has been compressed. Load it with torch and save it again.")
        extents = {name: (offset + offset_of(archive, info), info.file_size) for name, info in records.items()}
    # Read in place: torch may leave the checksums out, and zipfile would then refuse the record.
    contents = {}
    for name in {"data.pkl", "byteorder"} & extents.keys():
        check_header(extents[name][1], path)
        contents[name] = file.read_bytes(*extents[name])
    if contents.get("byteorder") == b"big":
        _refuse_big_endian(path)
    storages = {name.removeprefix("data/"): extent for name, extent in extents.items()}
    recorder = Recorder(io.BytesIO(contents["data.pkl"]))
    return recorder, recorder.load(), storages


def _read_row(file: File) -> tuple[Recorder, Any, Extents]:
    with (
        file.path.open("rb") as opened,
        mmap.mmap(opened.fileno(), min(file.size, MAX_HEADER), access=mmap.ACCESS_READ) as head,
    ):
        stream: Any = head
        if Recorder(stream).load() != _MAGIC:
            raise NoWeights(f"{file.path}: it is a pickle, but not one that torch.save wrote.")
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
    return recorder, records, extents


def recognise(path: Path, start: bytes) -> Path | None:
    return path if start.startswith((b"PK\x03\x04", b"\x80")) and len(start) > 8 else None


def read(path: Path, keys: Sequence[str] = ()) -> TorchFile:
    file = File(path)
    with parsing(path, "torch file"):
        with path.open("rb") as stream:
            recorder, records, extents = read_archive(file, stream) if stream.read(2) == b"PK" else _read_row(file)
        if any(storage.nbytes > extents[key][1] for key, storage in recorder.storages.items()):
            raise EOFError("a storage is shorter than its pickle says")
        return TorchFile(recorder, records, Contents(file, extents), keys)


def _add(archive: zipfile.ZipFile, stream: IO[bytes], name: str, size: int, pieces: Iterable[Any]) -> None:
    info = zipfile.ZipInfo(f"archive/{name}")
    large = size >= 1 << 30
    # An extra field pads the record's header, as torch's does, so that torch.load(mmap=True) gets aligned tensors.
    padding = -(stream.tell() + 30 + len(info.filename) + 4 + 20 * large) % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=large) as record:
        record.writelines(pieces)


def _like(template: TorchFile, output: Output, storages: dict[str, Storage]) -> tuple[bytes, dict[Storage, str]]:
    """The template's pickle, with these storages for its weights."""
    leaves = template.sets.leaves
    # A weight that the file also holds elsewhere, as a pickled optimizer does, changes there too.
    names = {leaf.entry: name for name, leaf in reversed(leaves.items()) if name in storages}
    made: dict[int, Call] = {}
    edits: dict[int, dict[Any, Any]] = {}

    def new(name: str, like: Call | None = None) -> Call:
        call = inner = tensor_call(storages[name], output.forms[name], like)
        while isinstance(inner, Call):
            made[id(inner)], inner = inner, inner.args[0]
        return call

    def revise(call: Call) -> Call:
        name = None if id(call) in made else names.get(template.contents.tensor(call))  # type: ignore[arg-type]
        return call if name is None else new(name, call)

    places: dict[tuple[int, Any], str] = {}
    for name, leaf in leaves.items():
        first = places.setdefault((id(leaf.holder), leaf.key), name)
        if storages.get(first) != storages.get(name):
            raise ValueError(
                f"{template.path}: {first!r} and {name!r} are one tensor of one object there, and differ in another "
                "input. Give that input first, or write a .safetensors file."
            )
        if name not in storages:
            edits.setdefault(id(leaf.holder), {})[leaf.key] = pickling.DROPPED
        elif storages[name] != storages[names[leaf.entry]]:
            edits.setdefault(id(leaf.holder), {})[leaf.key] = new(name, leaf.call)
    starts = {f"{nesting.dotted(home)}." if template.choices and home else "": home for home in template.sets.homes}
    for name in storages:
        if name not in leaves:
            start = max((start for start in starts if name.startswith(start)), key=len, default=None)
            holder = None if start is None else getattr(nesting.at(template.tree, starts[start]), "holder", None)
            if start is None or not isinstance(holder, dict):
                raise ValueError(f"{template.path}: it has no place for {name!r}. Pass --missing drop to leave it out.")
            edits.setdefault(id(holder), {})[name.removeprefix(start)] = new(name)
    try:
        return pickling.dumps(template.records, template.recorder.names, template.recorder.effects, edits, revise)
    except (RecursionError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{template.path}: its pickle is damaged, or too deep to write again ({error}).") from None


def unrun(names: Sequence[str], template: Path) -> list[str]:
    """The note for an output that has these of the template's pickled classes and functions."""
    return [
        f"The output has the pickled objects of {template}, which were not run: {listing(names)}. "
        "Load it only if you would load that checkpoint."
    ] * bool(names)


def _notes(template: TorchFile) -> list[str]:
    notes = []
    if template.sets.rest:
        places = listing(map(repr, template.sets.rest))
        notes.append(f"The tensors under {places} are copied from {template.path}, not combined.")
    foreign = [call.name for call in template.recorder.names.values() if not call.name.startswith(_DATA)]
    return notes + unrun(foreign, template.path)


def write(output: Output, path: Path) -> list[str]:
    """Returns what the user should know about the parts of the template that are not weights."""
    template = output.template
    # No key in a file has a slash, so these cannot be taken for the template's.
    storages = {name: storage_for(f"/{output.ties.get(name, name)}", form) for name, form in output.forms.items()}
    if isinstance(template, TorchFile):
        pickled, keys = _like(template, output, storages)
    else:
        calls = {storages[name]: tensor_call(storages[name], form) for name, form in output.forms.items()}
        pickled, keys = pickling.dumps({name: calls[storage] for name, storage in storages.items()})
    size = sum(storage.nbytes for storage in keys)
    computed = {name: keys.pop(storage) for name, storage in storages.items() if storage in keys}
    with create(path, size) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, data in {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}.items():
            _add(archive, stream, name, len(data), [data])
        for name, pieces in output.tensors(computed):
            _add(archive, stream, f"data/{computed[name]}", output.forms[name].nbytes, pieces)
        if not isinstance(template, TorchFile):
            return []
        for storage, key in keys.items():
            copied = template.contents.file.pieces(template.contents.extents[storage.key][0], storage.nbytes)
            _add(archive, stream, f"data/{key}", storage.nbytes, copied)
    return _notes(template)


FORMAT = Format("torch", recognise, read, write, suffixes=(".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar"))
