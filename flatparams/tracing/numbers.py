"""Arithmetic on a rule's numbers is recorded as Python source, which runs once per call and feeds the kernel."""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Callable
from typing import Any

from ..kernels.ir import F64, Node, node

ARGUMENTS = "given, step, absent, site, context"


class Recorder:
    """Builds a function of `ARGUMENTS` that gives a kernel's scalars, or None if the numbers take another branch."""

    def __init__(self, *arguments: Any) -> None:
        self.scope: dict[str, Any] = {}
        self.locals = dict(zip(ARGUMENTS.split(", "), arguments))
        self.lines: list[str] = []
        self.scalars: dict[str, Node] = {}
        self.branched = False
        self._known: dict[str, Number] = {}

    def source(self, value: Any) -> str:
        if isinstance(value, Number):
            return value.name
        if type(value) in (int, bool, str, type(None)) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        name = f"constant{len(self.scope)}"
        self.scope[name] = value
        return name

    def let(self, template: str, *values: Any) -> Number:
        expression = template.format(*map(self.source, values))
        if expression not in self._known:
            name = f"n{len(self._known)}"
            self.locals[name] = eval(expression, self.scope, self.locals)
            self._known[expression] = Number(self, name, self.locals[name])
            self.lines.append(f"{name} = {expression}")
        return self._known[expression]

    def guard(self, template: str, *values: Any) -> None:
        line = f"if not ({template.format(*map(self.source, values))}): return None"
        if line not in self.lines:
            self.lines.append(line)

    def scalar(self, value: Any) -> Node:
        name = self.source(value)
        return self.scalars.setdefault(name, node("scalar", F64, attr=len(self.scalars)))

    def function(self, variant: int) -> Callable[..., tuple[Any, ...] | None]:
        body = "\n    ".join([*self.lines, f"return {variant}, {', '.join(self.scalars)}"])
        scope = dict(self.scope)
        exec(compile(f"def numbers({ARGUMENTS}):\n    {body}", "<numbers of a rule>", "exec"), scope)
        return scope.pop("numbers")


def is_number(value: object) -> bool:
    return isinstance(value, (Number, int, float))


class Number:
    """Stands for a number that may differ at the next call. Not a float subclass, which C code would read unnoticed."""

    __array_ufunc__ = None

    def __init__(self, recorder: Recorder, name: str, value: Any) -> None:
        self.recorder, self.name, self.value = recorder, name, value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Lets torch's argument parser accept it. The trace's mode handles the call.
        return NotImplemented

    def __bool__(self) -> bool:
        self.recorder.branched = True
        self.recorder.guard("{}" if self.value else "not {}", self)
        return bool(self.value)

    def concrete(self) -> Any:
        """The value itself. The rule is then traced again whenever it changes."""
        self.recorder.branched = True
        self.recorder.guard("{} == {}", self, self.value)
        return self.value

    def __float__(self) -> float:
        return float(self.concrete())

    def __int__(self) -> int:
        return int(self.concrete())

    def __index__(self) -> int:
        return operator.index(self.concrete())

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __repr__(self) -> str:
        return repr(self.concrete())

    def item(self) -> Number:
        return self

    def __getattr__(self, name: str) -> Any:
        """A 0-d tensor among the keywords arrives as a Number, and still has a tensor's methods."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.recorder.locals["as_value"](self), name)


def _operator(template: str) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        return self.recorder.let(template, self, *others) if all(map(is_number, others)) else NotImplemented

    return method


for _name, _symbol in {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "and": "&",
    "or": "|",
    "xor": "^",
}.items():
    setattr(Number, f"__{_name}__", _operator(f"{{0}} {_symbol} {{1}}"))
    setattr(Number, f"__r{_name}__", _operator(f"{{1}} {_symbol} {{0}}"))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    setattr(Number, f"__{_name}__", _operator(f"{{0}} {_symbol} {{1}}"))
for _name, _template in {"neg": "-{}", "pos": "+{}", "abs": "abs({})"}.items():
    setattr(Number, f"__{_name}__", _operator(_template))


def recorded(function: Callable[..., Any], on_tensors: str | None = None) -> Callable[..., Any]:
    """`function`, taking Numbers without fixing their values. On a per-parameter tensor it calls that method."""

    def shim(*args: Any, **kwargs: Any) -> Any:
        number = next((arg for arg in args if isinstance(arg, Number)), None)
        tensor = next((arg for arg in args if getattr(type(arg), "is_proxy_tensor", False)), None)
        if tensor is not None and on_tensors and not tensor.elementwise:
            return tensor.apply_math(on_tensors, args)
        if number is None or kwargs or not all(map(is_number, args)):
            return function(*args, **kwargs)
        return number.recorder.let("{}(" + "{}, " * len(args) + ")", function, *args)

    return shim


MATH = types.SimpleNamespace(
    **{
        name: recorded(value, name) if callable(value) else value
        for name, value in vars(math).items()
        if name[0] != "_"
    }
)
BUILTINS = {"min": recorded(min, "minimum"), "max": recorded(max, "maximum"), "round": recorded(round, "round")}
