"""What the formats that keep weights among other things share: zip archives, folders, and errors for damage."""

from __future__ import annotations

import shutil
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from . import roles
from .entries import COPIED_BYTES, File
from .replacing import SCRATCH
from .window import Window


@contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    """Neither pickle, zipfile nor NumPy documents a bound on what damaged input raises."""
    try:
        yield
    except Exception as error:
        if str(error).startswith(f"{path}: ") or isinstance(error, (ImportError, PermissionError)):
            raise
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        cause = "its zip directory is missing" if "not a zip file" in cause else cause
        raise ValueError(f"{path}: it is a truncated or damaged {what} ({cause}).") from None


def window(file: File, offset: int = 0, size: int | None = None) -> Window:
    """It holds no descriptor, and raises if the file has changed."""
    return Window(file.read_bytes, offset, file.size if size is None else size)


def first_member(path: Path, start: bytes) -> bytes:
    """The name that a zip archive starts with, which tells its kind without its directory. Empty for other files."""
    if len(start) < 30 or not start.startswith(b"PK\x03\x04"):
        return b""
    with path.open("rb") as stream:
        stream.seek(30)
        return stream.read(int.from_bytes(start[26:28], "little"))


def offset_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes start."""
    assert archive.fp
    archive.fp.seek(member.header_offset)
    magic, name, extra = struct.unpack("<4s22xHH", archive.fp.read(30))
    if magic != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"{member.filename!r} is not where the directory says")
    return member.header_offset + 30 + name + extra


def add_member(archive: zipfile.ZipFile, name: str, compression: int, size: int) -> IO[bytes]:
    member = zipfile.ZipInfo(name)
    member.compress_type, member.file_size = compression, size
    return archive.open(member, "w")


def copy_member(source: zipfile.ZipFile, member: zipfile.ZipInfo, target: zipfile.ZipFile, path: Path) -> None:
    """`path` is the source's."""
    with parsing(path, "zip archive"):
        stream = source.open(member)
    with stream, add_member(target, member.filename, member.compress_type, member.file_size) as copy:
        while True:
            # Only the reading, since a full disk is no fault of the source.
            with parsing(path, "zip archive"):
                data = stream.read(COPIED_BYTES)
            if not data:
                return
            copy.write(data)


def is_hosted(folder: Path) -> bool:
    """Whether it has weights for `from_pretrained`, which come before those in any other format."""
    return any(map(roles.is_weights, folder.iterdir()))


def copy_file(source: Path, target: Path) -> None:
    """Links are followed, as those of the hub's cache must be. Others may read only what they may in the source."""
    shutil.copyfile(source, target)
    target.chmod(target.stat().st_mode & (source.stat().st_mode | 0o700))


def copy_folder(source: Path, target: Path, left_out: Callable[[Path], object]) -> None:
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name.startswith((SCRATCH, ".git", ".cache")) or left_out(path):
            continue
        if path.is_file():
            copy_file(path, target / path.name)
        elif path.is_dir() and not source.resolve().is_relative_to(path.resolve()):
            copy_folder(path, target / path.name, left_out)
