"""TensorFlow checkpoints, name-based or object-based: PREFIX.index and PREFIX.data-*, through TensorFlow itself."""

from __future__ import annotations

import glob
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checkpoint import Checkpoint, Format, Output
from .entries import File, Form, Stored, dtype_name
from .parsing import start_of

_PART = re.compile(r"\.(index|data-\d+-of-\d+)$")
_OPAQUE = ("string", "variant")  # the object graph, and the state of iterators
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_START = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


def prefix_of(path: Path) -> Path | None:
    """The checkpoint that a path names, by its prefix or by one of its files."""
    prefix = Path(_PART.sub("", str(path)))
    return prefix if Path(f"{prefix}.index").is_file() and (prefix != path or not path.exists()) else None


def files(prefix: Path) -> list[Path]:
    found = prefix.parent.glob(f"{glob.escape(prefix.name)}.*")
    return [path for path in found if _PART.fullmatch(path.name.removeprefix(prefix.name))]


def _stop(process: subprocess.Popen[str], scratch: Path, owner: int) -> None:
    if os.getpid() == owner:
        with process:
            process.kill()
        shutil.rmtree(scratch, ignore_errors=True)


class _Worker:
    """The process that runs tensorflow_worker.py, for as long as a checkpoint that it read is in use."""

    _running: weakref.WeakValueDictionary[int, _Worker] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        script = Path(__file__).with_name("tensorflow_worker.py")
        self.scratch, self._lock = Path(tempfile.mkdtemp(prefix="flatparams-")), threading.Lock()
        with (self.scratch / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(script), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},
            )
        self.stop = weakref.finalize(self, _stop, self._process, self.scratch, os.getpid())

    @classmethod
    def get(cls, path: Path) -> _Worker:
        if not importlib.util.find_spec("tensorflow"):
            raise ImportError(f"{path}: a TensorFlow checkpoint needs TensorFlow. Run 'pip install tensorflow'.")
        worker = cls._running.get(os.getpid())
        if worker is None or not worker.stop.alive:
            worker = cls._running[os.getpid()] = cls()
        return worker

    def ask(self, path: Path, *request: Any) -> Any:
        """Errors name `path`."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                print(json.dumps(request, default=os.path.abspath), file=self._process.stdin, flush=True)
                line = self._process.stdout.readline()
            except BaseException:
                self.stop()  # its next reply would be taken for the answer to another request
                raise
        if not line:
            last = (self.scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            raise ValueError(f"{path}: TensorFlow stopped while it worked on this checkpoint ({last}).")
        reply = json.loads(line)
        if "error" in reply:
            cause = " ".join(re.sub(r"\{\{.*?\}\}|\[Op:.*", "", reply["error"]).split())
            raise ValueError(
                f"{path}: TensorFlow could not {'write' if request[0] == 'pack' else 'read'} it ({cause})."
            )
        return reply["result"]


class _Unpacked(File):
    """A temporary file that TensorFlow fills with a checkpoint's values when they are first read."""

    def __init__(self, prefix: Path, worker: _Worker, tensors: list[tuple[str, str, int]], size: int) -> None:
        self.path, self.size, self.worker, self._tensors = prefix, size, worker, tensors
        self.prefix = prefix.absolute()
        self._index = File(Path(f"{prefix}.index"))
        self._file: File | None = None

    def read(self, offset: int, size: int) -> Tensor:
        if self._file is None:
            descriptor, name = tempfile.mkstemp(dir=self.worker.scratch)
            weakref.finalize(self, Path(name).unlink, missing_ok=True)
            os.ftruncate(descriptor, self.size)
            os.close(descriptor)
            self._index.read(0, 0)  # raises if the checkpoint has been replaced
            self.worker.ask(self.path, "unpack", self.prefix, name, self._tensors)
            self._file = File(Path(name))
        return self._file.read(offset, size)


class TensorFlow(Checkpoint):
    format = "tensorflow"
    opaque: dict[str, str]  # the dtypes of the tensors that are not numbers


def read(prefix: Path, keys: Sequence[str] = ()) -> TensorFlow:
    for part in files(prefix):
        if part.stat().st_size or part.suffix == ".index":
            start_of(part)
    index = Path(f"{prefix}.index")
    if not index.read_bytes().endswith(_TABLE_MAGIC):
        raise ValueError(f"{index}: it is truncated, or is not the index of a TensorFlow checkpoint.")
    worker = _Worker.get(prefix)
    described = worker.ask(prefix, "describe", prefix)
    tensors, forms, size = [], {}, 0
    for name, (dtype, shape) in described.items():
        if dtype in _OPAQUE:
            continue
        if not isinstance(getattr(torch, dtype, None), torch.dtype) or dtype.startswith("q"):
            raise ValueError(f"{prefix}: {name!r} has the unknown or quantized dtype {dtype!r}.")
        forms[name] = Form(getattr(torch, dtype), tuple(shape))
        tensors.append((name, dtype, size))
        size += forms[name].nbytes + -forms[name].nbytes % 64
    file = _Unpacked(prefix, worker, tensors, size)
    checkpoint = TensorFlow(prefix, {name: Stored.of(file, offset, *forms[name]) for name, _, offset in tensors})
    checkpoint.opaque = {name: dtype for name, (dtype, _) in described.items() if dtype in _OPAQUE}
    return checkpoint


def write(output: Output, prefix: Path) -> list[str]:
    worker, first = _Worker.get(prefix), output.template
    values = Path(f"{prefix}.values")
    with values.open("wb") as stream:
        for _, data in output.pieces(output.forms):
            stream.write(data)
    tensors = [(name, dtype_name(form.dtype), form.shape) for name, form in output.forms.items()]
    worker.ask(Path(prefix.name), "pack", prefix, values, tensors, first.path, getattr(first, "opaque", {}))
    values.unlink()
    return []


FORMAT = Format("tensorflow", lambda path, _: prefix_of(path), read, write, (".index",), "prefix", stale=files)
