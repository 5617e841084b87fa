"""The table of formats, and which of them an input has, by its contents."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from . import folder, safetensors_file, tensorflow_files, torch_file
from .checkpoint import Checkpoint, Format
from .parsing import start_of

PathLike = str | os.PathLike[str]
Keys = str | Sequence[str] | None
# The first that recognises a path reads it. The last two take any folder and any zip archive, so others go before them.
FORMATS: list[Format] = [
    safetensors_file.FORMAT,
    tensorflow_files.FORMAT,
    folder.format_over(lambda path: read(path)),
    torch_file.FORMAT,
]
NAMED = {format.name: format for format in FORMATS}
SUFFIXES = {suffix: format for format in FORMATS for suffix in format.suffixes}


def suffix_of(path: Path) -> str:
    return max((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), key=len, default="")


def recognise(path: Path) -> tuple[Format, Path] | None:
    start = start_of(path)
    return next(((format, found) for format in FORMATS if (found := format.recognise(path, start))), None)


def _unknown(path: Path) -> Exception:
    if not path.exists():
        cause = "it is a link to a file that does not exist" if path.is_symlink() else "there is no such file or folder"
        return FileNotFoundError(f"{path}: {cause}.")
    if not path.is_file():
        return ValueError(f"{path}: it is not a regular file.")
    start = start_of(path)
    if len(start) <= 8:
        return ValueError(f"{path}: it is truncated: it has only {len(start)} bytes.")
    return ValueError(f"{path}: it has none of the formats {', '.join(NAMED)}; it starts with {start[:24]!r}.")


def read(path: PathLike, key: Keys = None) -> Checkpoint:
    """With every set of weights that it holds, or those that `key` names."""
    path = Path(os.path.expanduser(path))
    if not (found := recognise(path)):
        raise _unknown(path)
    checkpoint = found[0].read(found[1], [key] if isinstance(key, str) else list(key or ()))
    if path.is_file() and folder.is_weights(path):
        checkpoint.config = folder.read_config(path.parent)
    return checkpoint


def open(path: PathLike, key: Keys = None) -> Checkpoint:
    """A checkpoint as a state dict whose values stay on disk until they are used. No pickled code runs.

    path: a safetensors or torch file, a Hugging Face folder, or a TensorFlow checkpoint's prefix.
    key: where the weights are in a torch file that holds several sets, such as "state_dict_ema" or "model.encoder".

    >>> path = "run.pt"
    >>> torch.save({"epoch": 3, "model": {"weight": torch.ones(1, 2)}}, path)
    >>> fp.flatten(torch.nn.Linear(2, 1, bias=False)).copy_(fp.checkpoints.open(path))["weight"]
    tensor([[1., 1.]])
    """
    return read(path, key)
