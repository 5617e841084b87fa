"""The operands of what no proxy is told about, such as `a is b`, read from a function's instructions."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from . import bytecode
from .errors import is_ours, is_users

UNKNOWN: Any = type("Unknown", (), {})()
_CALLS = ("CALL", "CALL_FUNCTION", "CALL_METHOD", "CALL_KW", "CALL_FUNCTION_KW")
_LEAVING = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_PUSH_NOTHING = ("STORE_", "DELETE_", "POP_", "JUMP", "NOP", "NOT_TAKEN", "KW_NAMES", "RESUME", "LIST_", "DICT_")


class Path(NamedTuple):
    """A "constant", "local", "global" or "tuple", or an "attribute", "item" or "call" of `base`."""

    kind: str
    key: Any = None
    base: Path | None = None

    def attributes(self) -> set[str]:
        return (self.base.attributes() if self.base else set()) | ({self.key} if self.kind == "attribute" else set())


_OPAQUE = Path("opaque")


class Event(NamedTuple):
    """An "is" or a "compare" of two operands, a "call" of the first with the others, a "store" into one, a "bind"."""

    kind: str
    operands: tuple[Path, ...]
    offset: int
    line: int


def _loaded(instruction: dis.Instruction) -> list[Path]:
    operation, name = instruction.opname, instruction.argval
    if operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return [Path("constant", name)]
    if operation == "STORE_FAST_LOAD_FAST":
        return [Path("local", name[1])]
    if operation.startswith("LOAD_FAST") or operation == "LOAD_DEREF":
        return [Path("local", each) for each in (name if type(name) is tuple else [name])]
    return [Path("global", name)] if operation == "LOAD_GLOBAL" else []


def _event(instruction: dis.Instruction, stack: list[Path]) -> tuple[str, list[Path]] | None:
    operation = instruction.opname
    if operation in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
        return "is" if operation == "IS_OP" else "compare", stack[-2:]
    if operation in _CALLS:
        end = len(stack) - operation.endswith("_KW")
        return "call", stack[end - instruction.argval - 1 : end]
    if operation == "MATCH_CLASS":
        return "call", [Path("constant", isinstance), *stack[-3:-1]]
    if operation in ("STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR"):
        return "store", [stack[-1 if operation.endswith("ATTR") else -2]]
    if operation in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"):
        return "bind", [Path("global" if operation == "STORE_GLOBAL" else "local", instruction.argval), stack[-1]]
    return None


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
    # Python 3.11 counts the arguments against PRECALL.
    return effect - instruction.argval if instruction.opname == "CALL" and "PRECALL" in dis.opmap else effect


def _resized(stack: list[Path], effect: int, filler: Path = _OPAQUE) -> list[Path]:
    return stack + [filler] * effect if effect >= 0 else [_OPAQUE] * -effect + stack[:effect]


def _after(instruction: dis.Instruction, stack: list[Path], callee: Path | None) -> list[Path]:
    """A callable takes two slots, in an order that varies with the version, so both get its path."""
    operation, count, effect = instruction.opname, instruction.argval, _effect(instruction, False)
    top: list[Path] = [_OPAQUE]
    if loaded := _loaded(instruction):
        top = loaded * 2 if effect > len(loaded) else loaded
    elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
        top = [Path("attribute", count, stack[-1])] * (effect + 1)
    elif operation == "BINARY_SUBSCR" or instruction.argrepr == "[]":
        top = [Path("item", stack[-1], stack[-2])]
    elif operation == "BUILD_TUPLE":
        top = [Path("tuple", tuple(stack[len(stack) - count :]))]
    elif operation == "BINARY_OR" or (operation == "BINARY_OP" and instruction.argrepr == "|"):
        top = [Path("tuple", tuple(stack[-2:]))]  # as in a union of classes
    elif operation in ("PUSH_NULL", "DUP_TOP", "COPY", "DUP_TOP_TWO"):
        top = stack[-2:] if operation == "DUP_TOP_TWO" else [stack[-(count or 1)]]
    elif operation == "SWAP":
        top = [stack[-1], *stack[1 - count : -1], stack[-count]]
    elif operation.startswith("ROT_"):
        count = count or {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}[operation]
        top = [stack[-1], *stack[-count:-1]]
    elif callee:
        top = [Path("call", base=callee)]
    elif operation.startswith(_PUSH_NOTHING):
        top = []
    elif operation.startswith("UNPACK_"):
        top *= effect + 1
    stack = _resized(stack, effect)
    return stack[: len(stack) - len(top)] + top


@functools.lru_cache(maxsize=1024)
def events(code: CodeType) -> list[Event]:
    """Follows the stack through the instructions, in order. Where branches that disagree meet, a slot is opaque."""
    found, empty = [], [_OPAQUE] * (code.co_stacksize + 2)
    arriving: dict[int, list[Path]] = {}
    stack: list[Path] | None = empty

    def met(offset: int, paths: list[Path]) -> list[Path]:
        paths = paths[-len(empty) :]
        return [a if a is b else _OPAQUE for a, b in zip(paths, arriving.get(offset, paths))]

    for instruction, line in bytecode.instructions(code):
        stack = met(instruction.offset, stack or arriving.get(instruction.offset, empty))
        event = _event(instruction, stack)
        if event:
            found.append(Event(event[0], tuple(event[1]), instruction.offset, line))
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            arriving[instruction.argval] = met(instruction.argval, _resized(stack, _effect(instruction, True)))
        leaves = instruction.opname.startswith(_LEAVING)
        stack = None if leaves else _after(instruction, stack, event[1][0] if event and event[0] == "call" else None)
    return found


def current_call(frame: FrameType) -> tuple[Path, ...]:
    """The callable and the arguments of the call that `frame` is making, if it is making one."""
    offset = bytecode.current(frame).offset
    return next((each.operands for each in events(frame.f_code) if each.offset == offset and each.kind == "call"), ())


def value_of(path: Path, frame: FrameType) -> Any:
    """Its value now, or UNKNOWN. It calls nothing but properties, and looks into no proxy."""
    base: Any = value_of(path.base, frame) if path.base else None
    if base is UNKNOWN or (hasattr(type(base), "__torch_function__") and not hasattr(type(base), "data_ptr")):
        return UNKNOWN
    try:
        if path.kind == "constant":
            return path.key
        if path.kind == "tuple":
            return tuple(value_of(each, frame) for each in path.key)
        if path.kind == "local":
            return frame.f_locals[path.key]
        if path.kind == "global":
            return (frame.f_globals if path.key in frame.f_globals else frame.f_builtins)[path.key]
        if path.kind == "attribute":
            return getattr(base, path.key)
        if path.kind == "item" and type(key := value_of(path.key, frame)) in (int, str):
            return base[key] if type(base) in (list, tuple) or (isinstance(base, dict) and key in base) else UNKNOWN
    except Exception:
        pass
    return UNKNOWN


def dtype_owners() -> list[Any]:
    """Each x of an `x.dtype` among the arguments of the call that the user's code is making."""
    frame = sys._getframe(1)
    while frame.f_back and (is_ours(frame) or not is_users(frame)):
        frame = frame.f_back
    return [value_of(path.base, frame) for path in current_call(frame) if path.base and path.key == "dtype"]
