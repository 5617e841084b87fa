"""The greedy model soup (Wortsman et al., 2022)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.dynamo import untraced
from ..execution.routine import Routine
from ..memory import modules
from ..memory.owned import Owned
from ..vectors import arithmetic, coercion
from ..vectors.vector import Snapshot, copied, like, snapshot_of


def stir(out: Tensor, total: Tensor, source: Tensor, *, count: int) -> None:
    """out <- (total + source) / count."""
    out.copy_((total + source) / count)


_STIR = Routine(stir, integers_from=2, rounding="nearest")


class Soup(NamedTuple):
    """The mean of the sources that were kept, their positions in the order in which they went in, and its score."""

    weights: Snapshot
    kept: list[int]
    score: float


@untraced
def greedy_soup(sources: Iterable[Any], score: Callable[[Any], Any], *, model: nn.Module | None = None) -> Soup:
    """Goes through the sources from best to worst, and keeps each one that does not lower the score of their mean.

    sources: modules, Vectors or state dicts of one architecture. Those of an iterator are copied.
    score: `score(model)` gives a number; higher is better. It runs twice for each source. NaN counts as the worst.
    model: the module that holds each candidate while it is scored, and then gets its own weights back. By default,
        the first source of a list.

    >>> models = [torch.nn.Linear(1, 1, bias=False) for _ in range(3)]
    >>> for model, value in zip(models, (9, -1, 2)):
    ...     _ = fp.flatten(model).fill_(value)
    >>> soup = fp.greedy_soup(models, lambda model: -model.weight.abs())
    >>> soup.kept, soup.weights["weight"]
    ([1, 2], tensor([[0.5000]]))
    """
    coercion.require_several(sources, "greedy_soup")
    # An iterator may yield one model, trained again each time.
    sources = list(map(Snapshot, sources) if isinstance(sources, Iterator) else sources)
    if not sources:
        raise ValueError("There is nothing to make a soup of: the list of sources is empty.")
    model = sources[0] if model is None else model
    if not isinstance(model, nn.Module):
        raise TypeError(f"Scoring needs a module to load each candidate into; got {type(model).__name__}. Pass model=.")
    target, operands = modules.whole(model), list(map(coercion.source, sources))
    for operand in operands:
        target.check().pair(operand.check())
        operand.layout.pair(target.layout)
    own = copied(target)
    total = Owned.allocate(like(target.layout, torch.float64), zero=True)

    def trial(index: int, count: int) -> float:
        try:
            _STIR.run((target, total, operands[index]), [{"count": count}])
            value = score(model)
            return float(value.detach() if isinstance(value, Tensor) else value)
        finally:
            # A source may be the model itself.
            arithmetic.COPY.run((target, own), arithmetic.NO_NUMBERS)

    alone = {index: trial(index, 1) for index in range(len(sources))}
    order = sorted((index for index in alone if not math.isnan(alone[index])), key=lambda index: -alone[index])
    if not order:
        raise ValueError("Every source scored NaN.")
    kept: list[int] = []
    best, soup = alone[order[0]], Owned.allocate(own.layout)
    for index in order:
        value = trial(index, len(kept) + 1) if kept else best
        if value >= best:
            kept.append(index)
            best = value
            _STIR.run((soup, total, operands[index]), [{"count": len(kept)}])
            _STIR.run((total, total, operands[index]), [{"count": 1}])
    return Soup(snapshot_of(soup), kept, best)
