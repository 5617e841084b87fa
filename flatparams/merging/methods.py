"""The merge methods, one record each: what a method takes, which rule it runs, and that rule's numbers."""

from __future__ import annotations

import functools
import itertools
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..averaging.average import ZERO_SUM
from ..execution.routine import Routine
from ..tracing.trace import Spread, split_seed
from . import formulas
from .measuring import Pieces, Tensors

Numbers = dict[str, Any]
# Measured on mergekit 0.1.5: weights whose sum is nearer to zero are not normalized, and Model Stock gives the base
# where its denominator is. A cosine's denominator has a floor there, so a tensor of zeros is at right angles to any.
_LEAST_SUM, _ZERO_DENOMINATOR, _STOCK_FLOOR, _SLERP_FLOOR = 1e-8, 1e-6, 1e-6, 1e-16


class Values(NamedTuple):
    """A merge's options for some tensors. Each table is float64, with a row for each tensor or one for all."""

    weights: Tensor  # a column for each source
    density: Tensor  # likewise
    t: Tensor
    scale: Tensor  # of the whole change
    normalize: bool | None
    seed: int
    rescale: bool | None  # whether what is kept gets the L1 norm of all the changes. None: DARE divides by the density
    mergekit: bool  # whether to follow it where its corner cases depart from the papers'


class Method(NamedTuple):
    options: tuple[str, ...]
    routine: Routine
    # The routine's keywords for weights, and those for running statistics.
    numbers: Callable[[Values], tuple[Numbers, Numbers]]
    # More keywords for weights, which depend on the seed or on the values of whole tensors.
    measure: Callable[[Values, Tensors], Numbers] | None = None
    sources: range = range(1, sys.maxsize)
    based: bool = True
    # If the result is a weighted sum of the inputs: the table of their factors, with the base's first.
    factors: Callable[[Values], Tensor] | None = None


def _each(table: Tensor) -> Spread:
    return Spread(table, members=True)


def _all(column: Tensor) -> Spread:
    return Spread(column, members=False)


def _weighed(table: Tensor) -> Numbers:
    return {"weights": _each(table), "unused": not table.all()}


def _number(column: Tensor) -> Spread | float:
    """A plain number, if that says as much."""
    values = column.unique()
    return values.item() if len(values) == 1 else _all(column)


def _sum(table: Tensor) -> Tensor:
    return table.sum(1, keepdim=True)


def _shares(values: Values) -> Tensor:
    """What each source's changes count for, if none is dropped."""
    total = _sum(values.weights)
    normalized = values.weights / total.where(total.abs() >= _LEAST_SUM, 1) if values.normalize else values.weights
    return normalized * values.scale


def _within_inputs(shares: Tensor) -> Numbers:
    """Beyond the range of the inputs, a running variance could be negative."""
    positive = shares.clamp(min=0)
    return _weighed(positive / _sum(positive).clamp(min=1))


# Task arithmetic


def _summed(values: Values) -> tuple[Numbers, Numbers]:
    shares = _shares(values)
    return _weighed(shares), _within_inputs(shares)


def _summed_factors(values: Values) -> Tensor:
    return torch.cat([1 - _sum(shares := _shares(values)), shares], 1)


# TIES and DARE


def _electing(values: Values) -> tuple[Numbers, Numbers]:
    gain = None if (values.scale == 1).all() else _number(values.scale)
    numbers = _weighed(values.weights) | {"elects": True, "normalize": values.normalize, "gain": gain}
    return numbers, _within_inputs(_shares(values))


@functools.lru_cache(maxsize=64)
def _seeds(seed: int, count: int) -> tuple[list[tuple[int, int]], tuple[Spread, ...]]:
    """Each source's, and the same as the rule takes them."""
    generator = random.Random(seed % (1 << 64))
    seeds = [split_seed(generator.getrandbits(64)) for _ in range(count)]
    return seeds, tuple(_each(torch.tensor([half], dtype=torch.float64, device="cpu")) for half in zip(*seeds))


def _dropping(combine: Callable[[Values], tuple[Numbers, Numbers]]) -> Callable[[Values], tuple[Numbers, Numbers]]:
    def numbers(values: Values) -> tuple[Numbers, Numbers]:
        own, statistics = combine(values)
        shared = bool((values.density == values.density[:, :1]).all())
        own["density"] = _number(values.density[:, :1]) if shared else _each(values.density)
        if values.rescale is None:
            own |= {"divides": True} if shared else {"boost": _each(1 / values.density)}
        return own, statistics

    return numbers


def _restored(tensors: Tensors, routine: Routine, keeps: list[Numbers]) -> Numbers:
    """`keeps` says what is kept of each source."""
    whole, kept = torch.cat([tensors.sums(routine, (None, source), each) for source, each in enumerate(keeps)], 2)
    return {"boost": _each((whole / kept).where(kept > 0, 1))}


def _measure_ties(values: Values, tensors: Tensors) -> Numbers:
    density = values.density
    if values.mergekit:
        # It keeps at least one change, unless the density is 0.
        density = density.maximum((1.5 / density.new_tensor(tensors.sizes)[:, None]).clamp(max=1) * (density > 0))
    limit, last, wide = cut = tensors.cut(density)
    if not values.rescale:
        return {"cut": cut}
    columns = zip(limit.values.split(1, 1), last.values.split(1, 1))
    return {"cut": cut} | _restored(tensors, _MASSES_CUT, [{"cut": (_all(a), _all(b), wide)} for a, b in columns])


def _measure_dare(values: Values, tensors: Tensors) -> Numbers:
    seeds, halves = _seeds(values.seed, values.weights.shape[1])
    if not values.rescale:
        return {"seeds": halves}
    keeps = [{"seeds": own, "density": _all(each)} for own, each in zip(seeds, values.density.split(1, 1))]
    return {"seeds": halves} | _restored(tensors, _MASSES_DRAWN, keeps)


# Model Stock


def _stock(values: Values) -> tuple[Numbers, Numbers]:
    return {}, _within_inputs(values.weights / _sum(values.weights))


def _measure_stock(values: Values, tensors: Tensors) -> Numbers:
    """The mean change times N cos / (1 + (N - 1) cos), for the mean cosine of N changes (Jang et al., 2024)."""
    count = values.weights.shape[1]
    pairs = itertools.combinations(range(count), 2)
    dot, a_squared, b_squared = torch.cat([tensors.sums(_CHANGE_PRODUCTS, (None, *pair), {}) for pair in pairs], 2)
    lengths = (a_squared.sqrt() * b_squared.sqrt()).clamp(min=_STOCK_FLOOR * values.mergekit)
    cosine = (dot / lengths).nan_to_num(0).clamp(-1, 1).mean(1, keepdim=True)
    denominator = 1 + (count - 1) * cosine
    share = (cosine / denominator).where(denominator.abs() >= _ZERO_DENOMINATOR, 0)
    return {"weights": _each(share.expand(-1, count))}


# Linear and SLERP


def _divisor(values: Values) -> Tensor:
    total = _sum(values.weights)
    if values.normalize is False:
        return torch.ones_like(total)
    if (total.abs() <= 1e-12 * _sum(values.weights.abs())).any():
        raise ValueError(ZERO_SUM)
    return total


def _linear(values: Values) -> tuple[Numbers, Numbers]:
    divisor = _divisor(values)
    positive = (values.weights * divisor.sign()).clamp(min=0)
    positive = positive.where(_sum(positive) > 0, 1)
    return (
        _weighed(values.weights) | {"divisor": _all(divisor), "normalized": values.normalize is not False},
        _weighed(positive) | {"divisor": _all(_sum(positive)), "normalized": True},
    )


def _slerp(values: Values) -> tuple[Numbers, Numbers]:
    parallel = (_all(values.t.new_ones(1, 1)),) * 3
    ends = {"unused": bool(((values.t <= 0) | (values.t >= 1)).any())}
    own = {"t": _all(values.t), "floor": _SLERP_FLOOR * values.mergekit}
    return own | ends, {"t": _all(values.t.clamp(0, 1)), "sums": parallel} | ends


def _measure_slerp(values: Values, tensors: Tensors) -> Numbers:
    """The rule sums a whole tensor itself."""
    return {"sums": tuple(map(_all, tensors.sums(_PRODUCTS, (0, 1), {})))} if isinstance(tensors, Pieces) else {}


def _adding() -> Routine:
    """One for each method: one that has drawn noise walks in another order, and TIES must walk as selection does."""
    return Routine(formulas.add_changes, stack=2, integers_from=2, rounding="nearest")


_MASSES_CUT, _MASSES_DRAWN = Routine(formulas.masses), Routine(formulas.masses)
_PRODUCTS, _CHANGE_PRODUCTS = Routine(formulas.source_products), Routine(formulas.change_products)
_DARE_OPTIONS = ("weights", "density", "normalize", "seed")

METHODS = {
    "task_arithmetic": Method(("weights", "normalize"), _adding(), _summed, factors=_summed_factors),
    "ties": Method(("weights", "density", "normalize"), _adding(), _electing, _measure_ties),
    "dare": (_DARE := Method(_DARE_OPTIONS, _adding(), _dropping(_summed), _measure_dare)),
    "dare_linear": _DARE,
    "dare_ties": Method(_DARE_OPTIONS, _adding(), _dropping(_electing), _measure_dare),
    "model_stock": Method((), _adding(), _stock, _measure_stock, sources=range(2, sys.maxsize)),
    "linear": Method(
        ("weights", "normalize"),
        Routine(formulas.linear, stack=1, integers_from=1, rounding="nearest"),
        _linear,
        based=False,
        factors=lambda values: values.weights / _divisor(values),
    ),
    "slerp": Method(
        ("t",),
        Routine(formulas.slerp, integers_from=2, rounding="nearest"),
        _slerp,
        _measure_slerp,
        sources=range(2, 3),
        based=False,
    ),
}
