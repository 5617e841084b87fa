"""Renders a Pass whose operands are matrices, rows or columns, so that it needs no tile moved for it.

The function handles `count` elements of each of several rows. After the record's pointers come the number of rows, the
length of a whole one, and for each operand the bytes from one row to the next.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .. import frame
from ..ir import I64, Store, const
from ..schedule import Pass, Reduction
from .llvm_text import Typed, llvm_type
from .source import FAR_AHEAD, IDENTITY, CpuSource


class Rows(NamedTuple):
    """What the code must know of each operand."""

    constant: tuple[bool, ...]  # whether it has one element for a whole row
    kinds: tuple[str, ...]  # the reduction that a store to it makes, if any


class RowSource(CpuSource):
    def __init__(self, work: Pass, width: int, rows: Rows) -> None:
        super().__init__(work, width)
        self.rows = rows

    def _identity(self, kind: str, type: str) -> Typed:
        return llvm_type(type, self.width), self._wide(const(IDENTITY[kind], type), self.width)

    def _element_loop(self) -> dict[Reduction, str]:
        constant, kinds = self.rows
        words = range(frame.FIRST_POINTER + len(kinds), frame.FIRST_POINTER + 2 * len(kinds) + 2)
        height, length, *strides = (self._load("%record", I64, word) for word in words)
        firsts = [self._pointer(position) for position in range(len(kinds))]
        origin = self._load("%record", I64, frame.FIELDS["origin"])
        stores = [store for store in self.work.stores if not constant[store.port.position]]
        across = [
            Reduction(port.position, kinds[port.position], term, True)
            for port, term in self.work.stores
            if constant[port.position]
        ]
        reductions = list(self.work.reductions)
        sums = [self._identity(each.kind, each.value.type) for each in reductions]
        self.streamed, self.last_mask = {}, self._mask("0", self._do(f"and i64 %count, {self.width - 1}"))
        with self._loop(0, height, 1, sums) as row:
            self.pointers = {
                position: self._offset(first, "i8", self._do(f"mul i64 {row}, {stride}"))
                for position, (first, stride) in enumerate(zip(firsts, strides))
            }
            self.origin = self._do(f"add i64 {origin}, {self._do(f'mul i64 {row}, {length}')}")
            for value in self.work.nodes:
                if value.op == "read" and constant[value.attr.position]:
                    element = self._load(self.pointers[value.attr.position], value.type, 0)
                    self.names[value] = self._splat(element, value.type, self.width)
            carried = [*sums, *(self._identity(each.kind, each.value.type) for each in across)]
            self._tiles(carried, lambda: self._tile(stores, [*reductions, *across], carried))
            sums[:] = carried[: len(sums)]
            for (position, kind, term, _), (_, lanes) in zip(across, carried[len(sums) :]):
                old, part = self._load(self.pointers[position], term.type, 0), self._collapsed(kind, term.type, lanes)
                new = self._merged(kind, term.type, 0, old, part)
                self._say(f"store {llvm_type(term.type, 0)} {new}, ptr {self.pointers[position]}")
        return {reduction: self._horizontal(reduction, lanes) for reduction, (_, lanes) in zip(reductions, sums)}

    def _tiles(self, carried: list[Typed], body: Callable[[], list[Typed]]) -> None:
        """Rows are short, so the whole tiles have a loop of their own, with no test for the last."""
        whole = self._do(f"and i64 %count, {-self.width}")
        with self._loop(0, whole, self.width, carried) as self.position:
            carried[:] = body()

        def partial() -> list[Typed]:
            self.position, self.mask = whole, self.last_mask
            return body()

        carried[:] = self._branch(self._do(f"icmp slt i64 {whole}, %count"), partial, lambda: list(carried))
        self.mask = None

    def _ahead(self, stacked: bool) -> int:
        return FAR_AHEAD

    def _store(self, store: Store, value: str) -> None:
        if kind := self.rows.kinds[store.port.position]:
            old = self._loaded(self.pointers[store.port.position], store.raw.type)
            value = self._merged(kind, store.raw.type, self.width, old, value)
        super()._store(store, value)
