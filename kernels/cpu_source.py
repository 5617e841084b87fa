"""Renders a Pass as vector LLVM IR.

The function handles one task, a stretch of one segment, in tiles of `width` elements. Whole tiles take a loop with
plain accesses; the first and the last may be partial, and take a masked copy of it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import frame, ranking
from .emitter import Emitter
from .ir import BITS, BOOL, ELEMENT, F16, F32, F64, FLOATS, I32, I64, QUAD, Node, Store, const, node
from .schedule import Pass, Reduction

_TYPES = {F16: "half", F32: "float", F64: "double"}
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
INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "sqrt": "sqrt"}
_IDENTITY = {"sum": 0.0, "max": float("-inf")}
_CACHE_LINE = 64
# In bytes. With many members there are more streams than the hardware prefetcher follows.
_PREFETCH_DISTANCE = 512

Typed = tuple[str, str]  # an LLVM type and a value's name


def _typed(type: str, width: int) -> str:
    scalar = _TYPES.get(type, type)
    return f"<{width} x {scalar}>" if width else scalar


def _suffix(type: str, width: int) -> str:
    return f"v{width}{type}" if width else type


def _lanes(indices: range | list[int], type: str = I32) -> str:
    return f"<{len(indices)} x {type}> <{', '.join(f'{type} {index}' for index in indices)}>"


class CpuSource(Emitter):
    def __init__(self, work: Pass, width: int) -> None:
        super().__init__(work)
        self.width = width
        self.declarations: dict[str, None] = {}
        self.allocations: list[str] = []
        self.mask: str | None = None
        self.position = self.block = ""

    def render(self, name: str) -> str:
        self._label("begin")
        self.hoist(self.work.roots, ELEMENT | QUAD)
        results = self._element_loop() if self.work.elementwise else {}
        first = self._do("icmp eq i64 %start, 0")
        for reduction in self.work.reductions:
            value = results.get(reduction)
            if value is None:
                identity = self._const(const(_IDENTITY[reduction.kind], F64))
                value = self._do(f"select i1 {first}, double {self.emit(reduction.value)}, double {identity}")
            self._say(f"store double {value}, ptr {self._offset('%partials', F64, reduction.slot)}")
        for slot, raw in self.work.stores:
            if slot.single:
                self._say(f"store {_typed(raw.type, 0)} {self.emit(raw)}, ptr {self._pointer(slot.position)}")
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

    # Instructions

    def _say(self, line: str) -> None:
        self.lines.append("  " + line)

    def _do(self, instruction: str) -> str:
        name = self.fresh("%v")
        self._say(f"{name} = {instruction}")
        return name

    def _label(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def _call(self, returns: str, name: str, *arguments: Typed) -> str:
        self.declarations[f"declare {returns} @llvm.{name}({', '.join(type for type, _ in arguments)})"] = None
        call = f"call {returns} @llvm.{name}({', '.join(' '.join(argument) for argument in arguments)})"
        if returns != "void":
            return self._do(call)
        self._say(call)
        return ""

    def _offset(self, pointer: str, type: str, offset: int | str) -> str:
        return self._do(f"getelementptr {_typed(type, 0)}, ptr {pointer}, i64 {offset}")

    def _load(self, pointer: str, type: str, offset: int | str) -> str:
        return self._do(f"load {_typed(type, 0)}, ptr {self._offset(pointer, type, offset)}")

    def _pointer(self, operand: int | str) -> str:
        return self._load(self._offset("%record", I64, frame.FIRST_POINTER), "ptr", operand)

    def _splat(self, name: str, type: str, width: int) -> str:
        vector = _typed(type, width)
        first = self._do(f"insertelement {vector} poison, {_typed(type, 0)} {name}, i32 0")
        return self._do(f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer")

    def _width(self, value: Node) -> int:
        return self.width if value.axes & ELEMENT else self.width // 4 if value.axes & QUAD else 0

    def _wide(self, value: Node, width: int) -> str:
        name = self.emit(value)
        return self._splat(name, value.type, width) if width and not self._width(value) else name

    def _arguments(self, value: Node) -> list[Typed]:
        width = self._width(value)
        return [(_typed(arg.type, width), self._wide(arg, width)) for arg in value.args]

    def _branch(
        self, condition: str, taken: Callable[[], list[Typed]], other: Callable[[], list[Typed]]
    ) -> list[Typed]:
        """Both arms return values of the same types, and so does this, for use after they join."""
        labels = [self.fresh("arm"), self.fresh("arm")]
        join = self.fresh("join")
        self._say(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        ends = []
        for label, arm in zip(labels, (taken, other)):
            self._label(label)
            with self.scope():
                ends.append((arm(), self.block))
            self._say(f"br label %{join}")
        self._label(join)
        (left, left_end), (right, right_end) = ends
        return [
            (type, self._do(f"phi {type} [{a}, %{left_end}], [{b}, %{right_end}]"))
            for (type, a), (_, b) in zip(left, right)
        ]

    @contextmanager
    def _loop(self, start: int | str, stop: int | str, step: int, carried: list[Typed]) -> Iterator[str]:
        """A counted loop. The body replaces the items of `carried`, which end as the final values."""
        head, body, done, counter = (self.fresh(prefix) for prefix in ("head", "body", "done", "%i"))
        before = self.block
        self._say(f"br label %{head}")
        self._label(head)
        phis = len(self.lines)
        initial = [(I64, str(start)), *carried]
        inside = [(I64, counter)] + [(type, self.fresh("%c")) for type, _ in carried]
        self._say(f"br i1 {self._do(f'icmp slt i64 {counter}, {stop}')}, label %{body}, label %{done}")
        self._label(body)
        carried[:] = inside[1:]
        with self.scope():
            yield counter
        following = [(I64, self._do(f"add i64 {counter}, {step}")), *carried]
        self._say(f"br label %{head}")
        for (type, name), (_, first), (_, later) in zip(inside, initial, following):
            self.lines.insert(phis, f"  {name} = phi {type} [{first}, %{before}], [{later}, %{self.block}]")
        self._label(done)
        carried[:] = inside[1:]

    # The loop over elements

    def _element_loop(self) -> dict[Reduction, str]:
        stores = [store for store in self.work.stores if not store.slot.single]
        reductions = [reduction for reduction in self.work.reductions if reduction.elementwise]
        slots = self.work.reads | {store.slot for store in stores}
        self.pointers = {
            slot.position: self._pointer(slot.position) for slot in sorted(slots, key=lambda s: s.position)
        }
        self.origin = self._load("%record", I64, frame.FIELDS["origin"])
        shift, self.streamed = self._alignment(stores)
        first, end = self._do(f"sub i64 %start, {shift}"), self._do("add i64 %start, %count")
        sums = [
            (_typed(r.value.type, self.width), self._wide(const(_IDENTITY[r.kind], r.value.type), self.width))
            for r in reductions
        ]
        with self._loop(first, end, self.width, sums) as self.position:
            lead, room = self._do(f"sub i64 %start, {self.position}"), self._do(f"sub i64 {end}, {self.position}")
            inside, enough = self._do(f"icmp sle i64 {lead}, 0"), self._do(f"icmp sge i64 {room}, {self.width}")
            whole = self._call("i1", "expect.i1", ("i1", self._do(f"and i1 {inside}, {enough}")), ("i1", "true"))
            sums[:] = self._branch(
                whole,
                lambda: self._tile(stores, reductions, sums, None),
                lambda: self._tile(stores, reductions, sums, self._mask(lead, room)),
            )
        if self.streamed:
            self._branch(self.streaming, self._fence, list)
        return {reduction: self._horizontal(reduction, lanes) for reduction, (_, lanes) in zip(reductions, sums)}

    def _fence(self) -> list[Typed]:
        """Non-temporal stores are not ordered with the ones that tell other threads that this one is done."""
        self._say("fence seq_cst")
        return []

    def _alignment(self, stores: list[Store]) -> tuple[str, dict[int, str]]:
        """How far before the task its first tile starts, and which stores bypass the cache."""
        if self.work.has("quad"):
            return self._do(f"and i64 {self.origin}, 3"), {}
        read = {slot.position for slot in self.work.reads}
        blind = [store.slot for store in stores if store.slot.position not in read]
        if not blind or self.work.reductions:
            return "0", {}
        self.streaming = self._do(f"icmp ne i64 {self._load('%frame', I64, frame.HEADER['stream'])}, 0")
        shift, streamed = "", {}
        for slot in blind:
            size = slot.dtype.itemsize
            line = min(_CACHE_LINE, self.width * size)
            address = self._do(f"ptrtoint ptr {self.pointers[slot.position]} to i64")
            past = self._do(f"and i64 {address}, {line - 1}")
            shift = shift or self._do(f"select i1 {self.streaming}, i64 {self._do(f'udiv i64 {past}, {size}')}, i64 0")
            back = self._do(f"and i64 {self._do(f'mul i64 {shift}, {size}')}, {line - 1}")
            aligned = self._do(f"icmp eq i64 {past}, {back}")
            streamed[slot.position] = self._do(f"and i1 {self.streaming}, {aligned}")
        return shift, streamed

    def _mask(self, lead: str, room: str) -> str:
        lanes = _lanes(range(self.width))
        low, high = (self._splat(self._do(f"trunc i64 {edge} to i32"), I32, self.width) for edge in (lead, room))
        after, before = self._do(f"icmp sge {lanes}, {low}"), self._do(f"icmp slt {lanes}, {high}")
        return self._do(f"and <{self.width} x i1> {after}, {before}")

    def _tile(
        self, stores: list[Store], reductions: list[Reduction], sums: list[Typed], mask: str | None
    ) -> list[Typed]:
        self.mask = mask
        values = [self._wide(store.raw, self.width) for store in stores]
        updated = []
        for reduction, (type, old) in zip(reductions, sums):
            term = self._wide(reduction.value, self.width)
            if reduction.kind == "sum":
                new = self._do(f"fadd {type} {old}, {term}")
            else:
                new = self._call(
                    type, f"maximum.{_suffix(reduction.value.type, self.width)}", (type, old), (type, term)
                )
            if mask:
                new = self._do(f"select <{self.width} x i1> {mask}, {type} {new}, {type} {old}")
            updated.append((type, new))
        for store, value in zip(stores, values):
            self._store(store, value)
        return updated

    def _store(self, store: Store, value: str) -> None:
        raw, operand = store.raw.type, store.slot.position
        type = _typed(raw, self.width)
        address = self._offset(self.pointers[operand], raw, self.position)

        def plain(suffix: str = "1") -> list[Typed]:
            self._say(f"store {type} {value}, ptr {address}, align {suffix}")
            return []

        if self.mask:
            arguments = (type, value), ("ptr", address), ("i32", "1"), (_typed(BOOL, self.width), self.mask)
            self._call("void", f"masked.store.{_suffix(raw, self.width)}.p0", *arguments)
        elif operand in self.streamed:
            line = min(_CACHE_LINE, self.width * BITS[raw] // 8)
            self._branch(self.streamed[operand], lambda: plain(f"{line}, !nontemporal !0"), plain)
        else:
            plain()

    def _horizontal(self, reduction: Reduction, lanes: str) -> str:
        width = self.width
        if reduction.value.type == F32:
            lanes = self._do(f"fpext {_typed(F32, width)} {lanes} to {_typed(F64, width)}")
        while width > 1:
            whole, width = _typed(F64, width), width // 2
            half = _typed(F64, width)
            a, b = (
                self._do(f"shufflevector {whole} {lanes}, {whole} poison, {_lanes(range(start, start + width))}")
                for start in (0, width)
            )
            if reduction.kind == "sum":
                lanes = self._do(f"fadd {half} {a}, {b}")
            else:
                lanes = self._call(half, f"maximum.{_suffix(F64, width)}", (half, a), (half, b))
        return self._do(f"extractelement <1 x double> {lanes}, i32 0")

    # Ops

    def arithmetic(self, value: Node) -> str:
        arguments = self._arguments(value)
        if value.op in INTRINSICS:
            name = f"{INTRINSICS[value.op]}.{_suffix(value.type, self._width(value))}"
            return self._call(arguments[0][0], name, *arguments)
        instruction = INSTRUCTIONS[value.op][value.args[0].type not in FLOATS]
        return self._do(f"{instruction} {' '.join(arguments[0])}, {arguments[1][1]}")

    def _where(self, value: Node) -> str:
        return self._do("select " + ", ".join(" ".join(argument) for argument in self._arguments(value)))

    def _mulhi(self, value: Node) -> str:
        a, b = (node("unsigned", I64, arg) for arg in value.args)
        return self.emit(((a * b) >> 32).to(I32))

    def _convert(self, instruction: str, value: Node) -> str:
        source = " ".join(self._arguments(value)[0])
        return self._do(f"{instruction} {source} to {_typed(value.type, self._width(value))}")

    def _unsigned(self, value: Node) -> str:
        return self._convert("zext", value)

    def _bitcast(self, value: Node) -> str:
        return self._convert("bitcast", value)

    def _cast(self, value: Node) -> str:
        source, target = value.args[0].type, value.type
        wider = BITS[target] > BITS[source]
        if source == BOOL:
            return self._convert("uitofp" if target in FLOATS else "zext", value)
        if source in FLOATS and target not in FLOATS:
            # Out of range the conversion is poison, which would spread through later selects.
            return self._do(f"freeze {_typed(target, self._width(value))} {self._convert('fptosi', value)}")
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
        type, operand = _typed(value.type, self.width), value.attr.position
        pointer = self._pointer(self.emit(value.args[0] + operand)) if value.args else self.pointers[operand]
        address = self._offset(pointer, value.type, self.position)
        if self.mask:
            arguments = ("ptr", address), ("i32", "1"), (_typed(BOOL, self.width), self.mask), (type, "zeroinitializer")
            return self._call(type, f"masked.load.{_suffix(value.type, self.width)}.p0", *arguments)
        if value.args:
            for offset in range(0, self.width * BITS[value.type] // 8, _CACHE_LINE):
                ahead = self._offset(address, "i8", _PREFETCH_DISTANCE + offset)
                self._call("void", "prefetch.p0", ("ptr", ahead), ("i32", "0"), ("i32", "2"), ("i32", "1"))
        return self._do(f"load {type}, ptr {address}, align 1")

    def _counter(self, shift: int, width: int, type: str) -> str:
        logical = self._do(f"lshr i64 {self._do(f'add i64 {self.origin}, {self.position}')}, {shift}")
        first = logical if type == I64 else self._do(f"trunc i64 {logical} to {type}")
        return self._do(f"add {_lanes(range(width), type)}, {self._splat(first, type, width)}")

    def _index(self, value: Node) -> str:
        return self._counter(0, self.width, value.type)

    def _quad(self, value: Node) -> str:
        return self._counter(2, self.width // 4, I32)

    def _weave(self, value: Node) -> str:
        quads = self.width // 4
        quarter, half = _typed(value.type, quads), _typed(value.type, 2 * quads)
        a, b, c, d = (self._wide(arg, quads) for arg in value.args)
        low = self._do(f"shufflevector {quarter} {a}, {quarter} {b}, {_lanes(range(2 * quads))}")
        high = self._do(f"shufflevector {quarter} {c}, {quarter} {d}, {_lanes(range(2 * quads))}")
        order = [lane % 4 * quads + lane // 4 for lane in range(self.width)]
        return self._do(f"shufflevector {half} {low}, {half} {high}, {_lanes(order)}")

    def _fold(self, value: Node) -> str:
        term, width = value.args[0], self._width(value)
        self.hoist([term], 0)
        type = _typed(value.type, width)
        # Minus zero is the identity of addition: it keeps the sign of a sum of negative zeros.
        carried = [(type, self._wide(const(-0.0, value.type), width))]
        with self._loop(0, self._members(value), 1, carried) as self.names[node("member", I64)]:
            carried[0] = type, self._do(f"fadd {type} {carried[0][1]}, {self._wide(term, width)}")
        return carried[0][1]

    def _ranked(self, value: Node) -> str:
        term, (count, low, high) = value.args[0], value.attr
        self.hoist([term], 0)
        type, wide = _typed(term.type, self.width), _typed(F64, self.width)
        pairs = ranking.network(count, low, high)
        rows, table = self.fresh("%rows"), self.fresh("@network")
        self.allocations.append(f"  {rows} = alloca {type}, i32 {count}, align 64")
        packed = "".join(f"\\{byte:02X}" for pair in pairs for byte in struct.pack("=HH", *pair))
        self.declarations[f'{table} = private constant [{4 * len(pairs)} x i8] c"{packed}", align 2'] = None
        with self._loop(0, count, 1, []) as member:
            self.names[node("member", I64)] = member
            self._say(f"store {type} {self.emit(term)}, ptr {self._offset(rows, type, member)}, align 64")
        with self._loop(0, 2 * len(pairs), 2, []) as index:
            pair = self._offset(table, "i16", index)
            i, j = (self._offset(rows, type, self._do(f"zext i16 {self._load(pair, 'i16', k)} to i64")) for k in (0, 1))
            a, b = (self._do(f"load {type}, ptr {row}, align 64") for row in (i, j))
            for row, order in ((i, "olt"), (j, "ogt")):
                test = self._do(f"fcmp {order} {type} {a}, {b}")
                chosen = self._do(f"select {_typed(BOOL, self.width)} {test}, {type} {a}, {type} {b}")
                self._say(f"store {type} {chosen}, ptr {row}, align 64")
        carried = [(wide, "zeroinitializer")]
        with self._loop(low, high, 1, carried) as rank:
            row = self._do(f"load {type}, ptr {self._offset(rows, type, rank)}, align 64")
            row = row if term.type == F64 else self._do(f"fpext {type} {row} to {wide}")
            carried[0] = wide, self._do(f"fadd {wide} {carried[0][1]}, {row}")
        return carried[0][1]
