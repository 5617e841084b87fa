"""Which values from outside a rule cannot change, so that comparing them at each call is guard enough."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
import torch

_KINDS = (int, float, str, bytes, type(None), enum.Enum, np.generic, torch.dtype, torch.device, torch.finfo)
_LIBRARIES = ("builtins", "enum", "numpy", "torch", "typing")
# What Python writes into every class, enum or named tuple that has code.
_GENERATED = (
    *("__new__", "__repr__", "__str__", "__format__", "__getnewargs__", "__replace__", "__reduce_ex__"),
    *("_make", "_replace", "_asdict", "_generate_next_value_", "_new_member_", "_member_type_", "_value_repr_"),
)


def _adds_behaviour(kind: type) -> bool:
    """Whether a subclass has methods, properties or variables of its own, which may read or be anything."""
    fields = {*getattr(kind, "_fields", ()), *getattr(kind, "__members__", ()), *_GENERATED}
    own = (vars(each).items() for each in kind.__mro__ if each.__module__.partition(".")[0] not in _LIBRARIES)
    return any(
        name not in fields and (callable(item) or not (name.endswith("_") or name.startswith("_field")))
        for items in own
        for name, item in items
    )


def is_plain(value: Any) -> bool:
    """Whether a number, string, tuple or enum is no more than that."""
    variables = getattr(value, "__dict__", ())
    return not _adds_behaviour(type(value)) and all(name.endswith("_") for name in variables)


def is_constant(value: Any) -> bool:
    if type(value) in (int, float, str, bool):
        return True
    if isinstance(value, (tuple, frozenset)):
        return is_plain(value) and all(map(is_constant, value))
    if isinstance(value, enum.Enum):
        return is_plain(value) and is_constant(value.value)
    return isinstance(value, _KINDS) and is_plain(value)


def same_constant(a: Any, b: Any) -> bool:
    """Unlike ==, it tells 1 from 1.0 and 0.0 from -0.0, and finds NaN the same as itself."""
    return type(a) is type(b) and repr(a) == repr(b)
