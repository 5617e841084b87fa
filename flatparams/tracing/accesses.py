"""What a rule reads and writes: whether its operands may be one Vector, and whether it loses an update."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels import ir
from . import bytecode
from .errors import FALLBACK, RuleError, Unfusable, is_ours, is_users, rule_error
from .values import Memory, Value


class Called(NamedTuple):
    """A function that has run."""

    function: Any
    finals: Mapping[str, Any]  # its variables when it returned
    last_line: int
    operands: Mapping[str, Value]
    kept: Sequence[Value]  # those that it is expected to update, such as an optimizer's state

    def error(self, line: int | None, problem: str, remedy: str) -> RuleError:
        """By default at the line that it returned from."""
        file = self.function.__code__.co_filename
        return rule_error(self.function, file, line or self.last_line, problem, remedy, mistake=True)


class Accesses:
    def __init__(self, operands: Sequence[Value | None]) -> None:
        self.operands = operands
        self.initial = [None if operand is None else operand.node for operand in operands]
        self.writes = 0
        self._positions = {each.memory: position for position, each in enumerate(operands) if each is not None}
        self.written: set[int] = set()
        self._read_after_write = False
        self._narrowed: list[tuple[Memory, ir.Node]] = []

    def is_operand(self, value: Value) -> bool:
        """Whether it is an operand or a view of one."""
        return value.memory in self._positions

    def is_argument(self, value: Value) -> bool:
        return any(value is operand for operand in self.operands)

    def read(self, value: Value) -> None:
        if value.memory.doubtful:
            raise _view_or_copy()
        if self.written and value.memory in self._positions:
            self._read_after_write |= self._positions[value.memory] not in self.written

    def write(self, value: Value) -> None:
        self.writes += 1
        for twin in value.memory.twins:
            if twin in self._positions:
                raise _view_or_copy()
            twin.doubtful = True
        if value.memory in self._positions:
            self.written.add(self._positions[value.memory])

    def narrowed(self, source: Value, copy: Value) -> None:
        """Notes `p.bfloat16()` of a widened p. It is a copy here, and p itself to someone who thinks of torch's."""
        if source.memory in self._positions:
            self._narrowed.append((copy.memory, copy.node))

    def rebind(self, value: Value) -> None:
        """Notes an assignment to `value.data`."""
        self.written.update(position for position, operand in enumerate(self.operands) if operand is value)

    @property
    def may_alias(self) -> bool:
        """Whether the program is right even if an operand that it reads is the one that it writes."""
        return len(self.written) <= 1 and not self._read_after_write

    def _changed(self, value: Value) -> bool:
        return not any(value is each and value.node is old for each, old in zip(self.operands, self.initial))

    def check_returned(self, called: Called, returned: Any) -> None:
        """An optimizer drops what its rule returns, so that must not be the new weights."""
        for item in returned if isinstance(returned, (tuple, list)) else [returned]:
            if called.kept and isinstance(item, Value) and item.elementwise and not self._changed(called.kept[0]):
                remedy = "Write in place, as in p -= lr * g."
                raise called.error(None, "returns a tensor, which an optimizer does not use", remedy)

    def check_rebound(self, called: Called, program: ir.Program, branched: bool) -> None:
        """Refuses `p = p - lr * g`, but not `g = g + decay * p`, whose result goes on to be used."""
        used = set(ir.walk(program.roots))
        for memory, first in self._narrowed:
            if memory.node is not first and used.isdisjoint([memory.node, *memory.node.args]):
                problem = "writes to a 16-bit cast of an argument, which is a copy, and drops it"
                raise called.error(None, problem, "Write to the argument itself.")
        for position, (name, operand) in enumerate(called.operands.items()):
            final = called.finals.get(name)
            if not isinstance(final, Value) or final.memory is operand.memory:
                continue
            expected = any(operand is each for each in called.kept)
            # Another branch may use what this one only computes.
            unused = not _is_used(final.memory.node, used) and (position == 0 or not branched)
            if (expected and not self._changed(operand)) or (unused and (expected or not called.kept)):
                line = bytecode.line_of_assignment(called.function.__code__, name)
                problem = f"assigns to {name!r}, which changes a local variable and not the tensor"
                raise called.error(line, problem, f"Write in place: {name} -= ..., or {name}.copy_(...).")


def _is_used(value: ir.Node, used: set[ir.Node]) -> bool:
    """A view or a stage takes the bits of a value that was only read."""
    return value in used or (value.op == "decode" and value.args[0] in used)


def _view_or_copy() -> Unfusable:
    return Unfusable(
        "depends on whether flatten, reshape, contiguous or indexing by a 0-d tensor gave a view or a copy",
        "Call clone() for a copy. To change the tensor, write to it directly, as in x.add_(y.reshape_as(x)) or "
        f"x[i] = x[i] + y. {FALLBACK}",
    )


def refuse_discarded(name: str) -> None:
    """Refuses a statement such as `p.add(g)`, which computes a tensor and drops it."""
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame):
        # A function of torch's that goes on to use the result may well return nothing.
        relays = is_ours(frame) or frame.f_code.co_name in ("handle_torch_function", "__torch_function__")
        if not relays and getattr(bytecode.following(frame), "opname", "") != "RETURN_VALUE":
            return
        frame = frame.f_back
    receiver = bytecode.following(frame)
    if receiver is not None and receiver.opname == "POP_TOP":
        in_place = f", or write in place, as {name}_() does" if hasattr(Tensor, f"{name}_") else ""
        remedy = f"Keep the result{in_place}."
        raise Unfusable(f"drops the result of {name}, which changes nothing", remedy, mistake=True)
