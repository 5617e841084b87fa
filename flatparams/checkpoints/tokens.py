"""Pairs the rows of embeddings and output layers by token, where the inputs' tokenizers number them differently."""

from __future__ import annotations

import filecmp
import functools
import importlib
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import configs, pairing
from .checkpoint import Checkpoint
from .entries import Derived, Entry, Form
from .pairing import Cells
from .parsing import check_header, listing, read_object

_PIECES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", *_PIECES, "added_tokens.json", "tokenizer_config.json")
_TABLE = re.compile(
    r"(^|[./])(token_embedding\.weight|(lm_head|predictions|decoder|vocab_projector|embed_out|generator_lm_head)\.bias"
    r"|generator_lm_head\.weight|embed_tokens_per_layer\.weight|final_logits_bias)$"
)
_LARGE = 1000  # a vocabulary of this size is told from a layer's width by its size alone
Vocabulary = dict[str, int]


def _listed(folder: Path) -> Vocabulary | None:
    """Without the tokens that were added later."""
    if (path := folder / "vocab.json").is_file():
        return read_object(path)
    if (path := folder / "vocab.txt").is_file():
        check_header(path.stat().st_size, path)
        with path.open(encoding="utf-8-sig") as lines:
            return {token: number for number, line in enumerate(lines) if (token := line.rstrip())}
    for path in filter(Path.is_file, map(folder.joinpath, _PIECES)):
        try:
            pieces = importlib.import_module("sentencepiece").SentencePieceProcessor(str(path))
        except ImportError:
            raise ValueError(
                f"{path}: the inputs' tokenizers differ, and reading this one needs 'pip install sentencepiece'."
            ) from None
        return {pieces.id_to_piece(number): number for number in range(len(pieces))}
    return None


def _read(folder: Path) -> Vocabulary | None:
    if (path := folder / "tokenizer.json").is_file():
        whole = read_object(path)
        found = whole["model"]["vocab"]
        found = found if isinstance(found, dict) else {token: number for number, (token, _) in enumerate(found)}
        found |= {each["content"]: each["id"] for each in whole.get("added_tokens") or ()}
    elif (found := _listed(folder)) is None:
        return None
    if (path := folder / "added_tokens.json").is_file():
        found |= read_object(path)
    if (path := folder / "tokenizer_config.json").is_file():
        found |= {each["content"]: int(at) for at, each in read_object(path).get("added_tokens_decoder", {}).items()}
    if not found:
        raise ValueError("it has no tokens")
    if not all(type(number) is int and number >= 0 for number in found.values()):
        raise TypeError("an id is not a whole number")
    return found


def vocabulary(folder: Path) -> Vocabulary | None:
    try:
        return _read(folder)
    except (LookupError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        if str(error).startswith(str(folder)):
            raise
        raise ValueError(f"{folder}: its tokenizer is malformed ({type(error).__name__}: {error}).") from None


def _same_files(a: Path, b: Path) -> bool:
    pairs = ((a / name, b / name) for name in _FILES)
    return all(x.is_file() == y.is_file() and (not x.is_file() or filecmp.cmp(x, y, shallow=False)) for x, y in pairs)


def _shape(entry: Entry) -> tuple[int, ...]:
    """With the tokens first. BART keeps a bias as one row."""
    shape = entry.form.shape
    return shape[1:] if len(shape) == 2 and shape[0] == 1 else shape


def _gathered(entry: Entry, rows: Tensor) -> Tensor:
    """Zeros where a number is negative. Consecutive rows are read together."""
    width = math.prod(_shape(entry)[1:])
    values = torch.zeros(len(rows), width, dtype=entry.form.dtype, device="cpu")
    breaks = (rows.diff() != 1) | (rows[:-1] < 0)
    for start, stop in itertools.pairwise([0, *(breaks.nonzero()[:, 0] + 1).tolist(), len(rows)]):
        if stop > start and (first := int(rows[start])) >= 0:
            values[start:stop] = entry.read(first * width, (first + stop - start) * width).view(-1, width)
    return values


class _Table:
    """One tensor in each input, with the template's rows. `rows` has each input's number for each, or -1."""

    def __init__(self, entries: Cells, rows: Sequence[Tensor], weights: Sequence[float]) -> None:
        self.entries, self.rows, self.weights = entries, rows, weights
        # Where a base has a token, a fine-tune without it has not changed it. Where it has none, no input has changed
        # it from their mean. Without a base, the mean of those that have it leaves their mean as it is.
        self.based = len(entries) > len(weights) and entries[-1] is not None
        held = [row >= 0 for row, entry in zip(rows, entries) if entry]
        self.unbased = ~held[-1] if self.based else None
        self.own = [row >= 0 if self.unbased is None else (row >= 0) & ~self.unbased for row in rows]

    def _mean(self, tokens: Tensor) -> Tensor:
        held = [
            (entry, row[tokens], weight) for entry, row, weight in zip(self.entries, self.rows, self.weights) if entry
        ]
        total = torch.stack([weight * _gathered(entry, row).double() for entry, row, weight in held]).sum(0)
        return total / torch.stack([weight * (row >= 0).double() for _, row, weight in held]).sum(0)[:, None]

    def _slice(self, at: int, entry: Entry, first: int, last: int) -> Tensor:
        values = _gathered(entry, self.rows[at][first:last])
        if not len(tokens := (~self.own[at][first:last]).nonzero()[:, 0]):
            return values
        filled = self._mean(tokens + first)
        if self.unbased is not None and (base := self.entries[-1]):
            based = _gathered(base, self.rows[-1][tokens + first]).double()
            filled = torch.where(self.unbased[tokens + first, None], filled, based)
        return values.index_copy_(0, tokens, filled.to(values.dtype))

    def entry(self, at: int, like: Entry) -> Entry | None:
        entry, rows, whole = self.entries[at], self.rows[at], bool(self.own[at].all())
        if entry is None or (whole and entry.form.shape == like.form.shape and bool((rows.diff() == 1).all())):
            return entry
        form = Form(entry.form.dtype, like.form.shape)
        if _shape(like) != like.form.shape:
            return Derived(form, entry.path, lambda *_: self._slice(at, entry, 0, len(rows)))
        return Derived(form, entry.path, functools.partial(self._slice, at, entry))


def _numbers(own: Vocabulary, size: int, other: Vocabulary, other_size: int) -> Tensor:
    """The other's row for each of the template's. Rows that pad a table pair by position."""
    rows = list(range(min(size, other_size))) + [-1] * (size - other_size)
    for number in itertools.chain(own.values(), other.values()):
        if number < size:
            rows[number] = -1
    for token, number in own.items():
        if number < size and other.get(token, other_size) < other_size:
            rows[number] = other[token]
    return torch.tensor(rows, device="cpu")


def _is_table(name: str, entry: Entry, sizes: Sequence[int]) -> bool:
    if not entry.form.averaged or not _shape(entry) or not entry.form.numel:
        return False
    inner = name.rpartition("/")[2]
    if pairing.EMBEDDING.search(inner) or pairing.HEAD.search(inner) or _TABLE.search(inner):
        return not sizes or _shape(entry)[0] >= min(sizes)
    return _shape(entry)[0] in sizes and _shape(entry)[0] >= _LARGE and not re.search(r"\d|pos", inner)


def _pair(
    cells: dict[str, Cells], names: list[str], homes: list[Path | None], lead: int, weights: Sequence[float]
) -> list[str]:
    home = homes[lead]
    if home is None or not names or all(each is None or _same_files(home, each) for each in homes):
        alike = (len({entry.form.shape for entry in cells[name] if entry}) == 1 for name in names)
        if home is None or all(alike):
            return []
    if (own := vocabulary(home)) is None:
        return []
    notes, tables = [], {tuple(cells[name]): cells[name] for name in names}
    rows: dict[tuple[Entry | None, ...], list[Tensor]] = {key: [] for key in tables}
    for at, folder in enumerate(homes):
        found = None if folder is None else own if _same_files(home, folder) else vocabulary(folder)
        if found and (extra := sorted(found.keys() - own.keys(), key=found.__getitem__)):
            notes.append(
                f"The template lacks these tokens of {folder}, which are left out: {listing(map(repr, extra))}."
            )
        for key, entries in tables.items():
            like, entry = entries[lead], entries[at] or entries[lead]
            assert like and entry
            # A table is left for the error about its shape if it has no tokenizer to go by, or another width.
            if _shape(entry)[1:] == _shape(like)[1:] and _shape(entry) and (found or _shape(entry) == _shape(like)):
                rows[key].append(_numbers(own, _shape(like)[0], found or own, _shape(entry)[0]))
    paired = {}
    for key, entries in tables.items():
        if len(rows[key]) == len(homes) and (like := entries[lead]):
            table = _Table(entries, rows[key], weights)
            paired[key] = [table.entry(at, like) for at in range(len(homes))]
    changed = {name: new for name in names if (new := paired.get(tuple(cells[name]), cells[name])) != cells[name]}
    cells |= changed
    return [f"The rows of {listing(map(repr, changed), 3)} are paired by token.", *notes] if changed else notes


def pair_rows(
    cells: dict[str, Cells], checkpoints: Sequence[Checkpoint], lead: int, weights: Sequence[float]
) -> list[str]:
    """Gives each input's tables in `cells` the template's rows, and returns notes. A base is last, unweighted."""
    template = checkpoints[lead]
    sizes = [size for size in configs.settings(template, "vocab_size") if type(size) is int]
    names = [name for name, row in cells.items() if (own := row[lead]) and _is_table(name, own, sizes)]
    # In a pipeline, each text encoder has its tokenizer in a folder beside it.
    groups = {
        sub.name.replace("text_encoder", "tokenizer"): [name for name in names if name.startswith(f"{sub.name}/")]
        for sub in template.components
        if sub.name.startswith("text_encoder")
    }
    notes = []
    for sub, own_names in (groups or {"": names}).items():
        notes += _pair(cells, own_names, [each.home and each.home / sub for each in checkpoints], lead, weights)
    return notes
