"""The op table, and the pass that lowers a graph to the ops that an engine renders.

An op has a meaning in torch, which the eager engine runs, or a lowering to other ops, or both. One with no
lowering is primitive, and needs a row in each compiled engine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import elementary, noise, ranking, rounding
from .ir import Node, rebuilt, walk

Lowering = Callable[..., "Node | None"]


class Op(NamedTuple):
    meaning: Callable[..., Tensor] | None = None
    lowering: Lowering | None = None


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    return (x >> count) & ((1 << 8 * x.element_size() - int(count)) - 1)


def _multiply_high(a: Tensor, b: Tensor) -> Tensor:
    return ((a.long() & 0xFFFFFFFF) * (b.long() & 0xFFFFFFFF) >> 32).int()


OPS = {
    "add": Op(torch.add),
    "sub": Op(torch.sub),
    "mul": Op(torch.mul),
    "div": Op(torch.div),
    "fma": Op(lambda a, b, c: a * b + c),
    "abs": Op(torch.abs),
    "sqrt": Op(torch.sqrt),
    "lt": Op(torch.lt),
    "le": Op(torch.le),
    "eq": Op(torch.eq),
    "ne": Op(torch.ne),
    "and": Op(torch.bitwise_and),
    "or": Op(torch.bitwise_or),
    "xor": Op(torch.bitwise_xor),
    "shl": Op(torch.bitwise_left_shift),
    "shr": Op(_shift_right),
    "mulhi": Op(_multiply_high),
    "where": Op(torch.where),
    "maximum": Op(torch.maximum, elementary.maximum),
    "minimum": Op(torch.minimum, elementary.minimum),
    "sign": Op(torch.sign, elementary.sign),
    "copysign": Op(torch.copysign, elementary.copysign),
    "lerp": Op(torch.lerp, elementary.lerp),
    "round": Op(torch.round, elementary.rint),
    "floor": Op(torch.floor, elementary.floor),
    "ceil": Op(torch.ceil, elementary.ceil),
    "trunc": Op(torch.trunc, elementary.trunc),
    "exp": Op(torch.exp, elementary.exp),
    "exp2": Op(torch.exp2, elementary.exp2),
    "expm1": Op(torch.expm1, elementary.expm1),
    "log": Op(torch.log, elementary.log),
    "log2": Op(torch.log2, elementary.log2),
    "log10": Op(torch.log10, elementary.log10),
    "log1p": Op(torch.log1p, elementary.log1p),
    "tanh": Op(torch.tanh, elementary.tanh),
    "sigmoid": Op(torch.sigmoid, elementary.sigmoid),
    "atan2": Op(torch.atan2, elementary.atan2),
    "pow": Op(torch.pow, elementary.power),
    "normal": Op(lowering=noise.normal),
    "uniform": Op(lowering=noise.uniform),
    "rounding_bits": Op(lowering=noise.rounding_bits),
    "dither": Op(lowering=rounding.dither),
    "from_half": Op(lowering=rounding.from_half),
    "to_half": Op(lowering=rounding.to_half),
}

# Ops that move values and do no arithmetic. Each engine has a method for each that it does not lower.
STRUCTURAL_LOWERINGS: dict[str, Lowering] = {
    "decode": rounding.decode,
    "encode": rounding.encode,
    "ranked": ranking.ranked,
}
COMPILED = {name: op.lowering for name, op in OPS.items() if op.lowering} | STRUCTURAL_LOWERINGS
EAGER = {name: op.lowering for name, op in OPS.items() if op.lowering and not op.meaning}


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
