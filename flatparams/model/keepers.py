"""Finds where a model keeps its tensors besides under their names: in a list, a helper object or a closure."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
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


def _items(value: Any) -> Iterable[Any]:
    return (value.func, *value.args, *value.keywords.values()) if isinstance(value, functools.partial) else value


def _is_entered(value: Any) -> bool:
    """An optimizer or a FlatParams must go on seeing the parameters themselves."""
    package = str(type(value).__module__).partition(".")[0]
    return package != "flatparams" and (package != "torch" or isinstance(value, nn.Module))


class Keepers:
    """`indices` has the ids of the tensors. What was found stands for as long as `guard` holds."""

    def __init__(self, modules: Sequence[nn.Module], indices: Mapping[int, int]) -> None:
        self.indices, self.limit = indices, max(_MIN_ITEMS, 2 * len(indices))
        self.places: list[tuple[Any, Any]] = []
        self._seen = set(map(id, modules))
        self._watched: list[Any] = list(map(vars, modules))
        for module in modules:
            own = vars(module)
            keys = own.keys() - BOOKKEEPING - set(weight_caches(module)) | set(filter(own.get, CALL_HOOKS))
            self._search(own, ((key, own[key]) for key in keys), 0)
        self.guard = _runtime.Guard(self._watched, [], None)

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
            self._search(value, value.items() if isinstance(value, dict) else enumerate(value), depth)
            self._watched += [value] if not depth or len(self.places) > found else []
        elif isinstance(value, FunctionType):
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
                get, put = _BY_ATTRIBUTE if type(holder) is CellType else _BY_ITEM
                stack.callback(put, holder, key, own := get(holder, key))
                put(holder, key, self._replaced(own, tensors))
            yield
