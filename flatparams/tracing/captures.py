"""What a rule reads from outside itself. Each such value is guarded, or else the rule is traced at every call."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import math
import types
from typing import Any

import numpy as np
import torch

from .errors import FALLBACK, rule_error
from .numbers import BUILTINS, MATH, Recorder

_PURE_PACKAGES = ("torch", "math", "operator", "_operator", "functools", "_functools", "builtins", "flatparams")
_CONSTANTS = (int, float, str, bytes, type(None), enum.Enum, np.generic, torch.dtype, torch.device, torch.finfo)


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType, free: frozenset[str]) -> list[tuple[str, str, tuple[str, ...], int]]:
    """(kind, name, attributes, line) of each use of a global, of a variable in `free`, or of an import."""
    found: list[tuple[str, str, tuple[str, ...], int]] = []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    lines = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for index, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        line = lines.get(instruction.offset) or line
        if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in free):
            found.append(("store", name, (), line))
        elif operation == "IMPORT_NAME":
            found.append(("import", name, (), line))
        elif operation == "LOAD_GLOBAL" or (operation == "LOAD_DEREF" and name in free):
            attributes = []
            for following in instructions[index + 1 :]:
                if following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    break
                attributes.append(following.argval)
            found.append(("global" if operation == "LOAD_GLOBAL" else "cell", name, tuple(attributes), line))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found += _reads(inner, free.intersection(inner.co_freevars))
    return found


def _constant(value: object) -> bool:
    return all(map(_constant, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, _CONSTANTS)


def _library(value: object) -> bool:
    """Whether it is a module, function or class whose results depend on its arguments alone."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _PURE_PACKAGES
    if isinstance(value, types.BuiltinFunctionType) and not isinstance(value.__self__, (types.ModuleType, type(None))):
        return False
    plain = isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type))
    return plain and (value.__module__ or "").partition(".")[0] in _PURE_PACKAGES


class Captures:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.volatile = False
        self._copies: dict[types.FunctionType, types.FunctionType] = {}

    def shimmed(self, function: types.FunctionType) -> types.FunctionType:
        """A copy of `function`, and of the helpers that it calls, in which `math`, `min` and `max` take Numbers."""
        if function in self._copies:
            return self._copies[function]
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        closure = {name: types.CellType() for name in cells}
        scope = BUILTINS | function.__globals__
        copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, tuple(closure.values()))
        copy.__kwdefaults__ = function.__kwdefaults__
        self._copies[function] = copy
        self.volatile |= not _constant((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        for kind, name, attributes, line in _reads(code, frozenset(cells)):
            if kind == "store":
                problem = (
                    f"assigns to {name!r}, which lives outside it, but a fused rule runs once, not once per parameter"
                )
                raise rule_error(function, code.co_filename, line, problem, f"Return the value instead. {FALLBACK}")
            if kind == "import":
                self.volatile |= name.partition(".")[0] not in _PURE_PACKAGES
            elif kind == "cell":
                closure[name].cell_contents = self._watch("{}.cell_contents", (cells[name],), attributes)
            elif name in function.__globals__:
                scope[name] = self._watch("{}.get({})", (function.__globals__, name), attributes)
            elif not hasattr(builtins, name) or name in ("globals", "eval", "open", "input", "__import__"):
                self.volatile = True
        return copy

    def _watch(self, template: str, holders: tuple[Any, ...], attributes: tuple[str, ...]) -> Any:
        recorder = self.recorder
        root = eval(template.format(*(f"holders[{index}]" for index in range(len(holders)))), {"holders": holders})
        if root is math:
            return MATH
        if isinstance(root, types.ModuleType) and _library(root):
            return root
        found = recorder.let(template, *holders)
        for attribute in attributes:
            if _constant(found.value) or isinstance(found.value, torch.Tensor) or not hasattr(found.value, attribute):
                break
            found = recorder.let("getattr({}, {}, None)", found, attribute)
        value = found.value
        if _constant(value):
            # In a tuple, NaN equals itself.
            recorder.guard("type({0}) is {2} and ({0},) == ({1},)", found, value, type(value))
            return root
        recorder.guard("{} is {}", found, value)
        helper = getattr(value, "__wrapped__", None) if getattr(type(value), "is_rule", False) else value
        if isinstance(helper, types.FunctionType) and not helper.__module__.startswith(
            ("torch.", "flatparams.tracing")
        ):
            copy = self.shimmed(helper)
            return copy if value is root else root
        self.volatile |= not _library(value)
        return getattr(MATH, root.__name__) if value is root and getattr(root, "__self__", None) is math else root
