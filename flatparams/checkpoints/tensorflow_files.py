"""TensorFlow checkpoints (PREFIX.index and PREFIX.data-*) and SavedModels, through TensorFlow itself."""

from __future__ import annotations

import glob
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..compat.object_graph import OBJECT_GRAPH
from .checkpoint import Checkpoint, Format, Output
from .containers import copy_folder, is_hosted, parsing
from .entries import File, Form, Stored, dtype_name
from .parsing import start_of
from .replacing import SCRATCH
from .running import is_running
from .workers import Library, Worker

_TENSORFLOW = Library("TensorFlow", "tensorflow", "tensorflow_worker")
_PART = re.compile(r"\.(index|data-\d+-of-\d+)$")
_OPAQUE = ("string", "variant")  # the object graph, and the state of iterators
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_STATE = "checkpoint"  # the file that tf.train.latest_checkpoint reads
_VARIABLES = Path("variables", "variables")


def prefix_of(path: Path) -> Path | None:
    """The checkpoint that a path names, by its prefix or by one of its files."""
    prefix = Path(_PART.sub("", str(path).removesuffix(".meta")))
    return prefix if Path(f"{prefix}.index").is_file() and (prefix != path or not path.exists()) else None


def files(prefix: Path) -> list[Path]:
    found = prefix.parent.glob(f"{glob.escape(prefix.name)}.*")
    return [path for path in found if _PART.fullmatch(path.name.removeprefix(prefix.name))]


def _plain(prefix: Path, worker: Worker) -> Path:
    """TensorFlow takes a prefix for a pattern, so one such as run[1]/ckpt is read through links."""
    if not re.search(r"[*?[]", str(prefix.absolute())):
        return prefix.absolute()
    plain = Path(tempfile.mkdtemp(dir=worker.scratch), "linked")
    for part in files(prefix):
        plain.with_suffix(part.suffix).symlink_to(part.absolute())
    return plain


class _Unpacked(File):
    """A temporary file that TensorFlow fills with a checkpoint's values when they are first read."""

    def __init__(
        self, prefix: Path, plain: Path, worker: Worker, tensors: list[tuple[str, str, int]], size: int
    ) -> None:
        self.path, self.size, self.worker, self._tensors = prefix, size, worker, tensors
        self.prefix = plain
        self._index = File(Path(f"{prefix}.index"))
        self._file: File | None = None

    def read(self, offset: int, size: int) -> Tensor:
        if self._file is None:
            descriptor, name = tempfile.mkstemp(dir=self.worker.scratch)
            weakref.finalize(self, Path(name).unlink, missing_ok=True)
            os.ftruncate(descriptor, self.size)
            os.close(descriptor)
            self._index.require_unchanged()
            self.worker.ask(self.path, "unpack", self.prefix, name, self._tensors)
            self._file = File(Path(name))
        return self._file.read(offset, size)


class TensorFlow(Checkpoint):
    format = "tensorflow"
    plain: Path  # the prefix to give TensorFlow
    opaque: dict[str, str]  # the dtypes of the tensors that are not numbers


class SavedModel(TensorFlow):
    format = "savedmodel"


def read(path: Path, keys: Sequence[str] = ()) -> TensorFlow:
    """`path` is a prefix, or a SavedModel's folder."""
    prefix = path / _VARIABLES if path.is_dir() else path
    index = Path(f"{prefix}.index")
    if not index.exists():
        raise ValueError(f"{path}: it has no {_VARIABLES}.index. A frozen graph's constants cannot be combined.")
    for part in files(prefix):
        if part.stat().st_size or part.suffix == ".index":
            start_of(part)
    if not index.read_bytes().endswith(_TABLE_MAGIC):
        raise ValueError(f"{index}: it is truncated, or is not the index of a TensorFlow checkpoint.")
    worker = Worker.get(_TENSORFLOW, prefix)
    plain = _plain(prefix, worker)
    described = worker.ask(prefix, "describe", plain, OBJECT_GRAPH)
    tensors, forms, size = [], {}, 0
    for name, (dtype, shape, _) in described.items():
        if dtype in _OPAQUE:
            continue
        if not isinstance(getattr(torch, dtype, None), torch.dtype) or dtype.startswith("q"):
            raise ValueError(f"{prefix}: {name!r} has the unknown or quantized dtype {dtype!r}.")
        forms[name] = Form(getattr(torch, dtype), tuple(shape))
        tensors.append((name, dtype, size))
        size += forms[name].nbytes + -forms[name].nbytes % 64
    file = _Unpacked(prefix, plain, worker, tensors, size)
    with parsing(prefix, "TensorFlow checkpoint"):
        entries = {name: Stored.of(file, offset, *forms[name]) for name, _, offset in tensors}
    checkpoint = (TensorFlow if prefix is path else SavedModel)(path, entries)
    checkpoint.plain = plain
    checkpoint.opaque = {name: dtype for name, (dtype, *_) in described.items() if dtype in _OPAQUE}
    checkpoint.statistics = {name for name in forms if is_running(name) or is_running(described[name][2])}
    return checkpoint


def _write_values(output: Output, prefix: Path) -> None:
    worker, template = Worker.get(_TENSORFLOW, prefix), output.template
    values = Path(f"{prefix}.values")
    with values.open("wb") as stream:
        stream.writelines(data for _, data in output.pieces(output.forms))
    tensors = [(name, dtype_name(form.dtype), form.shape) for name, form in output.forms.items()]
    copied = (template.plain, template.opaque) if isinstance(template, TensorFlow) else ("", {})
    worker.ask(Path(prefix.name), "pack", prefix, values, tensors, *copied)
    values.unlink()


def _write_state(prefix: Path, template: Checkpoint) -> list[str]:
    """Makes the output its folder's latest checkpoint, unless that would change where the template's run resumes."""
    scratch = next(each for each in prefix.parents if each.name.startswith(SCRATCH))
    old = scratch.parent.joinpath(*prefix.relative_to(scratch).parts[1:]).with_name(_STATE)
    lines = old.read_bytes().splitlines() if old.is_file() else []
    foreign = old.exists() and not any(line.startswith(b"model_checkpoint_path:") for line in lines)
    if foreign or (old.exists() and old.parent.samefile(template.path.parent)):
        return [f"{old} is left as it is, so tf.train.latest_checkpoint does not give the output. Restore it by name."]
    name = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], os.fsencode(prefix.name))
    own = b'all_model_checkpoint_paths: "%s"' % name
    kept = [line for line in lines if line.startswith(b"all_model_checkpoint_paths:") and line != own]
    prefix.with_name(_STATE).write_bytes(b"\n".join([b'model_checkpoint_path: "%s"' % name, *kept, own, b""]))
    return []


def write(output: Output, prefix: Path) -> list[str]:
    _write_values(output, prefix)
    if isinstance(output.template, TensorFlow) and (graph := Path(f"{output.template.path}.meta")).is_file():
        shutil.copyfile(graph, f"{prefix}.meta")
    return _write_state(prefix, output.template)


def stale(prefix: Path) -> list[Path]:
    return [*files(prefix), *filter(Path.is_file, [Path(f"{prefix}.meta")])]


def recognise_saved_model(path: Path, start: bytes) -> Path | None:
    if start:
        return path.parent if path.name in ("saved_model.pb", "saved_model.pbtxt") else None
    return path if any(path.glob("saved_model.pb*")) and not is_hosted(path) else None


def _of_values(folder: Path) -> list[Path]:
    """A fingerprint has a hash of the values, and a model loads without one."""
    return [*files(folder / _VARIABLES), *folder.glob("fingerprint.pb")]


def write_saved_model(output: Output, path: Path) -> list[str]:
    template = output.template
    forms = {name: entry.form for name, entry in template.entries.items()}
    if odd := [name for name in forms | output.forms if forms.get(name) != output.forms.get(name)]:
        raise ValueError(
            f"{template.path}: its graph fixes the names, shapes and dtypes of its variables, and {odd[0]!r} would "
            "change. Leave out --dtype and --missing, or write a .safetensors file."
        )
    copy_folder(template.path, path, _of_values(template.path).__contains__)
    _write_values(output, path / _VARIABLES)
    return [f"The graph, with any constants in it, is copied from {template.path}."]


FORMAT = Format("tensorflow", lambda path, _: prefix_of(path), read, write, (".index",), "prefix", stale=stale)
SAVED_MODEL_FORMAT = Format(
    "savedmodel", recognise_saved_model, read, write_saved_model, (), "folder", True, stale=_of_values
)
