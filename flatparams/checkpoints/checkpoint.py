"""The interface of a format: what a file is read into, what one is written from, and the record that has both ways."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from .entries import Entry, Form, Stored

RECIPE_KEY = "flatparams"


def _ties(entries: Mapping[str, Entry]) -> dict[str, str]:
    firsts = {entry: name for name, entry in reversed(list(entries.items()))}
    return {name: firsts[entry] for name, entry in entries.items() if entry.form.numel and firsts[entry] != name}


class Checkpoint(Mapping[str, Tensor]):
    """A state dict whose values stay on disk until they are used. `fp.checkpoints.open` makes one."""

    format: str
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str] | None = None) -> None:
        self.path, self.entries, self.metadata = path, dict(entries), dict(metadata or {})
        self.key: str | None = None  # where the weights are, in a file that holds more
        self.config: dict[str, Any] | None = None  # a Hugging Face model's
        self.choices: list[str] = []  # the keys of its sets of weights, if none of them is the main one
        self.beside: set[str] = set()  # names in sets beside the main one, such as an EMA, which other formats lack
        self.optional: dict[str, str] = {}  # for names that other inputs may well lack: "keep" or "drop" them then
        self.variants: dict[str, str] = {}  # for names in a variant, such as fp16: the same tensor's in the main set
        self.home: Path | None = None  # the folder that has its config and its tokenizer
        self.components: list[Path] = []  # the subfolders of that one which hold a model each
        self.former: dict[str, Entry] = {}  # under the names in the file, where those have been translated
        self.statistics: set[str] = set()  # names of running statistics, if they are not named as torch's are
        # Names that stand for another name's tensor. safetensors' save_model records those that it leaves out.
        self.ties = {name: kept for name, kept in self.metadata.items() if str(kept) in entries and name not in entries}
        self._held: weakref.WeakValueDictionary[Entry, Tensor] = weakref.WeakValueDictionary()
        self.ties |= _ties(entries)
        for name, entry in entries.items():
            if isinstance(entry, Stored) and entry.end > entry.file.size:
                raise ValueError(
                    f"{entry.path}: it is truncated: {name!r} ends at byte {entry.end} of {entry.file.size}."
                )
        if not entries:
            raise ValueError(f"{path}: it holds no tensors.")

    def __getitem__(self, name: str) -> Tensor:
        """A copy, since a mapping of the file would change or vanish when the file is saved again."""
        entry = self.entries[name] if name in self.entries else self.former[name]
        if (tensor := self._held.get(entry)) is None:
            tensor = self._held[entry] = entry.tensor()
        return tensor

    def main(self) -> Checkpoint:
        """Itself without the sets beside the main one."""
        return self.having({name: entry for name, entry in self.entries.items() if name not in self.beside})

    def having(self, entries: Mapping[str, Entry]) -> Checkpoint:
        """A copy with other tensors."""
        changed = copy.copy(self)
        changed.entries, changed.beside = dict(entries), self.beside & entries.keys()
        changed.ties = {name: kept for name, kept in self.ties.items() if kept in entries and name not in self.entries}
        changed.ties |= _ties(entries)
        return changed

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r}: {self.format}, {len(self)} tensors>"


class Output(NamedTuple):
    """A checkpoint that is computed as it is written."""

    template: Checkpoint  # gives all that is not a weight; it may have another format
    forms: dict[str, Form]
    ties: dict[str, str]  # names with the same values as an earlier name
    # The bytes of the named tensors in turn, in one or more pieces each. A piece is valid until the next is asked for.
    pieces: Callable[[Iterable[str]], Iterator[tuple[str, memoryview]]]
    metadata: dict[str, str]
    settings: dict[str, Any]  # what a Hugging Face config must now say
    files: Mapping[str, bytes] = {}  # for a folder: files to add, or to have in place of the template's
    # For a folder: whether to take the template's optimizer and trainer state along. None leaves it to the format.
    resumable: bool | None = None

    def tensors(self, names: Iterable[str]) -> Iterator[tuple[str, Iterator[memoryview]]]:
        """`pieces`, grouped by name."""
        for name, pieces in itertools.groupby(self.pieces(names), lambda piece: piece[0]):
            yield name, (data for _, data in pieces)

    def metadata_for(self, template: Checkpoint) -> dict[str, str]:
        """That of a file which is like this template, and has the output's recipe."""
        kept = {key: value for key, value in template.metadata.items() if "hash" not in key.lower()}
        return {"format": "pt"} | kept | {RECIPE_KEY: self.metadata[RECIPE_KEY]}


class Clearing(NamedTuple):
    stale: list[Path]
    notes: list[str]


class Format(NamedTuple):
    """Each format's module has one of these as `FORMAT`, and `formats.FORMATS` lists them."""

    name: str  # also the `format` of the Checkpoints that it reads
    # What to read, if a path is of this format. Takes the path, which need not exist, and a file's first bytes.
    recognise: Callable[[Path, bytes], Path | None]
    # Takes that path and the keys that choose among its sets of weights. Raises ValueError or OSError, naming it.
    read: Callable[[Path, Sequence[str]], Checkpoint]
    # Writes at a path in an empty folder, all of whose contents are then moved into place. Returns notes for the user.
    write: Callable[[Output, Path], list[str]]
    suffixes: tuple[str, ...] = ()  # those that ask for it in the name of an output
    kind: str = "file"  # what its path names: a "file", a "folder", or the "prefix" of several files
    needs_template: bool = False  # whether it can be written only like a template of its own format
    # The files of an earlier checkpoint at a folder or prefix, which an output there replaces.
    stale: Callable[[Path], Iterable[Path]] = lambda path: ()
    # The same for a folder in which that depends on the output. Takes the written output, which it may still change.
    clear: Callable[[Path, Path], Clearing] = lambda new, old: Clearing([], [])
