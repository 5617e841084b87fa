"""What a rule finds in place of Python's builtins, `math` and `torch`, so that these take its proxies."""

from __future__ import annotations

import builtins
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from ..kernels.stages import mapped
from .errors import FALLBACK, Unfusable
from .expressions import UNKNOWN
from .functions import FUNCTIONS
from .functions.shapes import Size
from .keywords import OPERANDS, Listed
from .kinds import classes_in, identity_error, require_plain_classes
from .numbers import Number, call_template, is_number
from .stages import FACTORIES, is_random
from .values import Value, call, current

ONCE = "but a fused rule runs once, not once per parameter"
PRINTS = f"prints, {ONCE}", f"Return the value, and print that. {FALLBACK}"
_NEVER_RAISE = (min, max, float, math.fabs, math.isnan, math.isinf, math.isfinite, math.tanh, math.atan, math.copysign)


class Mode(TorchFunctionMode):
    """Sees every torch call in a rule, also those on no proxy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        leaves: list[Any] = []
        mapped((args, kwargs), leaves.append)
        traced = any(isinstance(leaf, (Value, Number)) for leaf in leaves)
        if current.trace.depth and not traced:  # the tracer's own meta tensors
            return function(*args, **kwargs)
        made = name in FACTORIES and not any(isinstance(leaf, (Tensor, np.ndarray)) for leaf in leaves)
        # A list of one number makes a real tensor, which a rule takes as that number.
        listed = name.endswith("tensor") and args and not is_number(args[0]) and len(leaves) - len(kwargs) == 1
        if traced or is_random(name) or name == "scalar_tensor" or (made and not listed):
            return call(function, *args, **kwargs)
        if (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or kwargs.get("out") is not None:
            raise Unfusable("writes into a tensor from outside the rule", f"Return the value instead. {FALLBACK}")
        result = function(*args, **kwargs)
        current.trace.recorder.volatile |= isinstance(result, Tensor)
        return result


def _recorded(function: Callable[..., Any], on_tensors: Callable[..., Value] | None) -> Callable[..., Any]:
    """`function`, taking Numbers without fixing their values, and values that the kernel computes per parameter."""

    def shim(*args: Any, **kwargs: Any) -> Any:
        args = tuple(arg.as_lone() if type(arg) is Value and on_tensors else arg for arg in args)
        tensors = [arg for arg in args if isinstance(arg, Value)]
        if on_tensors and tensors and not kwargs and not any(tensor.elementwise for tensor in tensors):
            if function not in _NEVER_RAISE:
                current.trace.captures.refuse_handler()
            result = on_tensors(*args)
            # These give one of their arguments, and a tensor goes on comparing in its own dtype.
            return result if function in (min, max) and not all(each.number for each in tensors) else result.as_number()
        number = next((arg for arg in args if isinstance(arg, Number)), None)
        if number is None or kwargs or not all(map(is_number, args)):
            return function(*args, **kwargs)
        return number.recorder.computed(call_template(args), function, *args)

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

    def __eq__(cls, other: object) -> bool:
        return cls.real is original(other)

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __instancecheck__(cls, instance: Any) -> bool:
        return _isinstance(instance, cls.real)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(original(subclass), cls.real)


_CONVERSIONS = {
    real: _Conversion(real.__name__, (), {"real": real, "convert": _recorded(real, on_tensors)})
    for real, on_tensors in {
        float: lambda x: call("add", call("item", x), 0.0),
        int: _torch("long"),
        bool: None,
    }.items()
}


def _real_classes(operand: Any) -> frozenset[type]:
    objects = getattr(operand, "objects", ())
    # A rule sees the local part of a DTensor.
    samples = dict(zip(map(type, objects), objects)).items()
    own = (kind for kind, each in samples if issubclass(kind, Parameter) or not isinstance(each, Parameter))
    marked = (Parameter for kind, each in samples if not issubclass(kind, Parameter) and isinstance(each, Parameter))
    plain = (kind for kind in own if issubclass(kind, Tensor) and not operand.layout.distributed)
    return frozenset({*plain, *marked} or {Tensor})


def _tells_tensors_apart(kinds: Any) -> bool:
    if kinds is UNKNOWN:
        return "Parameter" in current.trace.captures.names or current.trace.captures.subclasses
    return any(isinstance(each, type) and Tensor in each.__mro__[1:] for each in classes_in(kinds))


def class_in_loop(value: Any, tested: Any = UNKNOWN) -> type:
    """The type that `value` would have in the plain loop, as far as a test against `tested` can tell."""
    trace: Any = current.trace
    if isinstance(value, Number):
        return value.kind()
    if not isinstance(value, Value):
        return {Size: torch.Size, Listed: tuple if tested is UNKNOWN else list}.get(type(value), type(value))
    if value.number:
        return float if value.dtype.is_floating_point else bool if value.dtype == torch.bool else int
    position = next((at for at, operand in enumerate(trace.operands) if operand is value), None)
    if position is None or not _tells_tensors_apart(tested):
        return Tensor
    found = trace.recorder.let("{}(context[{}][{}])", _real_classes, OPERANDS, position)
    trace.recorder.guard("{} == {}", found, found.value)
    if len(found.value) > 1:
        raise identity_error()
    return next(iter(found.value))


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, (Value, Number)):
        require_plain_classes(value, kinds)
        return issubclass(class_in_loop(value, kinds), kinds)
    return issubclass(class_in_loop(value, kinds), kinds) or isinstance(value, kinds)


def _type(value: Any, *rest: Any) -> type:
    return type(value, *rest) if rest else _CONVERSIONS.get(kind := class_in_loop(value), kind)


def _id(value: Any) -> int:
    if isinstance(value, (Value, Number)):
        raise identity_error()
    return id(original(value))


def _is_number_proxy(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Value) and value.number)


def _hasattr(value: Any, name: str) -> bool:
    """A number's proxy also has a tensor's methods."""
    return hasattr(class_in_loop(value) if _is_number_proxy(value) else value, name)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    lacks = default and _is_number_proxy(value) and not _hasattr(value, name)
    return default[0] if lacks else getattr(value, name, *default)


def _print(*_: Any, **__: Any) -> None:
    raise Unfusable(*PRINTS)


def stateful(value: Any) -> bool:
    """Whether each use of it gives another result: an iterator, or a source of random numbers that is not torch's."""
    owner = getattr(value, "__self__", value) if callable(value) else value
    random = f"{type(owner).__module__}.".startswith(("random.", "_random.", "numpy.random."))
    return random or hasattr(type(value), "__next__") or value is torch.manual_seed


class StandIn:
    """Takes the place of a function or a module. It equals the real one, and has its attributes through `replace`."""

    def __init__(self, real: Any, function: Any = None, replace: Callable[[Any], Any] = lambda value: value) -> None:
        object.__getattribute__(self, "__dict__").update(_real=real, _function=function, _replace=replace)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        return own[name] if name in own else own["_replace"](getattr(own["_real"], name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unfusable(f"assigns to {name!r}, which lives outside it, {ONCE}", f"Return the value instead. {FALLBACK}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._real)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self._real)

    def __eq__(self, other: object) -> bool:
        return self._real == original(other)

    def __hash__(self) -> int:
        return hash(self._real)


def original(value: Any) -> Any:
    return value._real if type(value) is StandIn else value.real if type(value) is _Conversion else value


_FUNCTIONS = {"min": _recorded(min, _extreme("lt")), "max": _recorded(max, _extreme("gt")), "print": _print}
_FUNCTIONS |= {"round": _recorded(round, _torch("round")), "isinstance": _isinstance, "type": _type, "id": _id}
_FUNCTIONS |= {"hasattr": _hasattr, "getattr": _getattr}
BUILTINS: dict[str, Any] = {name: StandIn(vars(builtins)[name], function) for name, function in _FUNCTIONS.items()}
BUILTINS |= {real.__name__: conversion for real, conversion in _CONVERSIONS.items()}
# By the identity of the function that each replaces.
STAND_INS: dict[int, Any] = {
    id(function): StandIn(function, _recorded(function, _torch("abs" if name == "fabs" else name)))
    for name, function in vars(math).items()
    if isinstance(function, types.BuiltinFunctionType)
}
STAND_INS |= {id(original(each)): each for each in BUILTINS.values() if type(each) is StandIn}
STAND_INS[id(torch.is_tensor)] = StandIn(torch.is_tensor, lambda value: _isinstance(value, Tensor))


def _with_sizes_together(factory: Callable[..., Any]) -> Callable[..., Any]:
    """Torch takes a Number that comes first for the whole shape, and then refuses the other sizes."""
    return lambda *sizes, **options: factory(*([sizes] if len(sizes) > 1 else sizes), **options)


STAND_INS |= {
    id(each): _with_sizes_together(each) for each in (torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn)
}
