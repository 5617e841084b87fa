"""The intermediate representation: an acyclic graph of typed values, and the Program that stores them."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..recent import cached_property
from .ops import OPS

BOOL, I8, I16, I32, I64 = "i1", "i8", "i16", "i32", "i64"
F16, F32, F64 = "f16", "f32", "f64"
OTHER = "other"  # complex, float8 and the like: copied by the eager engine, never computed on
BITS = {BOOL: 1, I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, F32: 32, F64: 64}
FLOATS = (F16, F32, F64)

# dtype: (its bits in memory, the type that it is computed in)
STORAGE = {
    torch.float64: (F64, F64),
    torch.float32: (F32, F32),
    torch.bfloat16: (I16, F32),
    torch.float16: (I16, F32),
    torch.int64: (I64, I64),
    torch.int32: (I32, I64),
    torch.int16: (I16, I64),
    torch.int8: (I8, I64),
    torch.uint8: (I8, I64),
    torch.bool: (I8, BOOL),
}
DTYPES = {
    BOOL: torch.bool,
    I8: torch.int8,
    I16: torch.int16,
    I32: torch.int32,
    I64: torch.int64,
    F16: torch.float16,
    F32: torch.float32,
    F64: torch.float64,
}
NARROW = (torch.bfloat16, torch.float16)


class Node:
    """One value. Equal nodes are the same object, so common subexpressions need no pass."""

    __slots__ = ("__weakref__", "args", "attr", "axes", "op", "type")
    op: str
    type: str
    args: tuple[Node, ...]
    attr: Any
    axes: int

    def to(self, type: str) -> Node:
        """The nearest value of another type. Integers are signed, and floats truncate toward zero."""
        if type == self.type:
            return self
        if type == BOOL:
            return self.ne(0)
        if self.op == "const" and type in FLOATS:
            return const(self.attr, type)
        return node("cast", type, self)

    def bits(self, type: str) -> Node:
        return node("bitcast", type, self)

    def like(self, other: Node | float) -> Node:
        return other if isinstance(other, Node) else const(other, self.type)

    def apply(self, op: str, *others: Node | float) -> Node:
        return node(op, self.type, self, *map(self.like, others))

    def __add__(self, other: Node | float) -> Node:
        return self.apply("add", other)

    def __sub__(self, other: Node | float) -> Node:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Node:
        return self.like(other) - self

    def __mul__(self, other: Node | float) -> Node:
        return self.apply("mul", other)

    def __truediv__(self, other: Node | float) -> Node:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Node:
        return self.like(other) / self

    def __neg__(self) -> Node:
        return self * -1

    def __abs__(self) -> Node:
        return self.apply("abs")

    def __and__(self, other: Node | int) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Node | int) -> Node:
        return self.apply("or", other)

    def __xor__(self, other: Node | int) -> Node:
        return self.apply("xor", other)

    def __invert__(self) -> Node:
        return self ^ -1

    def __lshift__(self, count: int) -> Node:
        return self.apply("shl", count)

    def __rshift__(self, count: int) -> Node:
        """A logical shift."""
        return self.apply("shr", count)

    def __lt__(self, other: Node | float) -> Node:
        return node("lt", BOOL, self, self.like(other))

    def __le__(self, other: Node | float) -> Node:
        return node("le", BOOL, self, self.like(other))

    def __gt__(self, other: Node | float) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Node | float) -> Node:
        return self.like(other) <= self

    def eq(self, other: Node | float) -> Node:
        return node("eq", BOOL, self, self.like(other))

    def ne(self, other: Node | float) -> Node:
        return node("ne", BOOL, self, self.like(other))

    def isnan(self) -> Node:
        return self.ne(self)


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def node(op: str, type: str, *args: Node, attr: Hashable = None) -> Node:
    # repr tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, type, args, repr(attr) if op == "const" else attr)
    made = _interned.get(key)
    if made is None:
        made = Node()
        made.op, made.type, made.args, made.attr = op, type, args, attr
        made.axes = OPS[op].adds
        for arg in args:
            made.axes |= arg.axes & ~OPS[op].drops
        _interned[key] = made
    return made


def const(value: float, type: str) -> Node:
    if type in FLOATS:
        return node("const", type, attr=float(value) if type == F64 else ctypes.c_float(value).value)
    half = 1 << BITS[type] - 1
    return node("const", type, attr=int(value) & 1 if type == BOOL else (int(value) + half) % (2 * half) - half)


def where(condition: Node, a: Node | float, b: Node | float) -> Node:
    typed = a if isinstance(a, Node) else b
    assert isinstance(typed, Node)
    return node("where", typed.type, condition, typed.like(a), typed.like(b))


def field(name: str) -> Node:
    """A word of the segment's record in the frame."""
    return node("field", I64, attr=name)


class Port(NamedTuple):
    """An operand as a program sees it. A `single` one has one value per segment."""

    position: int
    dtype: torch.dtype
    single: bool = False
    own: bool = False  # whether it has axes, and not the parameter's
    lacking: bool = False  # whether this parameter has no such tensor
    block: int = 0  # if it holds its floats in 8 bits, the elements in a block. Those are in row-major order.
    crossed: bool = False  # whether other operands lie in another order than its blocks, which takes a script


def read(port: Port, member: Node | None = None) -> Node:
    """The bits of an operand; `member` counts on from it, into a stack of operands."""
    raw = STORAGE.get(port.dtype, (OTHER, OTHER))[0]
    return node("single" if port.single else "read", raw, *([member] if member else []), attr=port)


def decode(raw: Node, dtype: torch.dtype) -> Node:
    return node("decode", STORAGE.get(dtype, (OTHER, OTHER))[1], raw, attr=dtype)


def encode(value: Node, dtype: torch.dtype) -> Node:
    """Rounds to nearest. A value that was never computed on keeps its bits."""
    if value.op == "decode" and value.attr == dtype:
        return value.args[0]
    raw, computed = STORAGE.get(dtype, (OTHER, OTHER))
    return node("encode", raw, value if OTHER in (computed, value.type) else value.to(computed), attr=dtype)


class Store(NamedTuple):
    port: Port
    raw: Node


@dataclass(frozen=True)
class Program:
    """What one branch of a rule does to one segment. Every read sees memory as it was before the call."""

    stores: tuple[Store, ...] = ()
    results: tuple[Node, ...] = ()  # returned values that do not vary by element, in float64
    totals: tuple[Node, ...] = ()  # each `total` that this segment adds to
    counts: tuple[int, ...] = ()  # of each operand's elements, if its values have several shapes and so need a script

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(value.op for value in walk(self.roots))

    @property
    def roots(self) -> list[Node]:
        return [store.raw for store in self.stores] + [*self.results, *self.totals]


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes under `roots`, each after its arguments, not looking below those where `stop` holds."""
    order: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        current, expanded = pending.pop()
        if current in order:
            continue
        if expanded or not current.args or stop(current):
            order[current] = None
        else:
            pending.append((current, True))
            pending.extend((arg, False) for arg in reversed(current.args))
    return list(order)


def rebuilt(old: Node, args: Iterable[Node]) -> Node:
    return node(old.op, old.type, *args, attr=old.attr) if old.args else old


def substitute(roots: Iterable[Node], replacements: dict[Node, Node]) -> list[Node]:
    roots = list(roots)
    new = dict(replacements)
    for old in walk(roots, replacements.__contains__):
        if old not in new:
            new[old] = rebuilt(old, (new[arg] for arg in old.args))
    return [new[root] for root in roots]
