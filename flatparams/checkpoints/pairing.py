"""Finds each tensor in each of several checkpoints, under whatever name it has there. It reads no values."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping, Sequence

from ..memory.layout import plain_name
from . import configs, renaming
from .checkpoint import Checkpoint
from .entries import Entry

Cells = list[Entry | None]  # one tensor in each input

HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|vocab_projector|(predictions|lm_head)\.decoder)\.weight$")
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight$")
_INNER_EMBEDDING = re.compile(r"(model\.)?(en|de)coder\.embed_tokens\.weight")
# Constants that some releases of transformers save, and others compute.
CONSTANT = re.compile(r"(^|\.)(position_ids|token_type_ids|masked_bias|(attn|attention)\.bias|rotary_emb\.inv_freq)$")


def embedding_for(head: str, like: Entry, entries: Mapping[str, Entry], embeddings: Sequence[str]) -> str | None:
    """The tensor that transformers ties `head` to. `embeddings` are the names that might be one."""
    if head.endswith(".decoder.bias"):
        found = [head.removesuffix("decoder.bias") + "bias"]
    else:
        found = list(embeddings) if HEAD.search(head) or _INNER_EMBEDDING.fullmatch(head) else []
    found = [name for name in found if name in entries and entries[name].form.shape[1:] == like.form.shape[1:]]
    return found[0] if len({entries[name] for name in found}) == 1 else None


def embeddings_in(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint if EMBEDDING.search(name) and name not in checkpoint.beside]


def tails(name: str) -> list[str]:
    """The name, and what is left of it without its first one or more parts."""
    return [name, *(name[found.end() :] for found in re.finditer(r"[./]", name))]


def _in_sets(other: Checkpoint, template: Checkpoint, is_base: bool) -> Checkpoint:
    """With the sets of weights that the template has, named as they are there."""
    known = set(map(plain_name, template))
    entries = {
        name: each for name, each in other.entries.items() if name not in other.beside or plain_name(name) in known
    }
    if other.choices and template.key in other.choices:
        start = f"{template.key}."
        entries = {name.removeprefix(start): entry for name, entry in entries.items() if name.startswith(start)}
    elif template.choices and other.key in template.choices and not is_base:
        entries = {name if name in other.beside else f"{other.key}.{name}": entry for name, entry in entries.items()}
    entries |= {
        name: entries[main] for name, main in template.variants.items() if name not in entries and main in entries
    }
    if is_base and not other.choices and (template.choices or template.beside):
        # Each set, such as a model and its EMA, was tuned from the base's one.
        main = {plain_name(name): entry for name, entry in entries.items()}
        entries = {} if template.choices else entries
        for name, like in template.entries.items():
            found = (main[tail] for tail in tails(name) if tail in main and main[tail].form.shape == like.form.shape)
            if name not in entries and (template.choices or name in template.beside) and (entry := next(found, None)):
                entries[name] = entry
    return other.having(entries)


def _reprefixed(other: Checkpoint, wanted: set[str]) -> Checkpoint:
    """transformers loads a bare model into one with a head, and the reverse, by adding or dropping "bert." or such."""
    firsts = {name.partition(".")[0] for name in wanted}
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name in map(plain_name, other):
        first, _, rest = name.partition(".")
        votes["", ""] += name in wanted
        votes[f"{first}.", ""] += rest in wanted
        votes.update(("", f"{start}.") for start in firsts if f"{start}.{name}" in wanted)
    ((old, new), most), *others = votes.most_common(2)
    # It could be either of two models in one state dict, such as a student and its teacher.
    if old == new or others[0][1] == most:
        return other
    names = {name: plain_name(name) for name in other}
    names = {name: plain if plain in wanted else new + plain.removeprefix(old) for name, plain in names.items()}
    return other.having({names[name]: entry for name, entry in other.entries.items()})


def _is_misspelt(other: Checkpoint, wanted: set[str]) -> bool:
    """Whether it has names of its own, and lacks more than a constant or a head that it has no other of."""
    had = set(map(plain_name, other.main()))
    modules, own = set(map(module_of, had)), had - wanted
    lacked = [name for name in wanted - had if "/" not in name and not CONSTANT.search(name)]
    if any(map(HEAD.search, own)) and any(map(HEAD.search, lacked)):
        return True
    return bool(own) and any(module_of(name) in modules or re.search(r"\.\d+\.", name) for name in lacked)


def _respelt(other: Checkpoint, template: Checkpoint) -> Checkpoint:
    """The cheapest way that works is taken, since importing transformers takes seconds."""
    wanted = set(map(plain_name, template.main()))
    if not _is_misspelt(found := _reprefixed(other, wanted), wanted):
        return found
    if not _is_misspelt(renamed := renaming.as_in(found, template, built=False), wanted):
        return renamed
    if template.config is None:
        # A state dict has the names of the model in memory, perhaps under those of a module around it.
        return _reprefixed(renaming.as_loaded(other), wanted)
    return found if (renamed := renaming.as_in(other, template, built=True)) is other else renamed


def aligned(other: Checkpoint, template: Checkpoint, is_base: bool = False) -> Checkpoint:
    """`other` under the template's names, as far as they are another spelling of its own."""
    if other is template or other.entries.keys() == template.entries.keys():
        return other
    # A plain state dict beside a model's folder is taken to be of that model.
    plain = [each for each in (other, template) if each.config is None]
    beside_model = len(plain) == 1 and not (plain[0].choices or plain[0].components or other.beside)
    if beside_model or configs.same_architecture(other, template):
        other = _respelt(other, template)
    return _in_sets(other, template, is_base)


def module_of(name: str) -> str:
    """The first two parts of the path to a tensor's module, such as "bert.pooler", or "classifier"."""
    return ".".join(name.split(".")[:-1][:2])


def pair(checkpoints: Sequence[Checkpoint]) -> dict[str, Cells]:
    """Each name, as the first input that has it spells it, with its tensor in each input or None.

    Wrappers' prefixes are overlooked, and a tied weight that one input stores only once is found under both names.
    """
    distinct = all(len(set(map(plain_name, checkpoint))) == len(checkpoint) for checkpoint in checkpoints)
    plain = plain_name if distinct else str
    tables = [{plain(name): entry for name, entry in checkpoint.entries.items()} for checkpoint in checkpoints]
    ties = [{plain(name): plain(kept) for name, kept in checkpoint.ties.items()} for checkpoint in checkpoints]
    embeddings = functools.cache(lambda at: list(map(plain, embeddings_in(checkpoints[at]))))
    spelled: dict[str, str] = {}
    for checkpoint in checkpoints:
        spelled |= {plain(name): name for name in checkpoint if plain(name) not in spelled}

    @functools.cache
    def held(known: int, at: int) -> dict[str, Entry]:
        """For each name that one input keeps for several, the tensor that another has under any of them."""
        found = {kept: tables[at][alias] for alias, kept in reversed(ties[known].items()) if alias in tables[at]}
        return found | {kept: tables[at][kept] for kept in ties[known].values() if kept in tables[at]}

    def stand_in(name: str, at: int) -> Entry | None:
        for known in (at, *range(len(ties))):
            if entry := held(known, at).get(ties[known].get(name, name)):
                return entry
        if not configs.ties_head(checkpoints[at]):
            return None
        like = next(table[name] for table in tables if name in table)
        embedding = embedding_for(name, like, tables[at], embeddings(at))
        return tables[at][embedding] if embedding else None

    return {
        spelling: [table.get(name) or stand_in(name, at) for at, table in enumerate(tables)]
        for name, spelling in spelled.items()
    }
