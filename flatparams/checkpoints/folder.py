"""Hugging Face folders: weights in one file or in shards that an index lists, beside a config and a tokenizer."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from ..memory.layout import plain_name
from . import safetensors_file
from .checkpoint import Checkpoint, Format, Output
from .entries import Entry
from .parsing import listing, read_json, read_object

MAX_SHARD = 5_000_000_000
INDEX = ".index.json"
# In the order in which the libraries look for them.
_STANDARD = [
    f"{stem}{suffix}{index}"
    for stems, suffix in (
        (("model", "diffusion_pytorch_model", "adapter_model"), ".safetensors"),
        (("pytorch_model", "diffusion_pytorch_model", "adapter_model"), ".bin"),
    )
    for stem in stems
    for index in ("", INDEX)
]
_WEIGHTS = re.compile(r"(?P<stem>(diffusion_)?pytorch_model|(adapter_)?model)\b.*\.(safetensors|bin)\b.*", re.I)
SHARD = re.compile(r"-\d+-of-\d+\.")
# Only text and tokenizers are carried over, so no copy of the first input's weights comes along in another format.
_CARRIED = re.compile(r"[^.].*\.(json|txt|jinja|model(\.v\d+)?|spm|bpe|codes|tiktoken|py)|(LICEN[CS]E|NOTICE).*", re.I)
_LEFT = re.compile(r"trainer_state\.json|.*results.*|.*\.index\..*|zero_to_fp32\.py", re.I)

Reader = Callable[[Path], Checkpoint]


class Folder(Checkpoint):
    format = "huggingface"

    def __init__(self, path: Path, parts: dict[Path, Checkpoint]) -> None:
        """`parts` has the weights of the folder itself and of its subfolders, whose paths start their names."""
        self.parts = parts
        entries = {_joined(sub, name): entry for sub, part in parts.items() for name, entry in part.entries.items()}
        super().__init__(path, entries, next(iter(parts.values())).metadata)
        self.config = read_config(path)


def _joined(sub: Path, name: str) -> str:
    return f"{sub.as_posix()}/{name}" if sub.parts else name


def read_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.json"
    return read_object(path) if path.is_file() else None


def is_weights(path: Path) -> bool:
    return bool(_WEIGHTS.fullmatch(path.name))


def _inside(name: Any, listed_in: Path) -> Path:
    """Judged by the name alone: in the hub's cache every file is a link to somewhere else."""
    if not isinstance(name, str) or "\0" in name:
        raise ValueError(f"{listed_in}: it is malformed: {name!r} is not the name of a file.")
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise ValueError(f"{listed_in}: it points outside its folder, to {name!r}.")
    return Path(name)


def _modules(folder: Path) -> list[Path]:
    """The folder itself, and the subfolders that sentence-transformers keeps further layers in."""
    path = folder / "modules.json"
    listed = read_json(path) if path.is_file() else []
    subs = (
        [_inside(each.get("path"), path) for each in listed if isinstance(each, dict)] if type(listed) is list else []
    )
    return [sub for sub in dict.fromkeys([Path(), *subs]) if (folder / sub).is_dir()]


def _find_weights(folder: Path) -> Path | None:
    """The file that holds or lists a folder's weights."""
    files = {path.name.lower(): path for path in sorted(folder.iterdir()) if not path.name.startswith(".")}
    for name in _STANDARD:
        if name in files:
            return files[name]
    indexes = [path for name, path in files.items() if name.endswith(INDEX)]
    found = indexes or [
        path for name, path in files.items() if name.endswith(".safetensors") and "config.json" in files
    ]
    if not indexes and any(SHARD.search(name) and is_weights(path) for name, path in files.items()):
        raise ValueError(f"{folder}: it has shards, but no *{INDEX} that lists them.")
    return found[0] if len(found) == 1 else None


def _read_shards(index: Path, read_file: Reader) -> Checkpoint:
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index}: it is malformed: it needs a 'weight_map' from tensor names to files.")
    shards: dict[Path, Checkpoint] = {}
    entries: dict[str, Entry] = {}
    for name, place in places.items():
        path = index.parent / _inside(place, index)
        if path not in shards:
            if not path.is_file():
                raise FileNotFoundError(f"{index}: it lists the shard {place!r}, which is missing.")
            shards[path] = read_file(path)
        if name not in shards[path]:
            raise ValueError(f"{index}: it says that {name!r} is in {place!r}, which has no such tensor.")
        entries[name] = shards[path].entries[name]
    # transformers loads all that a shard holds, listed or not.
    held = {name: entry for path in sorted(shards) for name, entry in shards[path].entries.items()}
    return Checkpoint(index, held | entries, shards[min(shards)].metadata)


def read(path: Path, read_file: Reader) -> Folder:
    """`path` is the folder or its index."""
    folder = path if path.is_dir() else path.parent
    parts = {}
    for sub in _modules(folder):
        found = _find_weights(folder / sub) if sub.parts or path is folder else path
        if found:
            parts[sub] = _read_shards(found, read_file) if found.name.lower().endswith(INDEX) else read_file(found)
    if not parts:
        names = listing(sorted(each.name for each in folder.iterdir())) or "nothing"
        raise ValueError(
            f"{folder}: this folder has no model.safetensors, pytorch_model.bin or shard index; it holds {names}. "
            "Name a checkpoint in it, or take a run's newest with --last."
        )
    return Folder(folder, parts)


def stale(folder: Path) -> Iterator[Path]:
    """The weights in a folder that an output replaces."""
    for sub in _modules(folder):
        for path in (folder / sub).iterdir():
            if SHARD.sub(".", path.name) in _STANDARD and not path.name.startswith("adapter"):
                yield path


def _write_json(value: Any, path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _write_shards(output: Output, names: dict[str, str], folder: Path, stem: str) -> None:
    shards: list[dict[str, str]] = []
    room = 0
    for name, stored in names.items():
        if not shards or output.forms[name].nbytes > room:
            shards.append({})
            room = MAX_SHARD
        shards[-1][name] = stored
        room -= output.forms[name].nbytes
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        safetensors_file.write(output, folder / file, shard)
        places |= dict.fromkeys(shard.values(), file)
    if len(shards) > 1:
        size = sum(output.forms[name].nbytes for name in names)
        _write_json({"metadata": {"total_size": size}, "weight_map": places}, folder / f"{stem}.safetensors{INDEX}")


def _updated(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The configs of a model's parts, which lie within its own, have their own copies of some settings."""
    return {
        key: _updated(value, settings) if isinstance(value, dict) else settings.get(key, value)
        for key, value in config.items()
    }


def write(output: Output, path: Path) -> list[str]:
    first, rest = output.template, dict.fromkeys(output.forms)
    assert isinstance(first, Folder)
    for sub in _modules(first.path):
        (path / sub).mkdir(parents=True, exist_ok=True)
        for file in (first.path / sub).iterdir():
            if _CARRIED.fullmatch(file.name) and not _LEFT.fullmatch(file.name) and file.is_file():
                shutil.copyfile(file, path / sub / file.name)
    if (templates := first.path / "additional_chat_templates").is_dir():
        shutil.copytree(templates, path / templates.name, copy_function=shutil.copyfile)
    if first.config is not None:
        # A config that does not mention tying gets its model's default, which is to tie.
        untied = {key: value for key, value in output.settings.items() if key == "tie_word_embeddings"}
        _write_json(_updated(first.config, output.settings) | untied, path / "config.json")
    for sub, part in reversed(first.parts.items()):
        prefix = _joined(sub, "")
        names = {name: name.removeprefix(prefix) for name in rest if name.startswith(prefix)}
        rest = {name: None for name in rest if name not in names}
        # from_pretrained finds no weights under a wrapper's prefix.
        plain = {name: plain_name(stored) for name, stored in names.items()}
        stem = next((stem for stem in ("diffusion_pytorch_model", "adapter_model") if stem in part.path.name), "model")
        _write_shards(output, plain if len(set(plain.values())) == len(names) else names, path / sub, stem)
    for name, contents in output.files.items():
        (path / name).write_bytes(contents)
    return []


def recognise(path: Path, start: bytes) -> Path | None:
    return path if path.is_dir() or (start and path.name.lower().endswith(INDEX)) else None


def format_over(read_file: Reader) -> Format:
    """`read_file` reads the files of weights in a folder, whatever their format."""
    return Format(
        "huggingface", recognise, lambda path, _: read(path, read_file), write, (), "folder", True, stale=stale
    )
