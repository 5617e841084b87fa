"""What a rule finds in place of Python's builtins, `math` and `torch`, so that these take its proxies."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .errors import FALLBACK, Unfusable
from .functions import FUNCTIONS
from .numbers import Number, is_number
from .values import Value, call, current

ONCE = "but a fused rule runs once, not once per parameter"
_FACTORIES = ("zeros", "ones", "empty", "full")
_RANDOM = ("normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential", "dropout")


class Mode(TorchFunctionMode):
    """Sees every torch call in a rule, also those on no proxy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        items = [
            item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, (tuple, list)) else [arg])
        ]
        traced = any(isinstance(item, (Value, Number)) for item in items)
        literal = name in ("tensor", "as_tensor", "scalar_tensor") and args and is_number(args[0])
        random = "rand" in name or name.rstrip("_") in _RANDOM
        if traced or literal or random or name in _FACTORIES:
            return call(name, *args, **kwargs)
        if (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or kwargs.get("out") is not None:
            raise Unfusable("writes into a tensor from outside the rule", f"Return the value instead. {FALLBACK}")
        result = function(*args, **kwargs)
        current.trace.recorder.volatile |= isinstance(result, Tensor)
        return result


def _recorded(function: Callable[..., Any], on_tensors: Callable[..., Value] | None) -> Callable[..., Any]:
    """`function`, taking Numbers without fixing their values, and values that the kernel computes per parameter."""

    def shim(*args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Value)]
        if on_tensors and tensors and not kwargs and not any(tensor.elementwise for tensor in tensors):
            return on_tensors(*args).as_number()
        number = next((arg for arg in args if isinstance(arg, Number)), None)
        if number is None or kwargs or not all(map(is_number, args)):
            return function(*args, **kwargs)
        return number.recorder.let("{}(" + "{}, " * len(args) + ")", function, *args)

    return shim


def _torch(name: str) -> Callable[..., Value] | None:
    return functools.partial(call, name) if name in FUNCTIONS else None


def _extreme(beats: str) -> Callable[..., Value]:
    """Python's `min` and `max` keep the earlier of two values if either is NaN."""
    return lambda *args: functools.reduce(lambda best, x: call("where", call(beats, x, best), x, best), args)


class _Conversion(type):
    """The class of the stand-ins for `float`, `int` and `bool`, which convert and are also compared with."""

    real: type
    convert: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.convert(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.real)


_CONVERSIONS = {
    real: _Conversion(real.__name__, (), {"real": real, "convert": _recorded(real, on_tensors)})
    for real, on_tensors in {
        float: lambda x: call("add", call("item", x), 0.0),
        int: _torch("long"),
        bool: None,
    }.items()
}


def _kind(value: Any) -> type:
    """The type that `value` would have in the plain loop."""
    if isinstance(value, Number):
        value.recorder.branch("type({}) is {}", value, type(value.value))
        return type(value.value)
    return (float if value.number else Tensor) if isinstance(value, Value) else type(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    return issubclass(_kind(value), kinds)


def _type(value: Any, *rest: Any) -> type:
    return type(value, *rest) if rest else _CONVERSIONS.get(_kind(value)) or _kind(value)


def _print(*_: Any, **__: Any) -> None:
    raise Unfusable(f"prints, {ONCE}", f"Return the value, and print that. {FALLBACK}")


class Module:
    """A module whose attributes pass through `replace`."""

    def __init__(self, module: types.ModuleType, replace: Callable[[Any], Any]) -> None:
        vars(self).update(_module=module, _replace=replace)

    def __getattr__(self, name: str) -> Any:
        return self._replace(getattr(self._module, name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unfusable(f"assigns to {name!r}, which lives outside it, {ONCE}", f"Return the value instead. {FALLBACK}")


BUILTINS: dict[str, Any] = {real.__name__: conversion for real, conversion in _CONVERSIONS.items()}
BUILTINS |= {"min": _recorded(min, _extreme("lt")), "max": _recorded(max, _extreme("gt"))}
BUILTINS |= {"round": _recorded(round, _torch("round")), "isinstance": _isinstance, "type": _type, "print": _print}
# By the identity of the function that each replaces.
STAND_INS: dict[int, Callable[..., Any]] = {
    id(function): _recorded(function, _torch("abs" if name == "fabs" else name))
    for name, function in vars(math).items()
    if isinstance(function, types.BuiltinFunctionType)
}
STAND_INS[id(torch.is_tensor)] = lambda value: _isinstance(value, Tensor)
