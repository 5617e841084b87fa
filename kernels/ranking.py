"""Sorting networks, which rank the members of a stack element by element."""

from __future__ import annotations

import functools
import operator

from .ir import F64, I64, Node, const, node, substitute, where

# Up to here the members stay in registers. Beyond, each engine ranks in its own way.
UNROLLED = 16


@functools.lru_cache(maxsize=32)
def network(count: int, low: int, high: int) -> tuple[tuple[int, int], ...]:
    """Batcher's merge exchange, less the comparisons that cannot reach the ranks from `low` up to `high`."""
    if high - low == count:
        return ()
    pairs: list[tuple[int, int]] = []
    top = 1 << (count - 1).bit_length() >> 1
    p = top
    while p:
        q, r, distance = top, 0, p
        while distance:
            pairs += [(i, i + distance) for i in range(count - distance) if i & p == r]
            distance, q, r = q - p, q >> 1, p
        p >>= 1
    needed = set(range(low, high))
    kept = []
    for pair in reversed(pairs):
        if needed.intersection(pair):
            needed.update(pair)
            kept.append(pair)
    return tuple(reversed(kept))


def ranked(value: Node, ranks: tuple[int, int, int]) -> Node | None:
    """The sum of the members of `value` whose rank is in a range. None of them is NaN."""
    count, low, high = ranks
    if count > UNROLLED:
        return None
    members = [substitute([value], {node("member", I64): const(k, I64)})[0] for k in range(count)]
    for i, j in network(*ranks):
        a, b = members[i], members[j]
        members[i], members[j] = where(a < b, a, b), where(b < a, a, b)
    return functools.reduce(operator.add, (member.to(F64) for member in members[low:high]))
