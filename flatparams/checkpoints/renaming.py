"""Asks transformers, if it is installed, what it makes of the names in a file. No code of the model's own is run."""

from __future__ import annotations

import collections
import copy
import functools
import importlib
import importlib.util
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memory.layout import plain_name
from .checkpoint import Checkpoint
from .chunks import stack
from .entries import Derived, Entry, Form


class SplitError(ValueError):
    """The template holds in parts what another checkpoint holds whole. They pair only the other way round."""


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
    """Renames as `from_pretrained` does for one model."""

    def __init__(self, library: Any, config: dict[str, Any], names: Collection[str] | None = None) -> None:
        """The model is made on the meta device, which imports 170 MB of code, unless `names` include its own.

        Without it, a model that has others within it, such as a vision tower, gets only the rules that all models have.
        """
        self.loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
        self.config = library.CONFIG_MAPPING[config["model_type"]](**copy.deepcopy(config))
        classes = (config.get("architectures") or [])[:1]
        if names is None:
            kind = getattr(library, classes[0]) if classes else library.MODEL_MAPPING[type(self.config)]
            if not issubclass(kind, library.PreTrainedModel):
                raise TypeError(kind)
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                self.model = kind(self.config)
            self.wanted, self.prefix = self.model.state_dict(), self.model.base_model_prefix
            rules = mapping.get_model_conversion_mapping(self.model)
        else:
            self.model, self.wanted, self.prefix = None, dict.fromkeys(names), None
            rules_of = mapping.get_checkpoint_conversion_mapping
            classes.append(type(self.config).__name__.removesuffix("Config") + "Model")
            keys = dict.fromkeys(config["model_type"] if rules_of(name) is None else name for name in classes)
            keys = {} if self.config.sub_configs else keys
            rules = [rule for key in (*keys, "legacy") for rule in rules_of(key) or ()]
        self.renamings = [rule for rule in rules if isinstance(rule, self.loading.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, self.loading.WeightConverter)]

    def places(self, checkpoint: Checkpoint, prefixed: bool = True) -> dict[str, _Place]:
        """For the tensors that the model uses. Unless `prefixed`, a name does not gain or lose the model's prefix."""
        found, counts = {}, collections.Counter[tuple[str, str | None]]()
        rename, prefix = self.loading.rename_source_key, self.prefix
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

    def _converter(self, group: Mapping[str, _Place]) -> Any:
        pattern = next(iter(group.values())).pattern
        return next(each for each in reversed(self.converters) if pattern in each.source_patterns)

    def _experts(self, checkpoint: Checkpoint, group: Mapping[str, _Place]) -> Entry | None:
        """What the usual converter of a layer's experts makes, but read where they lie."""
        converter, kinds = self._converter(group), (self.loading.MergeModulelist, self.loading.Concatenate)
        steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
        patterns = converter.source_patterns
        if steps != list(zip(kinds, (0, 1)))[: len(patterns)] or len(converter.target_patterns) > 1:
            return None
        columns = [[checkpoint.entries[name] for name in group if group[name].pattern == each] for each in patterns]
        return stack(checkpoint.path, columns)

    def _convert(self, target: str, group: Mapping[str, _Place], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter(group))
        for name, place in group.items():
            converter.add_tensor(target, name, place.pattern, read(name))
        made = converter.convert(target, model=self.model, config=self.config)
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
            if experts := self._experts(checkpoint, group):
                found[target] = experts
                continue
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


def names_in(config: dict[str, Any]) -> list[str]:
    """Those of its model's tensors, or none if that is not known."""
    if _known(config):
        with _transformers() as library:
            return list(_Loader(library, config).wanted)
    return []


def as_in(other: Checkpoint, template: Checkpoint, built: bool) -> Checkpoint:
    """`other` with the template's name for each tensor that the template's model would load it into.

    Unless the model is `built`, this finds only the names that one of the two has as the model does.
    """
    split: list[str] = []
    if (config := template.config or other.config) and _known(config):
        with _transformers() as library:
            loader = _Loader(library, config, None if built else list(map(plain_name, (*other, *template))))
            theirs, ours = loader.places(other), loader.places(template)
            names = {place: name for name, place in ours.items()}
            entries = {names.get(theirs.get(name), name): entry for name, entry in other.entries.items()}  # type: ignore[arg-type]
            # The template may hold whole what the other holds in parts.
            parts = {name: place for name, place in theirs.items() if place.pattern and place not in names}
            whole = loader.entries(other, parts)
            if all(_Place(name) in names for name in whole):
                entries = {name: entry for name, entry in entries.items() if name not in parts}
                entries |= {names[_Place(name)]: entry for name, entry in whole.items()}
            held = set(theirs.values())
            split = [name for name, place in ours.items() if place not in held and _Place(place.name) in held]
            if not split:
                return other.having(entries)
    if split:
        raise SplitError(
            f"{template.path} stores in parts, such as {split[0]!r}, what {other.path} stores whole. Make the latter "
            "the template, or save both with save_pretrained."
        )
    return other
