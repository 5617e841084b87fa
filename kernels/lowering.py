"""Rewrites a graph in terms of the ops that an engine renders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import elementary, noise, ranking, rounding
from .ir import Node, rebuilt, walk
from .ops import OPS

_ELEMENTARY = (
    "maximum minimum sign copysign lerp floor ceil trunc exp exp2 expm1 log log2 log10 log1p tanh sigmoid atan2"
)
COMPILED: dict[str, Callable[..., Node | None]] = {
    **{name: getattr(elementary, name) for name in _ELEMENTARY.split()},
    "round": elementary.rint,
    "pow": elementary.power,
    **{name: getattr(noise, name) for name in ("normal", "uniform", "rounding_bits")},
    **{name: getattr(rounding, name) for name in ("dither", "from_half", "to_half", "decode", "encode")},
    "ranked": ranking.ranked,
}
EAGER = {name: lowering for name, lowering in COMPILED.items() if not (OPS[name].meaning or OPS[name].structural)}


def lower(roots: Iterable[Node], lowerings: Mapping[str, Any], done: dict[Node, Node] | None = None) -> list[Node]:
    """Replaces each op that has a lowering. A lowering may decline by returning None."""
    roots = list(roots)
    done = {} if done is None else done
    for old in walk(roots, done.__contains__):
        if old in done:
            continue
        attributes = () if old.attr is None else (old.attr,)
        expansion = lowerings[old.op](*old.args, *attributes) if old.op in lowerings else None
        if expansion is None:
            done[old] = rebuilt(old, (done[arg] for arg in old.args))
        else:
            done[old] = lower([expansion], lowerings, done)[0]
    return [done[root] for root in roots]
