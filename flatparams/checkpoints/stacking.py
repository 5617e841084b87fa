"""The weighted sum of LoRA adapters as one adapter: exactly, with their factors side by side, or cut to a rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..averaging import lora
from ..averaging.lora import Factors, Pair
from .adapters import CONFIG, DIFFUSERS_KEY, PEFT_PREFIX, Adapter, check_shapes, is_adapter, peft_file, rounded, summed
from .combining import Job, Summary
from .destination import Destination
from .entries import Derived, Entry, Form
from .parsing import json_bytes, listing

Share = tuple[Adapter, float]
_BASE_KEY = "base_model_name_or_path"
_MAX_RANK = 1 << 16
_WITH_METADATA = ("safetensors", "huggingface")


def _check_alike(first: Adapter, other: Adapter) -> None:
    def naming(adapter: Adapter) -> tuple[bool, ...]:
        pair = next(iter(adapter.pairs.values()))
        return (
            pair.layer.startswith(PEFT_PREFIX),
            pair.layer.startswith("lora_"),
            "down" in pair.down[len(pair.layer) :],
        )

    if naming(first) != naming(other) or first.live != other.live:
        a, b = (next(iter(each.pairs)) for each in (first, other))
        raise ValueError(
            f"{first.path} names its factors as in {a!r}, and {other.path} as in {b!r}. Convert one of them, or fold "
            "both into their base with 'flatparams merge --base'."
        )
    own, its = (each.configs.get(PEFT_PREFIX, {}).get("task_type") for each in (first, other))
    if own != its and not first.pairs.keys() & other.pairs.keys():
        raise ValueError(f"{first.path} and {other.path} have no layer in common, and are for {own} and {its}.")


def _exact_rank(pair: Pair, shares: Sequence[Share]) -> int:
    downs: list[Tensor] = []
    for adapter, _ in shares:
        down = adapter.entries[pair.down].tensor().double().flatten(1)
        downs += [] if any(torch.equal(down, each) for each in downs) else [down]
    return sum(map(len, downs))


def _layer(
    job: Job, lead: Adapter, pair: Pair, shares: Sequence[Share], rank: int, made: Callable[..., Any]
) -> dict[str, Entry]:
    """One layer's tensors in the output. Its alpha stays, so like adapters at equal weights keep their bits."""
    holders = [adapter for adapter, _ in shares]
    like = lead if pair.down in lead.pairs else holders[0]
    ups, downs = ([each.entries[name].form for each in holders] for name in (pair.up, pair.down))
    sizes = [(up.shape[0], *down.shape[1:]) for up, down in zip(ups, downs)]
    check_shapes(pair.layer, zip(sizes, (each.path for each in holders)))
    if len({pair.bias in each.entries for each in (lead, *holders) if pair.down in each.pairs}) > 1:
        raise ValueError(f"Only some of the adapters have {pair.bias!r}. Fold them into their base instead.")
    entries = {name: like.entries[name] for name in like.names(pair)}
    scale = (like if pair.alpha in entries else lead).scale(pair, rank)
    if pair.alpha in entries and job.dtype and entries[pair.alpha].form.averaged:
        scale = float(entries[pair.alpha].tensor().to(job.dtype)) / rank
    if not scale:
        raise ValueError(f"{like.path}: {pair.layer!r} has an alpha of 0. Name another adapter first.")
    shapes = {pair.down: (rank, *downs[0].shape[1:]), pair.up: (ups[0].shape[0], rank, *ups[0].shape[2:])}
    shapes |= {pair.bias: ups[0].shape[:1]} if pair.bias in entries else {}
    for at, (name, shape) in enumerate(shapes.items()):
        form = Form(job.dtype or entries[name].form.dtype, shape)

        def rows(first: int, last: int, at: int = at, name: str = name, form: Form = form) -> Tensor:
            return rounded(made(pair, tuple(shares), rank, scale)[at][first:last], form.dtype, name)

        entries[name] = Derived(form, like.path, rows)
    return entries


def _factors(pair: Pair, shares: Sequence[Share], rank: int, scale: float) -> tuple[Tensor | None, ...]:
    exact = lora.stacked((adapter.update(pair) for adapter, _ in shares), [weight / scale for _, weight in shares])
    update = lora.at_rank(exact, rank)
    return update.down, update.up, update.bias


def _whole(name: str, shares: Sequence[Share], dtype: torch.dtype | None) -> Entry:
    """The mean of a tensor that replaces the base's, such as a head, whether adapters are added or subtracted."""
    row, weights = [adapter.entries[name] for adapter, _ in shares], [weight for _, weight in shares]
    check_shapes(name, ((entry.form.shape, entry.path) for entry in row))
    weights = weights if abs(sum(weights) - 1) < 1e-9 or min(weights) > 0 else [1.0] * len(weights)
    return summed(name, [(entry, weight / sum(weights)) for entry, weight in zip(row, weights)], dtype)


def combine(job: Job, factors: Factors, rank: int | None, recipe: Mapping[str, Any]) -> Summary:
    """`factors` gives each source's weight for a tensor's name."""
    if other := next((source for source in job.sources if not is_adapter(source)), None):
        raise ValueError(
            f"{other.path}: it is not a LoRA adapter. Adapters are averaged only with each other, and --rank is for "
            "them. To fold one into a model, run 'flatparams merge LORA --base MODEL'."
        )
    if rank is not None and (type(rank) is not int or not 0 < rank <= _MAX_RANK):
        raise ValueError(f"--rank needs a whole number from 1 to {_MAX_RANK}; got {rank!r}.")
    if job.options.resumable or job.options.missing != "error":
        raise ValueError(
            "--resumable and --missing are not for adapters: their factors change, "
            "and a layer that one lacks counts as no update."
        )
    job.options = job.options._replace(resumable=False)
    adapters = list(map(Adapter, job.sources))
    lead = next(each for each in adapters if each.checkpoint is job.template)
    for adapter in adapters:
        _check_alike(lead, adapter)
    order = [lead, *adapters]
    kept = job.passed({name: entry for each in order for name, entry in each.entries.items()}, job.template)
    entries, ranks, made = dict(lead.entries), dict[Pair, int](), functools.lru_cache(maxsize=1)(_factors)
    for name, pair in {name: pair for each in order for name, pair in each.pairs.items()}.items():
        shares = [share for share in zip(adapters, factors(name)) if name in share[0].pairs]
        if kept & {pair.down, pair.up}:
            shares = [(lead, 1.0)] if name in lead.pairs else []
        if shares:
            ranks[pair] = rank or _exact_rank(pair, shares)
            entries |= _layer(job, lead, pair, shares, ranks[pair], made)
    for name in {name: None for each in order for name in each.whole if name not in kept}:
        if lacking := next((each for each in adapters if name not in each.whole), None):
            raise ValueError(
                f"{lacking.path}: it lacks {name!r}, which another adapter holds whole. --exclude '{name}' keeps the "
                "template's, and 'flatparams merge --base' folds adapters that differ so into their base."
            )
        last = adapters[-1].whole[name]
        entries[name] = _whole(name, list(zip(adapters, factors(name))), job.dtype) if last.form.averaged else last
    _describe(job, lead, ranks)
    bases = {str(base) for each in adapters if (base := each.configs.get(PEFT_PREFIX, {}).get(_BASE_KEY))}
    if len({Path(base).name for base in bases}) > 1:
        job.notes.append(f"The adapters name different bases: {listing(sorted(bases))}. Each fits only its own.")
    return job.write(entries, {**recipe, "rank": rank})


def note_lost_config(job: Job) -> bool:
    """Whether the template is an adapter with a config, for which the output has no place. If so, a note says it."""
    format = Destination.of(job.out, job.template, job.options.force).format
    if (file := peft_file(job.template)) and file.is_file():
        lost = format.kind != "folder"
    else:
        lost = DIFFUSERS_KEY in job.template.metadata and format.name not in _WITH_METADATA
    if lost:
        job.notes.append(
            f"The output lacks the adapter's config, which has its scale. Load it with that of {job.template.path}."
        )
    return lost


def _describe(job: Job, lead: Adapter, ranks: Mapping[Pair, int]) -> None:
    """Puts the new ranks where a loader looks for them."""
    own = {pair: lead.rank(pair) for pair in lead.pairs.values()}
    lost = note_lost_config(job)
    if ranks != own and (lead.live or lost):
        cause = "is a model's state dict" if lead.live else "has a config, for which this output has no place"
        remedy = (
            "" if lead.live else " Or give the inputs and the output peft's folders, or diffusers' safetensors files."
        )
        raise ValueError(
            f"{lead.path}: it {cause}, so an exact mean, of rank {max(ranks.values())}, would not load where it does. "
            f"--rank {max(own.values())} gives the best fit at its own rank.{remedy}"
        )
    if lead.file:
        job.files[CONFIG] = json_bytes(lead.configs_for(ranks)[PEFT_PREFIX])
    job.template = job.template.having(job.template.entries)
    job.template.metadata = lead.metadata_for(ranks)
