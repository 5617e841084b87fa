"""mergekit's YAML files, read into a Recipe with mergekit's defaults. All that we do not have is refused by name."""

from __future__ import annotations

import glob
import importlib
import os
import reprlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..merging import settings
from ..merging.methods import METHODS
from ..merging.recipe import Recipe, check_inputs, numbers_in
from ..merging.settings import Setting
from .formats import PathLike

_MAX_BYTES = 1 << 20
_CHANGES = {"weight": None, "lambda": 1.0, "normalize": False}
_DARE = _CHANGES | {"density": 1.0, "rescale": True}
# Each method's parameters, with their defaults. None is for one that must be given.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "normalize": True},
    "slerp": {"t": None},
    "task_arithmetic": _CHANGES,
    "ties": _CHANGES | {"density": 1.0, "normalize": True, "rescale": False},
    "dare_linear": _DARE,
    "dare_ties": _DARE,
    "model_stock": {"filter_wise": False},
}
_PER_MODEL = ("weight", "density")
_NO_EFFECT = ("int8_mask",)  # it saves mergekit memory
_KNOWN = {*_NO_EFFECT, *(name for parameters in _PARAMETERS.values() for name in parameters)}
_KEYS = ("merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype", "name", "random_seed")
_RANGES = {"density": (0, 1), "t": (-1, 2)}


class Config(NamedTuple):
    recipe: Recipe
    models: list[str]  # the base is first
    dtype: str | None  # that the inputs are rounded to
    out_dtype: str | None
    layers: int | None  # how many a slice takes
    text: bytes
    notes: list[str]
    unites: bool  # whether it asks for the tokens of all the models
    seed: int | None


class _Source(NamedTuple):
    model: str
    parameters: dict[str, Any]
    layers: Any = None


def _mapping(value: Any, where: str, keys: Collection[str]) -> dict[str, Any]:
    """Without the keys that are null, as mergekit writes those that are not set."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{where} must have keys and values; got {reprlib.repr(value)}.")
    given = {key: each for key, each in value.items() if each is not None}
    for key in given:
        if key not in keys:
            raise ValueError(f"{where} has {key!r}, which is not supported; it takes {', '.join(sorted(keys))}.")
    return given


def _items(value: Any, where: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"{where} must be a list that is not empty; got {reprlib.repr(value)}.")
    return value


def _parameters(holder: Mapping[str, Any]) -> dict[str, Any]:
    return _mapping(holder.get("parameters", {}), "'parameters'", _KNOWN)


def _model(value: Any) -> str:
    """Its path, or its id on the hub with any revision."""
    if isinstance(value, Mapping) and "path" in value:
        given = _mapping(value, "a model", ("path", "revision"))
        return _model(given.get("path")) + (f"@{given['revision']}" if "revision" in given else "")
    if isinstance(value, Mapping):
        return _model(_mapping(value, "a model", ("model",)).get("model"))
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"a model is a path or an id on the hub; got {reprlib.repr(value)}.")
    return value


def _located(model: str, home: Path) -> str:
    """mergekit looks in the current folder and then on the hub. The recipe's own folder is tried between the two."""
    if os.path.exists(os.path.expanduser(model)):
        return model
    if (home / model).exists():
        return str(home / model)
    if "+" in model:
        raise ValueError(f"{model!r} adds a LoRA adapter, which is not supported. Fold it in first with --base.")
    return model if "/" in model or "." in model else f"hf://{model}"


def _sources(config: Mapping[str, Any]) -> tuple[list[_Source], dict[str, Any]]:
    """With the parameters of their slice."""
    if ("models" in config) == ("slices" in config):
        raise ValueError("it needs either 'models' or 'slices'.")
    keys, listed, shared = ["model", "parameters"], config.get("models"), {}
    if "slices" in config:
        if len(slices := _items(config["slices"], "'slices'")) > 1:
            raise ValueError(f"it has {len(slices)} 'slices', and only one slice of whole models is supported.")
        only = _mapping(slices[0], "the slice", ("sources", "parameters"))
        keys, listed, shared = [*keys, "layer_range"], only.get("sources"), _parameters(only)
    where = "'models'" if "models" in config else "'sources'"
    given = [_mapping(each, f"an item of {where}", keys) for each in _items(listed, where)]
    return [_Source(_model(each.get("model")), _parameters(each), each.get("layer_range")) for each in given], shared


def _layers(sources: Sequence[_Source]) -> int:
    for source in sources:
        match source.layers:
            case [0, int()] if source.layers == sources[0].layers:
                continue
        raise ValueError(
            f"{source.model!r} has the layer_range {reprlib.repr(source.layers)}, and only slices of whole models "
            "are supported: [0, the number of layers] for each."
        )
    return sources[0].layers[1]


def _setting(name: str, levels: Sequence[Mapping[str, Any]], default: Any) -> Setting:
    """A tensor takes the first filter that its name contains, at the first level that has one."""
    found: list[tuple[str, settings.Ramp]] = []
    for value in (*(level[name] for level in levels if name in level), *([] if default is None else [default])):
        conditional = isinstance(value, list) and any(isinstance(each, Mapping) for each in value)
        for each in value if conditional else [value if isinstance(value, Mapping) else {"value": value}]:
            given = _mapping(each, f"an item of {name!r}", ("filter", "value"))
            part = str(given.get("filter", "*"))
            found.append(("*" if part == "*" else f"*{glob.escape(part)}*", settings.ramp(name, given.get("value"))))
            if part == "*":
                return _in_range(name, tuple(found))
    if not found:
        raise ValueError(f"it does not give {name!r}, which its method needs.")
    return _in_range(name, tuple(found))


def _in_range(name: str, found: Setting) -> Setting:
    low, high = _RANGES.get(name, (-float("inf"), float("inf")))
    if outside := [value for value in numbers_in(found) if not low <= value <= high]:
        raise ValueError(f"its {name} of {outside[0]} is outside [{low}, {high}].")
    return found


def _flag(name: str, levels: Sequence[Mapping[str, Any]], default: bool | None) -> bool | None:
    value = next((level[name] for level in levels if name in level), default)
    # mergekit writes them back as numbers.
    if default is not None and value not in (True, False):
        raise ValueError(f"{name!r} must be true or false for all tensors; got {reprlib.repr(value)}.")
    return None if default is None else bool(value)


def _unites(config: Mapping[str, Any], base: str) -> bool:
    source = _mapping(config.get("tokenizer", {"source": "base"}), "'tokenizer'", ("source",)).get("source", "union")
    sources = {"tokenizer": source, "tokenizer_source": config.get("tokenizer_source", "base")}
    for key, value in sources.items():
        if value not in ("base", "union", base, f"model:{base}"):
            raise ValueError(f"its {key!r} is {reprlib.repr(value)}, and only 'base' and 'union' are supported.")
    return "union" in sources.values()


def _parsed(tree: Any, text: bytes, home: Path) -> Config:
    method = tree.get("merge_method") if isinstance(tree, Mapping) else "linear"
    if not isinstance(method, str) or method not in _PARAMETERS:
        raise ValueError(
            f"its merge_method {reprlib.repr(method)} is not supported; choose from {', '.join(_PARAMETERS)}."
        )
    config = _mapping(tree, "the recipe", (*_KEYS, "tokenizer", "tokenizer_source"))
    (sources, of_slice), takes = _sources(config), _PARAMETERS[method]
    layers, shared = _layers(sources) if "slices" in config else None, [of_slice, _parameters(config)]
    if len(named := {source.model: source for source in sources}) < len(sources):
        raise ValueError("it lists a model twice.")
    if "base_model" not in config and method != "linear":
        raise ValueError(f"it has no 'base_model', which {method} needs.")
    base = _model(config.get("base_model", sources[0].model))
    unites = _unites(config, base)
    inputs = [named.pop(base, _Source(base, {})), *named.values()]
    weighed = inputs[METHODS[method].based :]
    check_inputs(method, len(weighed), METHODS[method].based)
    if _flag("filter_wise", shared, takes.get("filter_wise")):
        raise ValueError("it has 'filter_wise', which is not supported.")

    def setting(name: str, *own: Mapping[str, Any]) -> Setting:
        return _setting(name, [*own, *shared], takes[name]) if name in takes else settings.setting(name, 1)

    weights, density = (tuple(setting(name, each.parameters) for each in weighed) for name in _PER_MODEL)
    normalize, rescale = (_flag(name, shared, takes.get(name)) for name in ("normalize", "rescale"))
    recipe = Recipe(method, weights, density, setting("t"), normalize, None, setting("lambda"), rescale, mergekit=True)
    unused = {name for level in shared for name in level if name not in takes}
    unused |= {name for each in weighed for name in each.parameters if name not in takes or name not in _PER_MODEL}
    notes = [
        f"As in mergekit, {name!r} has no effect where the recipe gives it." for name in sorted(unused - {*_NO_EFFECT})
    ]
    if type(seed := config.get("random_seed")) not in (int, type(None)):
        raise ValueError(f"its 'random_seed' must be a whole number; got {reprlib.repr(seed)}.")
    models = [_located(each.model, home) for each in inputs]
    return Config(recipe, models, config.get("dtype"), config.get("out_dtype"), layers, text, notes, unites, seed)


def read(file: PathLike) -> Config:
    try:
        yaml = importlib.import_module("yaml")
    except ImportError:
        raise ImportError("A recipe is YAML, which needs PyYAML. Run 'pip install pyyaml'.") from None
    path = Path(os.path.expanduser(file))
    with path.open("rb") as stream:
        text = stream.read(_MAX_BYTES + 1)
    try:
        if len(text) > _MAX_BYTES:
            raise ValueError(f"it has more than {_MAX_BYTES} bytes, so it is no recipe.")
        return _parsed(yaml.safe_load(text), text, path.parent)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: its YAML is malformed: {' '.join(str(error).split())}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
