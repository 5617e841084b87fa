"""`flat.grad`: the Vector over each parameter's gradient."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..compat.tensors import zero_each
from ..kernels.ir import NARROW
from ..memory.alias import Alias, Link, normal_mode
from ..memory.layout import Layout
from ..memory.modules import look_up
from ..memory.operand import GradientOperand
from ..memory.owned import Owned
from ..vectors import arithmetic
from ..vectors.arithmetic import NO_NUMBERS
from ..vectors.indexing import require_indexable
from ..vectors.rounding import rounding
from ..vectors.vector import Vector
from .packing import aliases_of

_exists = functools.partial(operator.is_not, None)


def assign(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    """Sets each `p.grad`, with no Python loop."""
    deque(map(setattr, parameters, itertools.repeat("grad"), gradients), maxlen=0)


class _Pending(Link):
    """Makes zeros that stand for missing gradients the parameters' gradients when they are written."""

    def __init__(self, parameters: Iterable[Tensor], zeros: Iterable[Tensor]) -> None:
        self.pairs = list(zip(parameters, zeros))

    def written(self) -> None:
        pairs, self.pairs = self.pairs, []
        for parameter, zeros in pairs:
            if parameter.grad is None:
                parameter.grad = zeros


class _Premature(_Pending):
    """For a `tensor` that was taken while there were no gradients. Backward does not fill it."""

    def verify(self) -> None:
        parameters = map(operator.itemgetter(0), self.pairs)
        if any(map(_exists, map(operator.attrgetter("grad"), parameters))):
            raise RuntimeError("This flat.grad.tensor was taken before there were gradients. Take it after backward.")


class _Summed(Link):
    def written(self) -> None:
        raise RuntimeError(
            "Some parameters overlap in memory, so flat.grad.tensor is a copy that sums their gradients, and a write "
            "to it reaches no p.grad. Use the methods of flat.grad, or a rule."
        )


def _packed_form(layout: Layout) -> tuple[Layout, tuple[tuple[Any, ...], ...]]:
    """The parameters' layout in the gradients' dtypes, and each one's buffer, shape, strides and offset."""
    assert layout.parameters is not None
    layout.parameters.require_whole("`tensor`", "Use the Vector's methods, a rule, or state_dict().")
    packed = layout.parameters.fresh(lambda segment: layout.segments[layout.positions[segment.name]].dtype)
    spots = zip(packed.segments, packed.placement.spots)
    forms = tuple(zip(*((buffer, s.shape, s.strides, offset) for s, (buffer, offset) in spots)))
    return packed, forms


def _views(buffers: list[Tensor], forms: tuple[tuple[Any, ...], ...], chosen: list[Any]) -> list[Tensor]:
    which, *rest = (itertools.compress(column, chosen) for column in forms)
    with normal_mode():
        return list(map(Tensor.as_strided, map(buffers.__getitem__, which), *rest))


@untraced
class GradientVector(Vector):
    """Each parameter's gradient, where autograd left it. A missing one reads as zero, and writing creates it."""

    _weights: GradientOperand

    def __init__(self, gradients: GradientOperand) -> None:
        self._weights = gradients
        # The last packing: its layout, its buffers, and the pointers that the gradients have while they lie there.
        # The buffers are held weakly, so that zero_grad() frees them.
        self._packed: tuple[Any, list[weakref.ref[Tensor]], list[list[int]]] = None, [], []

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Packs the gradients, and makes each existing `p.grad` a view of the result."""
        gradients = self._weights
        layout, parameters, present = gradients.check(), gradients.source.objects, gradients.table.pointers
        if gradients.source.layout.sharers:
            return self._summed()
        packed, forms = layout.derived("packed", lambda: _packed_form(layout))
        known, references, pointers = self._packed
        buffers: list[Any] = list(map(weakref.ref.__call__, references))
        if not (known is packed and present in pointers and any(present) and all(map(_exists, buffers))):
            # New memory each time, since the caller may have kept the last step's.
            memory = Owned.allocate(packed)
            arithmetic.COPY.run((memory, gradients), NO_NUMBERS)
            buffers = memory.buffers
            assign(itertools.compress(parameters, present), _views(buffers, forms, present))
            gradients.check()
            self._packed = packed, list(map(weakref.ref, buffers)), [gradients.table.pointers, memory.table.pointers]
        link = Link()
        if not all(present):
            missing = list(map(operator.not_, present))
            zero_each(zeros := _views(buffers, forms, missing))
            link = (_Pending if any(present) else _Premature)(itertools.compress(parameters, missing), zeros)
        return aliases_of(buffers, link, packed, gradients.clock, [gradients.trail])

    def _summed(self) -> tuple[Tensor, ...]:
        """The gradient of memory that parameters share is a sum, of which no `p.grad` can be a view."""
        layout = self._weights.source.layout
        layout.require_whole("`tensor`", "Use the Vector's methods, a rule, or state_dict().")
        memory = Owned.allocate(layout, zero=True)
        arithmetic.STORE.run((memory, self._weights), [{"rounding": "nearest"}])
        return aliases_of(memory.buffers, _Summed(), layout, self._weights.clock, [self._weights.trail])

    def _named(self, name: str) -> Tensor:
        _, parameter = look_up(self._weights.source, name) or self._unknown(name)
        require_indexable(name, parameter)
        if (gradient := parameter.grad) is not None:
            view = gradient.detach()
            narrow = view.dtype in NARROW and view.layout is torch.strided
            return Alias.made(view, rounding(Link(), self._weights.clock)) if narrow else view
        with normal_mode():
            zeros = torch.zeros_like(parameter, dtype=parameter.grad_dtype, requires_grad=False)
        return Alias.of(zeros, rounding(_Pending([parameter], [zeros]), self._weights.clock))

    def _view(self, operand: Any, index: int) -> Tensor:
        parameter = operand.source.objects[index]
        return torch.zeros_like(parameter, requires_grad=False) if parameter.grad is None else parameter.grad.detach()

    def _subset(self, indices: tuple[int, ...]) -> GradientVector:
        part = self._weights.subset(indices)
        part.clock, part.trail = self._weights.clock, self._weights.trail
        return GradientVector(part)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Vector, ({},), self.clone().__getstate__()
