"""Arithmetic on a rule's numbers is recorded as Python source, which runs once per call and feeds the kernel."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
from torch import Tensor

from ..kernels.ir import F64, Node, node
from . import kinds
from .errors import Unfusable

ARGUMENTS = "given, step, absent, site, context"


class Recorder:
    """Builds a function of `ARGUMENTS` that gives a kernel's scalars, or None if the numbers take another branch."""

    def __init__(self, arguments: tuple[Any, ...], as_tensor: Callable[[Number], Any]) -> None:
        self.as_tensor = as_tensor
        self.scope: dict[str, Any] = {}
        self.locals = dict(zip(ARGUMENTS.split(", "), arguments))
        self.lines: list[str] = []
        self.scalars: dict[str, Node] = {}
        self.origins: dict[Node, Any] = {}  # the Number or literal behind each scalar
        self.branched = False
        self.forked = False  # whether it branched on a number that differs between parameters
        self.volatile = False  # whether something that no guard covers could change what the rule does
        self.decides = False  # whether a comparison is a branch at once, so that `is True` finds a real boolean
        self._known: dict[str, Number] = {}

    def source(self, value: Any) -> str:
        if isinstance(value, Number):
            if value.recorder is not self:
                raise Unfusable("uses a number that an earlier call left behind", "Compute it afresh, with no cache.")
            return value.name
        if type(value) in (int, bool, str, type(None)) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        self.scope[f"constant{id(value)}"] = value
        return f"constant{id(value)}"

    def let(self, template: str, *values: Any) -> Number:
        expression = template.format(*map(self.source, values))
        if expression not in self._known:
            name = f"n{len(self._known)}"
            try:
                self.locals[name] = eval(expression, self.scope, self.locals)
            except Exception:
                self.volatile = True  # the rule may catch it, which is a branch with no guard
                raise
            number = self._known[expression] = Number(self, name, self.locals[name])
            number.varies = any(isinstance(value, Number) and value.varies for value in values)
            number.formula = hash((template, *map(formula_of, values)))
            self.lines.append(f"{name} = {expression}")
        return self._known[expression]

    def computed(self, template: str, *values: Any) -> Any:
        """The result of the rule's own arithmetic."""
        number = self.let(template, *values)
        return bool(number) if self.decides and type(number.value) is bool else number

    def guard(self, template: str, *values: Any) -> None:
        line = f"if not ({template.format(*map(self.source, values))}): return None"
        if line not in self.lines:
            self.lines.append(line)

    def branch(self, template: str, number: Number, *values: Any) -> None:
        """A guard that the rule's own choices depend on."""
        self.branched = True
        self.forked |= number.varies
        self.guard(template, number, *values)

    def fixed(self, function: Callable[..., Any], *args: Any) -> Any:
        """What the function gives now, such as a setting of torch's. The trace holds while it gives the same."""
        found = self.let(call_template(args), function, *args)
        self.guard("{} == {}", found, found.value)
        return found.value

    def scalar(self, value: Any) -> Node:
        scalar = self.scalars.setdefault(self.source(value), node("scalar", F64, attr=len(self.scalars)))
        self.origins[scalar] = value
        return scalar

    def function(self, variant: int) -> Callable[..., tuple[Any, ...] | None]:
        body = "\n    ".join([*self.lines, f"return {variant}, {', '.join(self.scalars)}"])
        scope = dict(self.scope)
        exec(compile(f"def numbers({ARGUMENTS}):\n    {body}", "<numbers of a rule>", "exec"), scope)
        return scope.pop("numbers")


def call_template(args: Sized) -> str:
    """For a function and then its arguments."""
    return "{}(" + "{}, " * len(args) + ")"


def is_number(value: object) -> bool:
    return isinstance(value, (Number, int, float, np.integer, np.floating))


def formula_of(value: Any) -> Any:
    """Equal for numbers that any two traces compute in the same way."""
    if isinstance(value, Number):
        return value.formula
    return repr(value) if isinstance(value, (int, float, str)) else id(value)


class Number:
    """Stands for a number that may differ at the next call. Not a float subclass, which C code would read unnoticed."""

    varies = False  # whether it may differ between the parameters of one call
    whole = False  # whether it is an int at every call
    formula = 0
    __class__ = property(kinds.apparent_class)

    def __init__(self, recorder: Recorder, name: str, value: Any) -> None:
        self.recorder, self.name, self.value = recorder, name, value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Lets torch's argument parser accept it. The trace's mode handles the call.
        return NotImplemented

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        args = tuple(arg.item() if isinstance(arg, np.ndarray) and not arg.ndim else arg for arg in args)
        if method != "__call__" or kwargs or ufunc.nout != 1 or not all(map(is_number, args)):
            return NotImplemented
        return self.recorder.computed(call_template(args) + ".item()", ufunc, *args)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.concrete(), dtype)

    def __bool__(self) -> bool:
        self.recorder.branch("{}" if self.value else "not {}", self)
        return bool(self.value)

    def concrete(self) -> Any:
        """The value itself. The rule is then traced again whenever it changes."""
        self.recorder.branch("{} == {}", self, self.value)
        return self.value

    def kind(self) -> type:
        self.recorder.branch("type({}) is {}", self, type(self.value))
        return type(self.value)

    def _exact(self) -> Any:
        """1 and 1.0 are equal, and read differently."""
        return self.kind()(self.concrete())

    def __float__(self) -> float:
        return float(self.concrete())

    def __int__(self) -> int:
        return int(self.concrete())

    def __index__(self) -> int:
        return operator.index(self.concrete())

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __format__(self, spec: str) -> str:
        return format(self._exact(), spec)

    def __repr__(self) -> str:
        return repr(self._exact())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(other, self), operator.mod(other, self)

    def item(self) -> Number:
        return self

    def __getattr__(self, name: str) -> Any:
        """A 0-d tensor among the keywords arrives as a Number, and still has a tensor's methods."""
        if not name.startswith("_") and hasattr(self.value, name):
            return getattr(self.concrete(), name)
        if name.startswith("_") or not hasattr(Tensor, name) or kinds.is_probed():
            raise AttributeError(f"'Number' object has no attribute {name!r}")
        if name.endswith("_"):
            raise Unfusable(f"changes a keyword in place with {name}", f"Use {name[:-1]}, and keep its result.", True)
        return getattr(self.recorder.as_tensor(self), name)


def _operator(template: str) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        fits = all(issubclass(type(other), (Number, numbers.Number)) for other in others)
        # Only pow has a third operand, its modulus.
        source = template if len(others) < 2 else f"pow({template.replace(' **', ',')}, {{2}})"
        return self.recorder.computed(source, self, *others) if fits else NotImplemented

    return method


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
for _name, _symbol in (_ARITHMETIC | _BITWISE).items():
    setattr(Number, f"__{_name}__", _operator(f"{{0}} {_symbol} {{1}}"))
    setattr(Number, f"__r{_name}__", _operator(f"{{1}} {_symbol} {{0}}"))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    setattr(Number, f"__{_name}__", _operator(f"{{0}} {_symbol} {{1}}"))
for _name, _template in {"neg": "-{}", "pos": "+{}", "abs": "abs({})"}.items():
    setattr(Number, f"__{_name}__", _operator(_template))
