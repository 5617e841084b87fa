"""A merge's checked options, and how they are applied to some of a model's tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..execution.planning import Grouping
from ..memory.layout import Layout
from ..memory.operand import Operand
from . import settings
from .measuring import Pieces, Whole
from .methods import METHODS, Method, Numbers, Values
from .settings import Model, Setting

_DEFAULTS = {"weights": 1.0, "density": 0.2, "t": 0.5}
# A state dict does not say which of its tensors are buffers.
_STATISTICS = ("running_mean", "running_var")
_OPTIONS = ("weights", "density", "t", "normalize", "seed")
_PLAIN = frozenset({int, float, bool, type(None)})
_ONE = settings.setting("", 1)


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise ValueError(f"There is no merge method {name!r}; choose from {', '.join(METHODS)}.")
    return METHODS[name]


def check_inputs(name: str, count: int, has_base: bool) -> None:
    method = method_named(name)
    if not count:
        raise ValueError("There is nothing to merge: the list of sources is empty.")
    if count not in method.sources:
        takes = "two sources" if len(method.sources) == 1 else "two sources or more"
        raise ValueError(f"The method {name!r} takes {takes}; got {count}.")
    if has_base and not method.based:
        raise ValueError(f"The method {name!r} takes no base. To add changes to one, use 'task_arithmetic'.")
    if method.based and not has_base:
        raise ValueError(f"The method {name!r} needs a base: the model that the sources were fine-tuned from.")


def numbers_in(*found: Setting) -> list[float]:
    return [value for each in found for _, values in each for value in values]


class Recipe(NamedTuple):
    """A tensor's result depends on this, on the names in its model, and on its own values alone."""

    name: str
    weights: tuple[Setting, ...]
    density: tuple[Setting, ...]
    t: Setting = _ONE
    normalize: bool | None = None
    seed: int | None = None
    # Only mergekit's files set these. `Values` describes them.
    scale: Setting = _ONE
    rescale: bool | None = None
    mergekit: bool = False

    @staticmethod
    def of(
        name: str,
        count: int,
        has_base: bool,
        weights: Any = None,
        density: Any = None,
        t: Any = None,
        normalize: bool | None = None,
        seed: int | None = None,
    ) -> Recipe:
        """From `fp.merge`'s arguments."""
        if type(weights) in (list, tuple):
            kinds, weights = map(type, (*weights, density, t, normalize)), tuple(weights)
        else:
            kinds = map(type, (weights, density, t, normalize))
        # Checking takes longer than the merge of a small model.
        checked = _remembered if _PLAIN.issuperset(kinds) else _checked
        return checked(name, count, has_base, weights, density, t, normalize, None if seed is None else 0).seeded(seed)

    def seeded(self, seed: int | None) -> Recipe:
        """With a seed, if the method needs one."""
        if "seed" not in self.method.options:
            return self
        return self._replace(
            seed=operator.index(torch.randint((1 << 53) - 1, (), device="cpu") if seed is None else seed)
        )

    @property
    def method(self) -> Method:
        return METHODS[self.name]

    @property
    def settings(self) -> dict[str, tuple[Setting, ...]]:
        return {"weights": self.weights, "density": self.density, "t": (self.t,), "lambda": (self.scale,)}

    def described(self) -> dict[str, Any]:
        """The arguments that give it, in JSON's types."""
        weights, density = (list(map(settings.as_given, each)) for each in (self.weights, self.density))
        if len(set(self.density)) == 1 and settings.constant(self.density[0]) is not None:
            density = density[0]
        found = {"weights": weights, "density": density, "t": settings.as_given(self.t)}
        found |= {"normalize": self.normalize, "seed": self.seed}
        own = {"lambda": settings.as_given(self.scale), "rescale": self.rescale, "mergekit": True}
        return (
            {"method": self.name}
            | {option: found[option] for option in self.method.options}
            | (own if self.mergekit else {})
        )

    def values(self, model: Model, names: Sequence[str | None]) -> Values:
        """For the tensors of these names. None stands for one that is not computed."""

        def table(option: str, columns: Sequence[Setting]) -> Tensor:
            rows: list[Any] = [list(map(settings.constant, columns))]
            if None in rows[0]:
                rows = [[1 if name is None else model.value(option, each, name) for each in columns] for name in names]
            return torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1, len(columns))

        _check(self, model)
        weights, density, t, scale = (table(*each) for each in self.settings.items())
        return Values(weights, density, t, scale, self.normalize, self.seed or 0, self.rescale, self.mergekit)

    def measure(self, model: Model, name: str, pieces: Pieces) -> Numbers:
        """What `apply` must know of one whole tensor, to merge it a piece at a time."""
        return self.method.measure(self.values(model, [name]), pieces) if self.method.measure else {}

    def apply(
        self,
        model: Model,
        out: Operand,
        base: Operand | None,
        sources: Sequence[Operand],
        measured: Mapping[str, Any] | None = None,
        exact: bool = False,
    ) -> None:
        """With `exact`, no source may have names that `out` lacks."""
        # A new seed at each call must not miss the cache.
        unseeded, method = self if self.seed is None else self._replace(seed=None), self.method
        values, numbers, grouping = _prepared(unseeded, model, out.check())
        if measured is None and method.measure:
            measured = method.measure(
                values._replace(seed=self.seed) if self.seed else values, Whole(out, base, sources)
            )
        operands = (out, *sources) if base is None else (out, base, *sources)
        method.routine.run(
            operands, [{**numbers[0], **measured}, numbers[1]] if measured else numbers, grouping, exact=exact
        )


def _checked(name: str, count: int, has_base: bool, *options: Any) -> Recipe:
    takes = method_named(name).options
    given = {option: value for option, value in zip(_OPTIONS, options) if value is not None}
    for option in given:
        if option not in takes:
            others = f"its options are {', '.join(takes)}" if takes else "it has no options"
            raise ValueError(f"The method {name!r} has no {option}; {others}.")
    check_inputs(name, count, has_base)
    given = _DEFAULTS | given
    weights, density = (settings.per_source(option, given[option], count) for option in ("weights", "density"))
    t = settings.setting("t", given["t"])
    for value in numbers_in(*density):
        if not 0 < value <= 1:
            raise ValueError(f"density={value} is outside (0, 1]. It is the share of the changes that is kept.")
    for value in numbers_in(t):
        if not 0 <= value <= 1:
            raise ValueError(f"t={value} is outside [0, 1], the way from the first source to the second.")
    if (normalize := given.get("normalize")) not in (None, True, False):
        raise ValueError(f"normalize takes True, False or None; got {normalize!r}.")
    return Recipe(name, weights, density, t, None if normalize is None else bool(normalize))


_remembered = functools.lru_cache(maxsize=64)(_checked)


def model_of(layout: Layout) -> Model:
    return layout.derived("model", lambda: Model((each.name, *each.aliases) for each in layout.segments))


@functools.lru_cache(maxsize=64)
def _check(recipe: Recipe, model: Model) -> None:
    # mergekit's files often have filters for several architectures.
    for option, columns in ({} if recipe.mergekit else recipe.settings).items():
        for each in columns:
            if settings.constant(each) is None:
                model.check(option, each)


@functools.lru_cache(maxsize=64)
def _prepared(recipe: Recipe, model: Model, layout: Layout) -> tuple[Values, list[Numbers], Grouping]:
    names = layout.derived("computed names", lambda: [None if each.inert else each.name for each in layout.segments])
    values = recipe.values(model, names)
    grouping = layout.derived(("statistics", model.statistics), lambda: _grouping(layout, model))
    return values, list(recipe.method.numbers(values)), grouping


def _grouping(layout: Layout, model: Model) -> Grouping:
    statistic = (
        each.buffer or each.name.endswith(_STATISTICS) or each.name in model.statistics for each in layout.segments
    )
    return Grouping(list(map(int, statistic)))
