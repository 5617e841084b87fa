"""safetensors: eight bytes that give the length of a JSON header, the header, and then the values.

The library checks a file, but it neither says where a tensor lies nor writes a file piece by piece.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors
import torch

from .checkpoint import Checkpoint, Format, Output
from .entries import File, Stored
from .parsing import check_header, json_object
from .replacing import create

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Safetensors(Checkpoint):
    format = "safetensors"


def recognise(path: Path, start: bytes) -> Path | None:
    return path if start[7:9] == b"\0{" else None


def read(path: Path, keys: Sequence[str] = ()) -> Safetensors:
    file = File(path)
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        check_header(length, path)
        if 8 + length > file.size:
            raise ValueError(f"{path}: it is truncated: its header ends at byte {8 + length} of {file.size}.")
        header = json_object(stream.read(length), path)
    metadata, entries = header.pop("__metadata__", None), {}
    try:
        for name, fields in header.items():
            if fields["dtype"] not in DTYPES:
                raise ValueError(f"{path}: {name!r} has the unknown dtype {fields['dtype']!r}.")
            offset = 8 + length + fields["data_offsets"][0]
            entries[name] = Stored.of(file, offset, DTYPES[fields["dtype"]], fields["shape"])
    except (LookupError, TypeError) as error:
        raise ValueError(f"{path}: the header's entry for {name!r} is malformed ({error}).") from None
    entries = dict(sorted(entries.items(), key=lambda item: item[1].offset))
    # This comes first because it names the tensor that a truncated file lacks, and the library does not.
    checkpoint = Safetensors(path, entries, metadata if isinstance(metadata, dict) else None)
    try:
        with safetensors.safe_open(path, framework="numpy"):
            return checkpoint
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: it is not a valid safetensors file ({error}).") from None


def write(output: Output, path: Path, names: dict[str, str] | None = None) -> list[str]:
    """`names` chooses some of the tensors, and gives the name that each is stored under."""
    names = names or {name: name for name in output.forms}
    # The format allows no gaps, so only this order keeps every tensor aligned.
    order = sorted(names, key=lambda name: -output.forms[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": output.metadata}
    end = 0
    for name in order:
        form = output.forms[name]
        if form.dtype not in _CODES:
            raise ValueError(f"{name!r} is {form.dtype}, which safetensors cannot hold. Write a .pt file.")
        if names[name] == "__metadata__":
            raise ValueError("A tensor is named '__metadata__', which safetensors keeps for itself. Write a .pt file.")
        offsets = end, (end := end + form.nbytes)
        header[names[name]] = {"dtype": _CODES[form.dtype], "shape": form.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    with create(path, end) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, data in output.pieces(order):
            stream.write(data)
    return []


FORMAT = Format("safetensors", recognise, read, write, suffixes=(".safetensors",))
