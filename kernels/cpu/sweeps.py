"""Hands a script to the runtime, which runs its sweeps in strands: stretches that do not depend on the threads.

Neighbouring sweeps in which each row needs only itself are chained: a few rows go through all of them at a time.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import _runtime
from ..maps import Map
from ..script import KINDS, Route, Script, Sweep
from . import engine
from .rows import Rows
from .stacks import AHEAD, Stack

# Chains of 6,144 elements fit a first-level cache, but their calls made max-norm 10% slower on Zen 5.
_STRAND = 16384
# Strands that reduce into the same outputs have a copy each, and one thread merges those.
_MOST_COPIES, _ELEMENTS_PER_COPIED = 64, 16
# Shorter rows would leave most lanes idle, so they are moved in tiles.
_SHORTEST_ROW = 8


class Walk(NamedTuple):
    """How the code meets its routes. With `rows` they all have the same sizes, and it follows them by itself."""

    maps: list[Map | None]
    rows: Rows | None

    @property
    def form(self) -> Rows | Stack:
        return self.rows or Stack(ahead=AHEAD)


def walk_of(sweep: Sweep) -> Walk:
    maps = [route.map for route in sweep.routes]
    moved = [map if map and (route.reduces or not map.in_step) else None for route, map in zip(sweep.routes, maps)]
    if not any(moved) or not sweep.domain.count or sweep.work.has("normal", "uniform") or sweep.work.block:
        return Walk(moved, None)
    inners = sorted({sweep.domain.count, *(inner for map in moved if map for inner in Map.dense(map.sizes).strides)})
    pairs = list(itertools.pairwise(inners))[::-1]
    if not pairs or inners[1] < _SHORTEST_ROW or any(outer % inner for inner, outer in pairs):
        return Walk(moved, None)
    sizes = [outer // inner for inner, outer in pairs]
    common = [map.reordered(sizes, range(len(sizes))) if map else None for map in maps]
    if any(map and map.strides[-1] > 1 for map in common):
        return Walk(moved, None)
    constant = tuple(bool(map and not map.strides[-1]) for map in common)
    return Walk(common, Rows(constant, tuple(KINDS.get(route.move, "") for route in sweep.routes)))


def _outputs(route: Route, script: Script) -> int:
    return script.arrays[route.array].domain.count if route.reduces else 0


def _slab(route: Route, outputs: int) -> int:
    """The length of the stretches of the walk that each have outputs of their own, or zero if there are none."""
    assert route.map is not None
    count, (size, stride) = route.map.numel, route.map.axes[0]
    return count // size if count and size * stride == outputs else 0


def _strand(sweep: Sweep, script: Script) -> tuple[int, dict[Route, int]]:
    """The length of an unchained sweep's strands, and each reduction's slab if they keep to it."""
    count, slabs, copied = sweep.domain.count, {}, 0
    for route in filter(lambda route: route.reduces, sweep.routes):
        outputs = _outputs(route, script)
        slab, few = _slab(route, outputs), outputs * _MOST_COPIES * _ELEMENTS_PER_COPIED <= count
        if slab and not (few and slab > _STRAND):
            slabs[route] = slab
        else:
            copied += outputs
    most = min(_MOST_COPIES, count // (_ELEMENTS_PER_COPIED * copied)) if copied else count
    unit = math.lcm(*slabs.values(), sweep.work.block or 1)
    return -(-max(_STRAND, -(-count // max(most, 1))) // unit) * unit, slabs


def _keeps_to_rows(route: Route, sweep: Sweep, script: Script, rows: int) -> bool:
    whole = sweep.domain.count if route.port else script.arrays[route.array].domain.count
    return route.map is not None and not whole % rows and route.map.within_rows(rows, whole // rows)


def _can_chain(sweeps: Sequence[Sweep], script: Script, rows: int) -> bool:
    counts = [sweep.domain.count for sweep in sweeps]
    if not all(count and not count % rows and count // rows <= _STRAND for count in counts):
        return False
    if any(count // rows % (sweep.work.block or 1) for sweep, count in zip(sweeps, counts)):
        return False
    slots = {reduction.slot for sweep in sweeps for reduction in sweep.work.reductions}
    if any(value.op == "reduced" and value.attr in slots for value in sweeps[-1].work.nodes):
        return False
    # All operands count as one array, since a call may pass one tensor for two.
    written = {route.array for sweep in sweeps for route in sweep.routes if route.move != "read"}
    routes = ((route, sweep) for sweep in sweeps for route in sweep.routes if route.array in written)
    return all(_keeps_to_rows(route, sweep, script, rows) for route, sweep in routes)


def _chains(script: Script, rows: int) -> list[list[Sweep]]:
    chains: list[list[Sweep]] = []
    for index, step in enumerate(script.steps):
        if isinstance(step, Sweep):
            follows = index not in script.bounds and isinstance(script.steps[index - 1], Sweep)
            if follows and rows > 1 and _can_chain([*chains[-1], step], script, rows):
                chains[-1].append(step)
            else:
                chains.append([step])
    return chains


def _routes(sweep: Sweep, walk: Walk, script: Script, slabs: dict[Route, int]) -> list[_runtime.Route]:
    return [
        _runtime.Route(
            _runtime.MOVES.index(route.move),
            route.port.position if route.port else -1,
            route.array,
            (route.port or script.arrays[route.array]).dtype.itemsize,
            route.map.offset if route.map else 0,
            map.sizes if map else (),
            map.strides if map else (),
            _outputs(route, script),
            slabs.get(route, 0),
        )
        for route, map in zip(sweep.routes, walk.maps)
    ]


def follow(kernel: _runtime.Kernel, script: Script, rows: int) -> list[engine.Compiled]:
    """`rows` is the parameter's first size. The result owns the code.

    Unless the script is all sweeps, they belong to no pass, and Python runs them.
    """
    code, described, target = [], list[Any](), engine.current_target()
    # A parameter that is one strand is in cache anyway.
    large = any(sweep.domain.count > _STRAND for sweep in script.sweeps)
    for chain in _chains(script, rows if large else 0):
        for index, sweep in enumerate(chain):
            count, walk = sweep.domain.count, walk_of(sweep)
            if len(chain) == 1:
                strand, slabs = _strand(sweep, script)
            else:
                at_once = max(1, _STRAND * rows // max(each.domain.count for each in chain))
                strand, slabs = count // rows * at_once, dict.fromkeys(sweep.routes, count // rows)
            code.append(engine.compile_pass(sweep.work, target, walk.form))
            settings = count, sweep.origin, strand, 0 if index else len(chain), walk.rows is not None
            described.append(((*code[-1][:2], sweep.work.slots), *settings, _routes(sweep, walk, script, slabs)))
    passes = [[bisect.bisect_right(script.bounds, step) for step in life] for life in script.lifetimes()]
    scratch = [
        (domain.count * dtype.itemsize, first != last) for (domain, dtype), (first, last) in zip(script.arrays, passes)
    ]
    kernel.follow(described, script.bounds if len(code) == len(script.steps) else [0] * len(script.bounds), scratch)
    return code
