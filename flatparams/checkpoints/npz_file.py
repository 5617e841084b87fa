"""What numpy.savez and savez_compressed write: a zip archive with one .npy file for each array."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ..memory.layout import contiguous_strides
from .checkpoint import Checkpoint, Format, Output
from .containers import add_member, copy_member, first_member, offset_of, parsing, window
from .entries import File, Stored, dtype_name
from .parsing import listing
from .replacing import create
from .running import is_running

_SIZES = {"float": (16, 32, 64), "complex": (64, 128), "int": (8, 16, 32, 64), "uint": (8, 16, 32, 64), "bool": ("",)}
_NAMES = [f"{kind}{bits}" for kind, sizes in _SIZES.items() for bits in sizes]
DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_COPIED_KINDS = "OSUMm"  # objects, text and times
_WHAT = ".npz file"


class _Compressed(File):
    """A member that is inflated as it is read, which is quick from front to back."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        self.path, self.size, self._archive, self._member = path, member.file_size, archive, member
        self._stream: IO[bytes] | None = None

    def read(self, offset: int, size: int) -> Tensor:
        with parsing(self.path, _WHAT):
            stream, self._stream = self._stream or self._archive.open(self._member), None
            stream.seek(offset)
            data = bytearray(stream.read(size))
            if len(data) < size:
                raise EOFError(f"{self._member.filename!r} ends early")
        self._stream = stream if offset + size < self.size else None
        return torch.from_numpy(np.frombuffer(data, np.uint8))


class Npz(Checkpoint):
    format = "npz"
    archive: zipfile.ZipFile
    others: list[zipfile.ZipInfo]  # the members that are not arrays of numbers
    pickled: list[str]


def recognise(path: Path, start: bytes) -> Path | None:
    return path if first_member(path, start).endswith(b".npy") else None


def read(path: Path, keys: Sequence[str] = ()) -> Npz:
    file, entries, others, pickled = File(path), {}, [], []
    with parsing(path, _WHAT):
        archive = zipfile.ZipFile(window(file))
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                if name == member.filename:
                    others.append(member)
                    continue
                old = np.lib.format.read_magic(stream) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                (shape, fortran, dtype), start = header(stream), stream.tell()
            if dtype.kind in _COPIED_KINDS:
                others.append(member)
                pickled += [name] * dtype.hasobject
                continue
            if dtype not in DTYPES:
                raise ValueError(f"{path}: {name!r} has the dtype {dtype.str}. Save it as little-endian float32.")
            strides = contiguous_strides(shape[::-1])[::-1] if fortran else None
            if member.compress_type == zipfile.ZIP_STORED:
                entry = Stored.of(file, offset_of(archive, member) + start, DTYPES[dtype], shape, strides)
            else:
                entry = Stored.of(_Compressed(path, archive, member), start, DTYPES[dtype], shape, strides)
            if start + entry.form.nbytes != member.file_size:
                raise EOFError(f"the size of {name!r} does not fit its shape")
            entries[name] = entry
    if pickled and not any(entry.form.averaged for entry in entries.values()):
        raise ValueError(f"{path}: {pickled[0]!r} is a pickled object, which is not run. Save each array by its name.")
    checkpoint = Npz(path, entries)
    checkpoint.archive, checkpoint.others, checkpoint.pickled = archive, others, pickled
    checkpoint.statistics = set(filter(is_running, entries))
    return checkpoint


def _header(name: str, output: Output) -> bytes:
    form, header = output.forms[name], io.BytesIO()
    if form.dtype not in DTYPES.values():
        raise ValueError(f"{name!r} is {dtype_name(form.dtype)}, which NumPy lacks. Pass --dtype float32.")
    fields = {"descr": np.dtype(dtype_name(form.dtype)).str, "fortran_order": False, "shape": form.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def write(output: Output, path: Path) -> list[str]:
    template = output.template if isinstance(output.template, Npz) else None
    compression = template.archive.infolist()[0].compress_type if template else zipfile.ZIP_STORED
    headers = {name: _header(name, output) for name in output.forms}
    with create(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, pieces in output.tensors(output.forms):
            with add_member(archive, f"{name}.npy", compression, output.forms[name].nbytes) as member:
                member.write(headers[name])
                member.writelines(pieces)
        if not template:
            return []
        for other in template.others:
            copy_member(template.archive, other, archive, template.path)
    pickled = listing(map(repr, template.pickled))
    return [f"The pickled objects {pickled} are copied from {template.path}, not run or combined."] * bool(pickled)


FORMAT = Format("npz", recognise, read, write, suffixes=(".npz",))
