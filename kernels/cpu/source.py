"""Renders a Pass as vector LLVM IR.

The function handles one task, a stretch of one segment, in tiles of `width` elements. Whole tiles take a loop with
plain accesses; the first and the last may be partial, and take a masked copy of it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

from .. import frame
from ..ir import BITS, BOOL, F32, F64, FLOATS, I32, I64, Node, Store, const
from ..ops import ELEMENT, QUAD
from ..schedule import Pass, Reduction
from .llvm_text import Builder, Typed, lane_numbers, llvm_type, overload

# op: (instruction on floats, instruction on integers)
INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", None),
    "lt": ("fcmp olt", "icmp slt"),
    "le": ("fcmp ole", "icmp sle"),
    "eq": ("fcmp oeq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne"),
    "and": (None, "and"),
    "or": (None, "or"),
    "xor": (None, "xor"),
    "shl": (None, "shl"),
    "shr": (None, "lshr"),
}
INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "sqrt": "sqrt", "maximum": "smax", "minimum": "smin"}
IDENTITY = {"sum": 0.0, "max": float("-inf")}
CACHE_LINE = 64
# In bytes, for sweeps. Memory then stays busy while a chain works in cache: max-norm is 5 to 25% faster on Zen 5.
FAR_AHEAD = 8192
# In elements. Aligning the stores costs one more partial tile.
_WORTH_ALIGNING = 256


class CpuSource(Builder):
    def __init__(self, work: Pass, width: int) -> None:
        super().__init__(work, width)
        self.mask: str | None = None
        self.position = ""

    def render(self, name: str) -> str:
        self._label("begin")
        self.hoist(self.work.roots, ELEMENT | QUAD)
        results = self._element_loop() if self.work.elementwise else {}
        first = self._do("icmp eq i64 %start, 0")
        for reduction in self.work.reductions:
            value = results.get(reduction)
            if value is None:
                identity = self._const(const(IDENTITY[reduction.kind], F64))
                value = self._do(f"select i1 {first}, double {self.emit(reduction.value)}, double {identity}")
            self._say(f"store double {value}, ptr {self._offset('%partials', F64, reduction.slot)}")
        for port, raw in self.work.stores:
            if port.single:
                self._say(f"store {llvm_type(raw.type, 0)} {self.emit(raw)}, ptr {self._pointer(port.position)}")
        return "\n".join(
            [
                f"define void @{name}(ptr %frame, ptr %record, i64 %start, i64 %count, ptr %partials, "
                "ptr %reduced, ptr %totals) #0 {",
                *self.allocations,
                "  br label %begin",
                *self.lines,
                "  ret void",
                "}",
                *self.declarations,
                'attributes #0 = { nounwind "no-builtins" "prefer-vector-width"="512" '
                '"min-legal-vector-width"="512" "probe-stack"="inline-asm" }',
                "!0 = !{i32 1}",
            ]
        )

    # The loop over elements

    def _element_loop(self) -> dict[Reduction, str]:
        stores = [store for store in self.work.stores if not store.port.single]
        reductions = [reduction for reduction in self.work.reductions if reduction.elementwise]
        ports = self.work.reads | {store.port for store in stores}
        self.pointers = {
            port.position: self._pointer(port.position) for port in sorted(ports, key=lambda s: s.position)
        }
        self.origin = self._load("%record", I64, frame.FIELDS["origin"])
        shift, self.streamed = self._alignment(stores)
        first, end = self._do(f"sub i64 %start, {shift}"), self._do("add i64 %start, %count")
        sums = [
            (llvm_type(r.value.type, self.width), self._wide(const(IDENTITY[r.kind], r.value.type), self.width))
            for r in reductions
        ]
        self.extent = first, end
        self._before_tiles()
        self._tiles(sums, lambda: self._tile(stores, reductions, sums))
        return {reduction: self._horizontal(reduction, lanes) for reduction, (_, lanes) in zip(reductions, sums)}

    def _before_tiles(self) -> None:
        """For loops over the task that must come first."""

    def _tiles(self, carried: list[Typed], body: Callable[[], list[Typed]]) -> None:
        """Runs `body`, which returns the next values of `carried`, on each tile of the task."""
        first, end = self.extent

        def partial() -> list[Typed]:
            self.mask = self._mask(lead, room)
            return body()

        with self._loop(first, end, self.width, carried) as self.position:
            lead, room = self._do(f"sub i64 %start, {self.position}"), self._do(f"sub i64 {end}, {self.position}")
            inside, enough = self._do(f"icmp sle i64 {lead}, 0"), self._do(f"icmp sge i64 {room}, {self.width}")
            whole = self._call("i1", "expect.i1", ("i1", self._do(f"and i1 {inside}, {enough}")), ("i1", "true"))
            carried[:] = self._branch(whole, body, partial)
        self.mask = None

    def _alignment(self, stores: list[Store]) -> tuple[str, dict[int, str]]:
        """How far before the task its first tile starts, and which stores bypass the cache."""
        if self.work.has("quad"):
            return self._do(f"and i64 {self.origin}, 3"), {}
        # A sum must not depend on addresses.
        if self.work.reductions:
            return "0", {}
        read = {port.position for port in self.work.reads}
        ports = sorted((store.port for store in stores), key=lambda port: port.position in read)
        streaming = self._do(f"icmp ne i64 {self._load('%frame', I64, frame.HEADER['stream'])}, 0")
        worthwhile = self._do(f"icmp sge i64 %count, {_WORTH_ALIGNING}")
        shift, streamed = "", {}
        for port in ports:
            size = port.dtype.itemsize
            line = min(CACHE_LINE, self.width * size)
            address = self._do(f"ptrtoint ptr {self.pointers[port.position]} to i64")
            past = self._do(f"and i64 {address}, {line - 1}")
            shift = shift or self._do(f"select i1 {worthwhile}, i64 {self._do(f'udiv i64 {past}, {size}')}, i64 0")
            if port.position not in read:
                back = self._do(f"and i64 {self._do(f'mul i64 {shift}, {size}')}, {line - 1}")
                streamed[port.position] = self._do(f"and i1 {streaming}, {self._do(f'icmp eq i64 {past}, {back}')}")
        return shift, streamed

    def _mask(self, lead: str, room: str) -> str:
        lanes = lane_numbers(range(self.width))
        low, high = (self._splat(self._do(f"trunc i64 {edge} to i32"), I32, self.width) for edge in (lead, room))
        after, before = self._do(f"icmp sge {lanes}, {low}"), self._do(f"icmp slt {lanes}, {high}")
        return self._do(f"and <{self.width} x i1> {after}, {before}")

    def _tile(self, stores: list[Store], reductions: list[Reduction], sums: list[Typed]) -> list[Typed]:
        values = [self._wide(store.raw, self.width) for store in stores]
        updated = []
        for reduction, (type, old) in zip(reductions, sums):
            term = self._wide(reduction.value, self.width)
            new = self._merged(reduction.kind, reduction.value.type, self.width, old, term)
            if self.mask:
                new = self._do(f"select <{self.width} x i1> {self.mask}, {type} {new}, {type} {old}")
            updated.append((type, new))
        for store, value in zip(stores, values):
            self._store(store, value)
        return updated

    def _store(self, store: Store, value: str) -> None:
        raw, operand = store.raw.type, store.port.position
        type = llvm_type(raw, self.width)
        address = self._offset(self.pointers[operand], raw, self.position)

        def plain(suffix: str = "1") -> list[Typed]:
            self._say(f"store {type} {value}, ptr {address}, align {suffix}")
            return []

        if self.mask:
            arguments = (type, value), ("ptr", address), ("i32", "1"), (llvm_type(BOOL, self.width), self.mask)
            self._call("void", f"masked.store.{overload(raw, self.width)}.p0", *arguments)
        elif operand in self.streamed:
            line = min(CACHE_LINE, self.width * BITS[raw] // 8)
            self._branch(self.streamed[operand], lambda: plain(f"{line}, !nontemporal !0"), plain)
        else:
            plain()

    def _merged(self, kind: str, type: str, width: int, a: str, b: str) -> str:
        vector = llvm_type(type, width)
        if kind == "sum":
            return self._do(f"fadd {vector} {a}, {b}")
        return self._call(vector, f"maximum.{overload(type, width)}", (vector, a), (vector, b))

    def _collapsed(self, kind: str, type: str, lanes: str) -> str:
        width = self.width
        while width > 1:
            whole, width = llvm_type(type, width), width // 2
            a, b = (
                self._do(f"shufflevector {whole} {lanes}, {whole} poison, {lane_numbers(range(start, start + width))}")
                for start in (0, width)
            )
            lanes = self._merged(kind, type, width, a, b)
        return self._do(f"extractelement {llvm_type(type, 1)} {lanes}, i32 0")

    def _horizontal(self, reduction: Reduction, lanes: str) -> str:
        if reduction.value.type == F32:
            lanes = self._do(f"fpext {llvm_type(F32, self.width)} {lanes} to {llvm_type(F64, self.width)}")
        return self._collapsed(reduction.kind, F64, lanes)

    # Ops

    def arithmetic(self, value: Node) -> str:
        arguments = self._arguments(value)
        if value.op == "where":
            return self._do("select " + ", ".join(map(" ".join, arguments)))
        if value.op in INTRINSICS:
            name = f"{INTRINSICS[value.op]}.{overload(value.type, self._width(value))}"
            return self._call(arguments[0][0], name, *arguments)
        instruction = INSTRUCTIONS[value.op][value.args[0].type not in FLOATS]
        return self._do(f"{instruction} {' '.join(arguments[0])}, {arguments[1][1]}")

    def _convert(self, instruction: str, value: Node) -> str:
        source = " ".join(self._arguments(value)[0])
        return self._do(f"{instruction} {source} to {llvm_type(value.type, self._width(value))}")

    def _bitcast(self, value: Node) -> str:
        return self._convert("bitcast", value)

    def _cast(self, value: Node) -> str:
        source, target = value.args[0].type, value.type
        wider = BITS[target] > BITS[source]
        if source == BOOL:
            return self._convert("uitofp" if target in FLOATS else "zext", value)
        if source in FLOATS and target not in FLOATS:
            # Out of range the conversion is poison, which would spread through later selects.
            return self._do(f"freeze {llvm_type(target, self._width(value))} {self._convert('fptosi', value)}")
        if source in FLOATS:
            return self._convert("fpext" if wider else "fptrunc", value)
        return self._convert("sitofp" if target in FLOATS else "sext" if wider else "trunc", value)

    def _const(self, value: Node) -> str:
        return "0x" + struct.pack(">d", value.attr).hex().upper() if value.type in FLOATS else str(value.attr)

    def _scalar(self, value: Node) -> str:
        row = self._offset("%frame", I64, self._load("%record", I64, frame.FIELDS["row"]))
        return self._load(row, F64, frame.FIRST_SCALAR + value.attr)

    def _field(self, value: Node) -> str:
        return self._load("%record", I64, frame.FIELDS[value.attr])

    def _members(self, value: Node) -> str:
        return self._load("%frame", I64, frame.HEADER["members"])

    def _reduced(self, value: Node) -> str:
        return self._load("%reduced", F64, value.attr)

    def _total(self, value: Node) -> str:
        return self._load("%totals", F64, value.attr)

    def _peek(self, value: Node) -> str:
        address = self._do(f"inttoptr i64 {self.emit(value.args[0].to(I64))} to ptr")
        return self._load(address, value.type, self.emit(value.args[1]))

    def _single(self, value: Node) -> str:
        return self._load(self._pointer(value.attr.position), value.type, 0)

    def _read(self, value: Node) -> str:
        operand = value.attr.position
        pointer = self._pointer(self.emit(value.args[0] + operand)) if value.args else self.pointers[operand]
        return self._loaded(pointer, value.type, stacked=bool(value.args))

    def _loaded(self, pointer: str, raw: str, stacked: bool = False) -> str:
        type, address = llvm_type(raw, self.width), self._offset(pointer, raw, self.position)
        if self.mask:
            mask = llvm_type(BOOL, self.width), self.mask
            arguments = ("ptr", address), ("i32", "1"), mask, (type, "zeroinitializer")
            return self._call(type, f"masked.load.{overload(raw, self.width)}.p0", *arguments)
        if distance := self._ahead(stacked):
            for offset in range(distance, distance + self.width * BITS[raw] // 8, CACHE_LINE):
                ahead, level = self._offset(address, "i8", offset), "3" if distance < FAR_AHEAD else "2"
                self._call("void", "prefetch.p0", ("ptr", ahead), ("i32", "0"), ("i32", level), ("i32", "1"))
        return self._do(f"load {type}, ptr {address}, align 1")

    def _ahead(self, stacked: bool) -> int:
        """How many bytes ahead of a whole tile to prefetch, if any. `stacked` if it is a member of a stack."""
        return 0

    def _counter(self, shift: int, width: int, type: str) -> str:
        logical = self._do(f"lshr i64 {self._do(f'add i64 {self.origin}, {self.position}')}, {shift}")
        first = logical if type == I64 else self._do(f"trunc i64 {logical} to {type}")
        return self._do(f"add {lane_numbers(range(width), type)}, {self._splat(first, type, width)}")

    def _index(self, value: Node) -> str:
        return self._counter(0, self.width, value.type)

    def _quad(self, value: Node) -> str:
        return self._counter(2, self.width // 4, I32)

    def _weave(self, value: Node) -> str:
        quads = self.width // 4
        quarter, half = llvm_type(value.type, quads), llvm_type(value.type, 2 * quads)
        a, b, c, d = (self._wide(arg, quads) for arg in value.args)
        low = self._do(f"shufflevector {quarter} {a}, {quarter} {b}, {lane_numbers(range(2 * quads))}")
        high = self._do(f"shufflevector {quarter} {c}, {quarter} {d}, {lane_numbers(range(2 * quads))}")
        order = [lane % 4 * quads + lane // 4 for lane in range(self.width)]
        return self._do(f"shufflevector {half} {low}, {half} {high}, {lane_numbers(order)}")
