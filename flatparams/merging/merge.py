"""Merges of fine-tunes: task arithmetic, TIES, DARE and SLERP."""

from __future__ import annotations

import functools
import math
import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..averaging.sources import checked_weights, combining, lacks_buffers
from ..compat.dynamo import untraced
from ..execution import ranks
from ..execution.planning import Grouping
from ..execution.ranks import beyond, difference
from ..execution.routine import Routine
from ..memory.layout import Layout
from ..memory.operand import Borrowed, Operand
from ..tracing import values
from ..tracing.trace import Spread, split_seed
from ..vectors import coercion
from ..vectors.vector import Snapshot, Vector, snapshot_of

_OPTIONS = {
    "task_arithmetic": ("weights",),
    "ties": ("weights", "density"),
    "dare": ("weights", "density", "seed"),
    "dare_ties": ("weights", "density", "seed"),
    "slerp": ("t",),
}
METHODS = tuple(_OPTIONS)
_DEFAULT_DENSITY = 0.2
# Closer to parallel than this, SLERP is a straight line, as in mergekit.
_PARALLEL = 0.9995
# A state dict does not say which of its tensors are buffers.
_STATISTICS = ("running_mean", "running_var")


def _elected_mean(changes: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of the changes that have the sign of their sum."""
    agrees = torch.where(changes.sum(0) >= 0, changes, -changes) > 0
    return (weights * changes * agrees).sum(0) / agrees.sum(0).clamp(min=1)


def add_changes(
    out: Tensor,
    base: Tensor,
    sources: Tensor,
    *,
    method: str,
    weights: Tensor,
    density: float = 1,
    cut: Any = None,
    seeds: Any = None,
) -> None:
    """out <- base + a combination of the sources' changes from it.

    Task arithmetic (Ilharco et al., 2023) sums them. TIES (Yadav et al., 2023) keeps the largest of each source and
    averages those that agree in sign. DARE (Yu et al., 2024) keeps a random share, scaled so that its mean is the same.
    """
    changes = difference(sources, base)
    if method == "task_arithmetic":
        change = (weights * difference(sources.double(), base.double())).sum(0)
    elif method == "ties":
        change = _elected_mean(torch.where(beyond(changes, *cut), changes, 0), weights)
    else:
        low, high = (values.as_value(half).node for half in seeds)
        uniform: Any = values.Value(values.current.trace.noise("uniform", (low, high)), torch.float32, True)
        kept = changes * (uniform < density)
        change = (_elected_mean(kept, weights) if method == "dare_ties" else (weights * kept).sum(0)) / density
    out.copy_(base + change)


def products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    a, b = a.double(), b.double()
    return (a * b).sum(), (a * a).sum(), (b * b).sum()


def _sinc(x: Any) -> Any:
    """sin(x) / x by its series, which has converged in float64 up to pi."""
    rest = 1
    for k in range(30, 0, -2):
        rest = 1 - rest * x * x / (k * (k + 1))
    return rest


def slerp(out: Tensor, a: Tensor, b: Tensor, *, t: float, sums: Any = None) -> None:
    """out <- (sin((1 - t) w) a + sin(t w) b) / sin(w), where w is the angle between the two (Shoemake, 1985)."""
    dot, a_squared, b_squared = products(a, b) if sums is None else map(torch.as_tensor, sums)
    cosine = dot / (a_squared.sqrt() * b_squared.sqrt())
    # An angle of zero gives the straight line. That also serves a tensor of zeros, whose cosine is NaN.
    angle = torch.where(cosine.abs() <= _PARALLEL, torch.atan2((1 - cosine * cosine).sqrt(), cosine), 0)
    first, second = (share * _sinc(share * angle) / _sinc(angle) for share in (1 - t, t))
    out.copy_(torch.where((a == b) & (angle == 0), a, first * a.double() + second * b.double()))


# One for each method: a routine that has drawn noise walks in another order, and TIES must walk as selection does.
_ROUTINES = {method: Routine(add_changes, stack=2, integers_from=2, rounding="nearest") for method in METHODS[:-1]}
_ROUTINES["slerp"] = Routine(slerp, integers_from=2, rounding="nearest")
_PRODUCTS = Routine(products)


def _per_source(row: Sequence[float]) -> Spread:
    return Spread(torch.tensor([row], dtype=torch.float64, device="cpu"), members=True)


@functools.lru_cache(maxsize=64)
def _numbers(recipe: Recipe) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for weights, and those for buffers."""
    if recipe.weights is None:
        return {"t": recipe.t}, {"t": recipe.t, "sums": (1.0, 1.0, 1.0)}
    numbers = {"method": recipe.method, "weights": _per_source(recipe.weights), "density": recipe.density}
    if recipe.seed is not None:
        generator = random.Random(recipe.seed % (1 << 64))
        seeds = [split_seed(generator.getrandbits(64)) for _ in recipe.weights]
        numbers["seeds"] = tuple(map(_per_source, zip(*seeds)))
    # Beyond the range of the inputs, a running variance could be negative.
    positive = [max(weight, 0.0) for weight in recipe.weights]
    total = max(1.0, math.fsum(positive))
    return numbers, {"method": "task_arithmetic", "weights": _per_source([weight / total for weight in positive])}


def _grouping(layout: Layout) -> Grouping:
    return Grouping([int(segment.buffer or segment.name.endswith(_STATISTICS)) for segment in layout.segments])


class Recipe(NamedTuple):
    """A merge's checked options. A tensor's result depends on these and on its own name and values alone."""

    method: str
    weights: tuple[float, ...] | None
    density: float | None
    t: float | None
    seed: int | None

    @classmethod
    def of(
        cls,
        method: str,
        count: int,
        has_base: bool,
        weights: Any = None,
        density: float | None = None,
        t: float | None = None,
        seed: int | None = None,
    ) -> Recipe:
        if method not in METHODS:
            raise ValueError(f"There is no merge method {method!r}; choose from {', '.join(METHODS)}.")
        takes = _OPTIONS[method]
        for name, value in {"weights": weights, "density": density, "t": t, "seed": seed}.items():
            if value is not None and name not in takes:
                raise ValueError(f"The method {method!r} has no {name}; its options are {', '.join(takes)}.")
        if method == "slerp":
            if count != 2 or has_base:
                given = "a base" if count == 2 else count
                raise ValueError(f"The method 'slerp' takes two sources and no base; got {given}.")
            t = 0.5 if t is None else float(t)
            if not 0 <= t <= 1:
                raise ValueError(f"t={t} is outside [0, 1], the way from the first source to the second.")
            return cls(method, None, None, t, None)
        if not count:
            raise ValueError("There is nothing to merge: the list of sources is empty.")
        if not has_base:
            raise ValueError(f"The method {method!r} needs a base: the model that the sources were fine-tuned from.")
        if "density" in takes:
            density = _DEFAULT_DENSITY if density is None else float(density)
            if not 0 < density <= 1:
                raise ValueError(f"density={density} is outside (0, 1]. It is the share of the changes that is kept.")
        weights = (1.0,) * count if weights is None else checked_weights(weights, count)
        if "seed" in takes:
            seed = int(torch.randint((1 << 53) - 1, (), device="cpu")) if seed is None else operator.index(seed)
        return cls(method, weights, density, None, seed)

    def measure(self, read: ranks.Reader, pieces: Sequence[slice]) -> dict[str, Any]:
        """What `apply` must know of one whole tensor, to merge it a piece at a time."""
        if self.method == "ties" and self.weights and self.density:
            return {"cut": ranks.cut_pieces(read, pieces, len(self.weights), self.density)}
        if self.method != "slerp":
            return {}
        ends = (tuple(Borrowed({"piece": read(source, piece)}) for source in range(2)) for piece in pieces)
        sums = [torch.cat(_PRODUCTS.run(pair, [{}])).tolist() for pair in ends]
        return {"sums": tuple(map(sum, zip(*sums)))}

    def apply(
        self,
        out: Operand,
        base: Operand | None,
        sources: Sequence[Operand],
        measured: Mapping[str, Any] | None = None,
        exact: bool = False,
    ) -> None:
        """With `exact`, no source may have names that `out` lacks."""
        layout = out.check()
        if measured is None and self.method == "ties" and base and self.density:
            measured = {"cut": ranks.cut_each(layout, sources, base, self.density)}
        for_weights, for_buffers = _numbers(self)
        operands = (out, *sources) if base is None else (out, base, *sources)
        grouping = layout.derived("merged buffers", lambda: _grouping(layout))
        _ROUTINES[self.method].run(operands, [{**for_weights, **(measured or {})}, for_buffers], grouping, exact=exact)


@untraced
def merge(
    sources: Iterable[Any],
    method: str = "task_arithmetic",
    *,
    base: Any = None,
    weights: Any = None,
    density: float | None = None,
    t: float | None = None,
    seed: int | None = None,
    out: Any = None,
) -> Any:
    """Combines fine-tunes of one model, given as modules, Vectors or state dicts.

    Floating buffers are averaged; integers and booleans are copied from the last source.

    method: "task_arithmetic", "ties", "dare", "dare_ties", or "slerp", which takes two sources and no base.
    base: the model that the sources were fine-tuned from.
    weights: one for each source's changes, used as given. By default 1.
    density: for TIES and DARE, the share of each tensor's changes that is kept. By default 0.2.
    t: for SLERP, from 0 at the first source to 1 at the second. By default 0.5.
    seed: for DARE. Without it, `torch.manual_seed` governs.
    out: a module, Vector or state dict to write to and return; it may be a source or the base. By default, a Snapshot.

    >>> base, a, b = ({"w": torch.tensor(w)} for w in ([0.0, 0, 0, 0], [4.0, 3, 1, 0], [2.0, -5, 0, 1]))
    >>> fp.merge([a, b], "ties", base=base, density=0.5)["w"]
    tensor([ 3., -5.,  0.,  0.])
    """
    coercion.require_several(sources, "merge")
    if isinstance(sources, Iterator):
        # It may yield one model, trained again each time.
        sources = ((Vector if lacks_buffers(source) else Snapshot)(source) for source in sources)
    sources = list(sources)
    recipe = Recipe.of(method, len(sources), base is not None, weights, density, t, seed)
    target, operands, exact = combining(sources if base is None else [base, *sources], out)
    recipe.apply(target, None if base is None else operands[0], operands[-len(sources) :], exact=exact)
    return snapshot_of(target) if out is None else out  # type: ignore[arg-type]
