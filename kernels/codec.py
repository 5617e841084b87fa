"""Floats in a byte each. docs/8-bit-state.md gives the format.

The magnitudes of floats are ordered as their bits are. A block's codes count equal steps of those bits, down from its
largest value, so they are floats whose mantissa is as wide as the block's range allows. The steps include the powers of
two, so between two of them a value is linear in its bits, and rounding those at random is unbiased.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from .ir import F32, I8, I32, I64, Node, Port, Store, node, where

HEADER = 4  # bytes before each block's codes
# The log of a step. With at most 19, the range of a block is too short for gradients of uneven scales.
_FINEST, _COARSEST = 8, 20
_NAN = 0x7FC00000
# The part of a turn that each operand's rounding moves on by at a step. All are far from any simple ratio.
_TURNS = (math.sqrt(3), math.sqrt(7), (1 + math.sqrt(5)) / 2, math.sqrt(2), (1 + math.sqrt(13)) / 2, math.sqrt(6))


def size(count: int, block: int) -> int:
    """The bytes that hold `count` elements."""
    return -(-count // block) * (block + HEADER)


def _spread(value: Node) -> Node:
    return node("spread", I32, value)


def _largest(value: Node) -> Node:
    return node("block_max", I32, value)


def decoded(port: Port) -> Node:
    header, code = node("header", I32, attr=port), node("read", I8, attr=port).to(I32)
    steps = code & _spread(255 - ((header & 1) << 7))
    magnitude = where(steps.eq(0), 0, steps.apply("shl", _spread(header >> 1 & 31)) + _spread(header & -256))
    return (magnitude | code & _spread(header << 31)).bits(F32)


def _chance(tick: Node, position: int) -> Node:
    """For each element, a Weyl sequence in time. Its errors cancel sooner than those of independent draws."""
    turn = int(_TURNS[position % len(_TURNS)] % 1 * 2**32)
    return node("index", I32) * 0x9E3779B9 + tick.to(I64).to(I32) * (turn | 1)


def encoded(port: Port, coded: Node) -> Iterator[Store]:
    """A value that was decoded comes back the same."""
    (value, tick), position = coded.args, coded.attr
    bits = value.bits(I32)
    unsigned, signed = bits & 0x7FFFFFFF, _largest(bits) >> 31
    # `low` is the lowest that is not zero. All NaNs become one, which no rounding can overflow.
    parts = unsigned, _largest(unsigned), 0 - _largest(0 - unsigned)
    magnitude, top, low = (each.apply("minimum", _NAN) for each in parts)
    most, one = 255 - (signed << 7), top.like(1)

    def above(shift: Node) -> Node:
        return (top + one.apply("shl", shift) - 1).apply("shr", shift)

    length = ((top - low).to(F32).bits(I32) >> 23) - 126
    shift = (length - 8 + signed).apply("maximum", _FINEST).apply("minimum", _COARSEST - 1)
    shift = where(above(shift) - low.apply("shr", shift) < most, shift, shift + 1)
    offset = (above(shift) - most).apply("maximum", 0).apply("shl", shift)
    # Below the range, a second moment goes up to the first step, or its parameter would jump. A signed value goes to 0.
    least = magnitude.apply("minimum", _spread((signed ^ 1).apply("shl", shift)))
    raised = magnitude + _chance(tick, position).apply("shr", _spread(32 - shift)) - _spread(offset)
    steps = raised.apply("maximum", least).apply("shr", _spread(shift))
    yield Store(port, (steps | bits >> 24 & 0x80).to(I8))
    yield Store(port, offset | shift << 1 | signed)
