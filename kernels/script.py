"""Splits a Program whose values have several shapes into a script: sweeps, stages and collectives.

A node is a function of its row-major position, so a reshape costs nothing. Any other change of shape goes through an
array of scratch, which one step fills and later ones read along a map. A sweep is a Pass over one number of elements
whose operands are routes. The Pass knows no shape, so all shapes share its machine code.

The steps between two totals make one pass of the call. Operands are stored only after the last stage, so a stage
that fails leaves its parameter as it was.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .ir import DTYPES, F64, Node, Port, Program, Store, node, read, substitute, walk
from .maps import Map
from .ops import ELEMENT
from .schedule import Pass, Reduction, reloads, storable
from .stages import Stage

KINDS = {"add": "sum", "maximize": "max"}  # of the moves that reduce
_MOVES = {kind: move for move, kind in KINDS.items()}
_MADE_EARLIER = ("view", "along", "output", "reduce", "total")


class View(NamedTuple):
    """The attribute of a `view` of `count` elements."""

    count: int  # type: ignore[assignment]
    dtype: torch.dtype
    map: Map
    whole: bool = False  # whether every rank needs all of it


class Along(NamedTuple):
    """The attribute of an `along` with `count` results. The map takes each term to its result."""

    kind: str
    count: int  # type: ignore[assignment]
    map: Map


class Domain(NamedTuple):
    count: int  # type: ignore[assignment]
    rows: int = 0  # if not zero, ranks share the elements as FSDP2 shares that many rows


class Array(NamedTuple):
    domain: Domain
    dtype: torch.dtype


class Route(NamedTuple):
    """How a step reaches an operand or an array of scratch. Without a map, it does so in row-major order."""

    move: str  # one of _runtime.MOVES
    port: Port | None
    array: int = -1
    map: Map | None = None

    @property
    def reduces(self) -> bool:
        return self.move in KINDS


class Sweep(NamedTuple):
    work: Pass
    domain: Domain
    routes: tuple[Route, ...]
    origin: int = 0


class Staging(NamedTuple):
    """A stage, with a route for each input and then for each output."""

    stage: Stage
    routes: tuple[Route, ...]


class Collective(NamedTuple):
    """With two routes it gathers the first's rows from all ranks. Otherwise it completes a reduction over them."""

    routes: tuple[Route, ...]
    reductions: tuple[Reduction, ...] = ()


Step = Sweep | Staging | Collective


class Script(NamedTuple):
    steps: tuple[Step, ...]
    bounds: tuple[int, ...]  # pass i is the steps from bounds[i] up to bounds[i + 1]
    arrays: tuple[Array, ...]
    slots: int

    @property
    def sweeps(self) -> list[Sweep]:
        return [step for step in self.steps if isinstance(step, Sweep)]

    def lifetimes(self) -> list[tuple[int, int]]:
        """For each array, the first and the last step that reaches it."""
        steps = defaultdict(list)
        for index, step in enumerate(self.steps):
            for route in step.routes:
                steps[route.array].append(index)
        return [(steps[array][0], steps[array][-1]) for array in range(len(self.arrays))]


@dataclass
class _Work:
    """What a sweep is to do."""

    outputs: list[tuple[Route, Node]] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)

    @property
    def roots(self) -> list[Node]:
        return [value for _, value in self.outputs] + [reduction.value for reduction in self.reductions]


@dataclass
class _Level:
    """Steps that need only earlier levels. A sweep with no domain has one value for the segment."""

    sweeps: dict[Domain | None, _Work] = field(default_factory=lambda: defaultdict(_Work))
    after: list[Step] = field(default_factory=list)


class _Writer:
    def __init__(self, program: Program, ready: Sequence[int], rows: Mapping[Node | int, int]) -> None:
        self.program, self.rows = program, rows
        self.slots = len(ready) + len(program.results)
        self.arrays: list[Array] = []
        self.steps: list[Step] = []
        self.levels: dict[int, _Level] = defaultdict(_Level)
        self.first = 0  # the first level of this pass
        self.known_at: dict[Node, int] = {}
        self.filled_at: dict[int, int] = {}  # by array
        self.sources: dict[Node, Route] = {}
        self.stand_ins: dict[Node, Node] = {total: node("total", F64, attr=total.attr) for total in program.totals}
        self._copies: dict[tuple[Node | int, int], int] = {}
        self._results: dict[Node, list[int]] = {}

    # Giving each value a level

    def _array(self, domain: Domain, dtype: torch.dtype, level: int) -> int:
        self.arrays.append(Array(domain, dtype))
        self.filled_at[len(self.arrays) - 1] = level
        return len(self.arrays) - 1

    def _level(self, *values: Node) -> int:
        return max([self.first, *(self.known_at[value] for value in values)])

    def _domain(self, value: Node, count: int) -> Domain:
        return Domain(count, self.rows.get(value, 0))

    def _in_scratch(self, raw: Node, count: int, dtype: torch.dtype) -> int:
        if raw.op in ("along", "output"):
            return self.sources[raw].array
        if (raw, count) not in self._copies:
            level, domain = self._level(raw), self._domain(raw, count)
            array = self._copies[raw, count] = self._array(domain, dtype, level)
            self.levels[level].sweeps[domain].outputs.append((Route("write", None, array), raw))
        return self._copies[raw, count]

    def _whole(self, array: int) -> int:
        (count, rows), dtype = self.arrays[array]
        if rows and (array, count) not in self._copies:
            level = max(self.first, self.filled_at[array])
            whole = self._copies[array, count] = self._array(Domain(count), dtype, level)
            self.levels[level].after.append(Collective((Route("read", None, array), Route("write", None, whole))))
        return self._copies[array, count] if rows else array

    def _view(self, value: Node) -> int:
        array = self._in_scratch(value.args[0], value.attr.count, value.attr.dtype)
        array = array if self.rows.get(value) else self._whole(array)
        self.sources[value] = Route("read", None, array, value.attr.map)
        return self.filled_at[array] + 1

    def _along(self, value: Node) -> int:
        (term,), (kind, count, map) = value.args, value.attr
        level, domain = self._level(term), self._domain(term, map.numel)
        array = self._array(self._domain(value, count), DTYPES[term.type], level)
        route = Route(_MOVES[kind], None, array, map)
        self.levels[level].sweeps[domain].outputs.append((route, term))
        if domain.rows and not self.rows.get(value):
            self.levels[level].after.insert(0, Collective((route,)))
        self.sources[value] = Route("read", None, array)
        return level + 1

    def _reduce(self, value: Node, slot: int | None = None) -> int:
        if slot is None:
            slot, self.slots = self.slots, self.slots + 1
            self.stand_ins[value] = node("reduced", F64, attr=slot)
        (term,), (kind, elementwise, *count) = value.args, value.attr
        level = self._level(term)
        domain = self._domain(term, count[0] if count else self.program.counts[0]) if elementwise else None
        self.levels[level].sweeps[domain].reductions.append(Reduction(slot, kind, term, elementwise))
        return level + 1

    def _stage(self, value: Node) -> int:
        stage, routes = value.attr, []
        for raw, (shape, dtype) in zip(value.args, stage.inputs):
            source = self.sources[raw] if raw.op == "view" else None
            array = source.array if source else self._in_scratch(raw, math.prod(shape), dtype)
            routes.append(Route("read", None, self._whole(array), source.map if source else None))
        level = max([self.first, *(self.filled_at[route.array] for route in routes)])
        made = [self._array(Domain(math.prod(shape)), dtype, level) for shape, dtype in stage.outputs]
        self._results[value] = made
        self.levels[level].after.append(Staging(stage, (*routes, *(Route("write", None, array) for array in made))))
        return level + 1

    def _output(self, value: Node) -> int:
        self.sources[value] = Route("read", None, self._results[value.args[0]][value.attr])
        return self.known_at[value.args[0]]

    def need(self, roots: Iterable[Node]) -> None:
        for value in walk(roots, lambda value: value in self.known_at or value.op == "total"):
            if value.op == "total":
                self.known_at[value] = 0
            elif value not in self.known_at:
                moves = value.op in (*_MADE_EARLIER, "stage")
                self.known_at[value] = getattr(self, f"_{value.op}")(value) if moves else self._level(*value.args)

    def add_total(self, total: Node) -> None:
        self.need(total.args[0].args)
        self._reduce(total.args[0], total.attr)

    # Turning levels into steps

    def _sweep(self, domain: Domain | None, work: _Work, reusable: Mapping[Node, Route]) -> None:
        routes: dict[Route, Port] = {}

        def port(route: Route) -> Port:
            dtype, single = route.port[1:3] if route.port else (self.arrays[route.array].dtype, False)
            return routes.setdefault(
                route, Port(len(routes), dtype, single, block=route.port.block if route.port else 0)
            )

        leaves = {}
        for value in walk(work.roots, lambda value: value in reusable or value.op in _MADE_EARLIER):
            route = reusable.get(value) or self.sources.get(value)
            if route or value.op in ("read", "single"):
                leaves[value] = read(port(route or Route("read", value.attr)))
            elif value in self.stand_ins:
                leaves[value] = self.stand_ins[value]
        whole = Pass(tuple(Store(port(route), value) for route, value in work.outputs), tuple(work.reductions))
        self.steps.append(Sweep(whole.with_roots(substitute(whole.roots, leaves)), domain or Domain(0), tuple(routes)))
        if domain and domain.rows and work.reductions:
            self.steps.append(Collective((), whole.reductions))

    def _early(
        self, work: _Work, domain: Domain, pending: list[Store], later: list[Node], given: set[Node]
    ) -> list[Store]:
        """The stores whose values a sweep computes anyway, and whose old contents nothing later needs."""
        known = {value: value for value in (*given, *self.sources, *self.stand_ins)}
        computed = set(walk(work.roots, known.__contains__))
        fitting = (store for store in pending if self.program.counts[store.port.position] == domain.count)
        early = [store for store in fitting if store.raw.axes & ELEMENT and computed & {store.raw, *store.raw.args}]
        known |= {value: value for route, raw in work.outputs for value in _reusable(route, raw)}
        return storable([s for s in early if self.known_at[s.raw] <= self.first], pending, later, known)

    def _parts(self, domain: Domain | None, work: _Work) -> list[_Work]:
        """Rows and columns are as many in a square matrix. Kept apart, they take the code of an oblong one."""
        if domain is None or domain.count == self.program.counts[0]:
            return [work]
        parts: list[tuple[set[Node], _Work]] = []
        for item in [*(_Work([output]) for output in work.outputs), *(_Work([], [each]) for each in work.reductions)]:
            below = {
                value for value in walk(item.roots, lambda value: value.op in _MADE_EARLIER) if value.axes & ELEMENT
            }
            seen, part = next((each for each in parts if each[0] & below), (below, item))
            if part is item:
                parts.append((below, item))
            else:
                seen |= below
                part.outputs += item.outputs
                part.reductions += item.reductions
        return [part for _, part in parts]

    def end_pass(self, pending: Sequence[Store] = (), early: bool = False) -> None:
        """With `early`, a store may join a sweep before the last."""
        reusable: dict[Domain | None, dict[Node, Route]] = defaultdict(dict)
        levels, pending = sorted(self.levels.items()), list(pending)
        last_stage = max((at for at, level in levels if level.after), default=-1)
        for self.first, level in levels:
            works = [(domain, part) for domain, work in level.sweeps.items() for part in self._parts(domain, work)]
            while works:
                (domain, work), *works = works
                if early and domain and self.first > last_stage:
                    later = [r for at, each in levels if at > self.first for w in each.sweeps.values() for r in w.roots]
                    later += [root for _, other in works for root in other.roots]
                    stores = self._early(work, domain, pending, later, set(reusable[domain]))
                    pending = [store for store in pending if store not in stores]
                    work.outputs += [(Route("write", port), raw) for port, raw in stores]
                self._sweep(domain, work, reusable[domain])
                for route, raw in work.outputs:
                    reusable[domain] |= _reusable(route, raw)
            self.steps += level.after
        last: dict[Domain, _Work] = defaultdict(_Work)
        for port, raw in pending:
            domain = Domain(self.program.counts[port.position], self.rows.get(port.position, 0))
            last[domain].outputs.append((Route("write", port), raw))
        # A rank's share may be computed from a whole operand where that lies, so the whole ones are stored last.
        for domain in sorted(last, key=lambda domain: not domain.rows):
            self._sweep(domain, last[domain], reusable[domain])
        self.levels.clear()
        self.first += 1

    def end(self, first_result: int) -> None:
        singles = [(Route("write", port), raw) for port, raw in self.program.stores if port.single]
        results = [
            Reduction(slot, "sum", value, False) for slot, value in enumerate(self.program.results, first_result)
        ]
        if singles or results:
            self._sweep(None, _Work(singles, results), {})


def _reusable(route: Route, raw: Node) -> dict[Node, Route]:
    """The values that later sweeps can read back, and so need not compute again."""
    if route.reduces or raw.op == "read" or not raw.axes & ELEMENT:
        return {}
    values = reloads([Store(Port(0, torch.float32), raw)])
    return {value: route._replace(move="read") for value in values if value.op != "read"}


def write(program: Program, ready: Sequence[int], aliased: bool, rows: Mapping[Node | int, int]) -> Script:
    """`rows` has the Domain.rows of nodes and of operands' positions. The other arguments are those of `schedule`."""
    writer, bounds = _Writer(program, ready, rows), [0]
    roots = [store.raw for store in program.stores] + list(program.results)
    awaited = [ready[value.attr] for value in walk(roots, lambda value: value.op == "total") if value.op == "total"]
    last = max([0, *awaited, *(ready[total.attr] - 1 for total in program.totals)])
    for index in range(last + 1):
        for total in program.totals:
            if ready[total.attr] == index + 1:
                writer.add_total(total)
        if index < last:
            writer.end_pass()
        else:
            writer.need(roots)
            writer.end_pass([store for store in program.stores if not store.port.single], not (aliased or rows))
            writer.end(len(ready))
        bounds.append(len(writer.steps))
    return Script(tuple(writer.steps), tuple(bounds), tuple(writer.arrays), writer.slots)
