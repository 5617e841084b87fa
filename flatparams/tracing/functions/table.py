"""The table of functions by name, and what is common to calling any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ...compat.tensors import FOREACH
from .. import stages
from ..errors import FALLBACK, NoKernel, Unfusable
from ..values import Value, as_value

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
_VIEWS: set[str] = set()
_CASTS = ("to", "type", "type_as", "float", "as_tensor")


def fuses(*names: str, views: bool = False) -> Callable[[F], F]:
    """The function raises NoKernel for arguments that it leaves to a stage."""

    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, function))
        _VIEWS.update(names if views else ())
        return function

    return register


def apply(name: str, function: Callable[..., Any] | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Applies a torch function, or the method of that name. The name, `out=` or `inplace=` may make it in place."""
    if name.startswith("__"):
        return getattr(as_value(args[0]), name)(*args[1:], **kwargs)
    if name.startswith(FOREACH) and name.endswith("_"):
        raise Unfusable(f"uses {name}", f"Write to each tensor in turn. {FALLBACK}")
    target = kwargs.pop("out", None)
    if not args and "input" in kwargs and "condition" not in kwargs:
        args = (kwargs.pop("input"),)
    in_place = name.endswith("_") or kwargs.pop("inplace", False)
    target = args[0] if in_place and args else target
    if not all(isinstance(each, Value) for each in _targets(target)):
        raise Unfusable("writes into a tensor from outside the rule", f"Return the value instead. {FALLBACK}")
    fused = name.removeprefix("special_")
    fused = fused if fused in FUNCTIONS else fused.removesuffix("_")
    try:
        if fused not in FUNCTIONS or (in_place and fused in _VIEWS):
            raise NoKernel
        result = _fused(FUNCTIONS[fused], args, kwargs)
    except NoKernel:
        result = stages.call(name, function, args, kwargs)
    if isinstance(result, Value) and fused not in _CASTS and kwargs.get("dtype") is None:
        _note_width(result, [*args, *kwargs.values()])
    if target is None or (in_place and result is target):
        return result
    for each, value in zip(_targets(target), _targets(result)):
        each.become(value) if each.extent == (0,) and not in_place else each.assign(value)  # torch resizes it
    return target


def _targets(target: Any) -> Sequence[Any]:
    return () if target is None else target if isinstance(target, (tuple, list)) else [target]


def _fused(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise NoKernel from None


def _note_width(result: Value, arguments: Sequence[Any]) -> None:
    """What is computed from widened values alone would be 16-bit too."""
    floats = [each for each in arguments if isinstance(each, Value) and each.dtype.is_floating_point]
    deciding = [each for each in floats if each.elementwise] or [each for each in floats if not each.number]
    widths = {each.stored for each in deciding}
    if result.dtype == torch.float32 and len(widths) == 1 and deciding[0].dtype == torch.float32:
        result.stored = widths.pop()
