"""Turns what a user types for an input into paths: a pattern that no shell has expanded, or a model's id on the hub."""

from __future__ import annotations

import glob
import importlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from . import folder, formats
from .formats import PathLike

_SCHEME = re.compile(r"hf://|https://(huggingface|hf)\.co/")
_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?/?")
_UNUSED = ["*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf", "*.tflite", "*.ckpt", "*.pth", "*.md"]
_UNUSED += [f"{sub}/*" for sub in ("onnx", "openvino", "coreml", "original", "runs", "checkpoint-*")]


def _exists(path: Path) -> bool:
    return os.path.lexists(path) or formats.recognise(path) is not None


def _download(text: str, repo: str, revision: str | None) -> Path:
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError:
        raise FileNotFoundError(
            f"{text}: there is no such file or folder. For a model on the hub, run 'pip install huggingface_hub'."
        ) from None
    try:
        # Many models have their weights twice, so .bin files are fetched only if there are no others.
        path = Path(hub.snapshot_download(repo, revision=revision, ignore_patterns=[*_UNUSED, "*.bin"]))
        if not any(path.rglob("*.safetensors")) or (path / "modules.json").exists() or not folder.holds_weights(path):
            spared = ["pytorch_model*.bin"] if any(path.glob("*.safetensors")) else []
            path = Path(hub.snapshot_download(repo, revision=revision, ignore_patterns=_UNUSED + spared))
    except Exception as error:  # the errors of its HTTP client share no base with its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise FileNotFoundError(
            f"{text}: there is no such file or folder, and the hub gave no model of that name ({cause})."
        ) from None
    return path


def local(given: PathLike) -> Path:
    """Only text can name a model on the hub: "owner/name" if no folder "owner" is here, or "hf://name" in any case."""
    path = Path(os.path.expanduser(given))
    if not isinstance(given, str) or _exists(path):
        return path
    scheme = _SCHEME.match(given)
    found = _ID.fullmatch(given[scheme.end() :] if scheme else given)
    if found and (scheme or not (formats.suffix_of(path) or os.path.lexists(path.parts[0]))):
        if scheme or "/" in found["repo"]:
            return _download(given, found["repo"], found["revision"])
        raise FileNotFoundError(f"{given}: there is no such file or folder. For a model on the hub, type hf://{given}.")
    return path


def _naturally(path: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path))]


def _expanded(given: PathLike) -> list[Path]:
    """A pattern's matches are in the order of their numbers: 9, 10, 11."""
    path = Path(os.path.expanduser(given))
    if _exists(path) or glob.escape(str(path)) == str(path):
        return [local(given)]
    matches = sorted(glob.glob(str(path), recursive=True), key=_naturally)
    if not matches:
        raise FileNotFoundError(f"{given}: there is no such file or folder, and none matches it as a pattern.")
    return list(dict.fromkeys(formats.prefix_or(Path(each)) for each in matches))


def inputs(paths: Iterable[PathLike] | PathLike) -> list[Path]:
    typed = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    if not (found := [path for each in typed for path in _expanded(each)]):
        raise ValueError("There is nothing to combine: the list of checkpoints is empty.")
    # A shell's pattern gives every file of a TensorFlow checkpoint, and those count as one input.
    first: dict[Path, Path] = {}
    return [path for path in found if first.setdefault(formats.prefix_or(path), path) == path]


def label(path: Path) -> Path:
    """The hub's cache names a model's folder by a hash, which tells a reader nothing."""
    found = re.search(r"models--(.+)/snapshots/[0-9a-f]{40}$", path.as_posix())
    return Path(found[1].replace("--", "/")) if found else path
