"""Renders a Pass as Triton source.

One program handles one task: a chunk of a segment. A whole, aligned chunk takes unmasked 16-byte accesses.
Any other takes a masked loop, since a mask makes Triton access one element at a time.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from .. import codec, frame
from ..emitter import Emitter
from ..ir import BITS, BOOL, F32, F64, FLOATS, I8, I32, I64, Node, Port, const
from ..ops import BLOCK, ELEMENT, QUAD
from ..schedule import Pass

_MASKED_TILE = 1024
_RANKED_AT_ONCE = 4096
_COMBINED_AT_ONCE = 2048

TYPES = {BOOL: "int1", "i8": "int8", "i16": "int16", "i32": "int32", I64: "int64"}
TYPES |= {"f16": "float16", F32: "float32", F64: "float64"}
EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "fma": "tl.fma({}, {}, {})",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "shr": "({}.to(tl.u{type}, bitcast=True) >> {}.to(tl.u{type})).to(tl.{type}, bitcast=True)",
    "mulhi": "tl.umulhi({}.to(tl.uint32, bitcast=True), {}.to(tl.uint32, bitcast=True)).to(tl.int32, bitcast=True)",
    "where": "tl.where({}, {}, {})",
    "cast": "{}.to(tl.{type})",
    "bitcast": "{}.to(tl.{type}, bitcast=True)",
}
# In float32, Triton's own division and square root are approximate.
_EXACT = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
IDENTITY = {"sum": 0.0, "max": -math.inf}

# Every argument is a 64-bit integer, and these ones are addresses.
_ARRAYS = {"frame": "int64", "tasks": "int64", "partials": "float64", "reduced": "float64"}
ARGUMENTS = (*_ARRAYS, "identity", "words", "slots", "segments", "task_count")


def _tiling(work: Pass) -> tuple[int, int]:
    """Elements and warps for each program, chosen on an H200 from 1,024 to 8,192 elements and 4 to 16 warps."""
    if not work.elementwise:
        return 1 << 40, 1
    stack = [value for value in work.nodes if value.op == "read" and value.args]
    if ranked := [value.attr[0] for value in work.nodes if value.op == "ranked"]:
        return max(1, _RANKED_AT_ONCE >> (max(ranked) - 1).bit_length()), 4
    if not work.stores and work.bytes_per_element <= 4 and not work.has("quad", "fold"):
        # A norm read 3.5 TB/s so, and 2.6 with the chunk below.
        return 8192, 8
    # With 8 warps a float32 mean ran at 4.2 TB/s and not 3.7, but a 16-bit one at 2.8 and not 3.4.
    wide_stack = bool(stack) and (stack[0].attr.dtype.itemsize > 2 or not work.has("fold"))
    # More than four operands, at 16 elements for each thread, spill.
    return 2048, 8 if wide_stack or len(work.reads) > 4 or work.block else 4


def collapse(kind: str, lanes: str, axis: int | None = None) -> str:
    along = "" if axis is None else f", {axis}"
    # tl.max skips NaN.
    nans = f"tl.sum(tl.where({lanes} != {lanes}, {lanes}, 0.0){along})"
    return f"tl.sum({lanes}{along})" if kind == "sum" else f"tl.max({lanes}{along}) + {nans}"


def merge(kind: str, a: str, b: str) -> str:
    return f"{a} + {b}" if kind == "sum" else f"tl.where(({a} > {b}) | ({a} != {a}), {a}, {b})"


class _Source(Emitter):
    """`tasks` holds four words per task: its segment, its start, the number of tasks in that segment, and padding."""

    def __init__(self, work: Pass) -> None:
        super().__init__(work)
        self.depth = 1

    def _say(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def _do(self, expression: str) -> str:
        name = self.fresh("v")
        self._say(f"{name} = {expression}")
        return name

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._say(header)
        self.depth += 1
        with self.scope():
            yield
        self.depth -= 1

    def _text(self, name: str, arguments: Sequence[str] = ARGUMENTS, arrays: Mapping[str, str] = _ARRAYS) -> str:
        head = ["import triton", "import triton.language as tl", "", "", "@triton.jit"]
        head.append(f"def {name}({', '.join(f'{argument}: tl.int64' for argument in arguments)}):")
        head += [f"    {a} = {a}.to(tl.int64).to(tl.pointer_type(tl.{type}))" for a, type in arrays.items()]
        return "\n".join([*head, *self.lines, ""])

    def _find_segment(self, address: str = "tasks + 4 * task") -> None:
        self._say(f"segment = tl.load({address})")
        self._say(f"record = frame + {frame.FIRST_RECORD} + segment * words")
        self._say(f"row = frame + tl.load(record + {frame.FIELDS['row']})")

    def _const(self, value: Node) -> str:
        type = TYPES[value.type]
        if value.type not in FLOATS or (math.isfinite(value.attr) and repr(value.attr) != "-0.0"):
            return self._do(f"tl.full((), {value.attr!r}, tl.{type})")
        code, integer = ("d", "int64") if value.type == F64 else ("f", "int32")
        bits = int.from_bytes(struct.pack("<" + code, value.attr), "little", signed=True)
        return self._do(f"tl.full((), {bits}, tl.{integer}).to(tl.{type}, bitcast=True)")


class PassSource(_Source):
    def __init__(self, work: Pass) -> None:
        super().__init__(work)
        self.chunk, self.warps = _tiling(work)
        self._singles = [store for store in work.stores if store.port.single]

    def render(self) -> str:
        self._say("task = tl.program_id(0).to(tl.int64)")
        self._find_segment()
        self._say("start = tl.load(tasks + 4 * task + 1)")
        for index, reduction in enumerate(self.work.reductions):
            self._say(f"part{index} = {self.emit(const(IDENTITY[reduction.kind], F64))}")
        mine = "tl.load(row) == identity"
        with self._block(f"if {mine}:" if self.work.elementwise else f"if ({mine}) & (start == 0):"):
            self.hoist(self.work.roots, ELEMENT | QUAD)
            if self.work.elementwise:
                self._chunk()
            for index, reduction in enumerate(self.work.reductions):
                if not reduction.elementwise:
                    self._say(f"part{index} = tl.where(start == 0, {self.emit(reduction.value)}, part{index})")
            with self._block("if start == 0:") if self.work.elementwise and self._singles else nullcontext():
                self._store_singles()
        for index in range(len(self.work.reductions)):
            self._say(f"tl.store(partials + {index} * task_count + task, part{index})")
        return self._text("run_pass")

    def _store_singles(self) -> None:
        if self._singles and not self.work.elementwise:
            # Every thread has read the old values before one of them writes the new.
            self._say("tl.debug_barrier()")
        for port, raw in self._singles:
            self._say(f"tl.store({self._pointer(port.position, raw.type)}, {self.emit(raw)})")

    def _width(self, value: Node) -> int:
        return self.width if value.axes & (ELEMENT | BLOCK) else self.width // 4 if value.axes & QUAD else 0

    def _chunk(self) -> None:
        self._say(f"count = tl.load(record + {frame.FIELDS['count']})")
        self._say(f"origin = tl.load(record + {frame.FIELDS['origin']})")
        if self.chunk < _MASKED_TILE:
            self._masked_loop(self.chunk)
            return
        with self._block(f"if (tl.load(record + {frame.FIELDS['aligned']}) != 0) & (start + {self.chunk} <= count):"):
            self._tile("start", self.chunk, masked=False)
        with self._block("else:"):
            self._masked_loop(_MASKED_TILE)

    def _masked_loop(self, width: int) -> None:
        # Noise needs tiles that start on a multiple of four in the whole parameter.
        self._say("position = start - (origin & 3)" if self.work.has("quad") else "position = start")
        self._say(f"end = tl.minimum(start + {self.chunk}, count)")
        with self._block("while position < end:"):
            self._tile("position", width, masked=True)
            self._say(f"position += {width}")

    def _tile(self, position: str, width: int, masked: bool) -> None:
        self.position, self.first, self.width = position, position, width
        self.lanes = self._do(f"tl.arange(0, {width})")
        self.mask = None
        if masked:
            low, high = (f"({edge} - {position}).to(tl.int32)" for edge in ("start", "end"))
            self.mask = self._do(f"({self.lanes} >= {low}) & ({self.lanes} < {high})")
        stores = [(port, raw, self._wide(raw)) for port, raw in self.work.stores if not port.single]
        for index, reduction in enumerate(self.work.reductions):
            if reduction.elementwise:
                lanes = self._wide(reduction.value)
                if self.mask:
                    identity = self.emit(const(IDENTITY[reduction.kind], reduction.value.type))
                    lanes = self._do(f"tl.where({self.mask}, {lanes}, {identity})")
                part = self._do(f"({collapse(reduction.kind, lanes)}).to(tl.float64)")
                self._say(f"part{index} = {merge(reduction.kind, f'part{index}', part)}")
        self._store(stores)

    def _store(self, stores: Sequence[tuple[Port, Node, str]]) -> None:
        if any(port.block for port, _, _ in stores):
            # Every thread has read the old header before one of them writes the new.
            self._say("tl.debug_barrier()")
        # All pointers are loaded first: after a store the compiler loads one again, and the next store waits for it.
        statements = []
        for port, raw, value in stores:
            mask = self.mask
            if raw.axes & BLOCK:
                (addresses, mask), value = self._headers(port), f"tl.max({self._in_blocks(value)}, 1)"
            else:
                addresses = self._codes(port) if port.block else self._addresses(port.position, raw.type)
            statements.append(f"tl.store({addresses}, {value}{f', mask={mask}' if mask else ''})")
        for statement in statements:
            self._say(statement)

    # A block's value is kept in each of its lanes. A thread's copies are one register.

    def _in_blocks(self, lanes: str) -> str:
        return self._do(f"tl.reshape({lanes}, ({self.width // self.work.block}, {self.work.block}))")

    def _widened(self, blocks: str) -> str:
        shape = self.width // self.work.block, self.work.block
        return self._do(f"tl.reshape(tl.broadcast_to({blocks}[:, None], {shape}), ({self.width},))")

    def _first_block(self, port: Port, type: str) -> str:
        stride = (port.block + codec.HEADER) * 8 // BITS[type]
        return self._do(f"{self._pointer(port.position, type)} + {self.first}.to(tl.int64) // {port.block} * {stride}")

    def _codes(self, port: Port) -> str:
        first = self._do(f"tl.multiple_of({self._first_block(port, I8)}, {codec.HEADER})")
        return f"{first} + ({self.lanes} + ({self.lanes} // {port.block} + 1) * {codec.HEADER})"

    def _headers(self, port: Port) -> tuple[str, str | None]:
        blocks = self._do(f"tl.arange(0, {self.width // port.block})")
        mask = self.mask and self._do(f"tl.max({self._in_blocks(f'{self.mask}.to(tl.int32)')}, 1) != 0")
        return f"{self._first_block(port, I32)} + {blocks} * {port.block // codec.HEADER + 1}", mask

    def _header(self, value: Node) -> str:
        addresses, mask = self._headers(value.attr)
        return self._widened(self._do(f"tl.load({addresses}{f', mask={mask}, other=0' if mask else ''})"))

    def _block_max(self, value: Node) -> str:
        lanes = self._wide(value.args[0])
        lanes = self._in_blocks(f"tl.where({self.mask}, {lanes}, 0)" if self.mask else lanes)
        return self._widened(self._do(f"tl.max({lanes}.to(tl.uint32, bitcast=True), 1).to(tl.int32, bitcast=True)"))

    def _spread(self, value: Node) -> str:
        return self.names[value.args[0]]

    def _wide(self, value: Node) -> str:
        name = self.emit(value)
        return name if value.axes & (ELEMENT | BLOCK) else self._do(f"tl.broadcast_to({name}, ({self.width},))")

    def _pointer(self, operand: int | str, type: str) -> str:
        return f"tl.load(record + {frame.FIRST_POINTER} + {operand}).to(tl.pointer_type(tl.{TYPES[type]}))"

    def _addresses(self, operand: int | str, type: str) -> str:
        first = self._do(f"{self._pointer(operand, type)} + {self.position}")
        # The runtime sets the record's `aligned` only if this holds for every operand.
        return f"{first if self.mask else self._do(f'tl.multiple_of({first}, 16)')} + {self.lanes}"

    def arithmetic(self, value: Node) -> str:
        template = _EXACT[value.op] if value.type == F32 and value.op in _EXACT else EXPRESSIONS[value.op]
        shape = self._width(value)
        names = [self.names[arg] for arg in value.args]
        if shape and value.op in ("fma", "mulhi"):
            # Unlike the operators, these do not broadcast in every Triton version.
            lead = next(self.names[arg] for arg in value.args if arg.axes & (ELEMENT | QUAD))
            names = [name if name == lead else f"tl.broadcast_to({name}, {lead}.shape)" for name in names]
        if not shape and value.type == BOOL and value.args[0].type in FLOATS:
            # The interpreter gives a comparison of scalars their dtype, and broadcasts it as that.
            template = f"({template}).to(tl.int8) != 0"
        return self._do(template.format(*names, type=TYPES[value.type]))

    _cast = _bitcast = arithmetic

    def _scalar(self, value: Node) -> str:
        return self._do(f"tl.load(row + {frame.FIRST_SCALAR + value.attr}).to(tl.float64, bitcast=True)")

    def _field(self, value: Node) -> str:
        return self._do(f"tl.load(record + {frame.FIELDS[value.attr]})")

    def _members(self, value: Node) -> str:
        return self._do(f"tl.load(frame + {frame.HEADER['members']})")

    def _reduced(self, value: Node) -> str:
        return self._do(f"tl.load(reduced + segment * slots + {value.attr})")

    def _total(self, value: Node) -> str:
        return self._do(f"tl.load(reduced + segments * slots + {value.attr})")

    def _peek(self, value: Node) -> str:
        address, offset = (self.names[arg] for arg in value.args)
        return self._do(f"tl.load({address}.to(tl.int64).to(tl.pointer_type(tl.{TYPES[value.type]})) + {offset})")

    def _single(self, value: Node) -> str:
        return self._do(f"tl.load({self._pointer(value.attr.position, value.type)})")

    def _read(self, value: Node) -> str:
        operand = self.emit(value.args[0] + value.attr.position) if value.args else value.attr.position
        mask = f", mask={self.mask}, other=0" if self.mask else ""
        addresses = self._codes(value.attr) if value.attr.block else self._addresses(operand, value.type)
        return self._do(f"tl.load({addresses}{mask})")

    def _index(self, value: Node) -> str:
        return self._do(f"(origin + {self.position}).to(tl.{TYPES[value.type]}) + {self.lanes}")

    def _quad(self, value: Node) -> str:
        return self._do(f"((origin + {self.position}) >> 2).to(tl.int32) + tl.arange(0, {self.width // 4})")

    def _weave(self, value: Node) -> str:
        a, b, c, d = (self.names[arg] for arg in value.args)
        return self._do(f"tl.interleave(tl.interleave({a}, {c}), tl.interleave({b}, {d}))")

    def _fold(self, value: Node) -> str:
        term = value.args[0]
        self.hoist([term], 0)
        zero = const(-0.0, value.type)
        total = self._do(self._wide(zero) if value.axes & ELEMENT else self.emit(zero))
        member, count = self._do("tl.full((), 0, tl.int64)"), self._members(value)
        with self._block(f"while {member} < {count}:"):
            self.at_member(member)
            self._say(f"{total} += {self.emit(term)}")
            self._say(f"{member} += 1")
        return total

    def _ranked(self, value: Node) -> str:
        term, (count, low, high) = value.args[0], value.attr
        self.hoist([term], ELEMENT)
        ranks = self._do(f"tl.arange(0, {1 << (count - 1).bit_length()})[None, :]")
        flat = self.lanes, self.mask
        with self.scope():
            self.names = {known: name for known, name in self.names.items() if not known.axes & ELEMENT}
            self.at_member(self._do(f"tl.minimum({ranks}, {count - 1}).to(tl.int64)"))
            self.lanes, self.mask = (self._do(f"{name}[:, None]") for name in flat)
            padded = f"tl.where({ranks} < {count}, {self.emit(term)}, {self.emit(const(math.inf, term.type))})"
        self.lanes, self.mask = flat
        values = self._do(padded)
        if high - low == count:
            return self._do(f"tl.sum(tl.where({ranks} < {count}, {values}.to(tl.float64), 0.0), axis=1)")
        return self._middle_sum(values, term.type, low, high)

    def _middle_sum(self, values: str, type: str, low: int, high: int) -> str:
        """Finds each row's values of rank `low` and `high - 1` a bit at a time, and sums from one to the other.

        That is linear in the members. For 100, Triton's sort took 80 us a tile and a network a minute to compile.
        """
        unsigned = f"tl.uint{BITS[type]}"
        top = self._do(f"tl.full((), 1, {unsigned}) << {BITS[type] - 1}")
        ones = self._do(f"{top} | ({top} - 1)")
        bits = self._do(f"{values}.to({unsigned}, bitcast=True)")
        keys = self._do(f"tl.where({bits} >= {top}, {bits} ^ {ones}, {bits} | {top})")

        def counted(condition: str) -> str:
            return f"tl.sum(({condition}).to(tl.int32), axis=1)"

        def value_of(key: str) -> str:
            restored = f"tl.where({key} >= {top}, {key} ^ {top}, {key} ^ {ones})"
            return self._do(f"{restored}.to(tl.{TYPES[type]}, bitcast=True).to(tl.float64)")

        first, last = (self._do(f"tl.zeros(({self.width},), {unsigned})") for _ in range(2))
        bit = self._do(top)
        with self._block(f"while {bit} != 0:"):
            for found, rank in ((first, low), (last, high - 1)):
                below = counted(f"{keys} < ({found} | {bit})[:, None]")
                self._say(f"{found} = tl.where({below} <= {rank}, {found} | {bit}, {found})")
            self._say(f"{bit} = {bit} >> 1")
        above, below = self._do(f"{keys} > {first}[:, None]"), self._do(f"{keys} < {last}[:, None]")
        between = f"tl.sum(tl.where({above} & {below}, {value_of(keys)}, 0.0), axis=1)"
        lowest, highest = value_of(first), value_of(last)
        ends = f"{lowest} * ({counted(f'{above} == 0')} - {low}) + {highest} * ({high} - {counted(below)})"
        return self._do(f"tl.where({first} == {last}, {lowest} * {high - low}, {between} + {ends})")


class CombineSource(_Source):
    """Merges the partial results of a pass in a fixed order: one program per segment, and a last one for totals.

    The first word after the tasks is the number of segments, followed by each segment's first task.
    """

    def render(self, totals: int) -> str:
        self._say("program = tl.program_id(0).to(tl.int64)")
        self._say(f"lanes = tl.arange(0, {_COMBINED_AT_ONCE})")
        reductions = list(enumerate(self.work.reductions))
        with self._block("if program < tl.load(tasks + 4 * task_count):"):
            self._say("task = tl.load(tasks + 4 * task_count + 1 + program)")
            self._find_segment()
            with self._block("if tl.load(row) == identity:"):
                self._say("end = task + tl.load(tasks + 4 * task + 2)")
                for index, reduction in reductions:
                    whole = self._gather(index, reduction.kind, "task", "end")
                    self._say(f"tl.store(reduced + segment * slots + {reduction.slot}, {whole})")
                    if reduction.slot >= totals:
                        self._say(f"tl.store(reduced + segments * slots + {reduction.slot}, {whole})")
        summed = [(index, reduction.slot) for index, reduction in reductions if reduction.slot < totals]
        if summed:
            with self._block("else:"):
                for index, slot in summed:
                    whole = self._gather(index, "sum", "program * 0", "task_count")
                    address = self._do(f"reduced + segments * slots + {slot}")
                    self._say(f"tl.atomic_add({address}, {whole})")
        return self._text("combine")

    def _gather(self, index: int, kind: str, first: str, end: str) -> str:
        identity = self.emit(const(IDENTITY[kind], F64))
        merged, position = self._do(f"tl.broadcast_to({identity}, ({_COMBINED_AT_ONCE},))"), self._do(first)
        with self._block(f"while {position} < {end}:"):
            inside = self._do(f"{position} + lanes < {end}")
            loaded = f"tl.load(partials + {index} * task_count + {position} + lanes, mask={inside})"
            self._say(f"{merged} = {merge(kind, merged, self._do(f'tl.where({inside}, {loaded}, {identity})'))}")
            self._say(f"{position} += {_COMBINED_AT_ONCE}")
        return self._do(collapse(kind, merged))
