"""`flat.call`: a model run on the weights in a vector, or on each row of a matrix."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..compat.transforms import transforms_active
from ..memory.modules import ParametersOperand
from ..memory.operand import Borrowed
from ..memory.order import Ordered, Tag, logical_order, tag_of
from ..recent import cached_property
from ..vectors.coercion import order_of
from .batching.arguments import Arguments, in_turn
from .batching.together import Together
from .substitution import Substitution


class _Unflattener:
    """Cuts a tensor into a module's weights with ordinary views, which every transform and derivative follows."""

    def __init__(self, weights: ParametersOperand) -> None:
        segments = weights.layout.segments
        self.table, self.size = weights.table, weights.layout.numel
        self.module, self.weights = weights.module, weights.objects
        self.counts, self.every_shape = [s.count for s in segments], [s.shape for s in segments]
        self.shaped = [len(segment.shape) != 1 for segment in segments]
        self.shapes = list(compress(self.every_shape, self.shaped))
        self.devices, self.dtypes = [s.device for s in segments], [s.dtype for s in segments]
        self.uniform = len(set(zip(self.devices, self.dtypes))) == 1
        # A view costs a node in the graph, so 1-D weights are the pieces themselves.
        views = iter(range(len(segments), 2 * len(segments)))
        chosen = [next(views) if shaped else index for index, shaped in enumerate(self.shaped)]
        self.substitution = Substitution.of(weights.module, weights.objects, chosen)

    def _pieces(self, tensor: Tensor) -> list[Tensor]:
        if self.uniform:
            return list(tensor.to(self.devices[0], self.dtypes[0]).split_with_sizes(self.counts, -1))
        return list(map(Tensor.to, tensor.split_with_sizes(self.counts, -1), self.devices, self.dtypes))

    def call(self, vector: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        pieces = self._pieces(vector)
        pieces += map(Tensor.view, list(compress(pieces, self.shaped)), self.shapes)
        return self.substitution.call(pieces, self.module, args, kwargs)

    @cached_property
    def _together(self) -> Together:
        return Together([self.module], [*self.weights, *self.module.buffers()])

    def call_rows(self, rows: Tensor, arguments: Arguments) -> Any:
        count = len(rows)

        def stacks() -> Sequence[Tensor]:
            weights = [piece.view(count, *shape) for piece, shape in zip(self._pieces(rows), self.every_shape)]
            # A write to an expanded tensor raises, so a forward that updates a buffer runs in turn.
            return weights + [each.expand(count, *each.shape) for each in self._together.own[len(weights) :]]

        def apart() -> Any:
            return in_turn((functools.partial(self.call, row) for row in rows.unbind()), arguments)

        return self._together.call(arguments, stacks, apart)[0]


_unflatteners: weakref.WeakKeyDictionary[Borrowed, _Unflattener] = weakref.WeakKeyDictionary()


def _in_logical_order(tensor: Tensor, tag: Tag | None, weights: Borrowed) -> Tensor:
    logical = logical_order(weights.layout)
    if tag is None or tag.order.shapes != logical.shapes or tensor.shape[-1] != tag.order.length:
        tag = Tag(order_of(tensor if tensor.ndim == 1 else tensor[0], weights, declared=True), [weights.trail])
    elif transforms_active():
        tag.note(exported=True)
    if tag.order is logical:
        return tensor
    return tag.converted(tensor.plain() if isinstance(tensor, Ordered) else tensor, tag.order, logical)


def call(weights: Borrowed, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the module that `weights` belong to with the values in `tensor`, whose last axis is in `to_vector` order."""
    if not isinstance(weights, ParametersOperand):
        raise TypeError("call needs the module, and this FlatParams has only parameters. Use fp.flatten(model).")
    weights.check()
    unflattener = _unflatteners.get(weights)
    if unflattener is None or unflattener.table is not weights.table:
        unflattener = _unflatteners[weights] = _Unflattener(weights)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"call takes a 1-D tensor, such as to_vector() gives; got {type(tensor).__name__}.")
    # Under torch.func, the tensor that has the tag lies inside a wrapper.
    tag, shape = tag_of(torch.func.debug_unwrap(tensor) if transforms_active() else tensor), tensor.shape
    has_rows = len(shape) == 1 or (len(shape) == 2 and shape[0] > 0)
    if has_rows and (tag or weights.layout.scrambled or shape[-1] != unflattener.size):
        tensor = _in_logical_order(tensor, tag, weights)
    if not has_rows or tensor.shape[-1] != unflattener.size:
        raise ValueError(
            f"call takes a 1-D tensor of {unflattener.size} elements in to_vector() order; got shape {tuple(shape)}. "
            "It also takes a matrix of such rows."
        )
    tensor = tensor.plain() if isinstance(tensor, Ordered) else tensor
    if len(shape) == 1:
        return unflattener.call(tensor, *args, **kwargs)
    return unflattener.call_rows(tensor, Arguments(args, kwargs, shape[0]))
