"""Where an output goes, and in which format: the one that its suffix names, or else the template's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from . import formats
from .checkpoint import Checkpoint, Clearing, Format, Output
from .formats import PathLike
from .replacing import SCRATCH, aside, taken

_UNWRITTEN = (".gguf", ".msgpack", ".onnx", ".pkl", ".tflite")


def _format(path: Path, template: Checkpoint) -> Format:
    own, suffix = formats.NAMED[template.format], formats.suffix_of(path)
    # TensorFlow's prefixes often end as Lightning's files do.
    if own.kind == "prefix" and suffix == ".ckpt":
        return own
    if not suffix and path.suffix.lower() in _UNWRITTEN and path.suffix != template.path.suffix:
        raise ValueError(f"{path}: that format cannot be written; the suffixes are {', '.join(formats.SUFFIXES)}.")
    format = formats.SUFFIXES.get(suffix, own)
    if format.needs_template and format is not own:
        raise ValueError(f"{path}: a {format.name} output needs a template of that format; {template.path} is not one.")
    return format


class Destination(NamedTuple):
    path: Path
    format: Format
    force: bool

    @classmethod
    def of(cls, out: PathLike, template: Checkpoint, force: bool) -> Destination:
        """Raises unless `out` can be written."""
        path = Path(os.path.expanduser(out))
        if ".." in path.parts:
            # "missing/../best.pt" does not exist, and yet it comes to name best.pt once the folder has been made.
            path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
        format = _format(path, template)
        if format.kind == "prefix" and formats.suffix_of(path) in format.suffixes:
            path = path.with_suffix("")
        if format.kind == "prefix" and (path.is_dir() or os.fspath(out).endswith(("/", os.sep))):
            raise IsADirectoryError(f"{out}: this names a folder. Give a prefix in it, such as {path / 'model.ckpt'}.")
        if path.exists() and not (path.is_dir() if format.kind == "folder" else path.is_file()):
            raise FileExistsError(
                f"{path}: it exists and is not a {format.kind}, as the output is. Choose another name."
            )
        if format.kind != "folder" and os.fspath(out).endswith(("/", os.sep)):
            raise IsADirectoryError(f"{out}: this names a folder, but the first input is not one. Name a file.")
        if not (home := next(each for each in path.absolute().parents if each.exists())).is_dir():
            raise NotADirectoryError(f"{path}: {home} is not a folder.")
        destination = cls(path, format, force)
        destination._stale()
        return destination

    def _stale(self) -> list[Path]:
        """The files that the output replaces. Raises if there are any, unless it is forced."""
        path, is_folder = self.path, self.path.is_dir()
        stale = (
            [each.absolute() for each in self.format.stale(path)] if is_folder or self.format.kind == "prefix" else []
        )
        others = (each for each in path.iterdir() if not each.name.startswith(SCRATCH)) if is_folder else None
        if not self.force and (stale or (os.path.lexists(path) if others is None else any(others))):
            raise taken(path)
        return stale

    def write(self, output: Output) -> list[str]:
        """Returns what the user should know about the result."""
        cleared, out = Clearing([], []), self.path.absolute()
        try:
            with aside(out, lambda: self._stale() + cleared.stale, self.force) as path:
                notes = self.format.write(output, path)
                if self.force and out.is_dir():
                    cleared = self.format.clear(path, out)
        except OSError as error:
            if error.errno is None or not (error.filename is None or SCRATCH in str(error.filename)):
                raise
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        return notes + cleared.notes
