"""Hugging Face folders: sets of weights, each in one file or in shards, among configs, tokenizers and other files."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ..memory.layout import plain_name
from . import occupied, roles, safetensors_file
from .checkpoint import Checkpoint, Format, Output
from .containers import copy_file
from .entries import Entry
from .parsing import NoWeights, json_bytes, listing, read_json, read_object
from .roles import Standard

MAX_SHARD = 5_000_000_000
_MAX_LEVELS = 8  # of subfolders


class Formats(NamedTuple):
    """How to handle the weights in a folder, whatever their format."""

    read: Callable[[Path], Checkpoint]
    write: Callable[[Output, Path], list[str]]  # in the template's format
    claims: Callable[[Path], bool]  # whether a subfolder is of another format


class Part(NamedTuple):
    """One set of weights."""

    checkpoint: Checkpoint
    file: Path  # the one that holds or lists it, below the folder
    standard: Standard | None  # the name to write safetensors under, or None to write a file like its own

    @property
    def files(self) -> set[Path]:
        return {self.checkpoint.path, *(entry.path for entry in self.checkpoint.entries.values())}


def read_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.json"
    return read_object(path) if path.is_file() else None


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


def _read_shards(index: Path, read_file: Callable[[Path], Checkpoint]) -> Checkpoint:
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


def _prefix(path: Path) -> str:
    return f"{path.as_posix()}/" if path.parts else ""


def _components(folder: Path) -> list[Path]:
    """The subfolders of a diffusers pipeline, or of a checkpoint from its training scripts."""
    index = folder / "model_index.json"
    listed = read_object(index) if index.is_file() else {}
    subs = (path for path in sorted(folder.iterdir()) if path.name in listed or roles.COMPONENT.fullmatch(path.name))
    return [Path(path.name) for path in subs if path.is_dir()]


def holds_weights(folder: Path) -> bool:
    files = (path for sub in (Path(), *_components(folder)) for path in (folder / sub).iterdir())
    return any(roles.is_weights(path) or path.name in roles.LORA_FILES for path in files)


def _main_file(folder: Path) -> Path | None:
    """The file that holds or lists the weights that `from_pretrained` loads."""
    config = read_config(folder)
    if config and (named := config.get("transformers_weights")):
        return folder / _inside(named, folder / "config.json")
    if found := [path for standard, path in roles.standard_sets(folder).items() if not standard.number]:
        return found[0]
    files = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    indexes = [path for path in files if roles.INDEX.search(path.name)]
    if not indexes and any(map(roles.is_weights, files)):
        raise ValueError(f"{folder}: it has shards, but no *.index.json that lists them.")
    found = indexes or [path for path in files if path.suffix.lower() == ".safetensors" and config is not None]
    return found[0] if len(found) == 1 else None


def _shapes(checkpoints: Iterable[Checkpoint]) -> set[tuple[int, ...]]:
    return {entry.form.shape for checkpoint in checkpoints for entry in checkpoint.entries.values()}


class _Survey:
    """Sorts all that lies under a folder."""

    def __init__(self, folder: Path, index: Path | None, formats: Formats) -> None:
        self.folder, self.formats, self.modules = folder, formats, _modules(folder)
        self.parts: dict[str, Part] = {}  # by what starts their names
        self.copied: list[Path] = []
        self.training: list[Path] = []
        self.left: list[Path] = []  # weights in other formats
        self.notes: list[str] = []
        self.spares: dict[str, str] = {}
        for sub in dict.fromkeys([*self.modules, *_components(folder)]):
            if file := index if index and not sub.parts else _main_file(folder / sub):
                self.parts[_prefix(sub)] = self._part(file)
        if not self.parts and (file := next(filter(Path.is_file, map(folder.joinpath, roles.LORA_FILES)), None)):
            self.parts[""] = self._part(file)
        self.main, self._taken = list(self.parts), set[Path]().union(*(part.files for part in self.parts.values()))
        self._shapes = _shapes(part.checkpoint for part in self.parts.values())
        # accelerate's and the Trainer's FSDP checkpoints have their weights under other names alone.
        if self.parts or any(path.name.startswith("pytorch_model_fsdp") for path in folder.iterdir()):
            self._visit(folder, ())
        if not self.parts:
            names = listing(sorted(each.name for each in folder.iterdir())) or "nothing"
            raise ValueError(
                f"{folder}: this folder has no model.safetensors, pytorch_model.bin or shard index; it holds {names}. "
                "Name a checkpoint in it, or take a run's newest with --last."
            )
        self.main = self.main or list(self.parts)[:1]

    def _part(self, file: Path) -> Part:
        sharded = bool(roles.INDEX.search(file.name))
        checkpoint = _read_shards(file, self.formats.read) if sharded else self.formats.read(file)
        relative, config = file.relative_to(self.folder), read_config(file.parent)
        # A library loads safetensors wherever it loads a .bin, but a program of the user's may name the file.
        hosted = config is not None or (file.parent / "adapter_config.json").exists()
        hosted |= bool(relative.parent.parts) and relative.parent in self.modules
        plain = not (checkpoint.choices or checkpoint.beside or (config or {}).get("transformers_weights"))
        return Part(checkpoint, relative, Standard.of(file.name) if plain and (hosted or sharded) else None)

    def _add(self, file: Path, label: str) -> None:
        """A file beside the main weights is a further set, or else data, such as a speaker's voice."""
        relative = file.relative_to(self.folder)
        try:
            part = self._part(file)
        except ValueError as error:
            if Standard.of(file.name) or file.is_dir():
                raise
            if not isinstance(error, NoWeights):
                self.notes.append(f"{relative} is copied, not combined: {error}")
            return self.copied.append(relative)
        named = any(name.endswith(("weight", "bias")) for name in part.checkpoint)
        shapes = _shapes([part.checkpoint]) - {()}
        mirrors = 2 * len(shapes & self._shapes) > len(shapes)
        if not (named or (shapes <= self._shapes and len(shapes) > 1) or Standard.of(file.name) or file.is_dir()):
            return self.copied.append(relative)
        prefix = _prefix(relative.with_name(label))
        self.parts[prefix], self.spares[prefix] = part, "drop" if mirrors else "keep"
        self._taken |= part.files

    def _is_network(self, file: Path) -> bool:
        """For a file that is named like a trainer's state."""
        with suppress(ValueError, OSError):
            names = () if roles.NUMBERED_STATE.fullmatch(file.name) else self.formats.read(file)
            return any(name.endswith(("weight", "bias")) for name in names)
        return False

    def _visit(self, folder: Path, above: tuple[Path, ...]) -> None:
        if folder.resolve() in above or len(above) > _MAX_LEVELS:
            return
        for standard, file in roles.standard_sets(folder).items():
            if file not in self._taken:
                self._add(file, "".join(standard))
        for path in sorted(folder.iterdir(), key=lambda path: (not roles.INDEX.search(path.name), path)):
            relative, name = path.relative_to(self.folder), path.name
            if path in self._taken or Standard.of(name) or roles.HISTORY.fullmatch(name):
                continue
            if roles.TRAINING_STATE.fullmatch(name) and not self._is_network(path):
                self.training.append(relative)
            elif roles.OTHER_FORMATS.fullmatch(name):
                self.left.append(relative)
            elif path.is_dir() and not self.formats.claims(path):
                self._visit(path, (*above, folder.resolve()))
            elif path.is_dir() or (path.is_file() and (roles.TENSORS.fullmatch(name) or roles.INDEX.search(name))):
                self._add(path, name)
            elif path.is_file():
                self.copied.append(relative)


class Folder(Checkpoint):
    format = "huggingface"

    def __init__(self, survey: _Survey) -> None:
        self.survey, self.parts = survey, survey.parts
        entries = {
            prefix + name: entry
            for prefix, part in self.parts.items()
            for name, entry in part.checkpoint.entries.items()
        }
        super().__init__(survey.folder, entries, self.parts[survey.main[0]].checkpoint.metadata)
        self.home, self.config = survey.folder, read_config(survey.folder)
        self.components = [Path(prefix) for prefix in survey.main if prefix and (self.path / prefix).is_dir()]
        for prefix, part in self.parts.items():
            self.ties |= {prefix + name: prefix + kept for name, kept in part.checkpoint.ties.items()}
            self.statistics |= {prefix + name for name in part.checkpoint.statistics}
            if prefix in survey.main:
                continue
            self.beside |= {prefix + name for name in part.checkpoint}
            self.optional |= {prefix + name: survey.spares[prefix] for name in part.checkpoint}
            if (standard := Standard.of(part.file.name)) and standard.variant and not standard.number:
                self.variants |= {prefix + name: _prefix(part.file.parent) + name for name in part.checkpoint}


def _read(formats: Formats, path: Path, keys: Sequence[str]) -> Folder:
    """`path` is the folder or its index. A key may name one component of a pipeline."""
    if not path.is_dir():
        return Folder(_Survey(path.parent, path, formats))
    chosen = len(keys) == 1 and Path(keys[0]) in _components(path)
    return Folder(_Survey(path / keys[0] if chosen else path, None, formats))


def _write_shards(output: Output, path: Path, standard: Standard | None) -> None:
    """`path` is that of the template's file. Without a standard name it is an index, and keeps its name."""
    # from_pretrained finds no weights under a wrapper's prefix.
    names = {name: plain_name(name) for name in output.forms}
    names = names if len(set(names.values())) == len(names) else {name: name for name in names}
    shards: list[dict[str, str]] = []
    room = 0
    for name, stored in names.items():
        if not shards or output.forms[name].nbytes > room:
            shards.append({})
            room = MAX_SHARD
        shards[-1][name] = stored
        room -= output.forms[name].nbytes
    stem = "".join(standard) if standard else path.name.partition(".")[0]
    if standard and len(shards) == 1:
        safetensors_file.write(output, path.with_name(f"{stem}.safetensors"), shards[0])
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        safetensors_file.write(output, path.with_name(file), shard)
        places |= dict.fromkeys(shard.values(), file)
    if standard:
        path = path.with_name(f"{standard.stem}{standard.number}.safetensors.index{standard.variant}.json")
    size = sum(form.nbytes for form in output.forms.values())
    path.write_bytes(json_bytes({"metadata": {"total_size": size}, "weight_map": places}))


def updated(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The configs of a model's parts, which lie within its own, have their own copies of some settings."""
    return {
        key: updated(value, settings) if isinstance(value, dict) else settings.get(key, value)
        for key, value in config.items()
    }


def _within(output: Output, prefix: str, names: Sequence[str], part: Part, is_first: bool) -> Output:
    """Some of the output, under the names that the part has."""

    def pieces(asked: Iterable[str]) -> Iterator[tuple[str, memoryview]]:
        return ((name.removeprefix(prefix), data) for name, data in output.pieces(prefix + name for name in asked))

    forms = {name.removeprefix(prefix): output.forms[name] for name in names}
    firsts = {output.ties.get(prefix + name, prefix + name): name for name in reversed(forms)}
    kept = {name: firsts[output.ties.get(prefix + name, prefix + name)] for name in forms}
    ties = {name: first for name, first in kept.items() if first != name}
    # The folder's metadata is its first part's, and may have been changed, as for an adapter's new rank.
    metadata = output.metadata if is_first else output.metadata_for(part.checkpoint)
    return output._replace(template=part.checkpoint, forms=forms, ties=ties, pieces=pieces, metadata=metadata, files={})


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=lambda *paths: _copy(*map(Path, paths)))
    else:
        copy_file(source, target)


def _write(formats: Formats, output: Output, path: Path) -> list[str]:
    template = output.template
    assert isinstance(template, Folder)
    survey, notes = template.survey, list(template.survey.notes)
    # A folder that no from_pretrained loads is there to resume from.
    hosted = any(part.standard for part in survey.parts.values()) or template.config is not None
    resumable = not hosted if output.resumable is None else output.resumable
    path.mkdir(parents=True, exist_ok=True)
    for file in (*survey.copied, *(survey.training if resumable else ())):
        _copy(template.path / file, path / file)
    for sub in (Path(), *survey.modules, *template.components):
        (path / sub).mkdir(parents=True, exist_ok=True)
        if (config := read_config(template.path / sub)) is not None:
            # A config that does not mention tying gets its model's default, which is to tie.
            untied = {key: value for key, value in output.settings.items() if key == "tie_word_embeddings"}
            config = updated(config, output.settings) | ({} if sub.parts else untied)
            (path / sub / "config.json").write_bytes(json_bytes(config))
    names: dict[str, list[str]] = {prefix: [] for prefix in sorted(template.parts, key=len, reverse=True)}
    for name in output.forms:
        if (prefix := next(filter(name.startswith, names), None)) is None:
            raise ValueError(f"{template.path}: it has no place for {name!r}. Pass --missing drop to leave it out.")
        names[prefix].append(name)
    left = list(survey.left)
    for prefix, part in template.parts.items():
        target, inner = path / part.file, _within(output, prefix, names[prefix], part, prefix == survey.main[0])
        target.parent.mkdir(parents=True, exist_ok=True)
        if not inner.forms:
            left.append(part.file)
        elif part.standard or roles.INDEX.search(part.file.name):
            _write_shards(inner, target, part.standard)
        else:
            notes += formats.write(inner, target)
    for name, contents in output.files.items():
        (path / name).write_bytes(contents)
    if left:
        notes.append(
            f"These files of the template have weights that were not combined, and are left out: {listing(left)}."
        )
    if not resumable and any(file.name.startswith("optimizer") for file in survey.training):
        remedy = " --resumable takes them along." if output.resumable is None else ""
        notes.append(f"The template's optimizer and trainer state are left out.{remedy}")
    return notes


def recognise(path: Path, start: bytes) -> Path | None:
    return path if path.is_dir() or (start and roles.INDEX.search(path.name)) else None


def format_over(formats: Formats) -> Format:
    read, write = functools.partial(_read, formats), functools.partial(_write, formats)
    return Format("huggingface", recognise, read, write, kind="folder", needs_template=True, clear=occupied.clear)
