"""The table of all ops. A node's op is one of these.

An arithmetic op has a meaning in torch, which the eager engine runs, or a row in lowering.py, or both. One with no
lowering is primitive, and needs a row in each compiled engine's table. A structural op moves values, and each engine
that does not lower it has a method `_<op>`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# What a value varies with, besides the segment. A quad is four neighbouring elements, and a block is codec.py's.
ELEMENT, QUAD, MEMBER, BLOCK = 1, 2, 4, 8


class Op(NamedTuple):
    meaning: Callable[..., Tensor] | None = None
    structural: bool = False
    adds: int = 0  # its value varies with these, and with all that its arguments vary with but `drops`
    drops: int = 0


def _moves(adds: int = 0, drops: int = 0) -> Op:
    return Op(None, True, adds, drops)


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    return (x >> count) & ~(torch.full_like(count, torch.iinfo(x.dtype).min) >> count << 1)


def _multiply_high(a: Tensor, b: Tensor) -> Tensor:
    return ((a.long() & 0xFFFFFFFF) * (b.long() & 0xFFFFFFFF) >> 32).int()


_AS_IN_TORCH = """
    add sub mul div abs sqrt lt le eq ne where maximum minimum sign copysign lerp round floor ceil trunc
    exp exp2 expm1 log log2 log10 log1p tanh sigmoid atan2 pow
"""
OPS = {
    **{name: Op(getattr(torch, name)) for name in _AS_IN_TORCH.split()},
    "fma": Op(lambda a, b, c: a * b + c),
    "and": Op(torch.bitwise_and),
    "or": Op(torch.bitwise_or),
    "xor": Op(torch.bitwise_xor),
    "shl": Op(torch.bitwise_left_shift),
    "shr": Op(_shift_right),
    "mulhi": Op(_multiply_high),
    "normal": Op(adds=ELEMENT),
    "uniform": Op(adds=ELEMENT),
    "rounding_bits": Op(adds=ELEMENT),
    "dither": Op(),
    "from_half": Op(),
    "to_half": Op(),
    "const": _moves(),
    "scalar": _moves(),  # one of the call's numbers
    "field": _moves(),  # a word of the segment's record
    "peek": _moves(),  # an item of a table whose address is a scalar
    "read": _moves(adds=ELEMENT),
    "single": _moves(),  # an operand's one value for the segment
    "cast": _moves(),
    "bitcast": _moves(),
    "decode": _moves(),  # from the bits in memory to the type that they are computed in
    "encode": _moves(),
    "index": _moves(adds=ELEMENT),  # the element's position in the whole parameter
    "quad": _moves(adds=QUAD),
    "weave": _moves(adds=ELEMENT, drops=QUAD),  # four values for each quad, as one for each element
    "coded": Op(),  # what an 8-bit operand is to store, and the count that it is rounded by
    "header": _moves(adds=BLOCK),
    "block_max": _moves(adds=BLOCK, drops=ELEMENT),  # of unsigned integers
    "spread": _moves(adds=ELEMENT, drops=BLOCK),  # a block's value, for each of its elements
    "member": Op(adds=MEMBER),  # the loop over a stack gives it its value
    "members": _moves(),  # how many a stack has
    "fold": _moves(drops=MEMBER),  # the sum over a stack
    "ranked": _moves(drops=MEMBER),  # the sum of a range of ranks in a stack
    "reduce": Op(drops=ELEMENT),  # the scheduler turns it into a pass's reduction, and a `reduced`
    # The writer of a script turns these four into arrays of scratch, and a `read` of those.
    "view": Op(adds=ELEMENT),  # its argument along a map
    "along": Op(adds=ELEMENT),  # a reduction along some axes
    "stage": Op(adds=ELEMENT),  # a call of a torch function
    "output": Op(),  # one of a stage's results
    "reduced": _moves(),
    "total": _moves(),  # a sum over all segments
}
