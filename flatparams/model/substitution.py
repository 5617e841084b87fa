"""Runs an unmodified module on other tensors than its own, differentiably."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.layers import weight_caches
from ..compat.recomputation import reentrant_checkpoints
from ..compat.transforms import saved_tensors_hooks, transforms_active
from ..memory.modules import ParametersOperand
from ..memory.operand import Borrowed
from ..memory.order import Ordered, Tag, logical_order, tag_of
from ..vectors.coercion import order_of

_CHECKPOINTED = (
    "The model uses activation checkpointing or other saved-tensor hooks. Backward would recompute it with its own "
    "weights, not with the ones that this call stands in for them. Turn that off, or checkpoint the whole call."
)


class Substitution:
    """The places where modules keep some tensors. Others stand in for them while `call` runs."""

    def __init__(self, places: Iterable[tuple[Any, str, int]], caches: Iterable[tuple[Any, str]] = ()) -> None:
        """A place is a registry, a key, and the index of the tensor for it. `caches` are only put back afterwards."""
        places = list(places)
        restored = [place[:2] for place in places] + list(caches)
        self.registries, self.keys = [registry for registry, _ in restored], [key for _, key in restored]
        self.indices = [index for _, _, index in places]

    @classmethod
    def of(cls, root: nn.Module, tensors: Sequence[Tensor], stand_ins: Iterable[int] | None = None) -> Substitution:
        """Every place of each of `tensors`, so that tied weights stay tied. `stand_ins` index what `call` is given."""
        indices = dict(zip(map(id, tensors), stand_ins or range(len(tensors))))
        modules = list(root.modules())
        places = (
            (registry, key, indices[id(tensor)])
            for module in modules
            for registry in (module._parameters, module._buffers)
            for key, tensor in registry.items()
            if id(tensor) in indices
        )
        # An RNN remembers the weights of its last call, which would keep that call's graph alive.
        return cls(places, ((vars(module), key) for module in modules for key in weight_caches(module)))

    def _put(self, values: Iterable[Any]) -> None:
        deque(map(operator.setitem, self.registries, self.keys, values), maxlen=0)

    def stands(self, tensors: Sequence[Tensor]) -> bool:
        """Within `call`, whether `tensors` are still in place. A forward may assign to a buffer."""
        found = map(operator.getitem, self.registries, self.keys)
        return all(map(operator.is_, found, map(tensors.__getitem__, self.indices)))

    def call(self, tensors: Sequence[Tensor], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        own = list(map(operator.getitem, self.registries, self.keys))
        try:
            self._put(map(tensors.__getitem__, self.indices))
            return _uncheckpointed(function, args, kwargs) if torch.is_grad_enabled() else function(*args, **kwargs)
        finally:
            self._put(own)


def _uncheckpointed(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if saved_tensors_hooks(True) is not None:
        # The caller checkpoints the whole call, so the substitution is recomputed too.
        return function(*args, **kwargs)
    before = reentrant_checkpoints()
    with torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTED):
        result = function(*args, **kwargs)
    if before and reentrant_checkpoints() > before:
        raise RuntimeError(_CHECKPOINTED)
    return result


class _Unflattener:
    """Cuts a 1-D tensor into a module's weights with ordinary views, which every transform and derivative follows."""

    def __init__(self, weights: ParametersOperand) -> None:
        segments = weights.layout.segments
        self.table, self.shape = weights.table, (weights.layout.numel,)
        self.counts = [segment.count for segment in segments]
        self.shaped = [len(segment.shape) != 1 for segment in segments]
        self.shapes = [segment.shape for segment in compress(segments, self.shaped)]
        self.devices, self.dtypes = [s.device for s in segments], [s.dtype for s in segments]
        self.uniform = len(set(zip(self.devices, self.dtypes))) == 1
        # A view costs a node in the graph, so 1-D weights are the pieces themselves.
        views = iter(range(len(segments), 2 * len(segments)))
        chosen = [next(views) if shaped else index for index, shaped in enumerate(self.shaped)]
        self.substitution = Substitution.of(weights.module, weights.objects, chosen)

    def cut(self, tensor: Tensor) -> Sequence[Tensor]:
        if self.uniform:
            pieces = list(tensor.to(self.devices[0], self.dtypes[0]).split_with_sizes(self.counts))
        else:
            pieces = list(map(Tensor.to, tensor.split_with_sizes(self.counts), self.devices, self.dtypes))
        return [*pieces, *map(Tensor.view, compress(pieces, self.shaped), self.shapes)]


_unflatteners: weakref.WeakKeyDictionary[Borrowed, _Unflattener] = weakref.WeakKeyDictionary()


def _in_logical_order(tensor: Tensor, tag: Tag | None, weights: Borrowed) -> Tensor:
    logical = logical_order(weights.layout)
    if tag is None or tag.order.shapes != logical.shapes or tensor.shape != (tag.order.length,):
        tag = Tag(order_of(tensor, weights, declared=True), [weights.trail])
    elif transforms_active():
        tag.note(exported=True)
    if tag.order is logical:
        return tensor
    return tag.converted(tensor.plain() if isinstance(tensor, Ordered) else tensor, tag.order, logical)


def call(weights: Borrowed, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the module that `weights` belong to with the values in `tensor`, which is in `to_vector` order."""
    if not isinstance(weights, ParametersOperand):
        raise TypeError("call needs the module, and this FlatParams has only parameters. Use fp.flatten(model).")
    weights.check()
    unflattener = _unflatteners.get(weights)
    if unflattener is None or unflattener.table is not weights.table:
        unflattener = _unflatteners[weights] = _Unflattener(weights)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"call takes a 1-D tensor, such as to_vector() gives; got {type(tensor).__name__}.")
    # Under torch.func, the tensor that has the tag lies inside a wrapper.
    inner = torch.func.debug_unwrap(tensor) if transforms_active() else tensor
    if tensor.ndim == 1 and (tag_of(inner) or tensor.shape != unflattener.shape):
        tensor = _in_logical_order(tensor, tag_of(inner), weights)
    if tensor.shape != unflattener.shape:
        raise ValueError(
            f"call takes a 1-D tensor of {unflattener.shape[0]} elements in to_vector() order; "
            f"got shape {tuple(tensor.shape)}."
        )
    pieces = unflattener.cut(tensor.plain() if isinstance(tensor, Ordered) else tensor)
    return unflattener.substitution.call(pieces, weights.module, args, kwargs)
