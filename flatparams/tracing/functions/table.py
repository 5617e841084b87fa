"""The table of functions by name, and what is common to calling any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ..errors import FALLBACK, Unfusable
from ..values import Value, as_value, current

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
_SHAPING: set[str] = set()
_CASTS = ("to", "type", "type_as", "float", "as_tensor")


def fuses(*names: str, shapes: bool = False) -> Callable[[F], F]:
    """With `shapes`, the function decides whether its result is flat. Otherwise that follows from its arguments."""

    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, function))
        _SHAPING.update(names if shapes else ())
        return function

    return register


def apply(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Applies the torch function or method of that name, in place if the name, `out=` or `inplace=` says so."""
    name = name.removeprefix("special_")
    if name.startswith("__"):
        return getattr(as_value(args[0]), name)(*args[1:], **kwargs)
    target = kwargs.pop("out", None)
    if not args and "input" in kwargs and "condition" not in kwargs:
        args = (kwargs.pop("input"),)
    in_place = name.endswith("_") or kwargs.pop("inplace", False)
    name = name if name in FUNCTIONS else name.removesuffix("_")
    if name not in FUNCTIONS or (in_place and (name in _SHAPING or not args)):
        raise Unfusable(f"uses {name}, which does not fuse", f"docs/rules.md lists what does. {FALLBACK}")
    target = args[0] if in_place else target
    if target is not None and not isinstance(target, Value):
        raise Unfusable("writes into a tensor from outside the rule", f"Return the value instead. {FALLBACK}")
    try:
        result = FUNCTIONS[name](*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise Unfusable(f"calls {name} with arguments that do not fuse", FALLBACK) from None
    if name not in _SHAPING and isinstance(result, Value):
        result.flat = _flat([*args, *kwargs.values()]) and result.elementwise
    if isinstance(result, Value) and name not in _CASTS and kwargs.get("dtype") is None:
        _note_width(result, [*args, *kwargs.values()])
    return result if target is None else target.assign(result)


def _note_width(result: Value, arguments: Sequence[Any]) -> None:
    """What is computed from widened values alone would be 16-bit too."""
    floats = [each for each in arguments if isinstance(each, Value) and each.dtype.is_floating_point]
    deciding = [each for each in floats if each.elementwise] or [each for each in floats if not each.number]
    widths = {each.stored for each in deciding}
    if result.dtype == torch.float32 and len(widths) == 1 and deciding[0].dtype == torch.float32:
        result.stored = widths.pop()


def _flat(arguments: Sequence[Any]) -> bool:
    kinds = {each.flat for each in arguments if isinstance(each, Value) and each.elementwise}
    if len(kinds) > 1 and current.trace.measure(len) > 1:
        raise Unfusable("combines a flattened tensor with one that is not", "Flatten both, or use view_as().")
    return True in kinds
