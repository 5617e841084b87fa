"""Adds the updates of LoRA adapters to the weights of their base."""

from __future__ import annotations

import collections
import filecmp
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..averaging import lora
from ..averaging.lora import Factors, Pair, Update
from ..memory.layout import plain_name
from ..recent import cached_property
from . import configs, folder, pairing, renaming, roles
from .adapters import PEFT_PREFIX, Adapter, summed
from .checkpoint import Checkpoint
from .entries import Entry, Form
from .parsing import json_bytes, listing

# How kohya and diffusers start a layer's name, and how the base may: as a pipeline's folder, or as a single file.
_COMPONENTS = {
    r"(lora_)?(unet|transformer|diffusion_model)_": ("unet/", "transformer/", "model.diffusion_model."),
    r"(lora_te2|text_encoder_2)_": ("text_encoder_2/",),
    r"(lora_te3|text_encoder_3)_": ("text_encoder_3/",),
    r"(lora_te1?|text_encoder)_": (
        "text_encoder/",
        "cond_stage_model.transformer.",
        "conditioner.embedders.0.transformer.",
    ),
}
# These keep their projections as [in, out], in transformers' Conv1D.
_TRANSPOSING = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CLASSES = re.compile(r"(classifier|score|(classifier|classification_head)\.out_proj)\.weight")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")


def _flat(name: str) -> str:
    """kohya writes underscores for dots."""
    return name.replace(".", "_")


class _Names:
    """Finds the base's name for one of an adapter's."""

    def __init__(self, base: Checkpoint, names: Collection[str]) -> None:
        self.base, self.exact, self.inner = base, collections.defaultdict(set), collections.defaultdict(set)
        for name in names:
            component, slash, rest = plain_name(name).rpartition("/")
            self.exact[_flat(plain_name(name))].add(name)
            # A model with a head has its body under a prefix, such as "bert.".
            self.inner[component + slash + _flat(rest.partition(".")[2])].add(name)

    def _under(self, start: str, name: str) -> set[str]:
        key, bare = (_flat(start + each) for each in (name, re.sub(r"^(\w+\.|text_model_)", "", name)))
        return self.exact.get(key) or self.inner.get(key) or self.exact.get(bare, set())

    @cached_property
    def _as_loaded(self) -> dict[str, str]:
        stored = {entry: name for name, entry in self.base.entries.items()}
        return {name: stored[entry] for name, entry in renaming.as_loaded(self.base).entries.items() if entry in stored}

    def find(self, name: str) -> str | None:
        found = self.exact.get(_flat(name), set())
        for pattern, starts in _COMPONENTS.items():
            if not found and (lead := re.match(pattern, _flat(name))):
                found = next(filter(None, (self._under(start, name[lead.end() :]) for start in (*starts, ""))), found)
                break
        found = found or self._under("", name)
        if len(found) > 1:
            raise ValueError(f"{self.base.path}: an adapter's {name!r} could be any of {sorted(found)}.")
        return next(iter(found), None) or self._as_loaded.get(name)


def _inner(name: str) -> str:
    """The name in the model that peft wrapped."""
    return name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")


class _Changes(NamedTuple):
    """What the adapters do to one tensor. Each is known by its number."""

    updates: list[tuple[int, Pair]]
    biases: list[tuple[int, Pair]]
    whole: list[tuple[int, Entry]]


def _transposed(name: str, base: Checkpoint, form: Form, adapter: Adapter, pair: Pair) -> bool:
    """Whether the base has the weight as [in, out]. Raises if the update fits it neither way."""
    shape = adapter.entries[pair.up].form.shape[0], math.prod(adapter.entries[pair.down].form.shape[1:])
    own = (*form.shape[:1], math.prod(form.shape[1:]))
    if not form.dtype.is_floating_point or form.dtype.itemsize == 1:
        raise ValueError(f"{base.path}: {name!r} is quantized. Use the base as it was before quantizing.")
    if own == shape and not (pair.embedding or shape[0] == shape[1]):
        return False
    if form.shape != shape[::-1] and (own != shape or pair.embedding):
        raise ValueError(
            f"{adapter.path}: its update for {name!r} has shape {shape}, and {base.path} has {form.shape}. "
            "Is that its base?"
        )
    if pair.embedding or own != shape:
        return True
    # peft's flag tells only of the last layer that it wrapped.
    flagged, kind = (
        any(each.get("fan_in_fan_out") for each in adapter.configs.values()),
        (base.config or {}).get("model_type"),
    )
    return len(form.shape) == 2 and (kind in _TRANSPOSING or flagged) and bool(kind is None or _CONV1D.search(name))


def _head_of(base: Checkpoint) -> str | None:
    """The name of its output layer, as its architecture has it. A bare model may be loaded into a language model."""
    config = base.config or {}
    if re.search(r"Classification|QuestionAnswering|MultipleChoice", str(config.get("architectures"))):
        return None
    return next(filter(pairing.HEAD.search, renaming.names_in(config)), "lm_head.weight")


def _with_head(base: Checkpoint, adapters: Sequence[Adapter]) -> dict[str, Entry]:
    """With the output layer, if the adapters may part it from the embedding. A model that ties them stores only one."""
    entries, embeddings = dict(base.entries), pairing.embeddings_in(base)
    stored = any(map(pairing.HEAD.search, entries))
    if stored or not configs.ties_head(base) or len({entries[name] for name in embeddings}) != 1:
        return entries
    names = [_inner(f"{pair.layer}.weight") for adapter in adapters for pair in adapter.pairs.values()]
    names += [_inner(name) for adapter in adapters for name in adapter.whole]
    head = next(filter(pairing.HEAD.search, names), None)
    if head := head or (_head_of(base) if any(map(pairing.EMBEDDING.search, names)) else None):
        entries[head] = entries[embeddings[0]]
        # BERT's has its bias tied as well.
        if (bias := head.removesuffix("decoder.weight") + "bias") in entries:
            entries.setdefault(head.removesuffix("weight") + "bias", entries[bias])
    return entries


def _sorted(base: Checkpoint, entries: dict[str, Entry], adapters: Sequence[Adapter]) -> dict[str, _Changes]:
    names = _Names(base, [name for name in entries if name not in base.beside])
    changes: dict[str, _Changes] = collections.defaultdict(lambda: _Changes([], [], []))

    def place(adapter: Adapter, *options: str) -> str:
        if found := next(filter(None, (names.find(_inner(name)) for name in options)), None):
            return found
        raise ValueError(
            f"{adapter.path}: it adapts {_inner(options[0])!r}, which {base.path} lacks. Is that its base?"
        )

    for at, adapter in enumerate(adapters):
        if adapter.live:
            raise ValueError(
                f"{adapter.path}: it is a model's state dict, which lacks the adapter's scale. "
                "Save the adapter with save_pretrained."
            )
        for pair in adapter.pairs.values():
            changes[place(adapter, f"{pair.layer}.weight", f"{pair.layer}.in_proj_weight")].updates.append((at, pair))
            if pair.bias in adapter.entries:
                changes[place(adapter, f"{pair.layer}.bias")].biases.append((at, pair))
        for name, entry in adapter.whole.items():
            # Only peft saves a head that is new.
            found = (names.find(_inner(name)) or _inner(name)) if adapter.file else place(adapter, name)
            like = entries.setdefault(found, entry).form
            if like.shape != entry.form.shape:
                raise ValueError(
                    f"{adapter.path}: its {found!r} has shape {entry.form.shape}, and {entries[found].path} has "
                    f"{like.shape}. Save the base with the adapter's vocabulary or classes first."
                )
            # peft loads a wrapped layer's own weight in place, so what is tied to it follows.
            tied = [each for each in entries if entries[each] == entries[found]] if ".base_layer." in name else [found]
            for each in tied:
                if all(at != known for known, _ in changes[each].whole):
                    changes[each].whole.append((at, entry))
    return changes


class Folded(NamedTuple):
    checkpoint: Checkpoint
    files: dict[str, bytes]
    notes: list[str]


def fold(
    base: Checkpoint,
    adapters: Sequence[Adapter],
    factors: Factors = lambda name: [1.0],
    dtype: torch.dtype | None = None,
    passed: Callable[[dict[str, Entry]], Collection[str]] = lambda entries: (),
) -> Folded:
    """The base plus each adapter's changes times its factor. `passed` names the tensors to leave as they are."""
    if any(configs.settings(base, "quantization_config")):
        raise ValueError(f"{base.path}: its config says that it is quantized. Use the base as it was before that.")
    entries = _with_head(base, adapters)
    implied = entries.keys() - base.entries.keys()
    changes = _sorted(base, entries, adapters)
    changes |= {name: changes[main] for name, main in base.variants.items() if main in changes}
    new, before = entries.keys() - base.entries.keys() - implied, dict(entries)

    def summed_update(name: str, held: Sequence[tuple[int, Pair]]) -> Update:
        weights = factors(base.variants.get(name, name))
        return lora.stacked((adapters[at].update(pair) for at, pair in held), (weights[at] for at, _ in held))

    @functools.lru_cache(maxsize=1)
    def product(name: str, turned: bool) -> tuple[Tensor, Tensor]:
        update = summed_update(name, changes[name].updates or changes[name].biases)
        if not changes[name].updates and update.bias is not None:
            return update.bias[:, None], update.bias.new_ones(1, 1)
        return (update.down.T, update.up.T) if turned else (update.up, update.down)

    for name in changes.keys() - set(passed(entries)):
        (updates, biases, whole), start = changes[name], before[name]
        weights = [1 / len(whole)] * len(adapters) if name in new else factors(base.variants.get(name, name))
        turned = [_transposed(name, base, start.form, adapters[at], pair) for at, pair in updates]
        added = functools.partial(product, name, any(turned)) if updates or biases else None
        terms = [(start, 1.0), *((entry, weights[at]) for at, entry in whole)]
        own = None if name in base.variants else dtype
        entries[name] = summed(name, terms, own, added) if start.form.averaged else whole[-1][1]
    untied = _untied(base, before, entries)
    entries = {name: entry for name, entry in entries.items() if untied or name not in implied}
    notes = [
        f"The base has no {name!r}, so it is the adapters'. The config names the base's class." for name in sorted(new)
    ]
    notes += [
        f"The output has the base's tokenizer. If training changed it, copy these from {each.file.parent}: {differing}."
        for each in adapters
        if each.file and base.home and (differing := listing(_own_tokenizer(each.file.parent, base.home)))
    ]
    notes += [
        f"{each.path} does not give its scale, alpha / rank, which is taken to be 1. --weights multiplies it."
        for each in adapters
        if not all(map(each.knows_scale, each.pairs.values()))
    ]
    if base.beside - base.variants.keys():
        notes.append("The base's further sets of weights, such as an EMA, are copied without the adapter.")
    checkpoint, files = base.having(entries), {}
    untying = {"tie_word_embeddings": False} if untied else {}
    if base.config is not None and (changed := untying | _labels(base.config, {name: entries[name] for name in new})):
        checkpoint.config = folder.updated(base.config, untying | configs.dtype_settings(dtype)) | changed
        files["config.json"] = json_bytes(checkpoint.config)
    if untied and base.config is not None:
        notes.append("The adapter treats the embedding and the output layer differently, so they are no longer tied.")
    return Folded(checkpoint, files, notes)


def _own_tokenizer(home: Path, base: Path) -> list[str]:
    """The files of an adapter's tokenizer, such as a chat template, that are not as its base has them."""
    names = sorted(path.name for path in home.iterdir() if roles.TOKENIZER.fullmatch(path.name))
    _, changed, lacking = filecmp.cmpfiles(home, base, names, shallow=False)
    return changed + lacking


def _labels(config: Mapping[str, Any], new: Mapping[str, Entry]) -> dict[str, Any]:
    """What a config must say for a new classifier to load. transformers takes two classes unless it is told."""
    counts = [entry.form.shape[0] for name, entry in new.items() if _CLASSES.fullmatch(name) and entry.form.shape]
    if not counts or counts[0] == len(config.get("id2label") or range(2)):
        return {}
    labels = [f"LABEL_{at}" for at in range(counts[0])]
    return {
        "id2label": {str(at): each for at, each in enumerate(labels)},
        "label2id": {each: at for at, each in enumerate(labels)},
    }


def _untied(base: Checkpoint, before: dict[str, Entry], after: dict[str, Entry]) -> bool:
    """Whether weights that the base ties have come apart. Raises unless its config can say so."""
    groups = collections.defaultdict(list)
    for name, entry in before.items():
        groups[entry].append(name)
    for alias, kept in base.ties.items():
        groups[before[kept]] += [] if alias in before else [alias]
    apart = [
        names
        for names in groups.values()
        if len(names) > 1 and any(after.get(n, before.get(n)) is not before.get(n) for n in names)
    ]
    for names in apart:
        if (
            base.config is None
            or any(configs.settings(base, "is_encoder_decoder"))
            or not any(map(pairing.HEAD.search, names))
        ):
            raise ValueError(
                f"{base.path}: it ties {' and '.join(map(repr, names))}, so an update cannot be folded into one of "
                "them alone. Untie them in the base first."
            )
    # A base that ties the two may also store both, as equal copies.
    heads = [name for name in before if pairing.HEAD.search(name)]
    changed = any(after[name] is not before[name] for name in (*heads, *pairing.embeddings_in(base)))
    seq2seq = any(configs.settings(base, "is_encoder_decoder"))
    return bool(apart or (heads and changed and configs.ties_head(base) and not seq2seq))
