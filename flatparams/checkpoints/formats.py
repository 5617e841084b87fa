"""The table of formats, and which of them an input has, by its contents."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from . import dcp_folder, folder, keras_files, npz_file, roles, safetensors_file, tensorflow_files, torch_file
from .checkpoint import Checkpoint, Format
from .parsing import start_of

PathLike = str | os.PathLike[str]
Keys = str | Sequence[str] | None
_FOLDER: Format = folder.format_over(
    folder.Formats(
        read=lambda path: read(path),
        write=lambda output, path: NAMED[output.template.format].write(output, path),
        claims=lambda path: format_of(path) is not _FOLDER,
    )
)
# The first that recognises a path reads it. The last two take any folder and any zip archive, so others go before them.
FORMATS: list[Format] = [
    safetensors_file.FORMAT,
    tensorflow_files.FORMAT,
    tensorflow_files.SAVED_MODEL_FORMAT,
    dcp_folder.FORMAT,
    keras_files.FORMAT,
    keras_files.FOLDER_FORMAT,
    npz_file.FORMAT,
    _FOLDER,
    torch_file.FORMAT,
]
NAMED: dict[str, Format] = {format.name: format for format in FORMATS}
# A ModelProto starts with its version, and then its producer's name or its graph.
_ONNX = re.compile(rb"\x08[\x01-\x1f][\x12\x3a]")
SUFFIXES = {suffix: format for format in FORMATS for suffix in format.suffixes}


def suffix_of(path: Path) -> str:
    return max((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), key=len, default="")


def recognise(path: Path) -> tuple[Format, Path] | None:
    start = start_of(path)
    return next(((format, found) for format in FORMATS if (found := format.recognise(path, start))), None)


def format_of(path: Path) -> Format | None:
    found = recognise(path)
    return found[0] if found else None


def prefix_or(path: Path) -> Path:
    """The prefix that a file is a part of, or else the file."""
    return next(filter(None, (format.recognise(path, b"") for format in FORMATS if format.kind == "prefix")), path)


def _unknown(path: Path) -> Exception:
    if not path.exists():
        cause = "it is a link to a file that does not exist" if path.is_symlink() else "there is no such file or folder"
        return FileNotFoundError(f"{path}: {cause}.")
    if not path.is_file():
        return ValueError(f"{path}: it is not a regular file.")
    start = start_of(path)
    if start.startswith(b"GGUF"):
        return ValueError(
            f"{path}: it is a GGUF file, which cannot be combined. Combine the models that it was converted from, "
            "and convert the result with llama.cpp."
        )
    if path.suffix.lower() == ".onnx" or _ONNX.match(start):
        return ValueError(
            f"{path}: it is an ONNX graph, which cannot be combined. Combine the checkpoints that it was exported "
            "from, and export the result."
        )
    if len(start) <= 8:
        return ValueError(f"{path}: it is truncated: it has only {len(start)} bytes.")
    return ValueError(f"{path}: it has none of the formats {', '.join(NAMED)}; it starts with {start[:24]!r}.")


def read(path: PathLike, key: Keys = None) -> Checkpoint:
    """With every set of weights that it holds, or those that `key` names."""
    path = Path(os.path.expanduser(path))
    if not (found := recognise(path)):
        raise _unknown(path)
    checkpoint = found[0].read(found[1], [key] if isinstance(key, str) else list(key or ()))
    if path.is_file() and roles.is_weights(path):
        checkpoint.home, checkpoint.config = path.parent, folder.read_config(path.parent)
    return checkpoint
