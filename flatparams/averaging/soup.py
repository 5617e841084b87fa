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
from ..memory.operand import Operand
from ..memory.owned import Owned
from ..vectors import coercion
from ..vectors.vector import Snapshot, like, snapshot_of
from .aside import Parts, set_aside
from .kinds import settling
from .lineage import Live, pinned_part
from .sources import complete
from .sources import kept as kept_source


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
    sources = list(map(kept_source, sources) if isinstance(sources, Iterator) else sources)
    if not sources:
        raise ValueError("There is nothing to make a soup of: the list of sources is empty.")
    model = sources[0] if model is None else model
    if not isinstance(model, nn.Module):
        raise TypeError(f"Scoring needs a module to load each candidate into; got {type(model).__name__}. Pass model=.")
    target, operands = modules.whole(model), list(map(complete, sources))
    for operand in operands:
        target.check().pair(operand.check())
        operand.layout.pair(target.layout)
    live, written = Live(model), pinned_part(target, tuple(range(len(target.layout.segments))))
    total = Owned.allocate(like(target.layout, torch.float64), zero=True)

    def stir_in(out: Operand, index: int, count: int) -> None:
        settle = settling(out, [operands[index]], like=target)
        _STIR.run((out, total, operands[index]), [{"count": count}])
        if settle:
            settle()

    def trial(index: int, count: int) -> float:
        # A source may be the model itself, so that is restored after each trial.
        with set_aside(Parts(live, written, None)):
            stir_in(target, index, count)
            value = score(model)
            return float(value.detach() if isinstance(value, Tensor) else value)

    alone = {index: trial(index, 1) for index in range(len(sources))}
    order = sorted((index for index in alone if not math.isnan(alone[index])), key=lambda index: -alone[index])
    if not order:
        raise ValueError("Every source scored NaN.")
    kept: list[int] = []
    best, soup = alone[order[0]], Owned.allocate(like(target.check()))
    for index in order:
        value = trial(index, len(kept) + 1) if kept else best
        if value >= best:
            kept.append(index)
            best = value
            stir_in(soup, index, len(kept))
            _STIR.run((total, total, operands[index]), [{"count": 1}])
    return Soup(snapshot_of(soup), kept, best)
