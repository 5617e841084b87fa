"""Works out which values of a program ranks share by rows, as FSDP2 shares a parameter, and which each holds whole.

A value stays split for as long as each of its rows needs only that row of its arguments. Otherwise it reads them
through a `view` that is whole, for which the script gathers them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .ir import DTYPES, Node, Program, Store, decode, encode, node, rebuilt, walk
from .maps import Map
from .ops import ELEMENT
from .script import View


class _Splitter:
    def __init__(self, program: Program, rows: Sequence[int]) -> None:
        self.program = program
        self.rows: dict[Node | int, int] = {position: each for position, each in enumerate(rows) if each}
        self.coded = {raw: port.position for port, raw in program.stores if port.block}
        self.maps: dict[Node, frozenset[Map]] = {}  # along which a sweep that computes a value reads

    def _whole(self, value: Node, count: int) -> Node:
        """`value`, read in row-major order from scratch that has all of it."""
        if value.op in ("read", "view"):
            return self.note(
                node("view", value.type, value, attr=View(count, value.attr.dtype, Map.dense([count]), True))
            )
        if value.op == "encode":
            return self.note(node("view", value.type, value, attr=View(count, value.attr, Map.dense([count]), True)))
        if value.op == "along":
            dtype = DTYPES[value.type]
            return self.note(node("view", value.type, value, attr=View(count, dtype, Map.dense([count]), True)))
        dtype = DTYPES[value.type]
        return self.note(decode(self._whole(self.note(encode(value, dtype)), count), dtype))

    def conformed(self, value: Node, rows: int) -> Node:
        """`value` in a form that a sweep split into `rows` can compute."""
        own, maps = self.rows.get(value, 0), self.maps.get(value, ())
        if own == rows or not (own or not all(map.by_rows(rows) for map in maps)):
            return value
        return self._whole(value, next(iter(maps)).numel)

    def note(self, value: Node) -> Node:
        """Its arguments are noted and conform to each other."""
        rows = max((self.rows.get(arg, 0) for arg in value.args), default=0)
        maps = frozenset[Map]().union(*(self.maps.get(arg, ()) for arg in value.args))
        if value.op == "read":
            rows = self.rows.get(value.attr.position, 0)
            maps = frozenset([Map.dense([self.program.counts[value.attr.position]])])
        elif value.op == "view":
            stays = rows and not value.attr.whole and value.attr.map.within_rows(rows, value.attr.count // rows)
            rows, maps = rows if stays else 0, frozenset([value.attr.map])
        elif value.op == "along":
            rows, maps = (
                rows if rows and value.attr.map.by_rows(rows).strides[0] else 0,
                frozenset([Map.dense([value.attr.count])]),
            )
        elif value.op == "stage" or not value.axes & ELEMENT:
            rows, maps = 0, frozenset()
        self.rows[value], self.maps[value] = rows, maps
        return value

    def placed(self, old: Node, args: list[Node]) -> Node:
        rows = next(filter(None, (self.rows[arg] for arg in args)), 0)
        if old.op == "coded":  # it must be what its store gets
            args[0] = self.conformed(args[0], self.rows.get(self.coded[old], 0))
        elif old.op == "along" and rows and not old.attr.map.by_rows(rows):
            args = [self.conformed(args[0], 0)]
        elif rows and old.op != "stage":
            args = [self.conformed(arg, rows) for arg in args]
        return self.note(rebuilt(old, args))


def split(program: Program, rows: Sequence[int]) -> tuple[Program, dict[Node | int, int]]:
    """`rows` has each operand's Domain.rows. Returns the program for one rank, and that of each of its nodes too."""
    splitter, new = _Splitter(program, rows), dict[Node, Node]()
    for old in walk(program.roots):
        new[old] = splitter.placed(old, [new[arg] for arg in old.args])
    stores = (Store(port, splitter.conformed(new[raw], rows[port.position])) for port, raw in program.stores)
    results, totals = (tuple(new[value] for value in values) for values in (program.results, program.totals))
    return replace(program, stores=tuple(stores), results=results, totals=totals), splitter.rows
