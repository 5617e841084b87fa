"""Writes a function in LLVM's text form: instructions, vectors, branches and counted loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .. import frame
from ..emitter import Emitter
from ..ir import F16, F32, F64, I32, I64, Node
from ..ops import ELEMENT, QUAD
from ..schedule import Pass

_TYPES = {F16: "half", F32: "float", F64: "double"}

Typed = tuple[str, str]  # an LLVM type and a value's name


def llvm_type(type: str, width: int) -> str:
    scalar = _TYPES.get(type, type)
    return f"<{width} x {scalar}>" if width else scalar


def overload(type: str, width: int) -> str:
    return f"v{width}{type}" if width else type


def lane_numbers(indices: range | list[int], type: str = I32) -> str:
    return f"<{len(indices)} x {type}> <{', '.join(f'{type} {index}' for index in indices)}>"


class Builder(Emitter):
    def __init__(self, work: Pass, width: int) -> None:
        super().__init__(work)
        self.width = width  # of a vector of elements
        self.declarations: dict[str, None] = {}
        self.allocations: list[str] = []
        self.block = ""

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
        return self._do(f"getelementptr {llvm_type(type, 0)}, ptr {pointer}, i64 {offset}")

    def _load(self, pointer: str, type: str, offset: int | str) -> str:
        return self._do(f"load {llvm_type(type, 0)}, ptr {self._offset(pointer, type, offset)}")

    def _pointer(self, operand: int | str) -> str:
        return self._load(self._offset("%record", I64, frame.FIRST_POINTER), "ptr", operand)

    def _splat(self, name: str, type: str, width: int) -> str:
        vector = llvm_type(type, width)
        first = self._do(f"insertelement {vector} poison, {llvm_type(type, 0)} {name}, i32 0")
        return self._do(f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer")

    def _width(self, value: Node) -> int:
        return self.width if value.axes & ELEMENT else self.width // 4 if value.axes & QUAD else 0

    def _wide(self, value: Node, width: int) -> str:
        name = self.emit(value)
        return self._splat(name, value.type, width) if width and not self._width(value) else name

    def _arguments(self, value: Node) -> list[Typed]:
        width = self._width(value)
        return [(llvm_type(arg.type, width), self._wide(arg, width)) for arg in value.args]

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
