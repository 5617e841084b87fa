"""Asks transformers, if it is installed, what it makes of the names in a file. No code of the model's own is run."""

from __future__ import annotations

import collections
import copy
import functools
import importlib
import importlib.util
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memory.layout import plain_name
from .checkpoint import Checkpoint
from .entries import Derived, Entry, Form


class _Place(NamedTuple):
    """Where transformers puts a tensor of a file. A converter makes its tensors from several, such as all experts'."""

    name: str
    pattern: str | None = None
    position: int = 0


@contextmanager
def _quietly(library: Any) -> Iterator[Any]:
    """Its faults end the block quietly: an older release, or a config that it rejects, leaves the names as they are."""
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verbosity = library.logging.get_verbosity()
        library.logging.set_verbosity_error()
        try:
            yield library
        finally:
            library.logging.set_verbosity(verbosity)


def _transformers() -> AbstractContextManager[Any]:
    return _quietly(importlib.import_module("transformers"))


def _known(config: Mapping[str, Any] | None) -> bool:
    return bool(config and config.get("model_type") and importlib.util.find_spec("transformers"))


def defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config with the values that transformers gives the keys that it lacks, or nothing if that is not known."""
    if _known(config):
        with _transformers() as library:
            return json.loads(
                library.CONFIG_MAPPING[config["model_type"]](**copy.deepcopy(config)).to_json_string(False)
            )
    return {}


class _Loader:
    """Renames as `from_pretrained` does for one model, which is made on the meta device."""

    def __init__(self, library: Any, config: dict[str, Any]) -> None:
        self.loading = importlib.import_module("transformers.core_model_loading")
        parsed = library.CONFIG_MAPPING[config["model_type"]](**copy.deepcopy(config))
        kind = getattr(library, config["architectures"][0]) if config.get("architectures") else None
        kind = kind or library.MODEL_MAPPING[type(parsed)]
        if not issubclass(kind, library.PreTrainedModel):
            raise TypeError(kind)
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            self.model = kind(parsed)
        self.wanted = self.model.state_dict()
        rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(self.model)
        self.renamings = [rule for rule in rules if isinstance(rule, self.loading.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, self.loading.WeightConverter)]

    def places(self, checkpoint: Checkpoint, prefixed: bool = True) -> dict[str, _Place]:
        """For the tensors that the model uses. Unless `prefixed`, a name does not gain or lose the model's prefix."""
        found, counts = {}, collections.Counter[tuple[str, str | None]]()
        rename, prefix = self.loading.rename_source_key, self.model.base_model_prefix
        for name in sorted(checkpoint, key=self.loading.dot_natural_key):
            plain = plain_name(name)
            new, pattern = rename(plain, self.renamings, self.converters, prefix, self.wanted)
            if new not in self.wanted:
                new, pattern = rename(plain, [], [], prefix, self.wanted)
            elif not prefixed and plain not in self.wanted:
                new, pattern = rename(plain, self.renamings, self.converters)
            if new in self.wanted or f"{prefix}.{new}" in self.wanted:
                found[name] = _Place(new, pattern, counts[new, pattern])
                counts[new, pattern] += 1
        return found

    def _convert(self, target: str, group: Mapping[str, _Place], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        pattern = next(iter(group.values())).pattern
        converter = copy.deepcopy(next(each for each in reversed(self.converters) if pattern in each.source_patterns))
        for name, place in group.items():
            converter.add_tensor(target, name, place.pattern, read(name))
        made = converter.convert(target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def entries(self, checkpoint: Checkpoint, places: Mapping[str, _Place]) -> dict[str, Entry]:
        """The model's tensors. Of those that a converter makes, the last that were read stay in memory."""
        found = {place.name: checkpoint.entries[name] for name, place in places.items() if place.pattern is None}
        groups: dict[str, dict[str, _Place]] = collections.defaultdict(dict)
        for name, place in places.items():
            if place.pattern is not None:
                groups[place.name][name] = place

        @functools.lru_cache(maxsize=1)
        def converted(target: str) -> dict[str, Tensor]:
            return self._convert(target, groups[target], lambda name: checkpoint.entries[name].tensor())

        def rows(target: str, name: str, first: int, last: int) -> Tensor:
            return converted(target)[name][first:last]

        def empty(name: str) -> Tensor:
            dtype, shape = checkpoint.entries[name].form
            return torch.empty(shape, dtype=dtype, device="meta")

        for target, group in groups.items():
            for name, like in self._convert(target, group, empty).items():
                form = Form(like.dtype, tuple(like.shape))
                found[name] = Derived(form, checkpoint.path, functools.partial(rows, target, name))
        return found


def as_loaded(checkpoint: Checkpoint) -> Checkpoint:
    """Under the names that its model has in memory. Tensors that the model does not use keep theirs."""
    if checkpoint.config and _known(checkpoint.config):
        with _transformers() as library:
            loader = _Loader(library, checkpoint.config)
            places = loader.places(checkpoint, prefixed=False)
            places = {name: place for name, place in places.items() if place != _Place(plain_name(name))}
            kept = {name: entry for name, entry in checkpoint.entries.items() if name not in places}
            renamed = checkpoint.having(kept | loader.entries(checkpoint, places))
            renamed.former = {name: checkpoint.entries[name] for name in places}
            return renamed
    return checkpoint


def modernised(checkpoint: Checkpoint) -> Checkpoint:
    """Without the spellings that every model once had, such as LayerNorm.gamma. `as_in` imports 130 MB more."""
    if _known(checkpoint.config):
        with _transformers():
            rename = importlib.import_module("transformers.core_model_loading").rename_source_key
            rules = importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(
                "legacy"
            )
            return checkpoint.having({rename(name, rules, [])[0]: entry for name, entry in checkpoint.entries.items()})
    return checkpoint


def as_in(other: Checkpoint, template: Checkpoint) -> Checkpoint | None:
    """`other` with the template's name for each tensor that the template's model would load it into."""
    if template.config and _known(template.config):
        with _transformers() as library:
            loader = _Loader(library, template.config)
            theirs, ours = loader.places(other), loader.places(template)
            names = {place: name for name, place in ours.items()}
            entries = {names.get(theirs.get(name), name): entry for name, entry in other.entries.items()}  # type: ignore[arg-type]
            # The template may hold whole what the other holds in parts.
            parts = {name: place for name, place in theirs.items() if place.pattern and place not in names}
            whole = loader.entries(other, parts)
            if all(_Place(name) in names for name in whole):
                entries = {name: entry for name, entry in entries.items() if name not in parts}
                entries |= {names[_Place(name)]: entry for name, entry in whole.items()}
            return other.having(entries)
    return None
