"""The gradients of stacked parameters, as an operand with a segment for each member's part of each."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _runtime
from ...execution.routine import Routine
from ...memory.layout import DIRECT, Layout
from ...memory.operand import Borrowed, GradientOperand, Operand, dense
from ...recent import Recent

_grad = operator.attrgetter("grad")


def squares(g: Any) -> Any:
    found = (g * g).sum()
    return found if g.device.type == "mps" else found.double()


_SQUARES = Routine(squares, skip=True)


class Sliced(Operand):
    """`parts` has all of the first member's parameters, then the second's, and so on."""

    def __init__(self, stacks: Borrowed, parts: Layout, count: int) -> None:
        self.source, self.count, self.size = GradientOperand(stacks), count, len(stacks.objects)
        self.layout = Layout.of(map(dense, parts.segments), parts)
        firsts = self.layout.segments[: self.size]
        self.forms = [s._replace(shape=(count, *s.shape), strides=(s.count, *s.strides)) for s in firsts]
        self.stacks: list[Any] = []
        self.unusual = False  # whether some are sparse or of another dtype, and so were read as dense copies
        self._left_out = frozenset[tuple[int, int]]()  # members, each with the index of a parameter
        self._described: Layout | None = None
        self._offsets: Recent[Any, _runtime.Offsets] = Recent(8)

    def take(self, absent: Mapping[Tensor, Iterable[int]]) -> None:
        """Finds the gradients where they are now, but for the `absent` members'. It holds them until `release`."""
        layout = self.source.check()
        if layout is not self._described:
            self._irregular = [
                index
                for index, (found, form) in enumerate(zip(layout.segments, self.forms))
                if found.access != DIRECT or found.dtype != form.dtype or not found.walks(form.strides)
            ]
            self._described = layout
        self.stacks, self._pointers = list(map(_grad, self.source.source.objects)), self.source.table.pointers
        self.unusual = False
        for index in self._irregular:
            if (gradient := self.stacks[index]) is not None:
                form = self.forms[index]
                self.unusual |= gradient.layout is not torch.strided or gradient.dtype != form.dtype
                copy = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
                self.stacks[index] = copy.copy_(gradient.detach().to_dense())
                self._pointers[index] = copy.data_ptr() or self._pointers[index]
        parameters = enumerate(self.source.source.objects if absent else ())
        self._left_out = frozenset((member, index) for index, p in parameters for member in absent.get(p, ()))
        self.leave_out(())

    def leave_out(self, members: Iterable[int]) -> None:
        """These members then have no gradients, so a step neither moves nor counts them."""
        self._left_out = self._left_out.union(itertools.product(members, range(self.size)))
        key = (self._left_out, *map(bool, self._pointers))
        offsets = self._offsets.get(key)
        if offsets is None:
            spots = [
                (index, member * form.strides[0] * form.dtype.itemsize) if there else (-1, 0)
                for member in range(self.count)
                for index, form in enumerate(self.forms)
                for there in [self._pointers[index] and (member, index) not in self._left_out]
            ]
            offsets = _runtime.Offsets([index + 1 for index, _ in spots], [offset for _, offset in spots])
            self._offsets[key] = offsets
        self.table = _runtime.Table(self.layout.forms, offsets, [0, *self._pointers], [])

    def release(self) -> None:
        self.stacks = []

    def tensors(self) -> Sequence[Any]:
        return [
            None if stack is None or (member, index) in self._left_out else stack.detach()[member]
            for member in range(self.count)
            for index, stack in enumerate(self.stacks)
        ]

    def squares(self) -> Tensor:
        """The sum of squares of each member's each gradient, as [K, T]."""
        found = _SQUARES.run((self,), [{}])
        return torch.zeros(self.count, self.size, dtype=torch.float64) if found is None else found.view(self.count, -1)
