"""Sums and ranks over the members of a stack, in the CPU engine."""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

from .. import ranking
from ..emitter import LOOPS
from ..ir import BOOL, F64, Node, const, walk
from ..schedule import Pass
from .llvm_text import Typed, llvm_type
from .source import CpuSource

# A hardware prefetcher follows a few streams, each by the instruction that reads it. So a sum over a stack is written
# out for this many members at a time. On Zen 5 that is 3x faster than a loop for 6 members, and 1.4x for 100.
GROUP = 8
# In bytes. It also reaches the start of the next tensor, which makes a mean of 100 MobileNets 1.2x faster on Zen 5.
_PREFETCH_DISTANCE = 1024
# In bytes, for other operands. On Zen 5, AdamW gains 5 to 10% after a backward pass and on a few million elements. On
# 25 million it loses 3%, and a pass that reads only two operands loses up to 20%, so those go without.
AHEAD, _BEYOND_CACHE = 2048, 1 << 24


class Stack(NamedTuple):
    """What a kernel must know of the number of members, and how far it looks ahead."""

    last: int = 0  # how many the last group has
    long: bool = False  # whether others come before it
    ahead: int = 0  # in bytes: how far it prefetches operands that are no members

    @classmethod
    def of(cls, work: Pass, members: int, elements: int = 0) -> Stack:
        """`elements` are those of the whole call."""
        if work.has("fold"):
            return cls((members - 1) % GROUP + 1, members > GROUP)
        return cls(ahead=AHEAD if len(work.reads) > 2 and elements < _BEYOND_CACHE and not work.block else 0)


def _folds_memory(value: Node) -> bool:
    return value.op == "fold" and any(below.op == "read" and below.args for below in walk(value.args))


class StackSource(CpuSource):
    def __init__(self, work: Pass, width: int, stack: Stack) -> None:
        super().__init__(work, width)
        self.stack = stack
        self.started: dict[Node, str] = {}  # for a fold: the sums of its leading members

    def _before_tiles(self) -> None:
        for value in self.work.nodes if self.stack.long else ():
            if _folds_memory(value) and not any(below.op in LOOPS for below in walk(value.args)):
                self._start_fold(value)

    def _ahead(self, stacked: bool) -> int:
        if not stacked:
            return self.stack.ahead
        # One group is followed by the hardware alone, 10% faster than with help.
        return 0 if self.stack.last and not self.stack.long else _PREFETCH_DISTANCE

    def _start_fold(self, value: Node) -> None:
        """Sums all but the last group of members ahead of the element loop, each group over the whole task."""
        type, leading = llvm_type(value.type, self.width), self._leading(value)
        tiles = self._do(f"add i64 {self._do(f'udiv i64 %count, {self.width}')}, 2")
        sums = self.started[value] = self._do(f"alloca {type}, i64 {tiles}, align 64")

        def add_group() -> list[Typed]:
            self.hoist(value.args, 0)
            later = self._do(f"icmp sgt i64 {group}, 0")
            (total,) = self._branch(later, lambda: [self._started_sum(value)], lambda: [self._empty_sum(value)])
            total = self._add_members(value, total, group, GROUP)
            self._say(f"store {' '.join(total)}, ptr {self._in_task(sums, value.type)}, align 1")
            return []

        with self._loop(0, leading, GROUP, []) as group:
            self._tiles([], add_group)

    def _leading(self, value: Node) -> str:
        return self._do(f"sub i64 {self._members(value)}, {self.stack.last}")

    def _in_task(self, buffer: str, type: str) -> str:
        return self._offset(buffer, type, self._do(f"sub i64 {self.position}, {self.extent[0]}"))

    def _started_sum(self, value: Node) -> Typed:
        type = llvm_type(value.type, self.width)
        return type, self._do(f"load {type}, ptr {self._in_task(self.started[value], value.type)}, align 1")

    def _empty_sum(self, value: Node) -> Typed:
        # Minus zero is the identity of addition: it keeps the sign of a sum of negative zeros.
        return llvm_type(value.type, self._width(value)), self._wide(const(-0.0, value.type), self._width(value))

    def _add_members(self, value: Node, total: Typed, first: str, count: int | str) -> Typed:
        def add(total: Typed, offset: int | str) -> Typed:
            self.at_member(self._do(f"add i64 {first}, {offset}"))
            return total[0], self._do(f"fadd {' '.join(total)}, {self._wide(value.args[0], self._width(value))}")

        if isinstance(count, int) and _folds_memory(value) and not self.mask:
            with self.scope():
                return functools.reduce(add, range(count), total)
        carried = [total]
        with self._loop(0, count, 1, carried) as offset:
            carried[0] = add(carried[0], offset)
        return carried[0]

    def _fold(self, value: Node) -> str:
        self.hoist(value.args, 0)
        leading = self._leading(value)
        if value in self.started:
            return self._add_members(value, self._started_sum(value), leading, self.stack.last)[1]
        count = self._members(value) if self.stack.long else self.stack.last
        return self._add_members(value, self._empty_sum(value), "0", count)[1]

    def _ranked(self, value: Node) -> str:
        term, (count, low, high) = value.args[0], value.attr
        self.hoist([term], 0)
        type, wide = llvm_type(term.type, self.width), llvm_type(F64, self.width)
        pairs = ranking.network(count, low, high)
        rows, table = self.fresh("%rows"), self.fresh("@network")
        self.allocations.append(f"  {rows} = alloca {type}, i32 {count}, align 64")
        packed = "".join(f"\\{byte:02X}" for pair in pairs for byte in struct.pack("=HH", *pair))
        self.declarations[f'{table} = private constant [{4 * len(pairs)} x i8] c"{packed}", align 2'] = None
        with self._loop(0, count, 1, []) as member:
            self.at_member(member)
            self._say(f"store {type} {self.emit(term)}, ptr {self._offset(rows, type, member)}, align 64")
        with self._loop(0, 2 * len(pairs), 2, []) as index:
            pair = self._offset(table, "i16", index)
            i, j = (self._offset(rows, type, self._do(f"zext i16 {self._load(pair, 'i16', k)} to i64")) for k in (0, 1))
            a, b = (self._do(f"load {type}, ptr {row}, align 64") for row in (i, j))
            for row, order in ((i, "olt"), (j, "ogt")):
                test = self._do(f"fcmp {order} {type} {a}, {b}")
                chosen = self._do(f"select {llvm_type(BOOL, self.width)} {test}, {type} {a}, {type} {b}")
                self._say(f"store {type} {chosen}, ptr {row}, align 64")
        carried = [(wide, "zeroinitializer")]
        with self._loop(low, high, 1, carried) as rank:
            row = self._do(f"load {type}, ptr {self._offset(rows, type, rank)}, align 64")
            row = row if term.type == F64 else self._do(f"fpext {type} {row} to {wide}")
            carried[0] = wide, self._do(f"fadd {wide} {carried[0][1]}, {row}")
        return carried[0][1]
