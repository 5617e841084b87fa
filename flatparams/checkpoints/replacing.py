"""An output is written aside, synced and then renamed, so that a failure leaves what was there before."""

from __future__ import annotations

import ctypes
import functools
import io
import operator
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

SCRATCH = ".flatparams-"
_FLUSHED_BYTES = 8 << 20


class _Flushing(io.FileIO):
    """Has the disk write while the kernels compute, so that little is left to wait for at the end."""

    _flushed = 0

    def write(self, data: Any) -> int:
        written = super().write(data)
        if hasattr(os, "posix_fadvise") and (end := self.tell()) - self._flushed >= _FLUSHED_BYTES:
            # Linux starts to write the range's dirty pages, and does not wait for them.
            os.posix_fadvise(self.fileno(), self._flushed, end - self._flushed, os.POSIX_FADV_DONTNEED)
            self._flushed = end
        return written


def create(path: Path, size: int = 0) -> BinaryIO:
    """A new file, of which at least `size` bytes will be written."""
    file = _Flushing(path, "x")
    if sys.platform == "linux":
        # Reserved blocks make writing to ext4 1.4x faster. Where that is not supported, nothing happens, whereas
        # os.posix_fallocate would write to every block.
        ctypes.CDLL(None).fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))
    return io.BufferedWriter(file)


def taken(path: Path) -> FileExistsError:
    return FileExistsError(f"{path}: it already exists. Pass --force (force=True in Python) to replace it.")


def _sync(path: Path) -> None:
    folder = path.is_dir()
    # Windows and some network file systems cannot sync a folder.
    with suppress(*[OSError] * folder):
        descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _moves(new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
    """A folder that exists keeps the files that the output does not have. An index comes after what it lists."""
    for source in sorted(new.iterdir(), key=lambda path: ".index" in path.name):
        target = old / source.name
        if source.is_dir() and target.is_dir():
            yield from _moves(source, target)
        elif target.is_dir():
            raise IsADirectoryError(f"{target}: it is a folder, and the output has a file of that name.")
        else:
            yield source, target


def _inherit(source: Path, replaced: Iterable[Path]) -> None:
    """A new file may be read by those who could read all that it replaces."""
    if source.is_file() and (found := [path.stat() for path in replaced if path.is_file()]):
        with suppress(OSError, AttributeError):  # only its members may give a file to a group, and Windows has none
            os.chown(source, -1, found[0].st_gid)
        with suppress(PermissionError):  # FAT and some network file systems have no modes
            source.chmod(functools.reduce(operator.and_, (stat.S_IMODE(status.st_mode) for status in found)))


def _claim(source: Path, target: Path) -> None:
    """Unlike a rename, a link fails if another process has taken the name."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise taken(target) from None
    except OSError:  # a folder, or a file system without links
        os.replace(source, target)


def _commit(moves: list[tuple[Path, Path]], stale: Iterable[Path], old: Path, force: bool) -> None:
    targets = [target for _, target in moves]
    stale = [path for path in stale if path not in targets]
    for source, target in moves:
        _inherit(source, [target] if target.exists() else [path for path in stale if path.suffix == source.suffix])
    if len(moves) == 1 and not stale:
        return (os.replace if force else _claim)(*moves[0])
    old.mkdir()
    leaving = [path for path in (*reversed(targets), *stale) if os.path.lexists(path)]
    moves = [(path, old / str(number)) for number, path in enumerate(leaving)] + moves
    begun = []
    try:
        for move in moves:
            begun.append(move)
            os.replace(*move)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise


@contextmanager
def aside(out: Path, stale: Callable[[], Iterable[Path]], force: bool) -> Iterator[Path]:
    """Gives a path to write in place of `out`. If the block ends well, all that it wrote is moved into place.

    stale: is asked at the last moment for the files that must go, and may still raise.
    """
    home = next(folder for folder in out.parents if folder.exists())
    # Inside a folder that exists, since it may be a mount point or the only place that can be written.
    inside = out.is_dir()
    scratch = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=out if inside else home))
    new = scratch / "new"
    path = new if inside else new / out.relative_to(home)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        for written in new.rglob("*"):
            _sync(written)
        _commit(list(_moves(new, scratch.parent)), stale(), scratch / "old", force)
    except BaseException:
        # Old files that could not be put back stay where they are.
        shutil.rmtree(new if any(scratch.glob("old/*")) else scratch, ignore_errors=True)
        raise
    shutil.rmtree(scratch)
    _sync(scratch.parent)
