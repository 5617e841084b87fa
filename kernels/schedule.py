"""Splits a Program into the fewest passes over memory.

A reduction's value is known one pass after its argument's. Passes talk through numbered slots, one row of them per
segment and one for the whole model: first the totals, then the returned values, then the other reductions.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _runtime
from ..recent import cached_property
from . import codec, lowering
from .ir import F64, Node, Port, Program, Store, node, read, substitute, walk


class Reduction(NamedTuple):
    slot: int
    kind: str
    value: Node
    elementwise: bool  # if not, the value counts once per segment


@dataclass(frozen=True)
class Pass:
    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...]

    @property
    def roots(self) -> list[Node]:
        return [store.raw for store in self.stores] + [reduction.value for reduction in self.reductions]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.roots)

    @property
    def elementwise(self) -> bool:
        return any(not store.port.single for store in self.stores) or any(r.elementwise for r in self.reductions)

    @property
    def reads(self) -> set[Port]:
        return {value.attr for value in self.nodes if value.op == "read"}

    @cached_property
    def block(self) -> int:
        """The elements in a block of its 8-bit operands, or zero if it has none."""
        return max((port.block for port in (*self.reads, *(store.port for store in self.stores))), default=0)

    @property
    def bytes_per_element(self) -> int:
        ports = [*self.reads, *(store.port for store in self.stores if not store.port.single)]
        return sum(1 if port.block else port.dtype.itemsize for port in ports)

    @property
    def slots(self) -> list[tuple[int, int]]:
        """Its reductions as the runtime takes them."""
        return [(reduction.slot, _runtime.REDUCTIONS.index(reduction.kind)) for reduction in self.reductions]

    def has(self, *names: str) -> bool:
        return any(value.op in names for value in self.nodes)

    def with_roots(self, roots: Iterable[Node]) -> Pass:
        new = iter(roots)
        stores = tuple(store._replace(raw=next(new)) for store in self.stores)
        return Pass(stores, tuple(reduction._replace(value=next(new)) for reduction in self.reductions))

    def lowered(self, lowerings: Mapping[str, Any]) -> Pass:
        work = self._in_bytes() if self.block else self
        return work.with_roots(lowering.lower(work.roots, lowerings))

    def _in_bytes(self) -> Pass:
        """An 8-bit operand is read and stored in two parts: its codes, and its headers."""
        decoded = {read(port): codec.decoded(port) for port in self.reads if port.block}
        work = self.with_roots(substitute(self.roots, decoded))
        parts = (codec.encoded(*each) if each.port.block else [each] for each in work.stores)
        return Pass(tuple(store for part in parts for store in part), work.reductions)


def depths(program: Program, ready: Mapping[int, int]) -> dict[Node, int]:
    """The first pass in which each value is known. Total `t` waits for `ready[t]`, when all branches are in."""
    depth: dict[Node, int] = {}
    for value in walk(program.roots):
        known = max((depth[arg] for arg in value.args), default=0) + (value.op == "reduce")
        depth[value] = max(known, ready.get(value.attr, 0)) if value.op == "total" else known
    return depth


def _inputs(roots: Iterable[Node], given: Mapping[Node, Node]) -> set[Node]:
    return set(walk(roots, given.__contains__))


def schedule(program: Program, ready: tuple[int, ...], aliased: bool) -> tuple[Pass, ...]:
    """`aliased`: a written operand may be a read one too, so nothing is stored before the last read."""
    depth = depths(program, dict(enumerate(ready)))
    known: dict[Node, Node] = {}
    work: list[tuple[int, Reduction]] = []
    for total in program.totals:
        known[total] = node("total", F64, attr=total.attr)
        reduce = total.args[0]
        work.append((depth[reduce] - 1, Reduction(total.attr, "sum", reduce.args[0], reduce.attr[1])))
    slot = len(ready)
    for result in program.results:
        work.append((depth[result], Reduction(slot, "sum", result, False)))
        slot += 1
    needed = [store.raw for store in program.stores] + [reduction.value for _, reduction in work]
    for value in walk(needed, known.__contains__):
        if value.op == "reduce":
            known[value] = node("reduced", F64, attr=slot)
            work.append((depth[value] - 1, Reduction(slot, value.attr[0], value.args[0], value.attr[1])))
            slot += 1

    pending = [store for store in program.stores if not store.port.single]
    singles = [store for store in program.stores if store.port.single]
    last = max([depth[store.raw] for store in pending] + [at for at, r in work if r.elementwise], default=-1)
    # Every task of a segment reads its single values, so those that are read are stored when no element pass is left.
    unread = [s for s in singles if depth[s.raw] <= last and read(s.port) not in depth]
    singles = [store for store in singles if store not in unread]
    final = max([at for at, _ in work] + [max(depth[store.raw], last + 1) for store in singles] + [last])
    _postpone(
        work, known, [(last, store.raw) for store in pending + unread] + [(final, store.raw) for store in singles]
    )
    passes = []
    for index in range(final + 1):
        reductions = tuple(reduction for at, reduction in work if at == index)
        stores = pending if index == last else []
        if index < last and not aliased:
            computed = _inputs((r.value for r in reductions if r.elementwise), known)
            later = [r.value for at, r in work if at > index] + [store.raw for store in unread]
            stores = storable([s for s in pending if computed & {s.raw, *s.raw.args}], pending, later, known)
        current = Pass((*stores, *(unread if index == last else ()), *(singles if index == final else ())), reductions)
        passes.append(current.with_roots(substitute(current.roots, known)))
        pending = [store for store in pending if store not in stores]
        known |= reloads(stores)
    return tuple(passes)


def _postpone(work: list[tuple[int, Reduction]], known: dict[Node, Node], stores: list[tuple[int, Node]]) -> None:
    """Moves a reduction to the last pass before its use, if that reads its inputs anyway."""
    nodes = {stand_in.attr: value for value, stand_in in known.items() if stand_in.op == "reduced"}

    def reads(roots: Iterable[Node]) -> set[Node]:
        return {value for value in _inputs(roots, known) if value.op == "read"}

    for index, (at, reduction) in enumerate(work):
        if reduction.slot in nodes and reduction.elementwise:
            users = [*stores, *((when, other.value) for when, other in work)]
            latest = min(when for when, root in users if nodes[reduction.slot] in _inputs([root], known)) - 1
            if latest > at and reads([reduction.value]) <= reads(r.value for when, r in work if when == latest):
                work[index] = latest, reduction


def reloads(stores: Iterable[Store]) -> dict[Node, Node]:
    """The values that can be read back from memory once `stores` are done."""
    values = {}
    for port, raw in stores:
        values[raw] = read(port)
        if raw.op == "encode" and raw.args[0].type == raw.type:
            values[raw.args[0]] = read(port)
    return values


def storable(early: list[Store], pending: list[Store], later: list[Node], known: dict[Node, Node]) -> list[Store]:
    """Those of `early` whose old contents no later pass needs. Storing them now saves computing them again."""
    early = [store for store in early if not store.port.block]  # it would be read back rounded
    while True:
        given = known | reloads(early)
        inputs = _inputs(later + [store.raw for store in pending if store not in early], given)
        kept = [store for store in early if read(store.port) not in inputs]
        if kept == early:
            return early
        early = kept
