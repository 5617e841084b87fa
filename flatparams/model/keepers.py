"""Finds where a model keeps its tensors besides under their names: in a list, a helper, a closure or a global."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import site
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .. import _runtime
from ..compat.layers import CALL_HOOKS, weight_caches
from ..memory.modules import _CACHE

BOOKKEEPING = {*vars(nn.Module()), _CACHE} - {"training"}
_FROZEN = (tuple, set, frozenset, functools.partial)  # these are replaced whole
_ENDS = (Tensor, type, ModuleType, str, int, float, type(None))
_BY_ATTRIBUTE: Any = getattr, setattr
_BY_ITEM: Any = operator.getitem, operator.setitem
# A module may refer to a trainer or a data set, through which the search must not run.
_MAX_OBJECTS, _MIN_ITEMS = 3, 256
_LIBRARIES = (os.path.dirname(os.__file__), *site.getsitepackages(), os.path.dirname(os.path.dirname(nn.__path__[0])))


def _items(value: Any) -> Iterable[Any]:
    return (value.func, *value.args, *value.keywords.values()) if isinstance(value, functools.partial) else value


def _is_entered(value: Any) -> bool:
    """An optimizer, a FlatParams or `ens.stacked` must go on seeing the parameters themselves."""
    package = str(type(value).__module__).partition(".")[0]
    return package != "flatparams" and (package != "torch" or isinstance(value, nn.Module))


def _names(code: CodeType) -> set[str]:
    """Every global that it may read is among these."""
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_library(scope: Mapping[str, Any]) -> bool:
    """Its globals hold no model's tensors, and lead to much else."""
    return str(scope.get("__file__")).startswith(_LIBRARIES)


class Keepers:
    """`indices` has the ids of the tensors. What was found stands for as long as `guard` holds."""

    def __init__(self, modules: Sequence[nn.Module], indices: Mapping[int, int]) -> None:
        self.indices, self.limit = indices, max(_MIN_ITEMS, 2 * len(indices))
        self.places: list[tuple[Any, Any]] = []
        self._modules = frozenset(map(id, modules))
        self._seen = set(self._modules)
        self._functions: list[FunctionType] = []
        self._names_a_module = False
        self._watched: list[Any] = list(map(vars, modules))
        for module in modules:
            own = vars(module)
            keys = own.keys() - BOOKKEEPING - set(weight_caches(module)) if _is_entered(module) else set()
            keys.update(filter(own.get, CALL_HOOKS))
            self._search(own, ((key, own[key]) for key in keys), 0)
        own_places, self._names_a_module = len(self.places), False
        self._search_globals({base for kind in set(map(type, modules)) for base in kind.__mro__})
        # Every member would find the same there, whichever member it belongs to.
        self.reads_globals = len(self.places) > own_places or self._names_a_module
        self.guard = _runtime.Guard(self._watched, [], None)

    def _search_globals(self, classes: Iterable[type]) -> None:
        """Those that the modules' code names. A script changes its globals all the time, so they are not watched."""
        for kind in classes:
            methods = (value for name, value in vars(kind).items() if name != "__init__")
            self._functions += [method for method in methods if type(method) is FunctionType]
        for function in self._functions:  # which grows
            scope = function.__globals__
            if not _is_library(scope):
                self._search(scope, ((name, scope[name]) for name in scope.keys() & _names(function.__code__)), 1)
            if type(inner := getattr(function, "__wrapped__", None)) is FunctionType:
                self._is_kept(inner, 1)

    def _search(self, holder: Any, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        self.places += [(holder, key) for key, value in list(items) if self._is_kept(value, depth)]

    def _is_kept(self, value: Any, depth: int) -> bool:
        """Whether the value itself must be replaced. If it can be changed in place, it is searched instead."""
        if type(value) in weakref.ProxyTypes or isinstance(value, _ENDS) or id(value) in self._seen:
            return id(value) in self.indices
        if isinstance(value, (tuple, set, frozenset, list, dict)) and len(value) > self.limit:
            return False
        if isinstance(value, _FROZEN):
            return sum(self._is_kept(item, depth) for item in _items(value)) > 0
        self._seen.add(id(value))
        if isinstance(value, (list, dict)):
            found = len(self.places)
            self._names_a_module |= isinstance(value, dict) and not self._modules.isdisjoint(map(id, value))
            self._search(value, value.items() if isinstance(value, dict) else enumerate(value), depth)
            self._watched += [value] if not depth or len(self.places) > found else []
        elif isinstance(value, FunctionType):
            self._functions.append(value)
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # the cell is empty
                    self._search(cell, [("cell_contents", cell.cell_contents)], depth)
        elif isinstance(value, MethodType):
            self._is_kept(value.__self__, depth)
        elif depth < _MAX_OBJECTS and _is_entered(value):
            self._is_kept(getattr(value, "__dict__", None), depth + 1)
        return False

    def _replaced(self, value: Any, tensors: Sequence[Tensor]) -> Any:
        if not isinstance(value, _FROZEN):
            return tensors[self.indices[id(value)]] if id(value) in self.indices else value
        items = [self._replaced(item, tensors) for item in _items(value)]
        if isinstance(value, functools.partial):
            size = 1 + len(value.args)
            return functools.partial(items[0], *items[1:size], **dict(zip(value.keywords, items[size:])))
        return getattr(value, "_make", type(value))(items)

    @contextlib.contextmanager
    def holding(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for holder, key in self.places:
                if type(holder) is dict and key not in holder:  # a global that was deleted
                    continue
                get, put = _BY_ATTRIBUTE if type(holder) is CellType else _BY_ITEM
                stack.callback(put, holder, key, own := get(holder, key))
                put(holder, key, self._replaced(own, tensors))
            yield
