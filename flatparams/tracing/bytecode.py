"""What the tracer learns from a rule's instructions, since proxies see neither names nor statements."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import NamedTuple

# The second and third of each are a class body's.
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


class Use(NamedTuple):
    """One use of something from outside a function."""

    kind: str  # "global", "cell", "import" or "store"
    name: str
    attributes: tuple[str, ...]
    line: int


@functools.lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[tuple[dis.Instruction, int]]:
    """Each with its line. Python 3.11 makes a call from PRECALL or from CALL, depending on how often it has run."""
    starts, line, found = dict(dis.findlinestarts(code)), code.co_firstlineno, []
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname not in ("EXTENDED_ARG", "PRECALL"):
            found.append((instruction, line))
    return found


@functools.lru_cache(maxsize=1024)
def uses(code: CodeType, free: frozenset[str]) -> list[Use]:
    """The uses of globals, of the variables in `free`, and of imports, also in nested functions."""
    found, listed = [], instructions(code)
    for index, (instruction, line) in enumerate(listed):
        operation, name = instruction.opname, instruction.argval
        if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in free):
            found.append(Use("store", name, (), line))
        elif operation == "IMPORT_NAME":
            found.append(Use("import", name, (), line))
        elif operation in _GLOBAL_LOADS or (operation in _CELL_LOADS and name in free):
            later = (each for each, _ in listed[index + 1 :])
            loads = itertools.takewhile(lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), later)
            kind = "global" if operation in _GLOBAL_LOADS else "cell"
            found.append(Use(kind, name, tuple(each.argval for each in loads), line))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += uses(inner, free.intersection(inner.co_freevars))
    return found


@functools.lru_cache(maxsize=4096)
def _following(code: CodeType, offset: int) -> dis.Instruction | None:
    return next((each for each, _ in instructions(code) if each.offset > offset), None)


def current(frame: FrameType) -> dis.Instruction:
    return _following(frame.f_code, frame.f_lasti - 2) or instructions(frame.f_code)[-1][0]


def following(frame: FrameType) -> dis.Instruction | None:
    """The instruction that receives the result of the call that `frame` is making."""
    calling = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL"
    return _following(frame.f_code, frame.f_lasti + 4 * calling)


def position(frame: FrameType) -> tuple[int | None, ...]:
    """Where the call that `frame` is making stands in the source. A compiler may have copied it into several branches.

    Python 3.10 knows no columns, so there it is the line and the offset of the call's own copy.
    """
    if sys.version_info >= (3, 11):
        return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return frame.f_lineno, frame.f_lasti


def line_of_assignment(code: CodeType, name: str) -> int:
    """The last line that assigns to a local variable, preferring `=` to an operator such as `-=`."""
    lines = [(False, code.co_firstlineno)]
    for (before, _), (instruction, line) in itertools.pairwise(instructions(code)):
        # From Python 3.13 one instruction may store a variable and load the next.
        stored = instruction.argval[0] if instruction.opname == "STORE_FAST_LOAD_FAST" else instruction.argval
        if instruction.opname.startswith("STORE_") and name in (stored if type(stored) is tuple else [stored]):
            in_place = before.opname.startswith("INPLACE_") or before.argrepr.endswith("=")
            lines.append((not in_place, line))
    return max(lines)[1]


@functools.lru_cache(maxsize=1024)
def names(code: CodeType) -> frozenset[str]:
    """The globals, attributes and strings that it names, also in nested functions."""
    inner = (names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union((each for each in code.co_consts if type(each) is str), *inner)


@functools.lru_cache(maxsize=1024)
def handled(code: CodeType) -> list[range]:
    """The offsets at which an exception may be caught. `finally` and most `with` blocks let it pass."""
    listed = [each for each, _ in instructions(code)]
    suppresses = "suppress" in code.co_names
    if sys.version_info >= (3, 11):
        operations = " ".join(each.opname for each in listed)
        catches = suppresses or "EXC_MATCH" in operations or "PUSH_EXC_INFO POP_TOP" in operations
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        return [range(entry.start, entry.end) for entry in entries] if catches else []
    blocks = ("SETUP_FINALLY", "SETUP_WITH") if suppresses else ("SETUP_FINALLY",)
    return [range(each.offset, each.argval) for each in listed if each.opname in blocks]


def is_handled(frame: FrameType) -> bool:
    return any(frame.f_lasti in offsets for offsets in handled(frame.f_code))
