"""LoRA adapters in files: which tensors are factors, and where each kind of file keeps their scales."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..averaging import lora
from ..averaging.lora import Pair, Update
from ..execution.ranks import difference
from .checkpoint import Checkpoint
from .entries import Derived, Entry, overflow
from .parsing import json_object, read_object

CONFIG = "adapter_config.json"
DIFFUSERS_KEY = "lora_adapter_metadata"
PEFT_PREFIX = "base_model.model."
_BLOCK = 1 << 19  # elements that are in float64 at a time
# With any of these settings, a layer's update is not the scaled product of its factors.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "LoRA on replicated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "LoRA with trainable tokens",
}
# The others change the base as the adapter is loaded.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_WITHOUT_FACTORS = {
    "IA3": re.compile(r"\.(ia3_l|on_input)(\.|$)"),
    "OFT": re.compile(r"\.b?oft_(blocks|diag|R|r)(\.|$)"),
    "VeRA": re.compile(r"\.vera_lambda_[bd](\.|$)"),
}


def peft_file(checkpoint: Checkpoint) -> Path | None:
    """Where the config belongs, if the weights are under peft's name for them."""
    file = next(iter(checkpoint.entries.values())).path
    return file.with_name(CONFIG) if file.name.startswith("adapter_model") else None


def _other_kind(checkpoint: Checkpoint) -> str | None:
    return next((kind for kind, mark in _WITHOUT_FACTORS.items() if any(map(mark.search, checkpoint))), None)


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Of any kind."""
    names = (name for name in checkpoint if name not in checkpoint.beside)
    file = peft_file(checkpoint)
    return bool((file and file.is_file()) or any(map(lora.is_factor, names)) or _other_kind(checkpoint))


def _refuse(path: Path, kind: object) -> ValueError:
    return ValueError(
        f"{path}: it is an adapter of the kind {kind}, and only plain LoRA can be combined or folded in. "
        "Fold it into its base with its own library first, as peft's merge_and_unload does."
    )


def _check(config: Mapping[str, Any], path: Path) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise _refuse(path, kind)
    if key := next(filter(config.get, _VARIANTS), None):
        raise _refuse(path, f"{_VARIANTS[key]} ({key})")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise _refuse(path, f"{start} (init_lora_weights)")


def _patterned(config: Mapping[str, Any], patterns: str, default: str, layer: str) -> Any:
    """As peft does, takes the first pattern that matches the end of a layer's name."""
    found = (value for key, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer))
    return next(found, config.get(default, 8))


class Adapter:
    """One file's or folder's updates, and the whole tensors that it has beside them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.path, self.file = checkpoint, checkpoint.path, peft_file(checkpoint)
        # peft's folders keep further adapters in subfolders, each with a config of its own.
        self.entries = (checkpoint.main() if self.file else checkpoint).entries
        self.configs = self._configs()  # peft's, by what starts the names of their layers
        for config in self.configs.values():
            _check(config, self.path)
        if kind := _other_kind(checkpoint):
            raise _refuse(self.path, kind)
        try:
            pairs = lora.pairs_in({name: entry.form.shape for name, entry in self.entries.items()})
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None
        if not pairs:
            raise ValueError(f"{self.path}: it has no LoRA factors.")
        self.pairs = {pair.down: pair for pair in pairs}
        own = {name for pair in pairs for name in self.names(pair)}
        self.whole = {name: entry for name, entry in self.entries.items() if name not in own}
        # A live model's state dict has its adapters' names, and nothing that tells their scales.
        self.live = any(pair.adapter for pair in pairs)
        for pair in pairs:
            self._check_rank(pair)

    def _configs(self) -> dict[str, dict[str, Any]]:
        if self.file:
            if not self.file.is_file():
                raise FileNotFoundError(f"{self.file}: it is missing, and the adapter's scale is there.")
            return {PEFT_PREFIX: read_object(self.file)}
        configs: dict[str, dict[str, Any]] = {}
        for key, value in json_object(self.checkpoint.metadata.get(DIFFUSERS_KEY, "{}").encode(), self.path).items():
            component, dot, setting = key.rpartition(".")
            configs.setdefault(component + dot, {})[setting] = value
        return configs

    def names(self, pair: Pair) -> list[str]:
        return [name for name in (pair.down, pair.up, pair.bias, pair.alpha) if name in self.entries]

    def prefix(self, pair: Pair) -> str | None:
        """That of the config which covers this layer, if one does."""
        found = (start for start in self.configs if self.file or pair.layer.startswith(start))
        return max(found, key=len, default=None)

    def rank(self, pair: Pair) -> int:
        return self.entries[pair.down].form.shape[0]

    def _setting(self, pair: Pair, patterns: str, default: str) -> float | None:
        if (prefix := self.prefix(pair)) is None:
            return None
        try:
            value = float(_patterned(self.configs[prefix], patterns, default, pair.layer.removeprefix(prefix)))
        except (re.error, AttributeError, TypeError, ValueError, OverflowError):
            value = math.nan
        if not math.isfinite(value):
            raise ValueError(f"{self.file or self.path}: its {default} or its {patterns} is malformed.")
        return value

    def _check_rank(self, pair: Pair) -> None:
        if not all(self.entries[name].form.averaged and self.entries[name].form.numel for name in (pair.down, pair.up)):
            raise ValueError(f"{self.path}: the factors of {pair.layer!r} are empty or quantized.")
        if pair.alpha in self.entries and self.entries[pair.alpha].form.numel != 1:
            raise ValueError(f"{self.path}: {pair.alpha!r} is not one number.")
        if (said := self._setting(pair, "rank_pattern", "r")) not in (None, self.rank(pair)):
            raise ValueError(
                f"{self.path}: {pair.down!r} has rank {self.rank(pair)}, and its config says {said:g}. "
                "Is the config that of another adapter?"
            )

    def knows_scale(self, pair: Pair) -> bool:
        return pair.alpha in self.entries or self.prefix(pair) is not None

    def scale(self, pair: Pair, rank: int) -> float:
        """What this layer's would be at that rank. Loaders take 1 where a file does not say."""
        if pair.alpha in self.entries:
            return float(self._read(pair.alpha)) / rank
        if (alpha := self._setting(pair, "alpha_pattern", "lora_alpha")) is None:
            return 1.0
        return alpha / (math.sqrt(rank) if self.configs[self.prefix(pair) or ""].get("use_rslora") else rank)

    def _read(self, name: str) -> Tensor:
        values = self.entries[name].tensor().double()
        if not values.isfinite().all():
            raise ValueError(f"{self.path}: {name!r} holds NaN or an infinity. Did this run diverge?")
        return values

    def update(self, pair: Pair) -> Update:
        bias = self._read(pair.bias) if pair.bias in self.entries and pair.bias != pair.up else None
        return Update(
            self._read(pair.up).flatten(1), self._read(pair.down).flatten(1), self.scale(pair, self.rank(pair)), bias
        )

    def configs_for(self, ranks: Mapping[Pair, int]) -> dict[str, dict[str, Any]]:
        """Its configs, for an adapter with these layers and ranks."""
        configs = {}
        for prefix, config in self.configs.items():
            pairs = [pair for pair in ranks if self.prefix(pair) == prefix]
            # A short name also matches the end of a longer one.
            layers = {
                pair.layer.removeprefix(prefix): ranks[pair] for pair in sorted(pairs, key=lambda p: -len(p.layer))
            }
            configs[prefix] = config = dict(config)
            if layers:
                config |= {"r": max(layers.values()), "rank_pattern": layers if len(set(layers.values())) > 1 else {}}
            if any(pair.down not in self.pairs for pair in pairs):
                config["target_modules"] = "|".join(map(re.escape, sorted(layers)))
                config |= dict.fromkeys(config.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"})
        return configs

    def metadata_for(self, ranks: Mapping[Pair, int]) -> dict[str, str]:
        metadata = dict(self.checkpoint.metadata)
        if self.configs and not self.file:
            flat = {
                prefix + key: value for prefix, own in self.configs_for(ranks).items() for key, value in own.items()
            }
            metadata[DIFFUSERS_KEY] = json.dumps(flat, indent=2)
        if "ss_network_dim" in metadata:
            metadata["ss_network_dim"] = str(max(ranks.values()))
        return metadata


def rounded(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    result = values.to(dtype)
    if not result.isfinite().all() and (values.isfinite() & ~result.isfinite()).any():
        raise overflow(name, dtype)
    return result


def summed(
    name: str,
    terms: Sequence[tuple[Entry, float]],
    dtype: torch.dtype | None,
    product: Callable[[], tuple[Tensor, Tensor]] | None = None,
) -> Entry:
    """The first tensor plus the others' weighted differences from it, plus a product of two matrices, rounded once."""
    (start, _), *others = terms
    form = start.form._replace(dtype=dtype or start.form.dtype)
    width = math.prod(form.shape[1:])

    def rows(first: int, last: int) -> Tensor:
        out = torch.empty(last - first, width, dtype=form.dtype, device="cpu")
        for at in range(first, last, step := max(1, _BLOCK // width)):
            stop = min(at + step, last)
            own = start.read(at * width, stop * width).view(-1, width).to(torch.float64, copy=True)
            total = own.clone() if others else own
            for entry, weight in others:
                values = entry.read(at * width, stop * width).view(-1, width).double()
                if (values.isfinite() != own.isfinite()).any():
                    raise ValueError(
                        f"{name!r} is finite in only one of {start.path} and {entry.path}. Did a run diverge?"
                    )
                total.add_(difference(values, own), alpha=weight)
            if product:
                left, right = product()
                total.addmm_(left[at:stop], right)
            out[at - first : stop - first] = rounded(total, form.dtype, name)
        return out

    return Derived(form, start.path, rows)


def check_shapes(name: str, held: Iterable[tuple[tuple[int, ...], Path]]) -> None:
    (shape, path), *others = held
    for other, its_path in others:
        if other != shape:
            raise ValueError(
                f"{name!r} is for shape {shape} in {path} and {other} in {its_path}. Are their bases the same?"
            )
