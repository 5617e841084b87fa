"""Pairs the tensors of several checkpoints, and refuses those that cannot be combined. It reads no values."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..memory.layout import plain_name
from .checkpoint import Checkpoint
from .entries import Entry, dtype_name
from .streaming import Row

_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|vocab_projector|(predictions|lm_head)\.decoder)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight$")
_PACKED_INTEGERS = re.compile(r"(^|\.)(weight|qweight|qzeros|weight_packed|W_q)$|_blocks$")
_QUANTIZER_STATE = re.compile(r"\.(quant_state\.|(nested_)?absmax$|SCB$)")
_FACTOR = re.compile(r"(^|[._])(lora[._](embedding_)?(A|B|a|b|down|up)|hada_w[12]_[ab]|lokr_w[12](_[ab])?)(\.|$)")


class Matched(NamedTuple):
    rows: dict[str, Row]  # under the first input's names
    untied: bool  # whether the output layer differs from the embedding, although some input ties the two


def _settings(checkpoint: Checkpoint, key: str) -> list[Any]:
    config = checkpoint.config or {}
    return [each[key] for each in (config, config.get("text_config")) if isinstance(each, dict) and key in each]


def _ties_head(checkpoint: Checkpoint) -> bool:
    return checkpoint.config is not None and all(_settings(checkpoint, "tie_word_embeddings"))


def _embedding_for(head: str, like: Entry, entries: Mapping[str, Entry]) -> str | None:
    """The tensor that transformers ties `head` to."""
    if head.endswith(".decoder.bias"):
        found = [head.removesuffix("decoder.bias") + "bias"]
    else:
        found = [name for name in entries if _EMBEDDING.search(name)] if _HEAD.search(head) else []
    found = [name for name in found if name in entries and entries[name].form.shape == like.form.shape]
    return found[0] if len({entries[name] for name in found}) == 1 else None


def pair(checkpoints: Sequence[Checkpoint]) -> dict[str, list[Entry | None]]:
    """Each name, as the first input that has it spells it, with its tensor in each input or None.

    Wrappers' prefixes are overlooked, and a tied weight that one input stores only once is found under both names.
    """
    distinct = all(len(set(map(plain_name, checkpoint))) == len(checkpoint) for checkpoint in checkpoints)
    plain = plain_name if distinct else str
    tables = [{plain(name): entry for name, entry in checkpoint.entries.items()} for checkpoint in checkpoints]
    ties = [{plain(name): plain(kept) for name, kept in checkpoint.ties.items()} for checkpoint in checkpoints]
    spelled: dict[str, str] = {}
    for checkpoint in checkpoints:
        spelled |= {plain(name): name for name in checkpoint if plain(name) not in spelled}

    def stand_in(name: str, at: int) -> Entry | None:
        for known in (ties[at], *ties):
            kept = known.get(name, name)
            for other in (kept, *(alias for alias, its in known.items() if its == kept)):
                if other in tables[at]:
                    return tables[at][other]
        like = next(table[name] for table in tables if name in table)
        embedding = _embedding_for(name, like, tables[at]) if _ties_head(checkpoints[at]) else None
        return tables[at][embedding] if embedding else None

    return {
        spelling: [table.get(name) or stand_in(name, at) for at, table in enumerate(tables)]
        for name, spelling in spelled.items()
    }


def _refuse_packed(checkpoint: Checkpoint) -> None:
    remedy = "Packed weights cannot be averaged: use the model as it was before quantizing."
    for name, entry in checkpoint.entries.items():
        form = entry.form
        packed = form.dtype.itemsize == 1 if form.averaged else len(form.shape) > 1 and _PACKED_INTEGERS.search(name)
        if packed or _QUANTIZER_STATE.search(name):
            raise ValueError(f"{checkpoint.path}: {name!r} ({dtype_name(form.dtype)}) is quantized. {remedy}")
    if any(_settings(checkpoint, "quantization_config")):
        raise ValueError(f"{checkpoint.path}: its config says that it is quantized. {remedy}")


def _refuse_factors(checkpoint: Checkpoint) -> None:
    if name := next(filter(_FACTOR.search, checkpoint), None):
        raise ValueError(
            f"{checkpoint.path}: {name!r} is a factor of a LoRA adapter, and the mean of factors is not the mean of "
            "updates. Fold each adapter into its base first (peft's merge_and_unload), or use add_weighted_adapter."
        )


def _checked(name: str, entries: Sequence[Entry | None], checkpoints: Sequence[Checkpoint]) -> Row:
    like, holder = next((entry.form, each.path) for entry, each in zip(entries, checkpoints) if entry)
    for entry, checkpoint in zip(entries, checkpoints):
        if entry is None:
            raise ValueError(f"{checkpoint.path}: it lacks {name!r}, which {holder} has with shape {like.shape}.")
        form = entry.form
        if form.shape != like.shape:
            raise ValueError(f"{name!r} has shape {like.shape} in {holder} and {form.shape} in {checkpoint.path}.")
        if (form.averaged, form.dtype.is_complex) != (like.averaged, like.dtype.is_complex):
            raise ValueError(
                f"{name!r} is {dtype_name(like.dtype)} in {holder} and {dtype_name(form.dtype)} in {checkpoint.path}."
            )
    return tuple(filter(None, entries))


def _untied(rows: Mapping[str, Row], checkpoints: Sequence[Checkpoint]) -> bool:
    first = {name: row[0] for name, row in rows.items()}
    for head in filter(_HEAD.search, rows):
        embedding = _embedding_for(head, first[head], first)
        if embedding is None:
            continue
        shared = [a == b for a, b in zip(rows[head], rows[embedding])]
        # An input that ties them may also store both, as equal copies.
        tied = [same or _ties_head(checkpoint) for same, checkpoint in zip(shared, checkpoints)]
        if all(shared) or not any(tied) or (all(tied) and not any(shared)):
            continue
        if not any(any(_settings(each, "is_encoder_decoder")) for each in checkpoints):
            return True
        if not all(tied):
            raise ValueError(
                f"{checkpoints[tied.index(True)].path} ties {head!r} to the embedding and "
                f"{checkpoints[tied.index(False)].path} does not. An encoder-decoder such as T5 scales its output "
                "only when it is tied, so they cannot be combined."
            )
    return False


def match(sources: Sequence[Checkpoint], bases: Sequence[Checkpoint] = ()) -> Matched:
    """Each row has a base's entry last."""
    checkpoints = [*sources, *bases]
    for checkpoint in checkpoints:
        _refuse_packed(checkpoint)
        if len(checkpoints) > 1:
            _refuse_factors(checkpoint)
    rows = {
        name: _checked(name, entries, checkpoints)
        for name, entries in pair(checkpoints).items()
        # A base's integers are never used, and one from the hub often has position ids that its fine-tunes do not save.
        if any(entries[: len(sources)]) or any(entry and entry.form.averaged for entry in entries)
    }
    return Matched(rows, _untied(rows, checkpoints))
