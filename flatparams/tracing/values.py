"""Value stands for one parameter's tensor while a rule is traced."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import ir
from ..kernels.ir import F64, I64, MEMBER, NARROW, OTHER, STORAGE, Node
from .errors import FALLBACK, Unfusable
from .numbers import Number

if TYPE_CHECKING:
    from .trace import Trace

# Literals that are compiled in. Any other is a kernel argument, so that changing it needs no new kernel.
_COMPILED_IN = (0, 1, -1, 2, 0.5, math.inf, -math.inf)
# The torch functions that fuse, by name; functions.py fills it.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class _Current(threading.local):
    trace: Trace


current = _Current()


class Value:
    is_proxy_tensor = True
    __array_ufunc__ = None
    __hash__ = object.__hash__
    requires_grad = is_sparse = False

    def __init__(self, node: Node, dtype: torch.dtype, elementwise: bool) -> None:
        self.node, self.dtype = node, dtype
        self.elementwise = elementwise  # if not, it is 0-d: one value for the parameter, or for the whole model
        self.stored = dtype  # for an operand, its dtype before 16-bit values are widened

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(Tensor, name) or name in FUNCTIONS):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if name == "grad":
            raise Unfusable("reads .grad", "Pass flat.grad as another argument.")
        if name in ("ndim", "shape", "device"):
            return call(name, self)
        return functools.partial(call, name, self) if callable(getattr(Tensor, name, call)) else call(name, self)

    @property
    def data(self) -> Value:
        return self

    @data.setter
    def data(self, source: Any) -> None:
        self.assign(source)

    def assign(self, source: Any) -> Value:
        """What an in-place operation does with its result."""
        source = as_value(source)
        if source.elementwise and not self.elementwise:
            raise Unfusable(
                "writes a whole tensor into a per-parameter value", "Reduce it first, with sum() or norm()."
            )
        if not self.dtype.is_floating_point and source.dtype.is_floating_point and source.node.op != "decode":
            raise Unfusable(
                f"writes floating-point values into a {self.dtype} tensor", "Convert that tensor to float first."
            )
        current.trace.note_write(self, source)
        self.node = source.node if OTHER in (source.node.type, self.node.type) else source.node.to(self.node.type)
        return self

    def apply_math(self, name: str, args: tuple[Any, ...]) -> Value:
        """`math.sqrt`, `min` and the like, on per-parameter values."""
        return functools.reduce(functools.partial(call, name), args) if len(args) > 2 else call(name, *args)

    def __bool__(self) -> bool:
        differs = "from element to element" if self.elementwise else "from parameter to parameter, inside the kernel"
        raise Unfusable(
            f"branches on a tensor, which differs {differs}",
            f"Choose with torch.where(condition, a, b) instead. {FALLBACK}",
        )

    def __float__(self) -> float:
        raise Unfusable(
            "turns a tensor into a Python number, which would stop the kernel",
            f"Keep it a tensor: use torch's functions on it, and return it if you need it. {FALLBACK}",
        )

    __int__ = __index__ = __float__

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Any:
        raise Unfusable("loops over a tensor", f"Write it with operations on the whole tensor. {FALLBACK}")

    def __getitem__(self, index: Any) -> Value:
        if self.node.axes & MEMBER and index in (0, -1):
            member = ir.const(0, I64) if index == 0 else ir.node("members", I64) - 1
            return Value(ir.substitute([self.node], {ir.node("member", I64): member})[0], self.dtype, self.elementwise)
        if index is Ellipsis or (isinstance(index, slice) and index == slice(None)):
            return self
        raise Unfusable("indexes a tensor", f"Choose with torch.where(mask, a, b) instead. {FALLBACK}")

    def __setitem__(self, index: Any, source: Any) -> None:
        if isinstance(index, Value) and index.dtype == torch.bool and not as_value(source).elementwise:
            self.assign(call("masked_fill", self, index, source))
        else:
            self[index].assign(source)


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Applies the torch function or method of that name, in place if the name or `out=` says so."""
    name = name.removeprefix("linalg_").removeprefix("special_")
    if name.startswith("__"):
        return getattr(as_value(args[0]), name)(*args[1:], **kwargs)
    target = kwargs.pop("out", None)
    if "input" in kwargs and not args:
        args = (kwargs.pop("input"),)
    if name.endswith("_") and name not in FUNCTIONS:
        name, target = name[:-1], args[0]
    if name not in FUNCTIONS:
        raise Unfusable(f"uses {name}, which does not fuse", f"docs/rules.md lists what does. {FALLBACK}")
    if target is not None and not isinstance(target, Value):
        raise Unfusable("writes into a tensor from outside the rule", "Return the value instead.")
    current.trace.note_call(args, kwargs)
    try:
        result = FUNCTIONS[name](*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise Unfusable(f"calls {name} with arguments that do not fuse ({error})", FALLBACK) from None
    return result if target is None else target.assign(result)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *other: call(name, *other, self) if reflected else call(name, self, *other)


for _method, _name in {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "floordiv": "floor_divide",
    "mod": "remainder",
}.items():
    setattr(Value, f"__{_method}__", _operator(_name))
    setattr(Value, f"__r{_method}__", _operator(_name, reflected=True))
    setattr(Value, f"__i{_method}__", _operator(_name + "_"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
    setattr(Value, f"__{_name}__", _operator(_name))
for _method, _name in {"invert": "bitwise_not", "pos": "positive"}.items():
    setattr(Value, f"__{_method}__", _operator(_name))


def as_value(source: Any) -> Value:
    """A number becomes a 0-d Value."""
    if isinstance(source, Value):
        return source
    if isinstance(source, Tensor):
        if source.numel() != 1:
            raise Unfusable(
                "uses a tensor from outside the rule", "Pass it in as a Vector, with one tensor per parameter."
            )
        current.trace.captures.volatile = True
    if isinstance(source, (Tensor, np.generic)):
        source = source.item()
    concrete = source.value if isinstance(source, Number) else source
    if not isinstance(concrete, (int, float)):
        raise Unfusable(
            f"computes with {concrete!r}, which is not a real number or a tensor", "Check the call's arguments."
        )
    if source is concrete and (source in _COMPILED_IN or source != source):
        node = ir.const(source, F64)
    else:
        node = current.trace.recorder.scalar(source)
    if isinstance(concrete, bool):
        return Value(node.to(ir.BOOL), torch.bool, False)
    if source is concrete and isinstance(source, int):
        return Value(ir.const(source, I64) if node.op == "const" else node.to(I64), torch.int64, False)
    return Value(node, torch.float32, False)


def typed(node: Node, dtype: torch.dtype, elementwise: bool) -> Value:
    """0-d floating values are computed in float64 whatever their dtype, and 16-bit ones in float32."""
    return Value(node.to(F64 if dtype.is_floating_point and not elementwise else STORAGE[dtype][1]), dtype, elementwise)


def promote(*sources: Any, floating: bool = False) -> list[Value]:
    """The sources in their common dtype, by torch's rules: a 0-d value changes the kind of a tensor, not its width."""
    values = [as_value(source) for source in sources]
    for value in values:
        if value.node.type == OTHER:
            raise NotImplementedError(
                f"has dtype {value.dtype}; arithmetic takes float16, bfloat16, float32 and float64"
            )
    elementwise = any(value.elementwise for value in values)
    dtype = functools.reduce(torch.promote_types, (value.dtype for value in values if value.elementwise == elementwise))
    if not dtype.is_floating_point:
        dtype = functools.reduce(
            torch.promote_types, (value.dtype for value in values), torch.float32 if floating else dtype
        )
        if dtype.is_floating_point:
            dtype = torch.promote_types(dtype, current.trace.widest)
    return [typed(value.node, torch.float32 if dtype in NARROW else dtype, elementwise) for value in values]
