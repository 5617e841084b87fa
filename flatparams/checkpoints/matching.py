"""Decides what becomes of each tensor of several checkpoints, and refuses those that cannot be combined."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import NamedTuple

from ..averaging.lora import is_factor
from ..memory.layout import plain_name
from . import configs, pairing, tokens
from .checkpoint import Checkpoint
from .entries import Entry, Form, dtype_name
from .pairing import Cells
from .parsing import listing
from .streaming import Row

MISSING = ("error", "keep", "drop")
_PACKED_INTEGERS = re.compile(r"(^|\.)(weight|qweight|qzeros|weight_packed|W_q)$|_blocks$")
_QUANTIZER_STATE = re.compile(r"\.(quant_state\.|(nested_)?absmax$|SCB$)")
_CLASSIFIER = re.compile(r"(\w*classifier|score|head|fc|qa_outputs)\.")


class Choice(NamedTuple):
    """Which tensors to combine, and what to do about those that only some inputs have."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    missing: str = "error"

    def passed(self, cells: Mapping[str, Cells], template: Checkpoint) -> set[str]:
        """The names that are left as the template has them."""
        found = _matching(self.exclude, "--exclude", cells, template)
        return found | (cells.keys() - _matching(self.include, "--include", cells, template)) if self.include else found


class Match(NamedTuple):
    """Where one of the output's tensors comes from."""

    form: Form
    row: Row  # with a base first
    # None if all inputs have their part in it. Otherwise it is the mean of the sources with these numbers.
    holders: tuple[int, ...] | None


class Matched(NamedTuple):
    tensors: dict[str, Match]  # under the template's names
    untied: bool  # whether the output layer differs from the embedding, although some input ties the two
    notes: list[str]


def _refuse_packed(checkpoint: Checkpoint) -> None:
    remedy = "Packed weights cannot be averaged: use the model as it was before quantizing."
    for name, entry in checkpoint.entries.items():
        form = entry.form
        packed = form.dtype.itemsize == 1 if form.averaged else len(form.shape) > 1 and _PACKED_INTEGERS.search(name)
        if packed or _QUANTIZER_STATE.search(name):
            remedy += f" --exclude '{name.rpartition('/')[0]}/*' copies this file." if "/" in name else ""
            raise ValueError(f"{checkpoint.path}: {name!r} ({dtype_name(form.dtype)}) is quantized. {remedy}")
    if any(configs.settings(checkpoint, "quantization_config")):
        raise ValueError(f"{checkpoint.path}: its config says that it is quantized. {remedy}")


def _refuse_factors(checkpoint: Checkpoint) -> None:
    if name := next(filter(is_factor, checkpoint), None):
        raise ValueError(
            f"{checkpoint.path}: {name!r} is a factor of a LoRA adapter, and the mean of factors is not the mean of "
            "updates. Average adapters only with other adapters, or fold one into its base first: "
            "flatparams merge LORA --base BASE."
        )


def _matching(globs: Iterable[str], option: str, cells: Mapping[str, Cells], template: Checkpoint) -> set[str]:
    """A glob may leave out the key of a set or the name of a file. One name of a tied weight stands for all."""
    starts = tuple(f"{label}." for label in template.choices)

    def spellings(name: str) -> list[str]:
        if name in template.beside:
            return pairing.tails(name)
        inner = [name.rpartition("/")[2] if template.components else name]
        inner += [name.removeprefix(start) for start in starts]
        return [name, *inner, *map(plain_name, inner)]

    found: set[str] = set()
    for glob in globs:
        names = {name for name in cells if any(each == glob or fnmatchcase(each, glob) for each in spellings(name))}
        if not names:
            raise ValueError(f"{option} {glob!r} matches no tensor. The names start with {listing(cells, 3)}.")
        found |= names
    rows = {tuple(cells[name]) for name in found}
    return {name for name in cells if tuple(cells[name]) in rows}


def _check_forms(name: str, entries: Cells, checkpoints: Sequence[Checkpoint], lead: int) -> None:
    held = [(entry.form, each.path) for entry, each in zip(entries, checkpoints) if entry]
    like, holder = (entry.form, checkpoints[lead].path) if (entry := entries[lead]) else held[0]
    remedy = f"--exclude '{name}' keeps the template's."
    for form, path in held:
        if form.shape != like.shape:
            raise ValueError(f"{name!r} has shape {like.shape} in {holder} and {form.shape} in {path}. {remedy}")
        if (form.averaged, form.dtype.is_complex) != (like.averaged, like.dtype.is_complex):
            raise ValueError(
                f"{name!r} is {dtype_name(like.dtype)} in {holder} and {dtype_name(form.dtype)} in {path}. {remedy}"
            )


def _lacking(names: Sequence[str], cells: Mapping[str, Cells], checkpoints: Sequence[Checkpoint]) -> ValueError:
    entries = cells[names[0]]
    like, holder = next((entry.form, each.path) for entry, each in zip(entries, checkpoints) if entry)
    others = f" Not all inputs have {listing(map(repr, names[1:]), 3)} either." if names[1:] else ""
    untranslated = configs.same_architecture(checkpoints[0], checkpoints[-1]) and not find_spec("transformers")
    hint = " If it has an older name for it, 'pip install transformers' lets that be translated." * untranslated
    return ValueError(
        f"{checkpoints[entries.index(None)].path}: it lacks {names[0]!r}, which {holder} has with shape {like.shape}."
        f"{others} --missing keep takes such weights from the inputs that have them, --missing drop leaves them out, "
        f"and --exclude GLOB keeps the template's.{hint}"
    )


def _untied(cells: Mapping[str, Cells], checkpoints: Sequence[Checkpoint], lead: int) -> bool:
    own = {name: entry for name, row in cells.items() if all(row) and (entry := row[lead])}
    embeddings = pairing.embeddings_in(checkpoints[lead])
    for head in filter(pairing.HEAD.search, own):
        embedding = pairing.embedding_for(head, own[head], own, embeddings)
        if embedding is None or head in checkpoints[lead].beside or own[head].form.shape != own[embedding].form.shape:
            continue
        shared = [a == b for a, b in zip(cells[head], cells[embedding])]
        # An input that ties them may also store both, as equal copies.
        tied = [same or configs.ties_head(checkpoint) for same, checkpoint in zip(shared, checkpoints)]
        if all(shared) or not any(tied) or (all(tied) and not any(shared)):
            continue
        if not any(any(configs.settings(each, "is_encoder_decoder")) for each in checkpoints):
            return True
        # transformers 5 calls every T5 tied, and unties one whose file has both.
        if any(shared) and not all(tied):
            raise ValueError(
                f"{checkpoints[tied.index(True)].path} ties {head!r} to the embedding and "
                f"{checkpoints[tied.index(False)].path} does not. An encoder-decoder such as T5 scales its output "
                "only when it is tied, so they cannot be combined."
            )
    return False


def _without_unused(base: Checkpoint, sources: Sequence[Checkpoint]) -> Checkpoint:
    """A pretrained model has heads, such as BERT's for masked words, that a fine-tune for another task does not."""
    used = {plain_name(name) for source in sources for name in source}
    modules = set(map(pairing.module_of, used))

    def stays(name: str) -> bool:
        # A fine-tune may store a tied weight under another of its names.
        tied = name in base.ties or pairing.EMBEDDING.search(name) or pairing.HEAD.search(name)
        return name in used or (pairing.module_of(name) in modules and not tied and not name.endswith("decoder.bias"))

    return base.having({name: entry for name, entry in base.entries.items() if stays(plain_name(name))})


def _new_heads(cells: Mapping[str, Cells], base: Checkpoint) -> set[str]:
    """The tensors of modules that the fine-tunes have and the base does not, or has for another number of classes."""
    modules = {pairing.module_of(plain_name(name)) for name in base}
    found = set()
    for name, (*tuned, based) in cells.items():
        if not (first := tuned[0]) or not all(tuned):
            continue
        absent = based is None and pairing.module_of(plain_name(name)) not in modules
        if absent or (based and based.form.shape != first.form.shape and _CLASSIFIER.match(plain_name(name))):
            found.add(name)
    sizes = {name: row[0].form.numel for name, row in cells.items() if row[0]}
    # If most of a model is new, the names have not been understood.
    return found if 2 * sum(sizes[name] for name in found) < sum(sizes.values()) else set()


def match(
    sources: Sequence[Checkpoint], base: Checkpoint | None, lead: int, choice: Choice, weights: Sequence[float]
) -> Matched:
    """`lead` is the template's number among the sources. `weights` serve the tokens that only some of them have."""
    template, count, notes = sources[lead], len(sources), []
    checkpoints = [pairing.aligned(source, template) for source in sources]
    tuned = base is not None and configs.same_architecture(base, template)
    if base is not None:
        base = pairing.aligned(base, template, is_base=True)
        whole, base = base, _without_unused(base, checkpoints) if tuned else base
        checkpoints.append(base)
        if left := [name for name in whole if name not in base and not pairing.CONSTANT.search(name)]:
            notes.append(f"Only the base has these, which are left out: {listing(map(repr, left), 3)}.")
    # The template goes first, so that the names have its order and its spelling.
    order = [lead, *(at for at in range(len(checkpoints)) if at != lead)]
    paired = pairing.pair([checkpoints[at] for at in order])
    cells = {name: [row[order.index(at)] for at in range(len(order))] for name, row in paired.items()}
    passed = choice.passed(cells, template)
    forms = {name: next(filter(None, (row[lead], *row))).form for name, row in cells.items()}
    combined = {name: row for name, row in cells.items() if name not in passed}
    unused = {entry for name in passed for entry in cells[name]}
    for checkpoint in checkpoints:
        used = checkpoint.having({name: entry for name, entry in checkpoint.entries.items() if entry not in unused})
        _refuse_packed(used)
        if len(checkpoints) > 1:
            _refuse_factors(used)
    untied = _untied(combined, checkpoints, lead)
    notes += tokens.pair_rows(combined, checkpoints, lead, weights)
    heads = _new_heads(combined, base) if base is not None and tuned else set()
    tensors: dict[str, Match] = {}
    lacking, dropped, partial = list[str](), list[str](), list[str]()
    for name, entries in (cells | combined).items():
        own, form = cells[name][lead], forms[name]
        constant = not form.averaged or (template.config is not None and pairing.CONSTANT.search(name))
        missing = template.optional.get(name, "error") if choice.missing == "error" else choice.missing
        if name in passed or (constant and not all(entries[:count]) and missing != "drop"):
            tensors |= {name: Match(form, (own,), (lead,))} if own else {}
            continue
        if based := base is not None and name not in heads and entries[-1]:
            _check_forms(name, entries, checkpoints, lead)
        else:
            _check_forms(name, entries[:count], checkpoints, lead)
        holders = tuple(at for at in range(count) if entries[at])
        row: Row = tuple(filter(None, entries[:count]))
        # A base has no part in a further set that it does not have, as it has none in a new head.
        complete = len(row) == count and (base is None or based or constant or name in heads or name in template.beside)
        partial += [name] if not complete and choice.missing == "keep" else []
        if not complete and missing != "keep":
            (lacking if missing == "error" else dropped).append(name)
        elif not form.averaged:
            tensors[name] = Match(row[-1].form, row[-1:], holders[-1:])
        elif based:
            # A fine-tune that lacks it has not changed it.
            filled: list[Entry] = [entry or based for entry in entries[:count]]
            tensors[name] = Match(form, (based, *filled), None)
        else:
            tensors[name] = Match(form, row, None if base is None and complete else holders)
    if lacking:
        raise _lacking(lacking, cells, checkpoints)
    if not any(name not in passed for name in tensors):
        raise ValueError("There is nothing to combine: every tensor is excluded, or missing from some input.")
    if heads:
        notes.append(f"The base has no {listing(map(repr, sorted(heads)), 3)}, so each is the mean of the fine-tunes'.")
    if partial:
        notes.append(f"Not all inputs have these, which come from those that do: {listing(map(repr, partial), 3)}.")
    if dropped:
        notes.append(f"Not all inputs have these, which are left out: {listing(map(repr, dropped), 3)}.")
    return Matched(tensors, untied, notes)
