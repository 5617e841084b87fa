"""Renders a Pass with 8-bit operands.

A block's codes wait for its header, which waits for all of its values. In one loop that chain stalls the processor. So
a stretch of blocks takes three turns: the values go to the stack, then all the headers are worked out as one vector,
and then the values are encoded.
"""

from __future__ import annotations

from collections.abc import Callable

from .. import codec
from ..ir import BOOL, I8, I32, Node, Port, Store, walk
from ..ops import BLOCK, ELEMENT
from ..schedule import Pass, Reduction
from .llvm_text import Typed, lane_numbers, llvm_type, overload
from .source import CACHE_LINE, CpuSource

_REGISTERS = 8  # in a tile
# In elements, beyond half a stretch. On Zen 5, AdamW on 25M takes 5.6 ms; 6.8 fetching in one turn, 11.6 in none.
_AHEAD = 512


class BlockSource(CpuSource):
    """A tile lies within a block. `lanes` is the number of float32 in a register, and of blocks in a stretch."""

    def __init__(self, work: Pass, lanes: int) -> None:
        super().__init__(work, min(work.block, _REGISTERS * lanes))
        self.lanes, self.partial_lanes = lanes, min(lanes, self.width)
        self.coded = [store for store in work.stores if store.port.block]
        self.maxima = {
            value: self._array(lanes * self.partial_lanes) for value in work.nodes if value.op == "block_max"
        }
        terms = dict.fromkeys(value.args[0] for value in self.maxima)
        firsts = (term for term in terms if term.op == "bitcast" and term.axes & ELEMENT)
        self.kept = {term: self._array(lanes * work.block) for term in firsts}
        after = walk((store.raw for store in self.coded), lambda value: value in self.kept or value in self.maxima)
        needed = [value.args[0] for value in after if value.op == "spread"]
        needed += [store.raw for store in self.coded if store.raw.axes & BLOCK]
        self.of_blocks = {value: self._array(lanes) for value in dict.fromkeys(needed)}
        self.block_lanes = 0  # those of a block's value: none while it is a tile's own

    def _array(self, count: int) -> str:
        name = self.fresh("%array")
        self.allocations.append(f"  {name} = alloca i32, i32 {count}, align {CACHE_LINE}")
        return name

    def _alignment(self, stores: list[Store]) -> tuple[str, dict[int, str]]:
        return "0", {}

    def _width(self, value: Node) -> int:
        return self.block_lanes if value.axes & (BLOCK | ELEMENT) == BLOCK else super()._width(value)

    # The three turns

    def _tiles(self, carried: list[Typed], body: Callable[[], list[Typed]]) -> None:
        first, end = self.extent
        length = self.lanes * self.work.block
        with self._loop(first, end, length, carried) as self.stretch:
            last = self._call("i64", "smin.i64", ("i64", self._do(f"add i64 {self.stretch}, {length}")), ("i64", end))
            for array in self.maxima.values() if self.width < self.work.block else ():
                self._say(
                    f"store {llvm_type(I32, self.lanes * self.partial_lanes)} zeroinitializer, ptr {array}, align 4"
                )
            self.extent = self.stretch, last
            super()._tiles(carried, body)
            if self.coded:
                self._headers()
                self._store_blocks(last)

    def _tile(self, stores: list[Store], reductions: list[Reduction], sums: list[Typed]) -> list[Typed]:
        within, number = self._place()
        for value, array in self.kept.items():
            self._put(array, within, self.width, self._zeroed(self.emit(value)))
        for value, array in self.maxima.items():
            lanes, width = self._zeroed(self._wide(value.args[0], self.width)), self.width
            while width > self.partial_lanes:
                lanes, width = self._larger(lanes, width, range(width // 2), range(width // 2, width)), width // 2
            slot = self._do(f"mul i64 {number}, {width}")
            if self.width < self.work.block:
                lanes = self._maximum(lanes, self._get(array, slot, width), width)
            self._put(array, slot, width, lanes)
        if not self.mask:
            self._prefetch_reads(0)
        return super()._tile([store for store in stores if not store.port.block], reductions, sums)

    def _headers(self) -> None:
        """Past the end of the task, the lanes hold whatever was there."""
        self.block_lanes = self.lanes
        with self.scope():
            self.names |= {value: self._block_max(value) for value in self.maxima}
            for value, array in self.of_blocks.items():
                self._put(array, 0, self.lanes, self.emit(value))
        self.block_lanes = 0

    def _store_blocks(self, last: str) -> None:
        """The last block is padded, so its tiles are whole."""
        with self._loop(self.stretch, last, self.width, []) as self.position:
            within, number = self._place()
            self.names |= {value: self._get(array, within, self.width) for value, array in self.kept.items()}
            self.names |= {value: self._load(array, I32, number) for value, array in self.of_blocks.items()}
            self._prefetch_reads(1)
            for port, raw in self.coded:
                address = self._block(port) if raw.axes & BLOCK else self._codes(port)
                self._say(f"store {llvm_type(raw.type, self._width(raw))} {self.emit(raw)}, ptr {address}, align 1")

    def _prefetch_reads(self, turn: int) -> None:
        """The first turn and the last each fetch half a stretch, so that memory is busy during both."""
        turns, position = 2 if self.coded else 1, self.position
        lead = self._do(f"add i64 {self.stretch}, {_AHEAD + (turn + 1) * self.lanes * self.work.block // turns}")
        self.position = self._do(f"add i64 {lead}, {self._do(f'udiv i64 {self._place()[0]}, {turns}')}")
        for port in sorted(self.work.reads, key=lambda port: port.position):
            size = 1 if port.block else port.dtype.itemsize
            here = (
                self._codes(port)
                if port.block
                else self._offset(self.pointers[port.position], f"i{8 * size}", self.position)
            )
            for offset in range(0, self.width * size // turns, CACHE_LINE):
                ahead = self._offset(here, I8, offset)
                self._call("void", "prefetch.p0", ("ptr", ahead), ("i32", "0"), ("i32", "3"), ("i32", "1"))
        self.position = position

    # Pieces

    def _place(self) -> tuple[str, str]:
        """The tile's position in the stretch, and its block's."""
        within = self._do(f"sub i64 {self.position}, {self.stretch}")
        return within, self._do(f"udiv i64 {within}, {self.work.block}")

    def _get(self, array: str, offset: int | str, width: int) -> str:
        return self._do(f"load {llvm_type(I32, width)}, ptr {self._offset(array, I32, offset)}, align 4")

    def _put(self, array: str, offset: int | str, width: int, lanes: str) -> None:
        self._say(f"store {llvm_type(I32, width)} {lanes}, ptr {self._offset(array, I32, offset)}, align 4")

    def _maximum(self, a: str, b: str, width: int) -> str:
        type = llvm_type(I32, width)
        return self._call(type, f"umax.{overload(I32, width)}", (type, a), (type, b))

    def _larger(self, lanes: str, width: int, *halves: range) -> str:
        type = llvm_type(I32, width)
        a, b = (self._do(f"shufflevector {type} {lanes}, {type} poison, {lane_numbers(half)}") for half in halves)
        return self._maximum(a, b, width // 2)

    def _zeroed(self, lanes: str) -> str:
        """Zero in the lanes outside the task."""
        vector, mask = llvm_type(I32, self.width), f"{llvm_type(BOOL, self.width)} {self.mask}"
        return self._do(f"select {mask}, {vector} {lanes}, {vector} zeroinitializer") if self.mask else lanes

    def _block(self, port: Port) -> str:
        number = self._do(f"udiv i64 {self.position}, {port.block}")
        return self._offset(
            self.pointers[port.position], I8, self._do(f"mul i64 {number}, {port.block + codec.HEADER}")
        )

    def _codes(self, port: Port) -> str:
        within = self._do(f"urem i64 {self.position}, {port.block}")
        return self._offset(self._offset(self._block(port), I8, codec.HEADER), I8, within)

    # Ops

    def _header(self, value: Node) -> str:
        return self._do(f"load i32, ptr {self._block(value.attr)}, align 1")

    def _block_max(self, value: Node) -> str:
        width = self.lanes * self.partial_lanes
        lanes = self._do(f"freeze {llvm_type(I32, width)} {self._get(self.maxima[value], 0, width)}")
        while width > self.lanes:
            lanes, width = self._larger(lanes, width, range(0, width, 2), range(1, width, 2)), width // 2
        return lanes

    def _spread(self, value: Node) -> str:
        return self._wide(value.args[0], self.width)

    def _read(self, value: Node) -> str:
        if not value.attr.block:
            return super()._read(value)
        return self._do(f"load {llvm_type(I8, self.width)}, ptr {self._codes(value.attr)}, align 1")
