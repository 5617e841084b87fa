"""Counter-based noise: Philox4x32-10 (Salmon et al., 2011), and Box-Muller on top of it.

One counter serves four neighbouring elements. It holds their logical index, the parameter's key, the number of
the draw within the rule and the step; the seed is Philox's key.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from .elementary import log_of_normal, polynomial
from .ir import F32, I32, I64, Node, field, node, where

MAX_DRAWS = 1 << 16
KEY_BITS = 48
# Between the counts at which streams of rounding bits start. It is odd, so its multiples fill all 32 bits.
STREAM_STRIDE = 1_000_003


def _product(word: Node, factor: int) -> tuple[Node, Node]:
    """The high and the low word. In a 64-bit lane, only the lower half of a word counts."""
    if word.type == I32:
        return word.apply("mulhi", factor), word * factor
    whole = (word & 0xFFFFFFFF) * factor
    return whole >> 32, whole


def philox(counter: Iterable[Node], key: Iterable[Node], lanes: str) -> list[Node]:
    c0, c1, c2, c3 = (word.to(lanes) for word in counter)
    k0, k1 = (word.to(lanes) for word in key)
    for _ in range(10):
        (high0, low0), (high2, low2) = _product(c0, 0xD2511F53), _product(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ (c1 ^ k0), low2, high0 ^ (c3 ^ k1), low0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [word.to(I32) for word in (c0, c1, c2, c3)]


def _word(number: Node) -> Node:
    return number.to(I64).to(I32)


def _words(seed_low: Node, seed_high: Node, step: Node, draw: int, lanes: str) -> list[Node]:
    key = field("key")
    counter = (node("quad", I32), (key >> 32).to(I32) | draw << 16, key.to(I32), _word(step))
    return philox(counter, (_word(seed_low), _word(seed_high)), lanes)


def uniform(seed_low: Node, seed_high: Node, step: Node, draw: int, lanes: str = I32) -> Node:
    words = _words(seed_low, seed_high, step, draw, lanes)
    return node("weave", F32, *((word >> 8).to(F32) * 2.0**-24 for word in words))


def _box_muller(first: Node, second: Node) -> tuple[Node, Node]:
    radius = (log_of_normal((first >> 1).to(F32).apply("fma", 2.0**-31, 2.0**-32)) * -2).apply("sqrt")
    # An angle within an eighth of a turn of zero; the two lowest bits mirror it over the whole circle.
    angle = second.to(F32) * (math.pi / 4 * 2.0**-31)
    square = angle * angle
    sine = angle * polynomial(square, ((-1) ** k / math.factorial(2 * k + 1) for k in range(5)))
    cosine = polynomial(square, ((-1) ** k / math.factorial(2 * k) for k in range(5)))
    x, y = ((radius * cosine).bits(I32) ^ second << 31).bits(F32), radius * sine
    swap = (second & 2).eq(0)
    return where(swap, x, y), where(swap, y, x)


def normal(seed_low: Node, seed_high: Node, step: Node, draw: int, lanes: str = I32) -> Node:
    a, b, c, d = _words(seed_low, seed_high, step, draw, lanes)
    return node("weave", F32, *_box_muller(a, b), *_box_muller(c, d))


# A CPU multiplies into 64-bit lanes. Staying in them saves the shuffles, which makes noise 1.6x faster on Zen 5.
WIDE_LANES = {draw.__name__: functools.partial(draw, lanes=I64) for draw in (normal, uniform)}


def _scramble(x: Node) -> Node:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


def rounding_bits(tick: Node, operand: int) -> Node:
    """Sixteen bits per element for stochastic rounding, at a tenth of Philox's cost. Two operands share a hash."""
    key = _scramble(_scramble(_word(tick) + (operand // 2 + 1) * 0x9E3779B9) ^ field("key").to(I32))
    bits = _scramble(node("index", I32) * 0x9E3779B9 + key)
    return bits >> 16 if operand % 2 else bits & 0xFFFF
