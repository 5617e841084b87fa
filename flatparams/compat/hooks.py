"""Finds backward hooks and `retain_grad()`, of which a graph shows nothing.

Torch counts every hook that is registered, and keeps those of a node in an OrderedDict that no Python object owns. So
when the count moves, such dicts are looked for among the objects that were made since the last step.
"""

from __future__ import annotations

import functools
import gc
import operator
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from . import heap
from .leaves import any_foreign
from .tensors import as_plain_tensors


def _is_owner(holder: Any) -> bool:
    """A module, say, whose hooks are not backward's, or a leaf, which can be asked. A list or tuple is ours."""
    return holder.is_leaf if issubclass(type(holder), Tensor) else not issubclass(type(holder), (list, tuple, Node))


@functools.cache
def _search_works() -> bool:
    """It relies on how Python and torch keep objects, so it is tried on a hook that is known to be there."""
    (hooks := Hooks()).mark()
    with torch.inference_mode(False), torch.enable_grad():
        node: Any = torch.ones((), device="cpu", requires_grad=True).neg().grad_fn
    handle = node.register_prehook(operator.truth)
    return bool(hooks._search(range(handle.id, handle.id + 1)))


class Hooks:
    """The hooks on the nodes of all live graphs, since nothing tells which graph a node's dict belongs to."""

    def __init__(self) -> None:
        self._mark: object = None  # an object as old as the last step
        self._count, self._unsure = 0, False
        self._dicts: list[weakref.ref[Any]] = []
        self._retaining: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def mark(self) -> None:
        """What exists now needs no further search."""
        self._mark, self._count = [], RemovableHandle.next_id

    def exist(self) -> bool:
        if self._count != RemovableHandle.next_id:
            self._unsure = self._unsure or not _search_works()
            known, fresh = bool(self._dicts), range(self._count, RemovableHandle.next_id)
            self._dicts = [each for each in self._dicts if each() is not None] + self._search(fresh)
            self._count = fresh.stop
            if self._dicts and not known:
                gc.collect()  # their graph may be garbage
        return self._unsure or any_foreign(each() for each in self._dicts)

    def _search(self, keys: range) -> list[weakref.ref[Any]]:
        # Not its subclasses, some of which import a library when they are asked for their length.
        dicts = (each for each in heap.of_types(heap.since(self._mark), OrderedDict) if type(each) is OrderedDict)
        last = ((next(reversed(each), None), each) for each in dicts)
        found = [each for key, each in last if type(key) is int and key in keys and any_foreign([each])]
        owned = set(map(id, gc.get_referents(*filter(_is_owner, gc.get_referrers(*found))))) if found else ()
        return [weakref.ref(each) for each in found if id(each) not in owned]

    def retaining(self) -> list[Tensor]:
        """The tensors that are no leaves, and keep their gradient. New modules are noted on the way."""
        with as_plain_tensors():
            found = heap.of_types(heap.since(self._mark), (Tensor, nn.Module))
            self._modules.update({id(module): module for module in heap.of_types(found, nn.Module)})
            tensors = heap.of_types(found, Tensor)
            self._retaining.update({id(tensor): tensor for tensor in tensors if tensor.retains_grad})
        return list(self._retaining.values())

    def modules(self, older: object | None) -> list[nn.Module]:
        """All that are alive, since a compiled one runs no hook. With `older`, the whole heap is searched again."""
        if older is not None:
            self._modules.update({id(module): module for module in heap.instances(nn.Module, older)})
        return list(self._modules.values())
