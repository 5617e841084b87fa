"""Keras's files: HDF5 weights by themselves, or beside a config in a .keras archive or in the same unpacked."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .checkpoint import Checkpoint, Format, Output
from .containers import add_member, copy_folder, copy_member, first_member, is_hosted, offset_of, parsing, window
from .entries import COPIED_BYTES, File, Form, Stored, dtype_name
from .npz_file import DTYPES
from .parsing import MAX_HEADER
from .replacing import create
from .running import is_running
from .workers import Library, Worker

_H5PY = Library("h5py", "h5py", "hdf5_worker")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = {".keras": ".keras", ".weights.h5": ".weights.h5", ".h5": ".h5", ".hdf5": ".h5"}  # Keras loads by them
_WEIGHTS = re.compile(r"model(\.weights)?(_\d+)?(\.weights)?\.h5")
_OPTIMIZER = re.compile(r"([^/]*_)?optimizer(_weights|_\d+|s)?/")
_AVERAGES = re.compile(r'"use_ema":\s*true')
_BATCH_NORM = re.compile(r"batch_?norm|(^|_)bn(?![a-z])", re.I)
_DTYPES = {dtype.str: ours for dtype, ours in DTYPES.items()} | {"bfloat16": torch.bfloat16}


class _Part(NamedTuple):
    """One HDF5 file."""

    name: str  # in the archive or the folder
    file: File
    offset: int
    size: int

    @property
    def place(self) -> tuple[Path, int, int]:
        self.file.require_unchanged()
        return self.file.path, self.offset, self.size


class Keras(Checkpoint):
    format = "keras"
    worker: Worker
    parts: dict[_Part, list[str]]  # with the names of their weights
    archive: zipfile.ZipFile | None
    has_optimizer: bool  # whose state is not among the entries


class KerasFolder(Keras):
    format = "keras-folder"


def _statistics(forms: Mapping[str, Form], groups: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    """Keras 3 numbers a layer's variables, so the layer is known by its class, its name or their shapes."""
    yield from filter(is_running, forms)
    for group, attributes in groups.items():
        names = list(itertools.takewhile(forms.__contains__, (f"{group}/{at}" for at in itertools.count())))
        own = [forms[name] for name in names]
        label = f"{group.removesuffix('/vars').rpartition('/')[2]}_{attributes.get('name', '')}"
        if len(own) > 1 and len(set(own)) == 1 and len(own[0].shape) == 1:
            if len(own) == 4 or _BATCH_NORM.search(label):
                yield from names[-2:] if len(own) <= 4 else names[-5:]  # three more with renorm=True
        elif len(own) == 3 and own[0] == own[1] and not own[2].averaged:
            yield from names[:2]  # Normalization's mean, variance and count


def _entry(path: Path, part: _Part, name: str, dtype: str, shape: Sequence[int], offset: int | None) -> Stored:
    if dtype not in _DTYPES:
        raise ValueError(f"{path}: {name!r} has the unknown dtype {dtype!r}.")
    if offset is None and all(shape):
        raise ValueError(f"{path}: {name!r} is compressed or not in the file. Load it with Keras and save it again.")
    entry = Stored.of(part.file, part.offset + (offset or 0), _DTYPES[dtype], shape)
    if entry.end > part.offset + part.size:
        raise EOFError(f"{name!r} reaches past the end")
    return entry


def _members(path: Path, archive: zipfile.ZipFile, file: File, worker: Worker) -> Iterator[_Part]:
    for member in archive.infolist():
        with archive.open(member) as stream:
            if not _WEIGHTS.fullmatch(member.filename):
                continue
            if member.compress_type == zipfile.ZIP_STORED:
                yield _Part(member.filename, file, offset_of(archive, member), member.file_size)
                continue
            with tempfile.NamedTemporaryFile(dir=worker.scratch, delete=False) as inflated:
                shutil.copyfileobj(stream, inflated, COPIED_BYTES)
        part = _Part(member.filename, File(Path(inflated.name)), 0, member.file_size)
        weakref.finalize(part.file, part.file.path.unlink, missing_ok=True)
        yield part


def _whole(path: Path) -> _Part:
    file = File(path)
    return _Part(path.name, file, 0, file.size)


def _unpacked(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("model*.h5") if _WEIGHTS.fullmatch(path.name))


def read(path: Path, keys: Sequence[str] = ()) -> Keras:
    if path.name.endswith(".weights.json"):
        raise ValueError(
            f"{path}: it lists Keras weights in shards. Combine each shard by itself, or save a .keras file."
        )
    worker, archive, config = Worker.get(_H5PY, path), None, b""
    entries: dict[str, Stored] = {}
    groups: dict[str, dict[str, str]] = {}
    with parsing(path, "Keras file"):
        if path.is_dir():
            parts, config = [_whole(each) for each in _unpacked(path)], (path / "config.json").read_bytes()
        elif (whole := _whole(path)).file.read_bytes(0, 2) == b"PK":
            archive = zipfile.ZipFile(window(whole.file))
            parts = list(_members(path, archive, whole.file, worker))
            config = archive.open("config.json").read(MAX_HEADER)
        else:
            parts = [whole]
        if not parts:
            raise ValueError(f"{path}: it has no model.weights.h5. Load it with Keras and save it again.")
        homes: dict[_Part, list[str]] = {}
        for part in parts:
            found = worker.ask(path, "describe", part.place)
            entries |= {name: _entry(path, part, name, *fields) for name, fields in found["datasets"].items()}
            homes[part], groups = list(found["datasets"]), groups | found["groups"]
    state = {name for name in entries if _OPTIMIZER.match(name)}
    # With use_ema, fit() ends by putting an average from among the optimizer's unnamed slots in place of the weights.
    averages = _AVERAGES.search(config.decode(errors="replace") + groups[""].get("training_config", ""))
    beside = {name for name in state if averages and entries[name].form.shape}
    weights = {name: entry for name, entry in entries.items() if name not in state or name in beside}
    checkpoint = (KerasFolder if path.is_dir() else Keras)(path, weights)
    checkpoint.worker, checkpoint.archive, checkpoint.beside = worker, archive, beside
    checkpoint.parts = {part: [name for name in names if name in weights] for part, names in homes.items()}
    checkpoint.statistics = beside | set(_statistics({name: entry.form for name, entry in weights.items()}, groups))
    checkpoint.has_optimizer = bool(state and not beside)
    return checkpoint


def _suffix(path: Path) -> str:
    return next((kind for suffix, kind in _SUFFIXES.items() if path.name.lower().endswith(suffix)), "")


def _write_part(output: Output, template: Keras, part: _Part, path: Path) -> None:
    forms = {name: output.forms[name] for name in template.parts[part] if name in output.forms}
    codes = {name: (_code(form.dtype), form.shape) for name, form in forms.items()}
    offsets = Worker.get(_H5PY, template.path).ask(template.path, "pack", part.place, path, codes)
    with path.open("r+b") as stream:
        for name, pieces in output.tensors(forms):
            stream.seek(offsets[name] or 0)
            stream.writelines(pieces)


def _code(dtype: torch.dtype) -> str:
    return "bfloat16" if dtype == torch.bfloat16 else np.dtype(dtype_name(dtype)).str


def _write_archive(output: Output, template: Keras, source: zipfile.ZipFile, path: Path) -> None:
    parts, aside = {part.name: part for part in template.parts}, path.with_name(f"{path.name}.h5")
    with create(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for member in source.infolist():
            if member.filename not in parts:
                copy_member(source, member, archive, template.path)
                continue
            _write_part(output, template, parts[member.filename], aside)
            size = os.path.getsize(aside)
            with aside.open("rb") as weights, add_member(archive, member.filename, zipfile.ZIP_STORED, size) as copy:
                shutil.copyfileobj(weights, copy, COPIED_BYTES)
            aside.unlink()


def write(output: Output, path: Path) -> list[str]:
    template = output.template
    assert isinstance(template, Keras)
    held = {name for names in template.parts.values() for name in names}
    if odd := sorted((held - template.beside) ^ (output.forms.keys() - template.beside)):
        raise ValueError(
            f"{template.path}: Keras loads only the variables that the model has, and the inputs differ in {odd[0]!r}. "
            "Leave that to the template with --exclude, or write a .safetensors file."
        )
    own, asked = ".keras" if template.archive else _suffix(template.path), _suffix(path)
    if isinstance(template, KerasFolder):
        copy_folder(template.path, path, lambda each: each.suffix == ".h5")
        for part in template.parts:
            _write_part(output, template, part, path / part.name)
    elif template.archive and asked == ".keras":
        _write_archive(output, template, template.archive, path)
    elif len(template.parts) == 1 and asked == (".weights.h5" if template.archive else own or asked):
        _write_part(output, template, next(iter(template.parts)), path)
    else:
        raise ValueError(f"{path.name}: Keras would not load it by that name. End it in {own}, like {template.path}.")
    return [f"The optimizer's state is copied from {template.path}, not combined."] * template.has_optimizer


def recognise(path: Path, start: bytes) -> Path | None:
    named = (start.startswith(b"PK") and _suffix(path) == ".keras") or (start and path.name.endswith(".weights.json"))
    return path if named or start.startswith(_SIGNATURE) or first_member(path, start) == b"metadata.json" else None


def recognise_folder(path: Path, start: bytes) -> Path | None:
    return path if os.path.isfile(path / "metadata.json") and _unpacked(path) and not is_hosted(path) else None


FORMAT = Format("keras", recognise, read, write, tuple(_SUFFIXES), needs_template=True)
FOLDER_FORMAT = Format("keras-folder", recognise_folder, read, write, (), "folder", True, stale=_unpacked)
