"""Renders a script's sweeps as Triton, and launches them on a batch of segments. No size is compiled in.

A sweep is one launch for each map that it reduces along, with its stores in the last. A launch sees the elements as a
matrix of results by terms. Each program takes a band of results and a stretch of their terms, and works out where
every operand's elements lie from its map.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import codec, lowering, rounding
from ..ir import F64, I8, I32, I64, Node, Port, const
from ..maps import Axis, Map
from ..ops import BLOCK, ELEMENT, QUAD
from ..schedule import Pass
from ..script import KINDS, Sweep
from . import engine
from .source import IDENTITY, TYPES, PassSource, collapse, merge

_TILE, _WARPS = 1024, 8
# Programs that keep an H100 busy. A reduction with fewer bands of results than this is cut along its terms too.
_PROGRAMS = 1024
_FEWEST_TURNS = 8


class Reach(NamedTuple):
    """What the source knows of a route."""

    operand: int  # negative for scratch
    axes: int
    kind: str = ""  # of a reduction


class Tiling(NamedTuple):
    """What the source knows of a launch. Its numbers are in a table, in the order that `_numbers` gives."""

    results: int  # in a tile
    results_inside: bool  # whether neighbouring lanes have neighbouring results, and not terms
    axes: tuple[int, int]  # of the results, and of the terms
    reaches: tuple[Reach, ...]
    integer: str  # the type of a position


class SweepSource(PassSource):
    def __init__(self, work: Pass, tiling: Tiling) -> None:
        super().__init__(work)
        self.tiling, self.width, self._taken = tiling, _TILE, 0

    def _next(self, count: int) -> list[str]:
        self._taken += count
        words = range(self._taken - count, self._taken)
        return [self._do(f"tl.load(numbers + {word}).to(tl.{TYPES[self.tiling.integer]})") for word in words]

    def _located(self, index: str, numbers: Sequence[str]) -> str:
        """`numbers` has a size and a stride for each axis, outermost first."""
        terms = []
        for size, stride in zip(numbers[-2:1:-2], numbers[:2:-2]):
            outer = self._do(f"{index} // {size}")
            terms.append(f"({index} - {outer} * {size}) * {stride}")
            index = outer
        return self._do(" + ".join([*terms, f"{index} * {numbers[1]}"]))

    def _pointer(self, operand: int | str, type: str) -> str:
        position = self.tiling.reaches[int(operand)].operand
        if position >= 0:
            return super()._pointer(position, type)
        return f"(array{operand}.to(tl.int64) + member * stride{operand}).to(tl.pointer_type(tl.{TYPES[type]}))"

    def _addresses(self, operand: int | str, type: str) -> str:
        offset, *numbers = self.maps[int(operand)]
        position = self._located(self.position, numbers) if numbers else self.position
        return f"{self._pointer(operand, type)} + {offset} + {position}"

    def _width(self, value: Node) -> int:
        return self.width if value.axes & (ELEMENT | QUAD | BLOCK) else 0

    # Each lane finds its own block. Only a launch that stores blocks has whole ones in its tiles.
    def _codes(self, port: Port) -> str:
        headers = f"({self.position} // {port.block} + 1) * {codec.HEADER}"
        return f"{self._pointer(port.position, I8)} + {self.position} + {headers}"

    def _header(self, value: Node) -> str:
        word = f"{self.position} // {value.attr.block} * {value.attr.block // codec.HEADER + 1}"
        return self._do(f"tl.load({self._pointer(value.attr.position, I32)} + {word}, mask={self.mask}, other=0)")

    def _index(self, value: Node) -> str:
        return self._do(f"(origin + {self.position}).to(tl.{TYPES[value.type]})")

    # Neighbouring lanes need not be neighbouring elements, so each draws its whole quad.
    def _quad(self, value: Node) -> str:
        return self._do(f"((origin + {self.position}) >> 2).to(tl.int32)")

    def _weave(self, value: Node) -> str:
        (a, b, c, d), at = (self.names[arg] for arg in value.args), self._do(f"(origin + {self.position}) & 3")
        return self._do(f"tl.where({at} < 2, tl.where({at} == 0, {a}, {b}), tl.where({at} == 2, {c}, {d}))")

    def _elements(self) -> list[str]:
        """Returns the program's part of each slot."""
        tiling, terms_per_tile = self.tiling, _TILE // self.tiling.results
        results, terms, stretch, bands = self._next(4)
        kept, reduced = (self._next(2 * axes) for axes in tiling.axes)
        self.maps = [self._next(1 + 2 * reach.axes) for reach in tiling.reaches]
        lanes, inner = self._do(f"tl.arange(0, {_TILE})"), tiling.results if tiling.results_inside else terms_per_tile
        across, down = (self._do(f"{lanes} {operator} {inner}") for operator in ("%", "//"))
        result, term = (across, down) if tiling.results_inside else (down, across)
        own = self._do(f"program.to(tl.{TYPES[tiling.integer]})")
        first, cut = self._do(f"{own} % {bands} * {tiling.results}"), self._do(f"{own} // {bands}")
        result, self.first = self._do(f"{first} + {result}"), first
        base, start = self._located(result, kept), self._do(f"{cut} * {stretch}")
        end = self._do(f"tl.minimum({start} + {stretch}, {terms})")

        along = [(store, kind) for store in self.work.stores if (kind := tiling.reaches[store.port.position].kind)]
        summed = [(store.raw, kind) for store, kind in along] + [(r.value, r.kind) for r in self.work.reductions]
        identities = [self.emit(const(IDENTITY[kind], value.type)) for value, kind in summed]
        sums = [self._do(f"tl.broadcast_to({identity}, ({_TILE},))") for identity in identities]
        with self._block(f"while {start} < {end}:"):
            self.mask = self._do(f"({result} < {results}) & ({start} + {term} < {end})")
            self.position = self._do(f"{base} + {self._located(self._do(f'{start} + {term}'), reduced)}")
            stores = [(port, raw, self._wide(raw)) for port, raw in self.work.stores]
            for (value, kind), total, identity in zip(summed, sums, identities):
                new = self._do(f"tl.where({self.mask}, {self._wide(value)}, {identity})")
                self._say(f"{total} = {merge(kind, total, new)}")
            self._store([store for store in stores if not tiling.reaches[store[0].position].kind])
            self._say(f"{start} += {terms_per_tile}")

        band = self._do(f"{first} + tl.arange(0, {tiling.results})")
        for ((port, raw), kind), total in zip(along, sums):
            matrix = self._do(f"tl.reshape({total}, ({_TILE // inner}, {inner}))")
            position = self._located(band, self.maps[port.position][1:])
            target = f"{self._pointer(port.position, raw.type)} + {cut} * {results} + {position}"
            self._say(
                f"tl.store({target}, {collapse(kind, matrix, int(not tiling.results_inside))}, mask={band} < {results})"
            )
        return [
            collapse(r.kind, self._do(f"{total}.to(tl.float64)"))
            for r, total in zip(self.work.reductions, sums[len(along) :])
        ]

    def arguments(self) -> list[str]:
        scratch = (index for index, reach in enumerate(self.tiling.reaches) if reach.operand < 0)
        fixed = "frame", "numbers", "members", "partials", "reduced", "words", "slots", "segments", "programs", "origin"
        return [*fixed, *(f"{name}{index}" for index in scratch for name in ("array", "stride"))]

    def render(self) -> str:
        self._say("task = tl.program_id(0).to(tl.int64)")
        self._say("member, program = task // programs, task % programs")
        self._find_segment("members + member")
        self.hoist(self.work.roots, ELEMENT | QUAD)
        parts = self._elements() if self.work.elementwise else [self.emit(r.value) for r in self.work.reductions]
        self._store_singles()
        for index, part in enumerate(parts):
            self._say(f"tl.store(partials + task * {len(parts)} + {index}, {part})")
        arrays = {"frame": I64, "numbers": I64, "members": I64, "partials": F64, "reduced": F64}
        return self._text("run_pass", self.arguments(), {name: TYPES[type] for name, type in arrays.items()})


@functools.lru_cache(maxsize=1024)
def source(work: Pass, tiling: Tiling) -> engine.Source:
    writer = SweepSource(work.lowered(lowering.COMPILED | rounding.NATIVE_HALF), tiling)
    return engine.Source(writer.render(), _WARPS, _TILE, engine.MAX_REGISTERS, tuple(writer.arguments()))


class Part(NamedTuple):
    """One launch of a sweep."""

    work: Pass
    tiling: Tiling
    numbers: list[int]
    bands: int
    cuts: int
    outputs: int


def _part(sweep: Sweep, work: Pass, along: Map | None) -> Part:
    count = sweep.domain.count
    walk = along or Map((count,), (1,))
    axes = list(zip(Map.dense(walk.sizes).axes, walk.strides))
    kept = [axis for axis, stride in axes if stride] or [(1, 0)]
    reduced = [axis for axis, stride in axes if not stride] or [(1, 0)]
    results, terms = (math.prod(size for size, _ in each) for each in (kept, reduced))
    inside = bool(walk.strides[-1])
    terms_per_tile = 1 if terms == 1 else 4 if terms <= 8 else 16 if inside or terms <= 64 else 256
    bands = max(1, -(-results * terms_per_tile // _TILE))
    turns = max(1, -(-terms // terms_per_tile))
    stretch = -(-turns // max(1, min(_PROGRAMS // bands, turns // _FEWEST_TURNS))) * terms_per_tile

    def flat(each: Sequence[Axis]) -> list[int]:
        return [number for size, stride in each for number in (max(size, 1), stride)]

    reaches, numbers = [], [results, terms, stretch, bands, *flat(kept), *flat(reduced)]
    for route in sweep.routes:
        map = route.map or Map((), ())
        own = ([axis for axis in map.axes if axis[1]] or [(1, 0)]) if route.reduces else [] if map.in_step else map.axes
        reaches.append(Reach(route.port.position if route.port else -1, len(own), KINDS.get(route.move, "")))
        numbers += [map.offset, *flat(own)]
    reach = max(
        [count, *(r.map.offset + sum(size * stride for size, stride in r.map.axes) for r in sweep.routes if r.map)]
    )
    tiling = Tiling(
        _TILE // terms_per_tile, inside, (len(kept), len(reduced)), tuple(reaches), I32 if reach < 1 << 30 else I64
    )
    return Part(work, tiling, numbers, bands, max(1, -(-terms // stretch)), results)


def parts(sweep: Sweep) -> list[Part]:
    def along(position: int) -> Map | None:
        return sweep.routes[position].map if sweep.routes[position].reduces else None

    stores = sweep.work.stores
    maps: list[Map | None] = [*dict.fromkeys(filter(None, (along(port.position) for port, _ in stores)))]
    *earlier, last = maps if maps and not any(port.block for port, _ in stores) else [*maps, None]
    found = [_part(sweep, Pass(tuple(s for s in stores if along(s.port.position) == map), ()), map) for map in earlier]
    rest = Pass(tuple(store for store in stores if along(store.port.position) not in earlier), sweep.work.reductions)
    return [*found, _part(sweep, rest, last)]


class Launcher:
    """A script's sweeps on one batch of segments. It serves every call that has that batch."""

    def __init__(
        self, sweeps: Sequence[Sweep], segments: Sequence[int], device: torch.device, shape: engine.Shape
    ) -> None:
        self.sweeps, self.device, self.shape = sweeps, device, shape
        self.members = torch.tensor(segments, device=device)
        self.parts = [[(part, torch.tensor(part.numbers, device=device)) for part in parts(sweep)] for sweep in sweeps]

    def __call__(self, queue: engine.Queue, first: int, last: int, arrays: list[Any]) -> None:
        for sweep, launches in zip(self.sweeps[first:last], self.parts[first:last]):
            # With no terms the map does not say where the results are.
            for route in () if sweep.domain.count else filter(lambda route: route.reduces, sweep.routes):
                arrays[route.array].fill_(IDENTITY[KINDS[route.move]])
            for part, numbers in launches:
                self._launch(queue, sweep, part, numbers, arrays)

    def _launch(self, queue: engine.Queue, sweep: Sweep, part: Part, numbers: Tensor, arrays: list[Any]) -> None:
        count, programs, reductions = len(self.members), part.bands * part.cuts, part.work.reductions
        stored = (sweep.routes[port.position] for port, _ in part.work.stores)
        cut = {
            r: arrays[r.array].new_empty(count, part.cuts, part.outputs) for r in stored if r.reduces and part.cuts > 1
        }
        partials = queue.reduced.new_empty(count, programs, len(reductions))
        scratch = [cut.get(route, arrays[route.array]) for route in sweep.routes if route.port is None]
        arguments = [tensor.data_ptr() for tensor in (queue.frame, numbers, self.members, partials, queue.reduced)]
        arguments += [self.shape.record_words, queue.reduced.shape[1], self.shape.segments, programs, sweep.origin]
        arguments += [word for each in scratch for word in (each.data_ptr(), each.stride(0) * each.element_size())]
        queue.launch(source(part.work, part.tiling), count * programs, arguments)
        for route, each in cut.items():
            (torch.sum if route.move == "add" else torch.amax)(each, 1, out=arrays[route.array])
        for (slot, kind, _, _), each in zip(reductions, partials.unbind(2)):
            wholes = each.sum(1) if kind == "sum" else each.amax(1)
            queue.reduced[:, slot].index_copy_(0, self.members, wholes)
            if slot < self.shape.totals:
                queue.reduced[-1, slot].add_(wholes.sum())
            else:
                queue.reduced[-1, slot].copy_(wholes[-1])
