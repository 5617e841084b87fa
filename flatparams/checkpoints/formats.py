"""Which format an input has, by its contents, and which an output gets, by its suffix."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import folder, safetensors_file, tensorflow_files, torch_file
from .checkpoint import LFS_POINTER, LFS_START, Checkpoint, Output
from .replacing import SCRATCH, aside

PathLike = str | os.PathLike[str]
SUFFIXES = {".safetensors": "safetensors", ".index": "tensorflow"}
SUFFIXES |= dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar"), "torch")
_UNSUPPORTED = (".gguf", ".h5", ".keras", ".msgpack", ".npz", ".onnx", ".pkl")
_WRITERS: dict[str, Callable[[Output, Path], list[str]]] = {
    "safetensors": safetensors_file.write,
    "torch": torch_file.write,
    "huggingface": folder.write,
    "tensorflow": tensorflow_files.write,
}


def suffix_of(path: Path) -> str:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), "")


def _start(path: Path) -> bytes:
    if not path.exists():
        cause = "it is a link to a file that does not exist" if path.is_symlink() else "there is no such file or folder"
        raise FileNotFoundError(f"{path}: {cause}.")
    if not path.is_file():
        raise ValueError(f"{path}: it is not a regular file.")
    with path.open("rb") as stream:
        start = stream.read(len(LFS_START))
    if not start or start == LFS_START:
        raise ValueError(f"{path}: {LFS_POINTER if start else 'it is empty.'}")
    return start


def _read_file(path: Path, key: str | None = None) -> Checkpoint:
    start = _start(path)
    if start[8:9] == b"{" and not start[7]:
        return safetensors_file.read(path)
    if start.startswith((b"PK\x03\x04", b"\x80")) and len(start) > 8:
        return torch_file.read(path, key)
    if len(start) <= 8:
        raise ValueError(f"{path}: it is truncated: it has only {len(start)} bytes.")
    raise ValueError(f"{path}: it is not a safetensors, torch or TensorFlow checkpoint; it starts with {start!r}.")


def open(path: PathLike, key: str | None = None) -> Checkpoint:
    """A checkpoint as a state dict whose values stay on disk until they are used. No pickled code runs.

    path: a safetensors or torch file, a Hugging Face folder, or a TensorFlow checkpoint's prefix.
    key: where the weights are in a torch file that holds several sets, such as "state_dict_ema" or "model.encoder".

    >>> path = "run.pt"
    >>> torch.save({"epoch": 3, "model": {"weight": torch.ones(1, 2)}}, path)
    >>> fp.flatten(torch.nn.Linear(2, 1, bias=False)).copy_(fp.checkpoints.open(path))["weight"]
    tensor([[1., 1.]])
    """
    path = Path(os.path.expanduser(path))
    if path.is_dir() or (path.name.lower().endswith(folder.INDEX) and _start(path)):
        return folder.read(path, _read_file)
    if prefix := tensorflow_files.prefix_of(path):
        for part in tensorflow_files.files(prefix):
            if part.stat().st_size or part.suffix == ".index":
                _start(part)
        return tensorflow_files.read(prefix)
    checkpoint = _read_file(path, key)
    if folder.is_weights(path):
        checkpoint.config = folder.read_config(path.parent)
    return checkpoint


class Destination(NamedTuple):
    path: Path
    format: str
    stale: list[Path]  # the files that it replaces

    @classmethod
    def of(cls, out: PathLike, first: Checkpoint, force: bool) -> Destination:
        """Raises unless `out` can be written."""
        path = Path(os.path.expanduser(out))
        suffix = suffix_of(path)
        format = SUFFIXES.get(suffix, first.format)
        if path.suffix.lower() in _UNSUPPORTED:
            raise ValueError(f"{path}: that format cannot be written; the suffixes are {', '.join(SUFFIXES)}.")
        if first.format == "tensorflow" and suffix == ".ckpt":
            format = first.format
        if format == "tensorflow":
            path = path.with_suffix("") if suffix == ".index" else path
        if path.exists() and not (path.is_dir() if format == "huggingface" else path.is_file()):
            wanted = "a folder" if format == "huggingface" else "a prefix" if format == "tensorflow" else "a file"
            raise FileExistsError(
                f"{path}: it exists, and the output is {wanted}, which it is not. Choose another name."
            )
        if format != "huggingface" and os.fspath(out).endswith(("/", os.sep)):
            raise IsADirectoryError(f"{out}: this names a folder, but the first input is not one. Name a file.")
        if not (home := next(each for each in path.absolute().parents if each.exists())).is_dir():
            raise NotADirectoryError(f"{path}: {home} is not a folder.")
        stale = tensorflow_files.files(path) if format == "tensorflow" else []
        taken = any(path.iterdir()) if path.is_dir() else stale or os.path.lexists(path)
        if taken and not force:
            raise FileExistsError(f"{path}: it already exists. Pass --force (force=True in Python) to replace it.")
        return cls(path, format, list(folder.stale(path)) if path.is_dir() else stale)

    def write(self, output: Output) -> list[str]:
        """Returns what the user should know about the result."""
        try:
            with aside(self.path.absolute(), [path.absolute() for path in self.stale]) as path:
                return _WRITERS[self.format](output, path)
        except OSError as error:
            if error.errno is None or not (error.filename is None or SCRATCH in str(error.filename)):
                raise
            raise OSError(error.errno, error.strerror, str(self.path)) from None
