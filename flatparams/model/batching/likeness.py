"""Whether one member's code can compute for all of them, as it must under vmap."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from types import FunctionType, NoneType
from typing import Any
from weakref import ProxyTypes

from torch import Tensor, nn

from ... import _runtime
from ...compat.layers import CALL_HOOKS
from ...memory import modules
from ..keepers import BOOKKEEPING


def same(a: Any, b: Any) -> bool:
    """False unless two values are known to be interchangeable. Two tensors are not: either may change unnoticed."""
    if a is b:
        return True
    if type(a) is not type(b) or type(a) in ProxyTypes or isinstance(a, Tensor):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(same, a.values(), b.values()))
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, nn.Module):
        return _is_bare(a) and _is_bare(b) and same(_settings(a), _settings(b))
    if isinstance(a, FunctionType):
        defaults = same((a.__defaults__, a.__kwdefaults__), (b.__defaults__, b.__kwdefaults__))
        return a.__code__ is b.__code__ and not a.__closure__ and defaults
    try:
        return (a == b) is True
    except (RuntimeError, ValueError):  # it holds tensors or arrays
        return False


def _settings(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in BOOKKEEPING}


def _is_bare(module: nn.Module) -> bool:
    """Whether it only stands for a function, as the wrappers do that each attention layer of transformers keeps."""
    values = vars(module).values()
    return all(not x if isinstance(x, (dict, set)) else isinstance(x, (int, float, str, NoneType)) for x in values)


def _collect(values: Iterable[Any], found: dict[int, Any]) -> None:
    """Adds the dicts and lists in these, at any depth. An object that compares by value, as a config does, has one."""
    for value in (value for value in values if type(value) not in ProxyTypes):
        if isinstance(value, nn.Module):
            value = vars(value) if _is_bare(value) else None
        elif type(value).__eq__ is not object.__eq__ and not isinstance(value, (dict, list, tuple, Tensor)):
            value = getattr(value, "__dict__", None)
        if isinstance(value, tuple):
            _collect(value, found)
        elif isinstance(value, (dict, list)) and id(value) not in found:
            found[id(value)] = value
            _collect(value.values() if isinstance(value, dict) else value, found)


def _containers(parts: Iterable[nn.Module]) -> list[Any]:
    """The dicts and lists that hold what, besides its tensors, a module's forward depends on."""
    found: list[Any] = []
    nested: dict[int, Any] = {}
    for module in parts:
        found += (vars(module), *(vars(module)[key] for key in CALL_HOOKS))
        _collect(_settings(module).values(), nested)
    return [*found, *nested.values()]


def _batches(module: nn.Module) -> bool:
    """A hook expects to see its own member. vmap has no sparse gradients, and fails on them only in backward."""
    return not any(vars(module)[key] for key in CALL_HOOKS) and vars(module).get("sparse") is not True


class Likeness:
    """A verdict on the members' classes, modes, settings and hooks, which stands for as long as `guard` holds."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        trees = [list(model.modules()) for model in models]
        lead = [(type(module), _settings(module)) for module in trees[0]]
        self.alike = all(
            all(map(_batches, tree)) and same(lead, [(type(module), _settings(module)) for module in tree])
            for tree in trees
        )
        self.guard = _runtime.Guard(_containers(module for tree in trees for module in tree), [], None)
        registries = [vars(module)[key] for module in trees[0] for key in modules._REGISTRIES]
        self._watched = _containers(trees[0]) + registries if self.alike else []
        self._contents = list(map(copy.copy, self._watched))
        self._lead_guard = _runtime.Guard(self._watched, [], None)

    def undo(self) -> bool:
        """Takes back what a forward stored on the first member's modules. Returns whether it stored anything."""
        if self._lead_guard.holds():
            return False
        for container, contents in zip(self._watched, self._contents):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
        return True
