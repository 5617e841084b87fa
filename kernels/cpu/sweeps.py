"""Hands a script to the runtime, which runs its sweeps in strands: stretches that do not depend on the threads."""

from __future__ import annotations

import bisect
import math
from typing import Any

from ... import _runtime
from ..script import Route, Script, Sweep
from . import engine

_SHORTEST_STRAND = 16384
# Strands that reduce into the same outputs have a copy each, and one thread merges those.
_MOST_COPIES, _ELEMENTS_PER_COPIED = 64, 16


def _slab(route: Route, outputs: int) -> int:
    """The length of the stretches of the walk that each have outputs of their own, or zero if that is of no use."""
    assert route.map is not None
    count, (size, stride) = route.map.numel, route.map.axes[0]
    if not count or size * stride != outputs:
        return 0
    few = outputs * _MOST_COPIES * _ELEMENTS_PER_COPIED <= count
    return 0 if few and count // size > _SHORTEST_STRAND else count // size


def _row(sweep: Sweep, script: Script, code: engine.Compiled) -> Any:
    count = sweep.domain.count
    outputs = {route: script.arrays[route.array].domain.count for route in sweep.routes if route.reduces}
    slabs = {route: _slab(route, each) for route, each in outputs.items()}
    copied = sum(each for route, each in outputs.items() if not slabs[route])
    most = min(_MOST_COPIES, count // (_ELEMENTS_PER_COPIED * copied)) if copied else count
    unit = math.lcm(*filter(None, slabs.values()))
    strand = -(-max(_SHORTEST_STRAND, -(-count // max(most, 1))) // unit) * unit
    routes = []
    for route in sweep.routes:
        port, map = route.port, route.map
        moved = map is not None and (route.reduces or not map.in_step)
        routes.append(
            _runtime.Route(
                _runtime.MOVES.index(route.move),
                port.position if port else -1,
                route.array,
                (port or script.arrays[route.array]).dtype.itemsize,
                map.offset if map else 0,
                map.sizes if map and moved else (),
                map.strides if map and moved else (),
                outputs.get(route, 0),
                route.reduces and not slabs[route],
            )
        )
    return (code.address, code.cost, sweep.work.slots), count, sweep.origin, strand, routes


def follow(kernel: _runtime.Kernel, script: Script) -> list[engine.Compiled]:
    """Unless the script is all sweeps, they belong to no pass, and Python runs them. The result owns their code."""
    sweeps, target = script.sweeps, engine.current_target()
    code = [engine.compile_pass(sweep.work, target, engine.Stack()) for sweep in sweeps]
    passes = [[bisect.bisect_right(script.bounds, step) for step in life] for life in script.lifetimes()]
    kernel.follow(
        [_row(sweep, script, each) for sweep, each in zip(sweeps, code)],
        script.bounds if len(sweeps) == len(script.steps) else [0] * len(script.bounds),
        [
            (domain.count * dtype.itemsize, first != last)
            for (domain, dtype), (first, last) in zip(script.arrays, passes)
        ],
    )
    return code
