"""A step on the rows that sparse gradients name. They are gathered, stepped with the dense parameters, and put back."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..memory.alias import normal_mode
from ..memory.layout import Layout, describe
from ..memory.operand import Borrowed
from .bound import Bound, Gradients, State

# By a parameter's index: how many of its axes a row is named by, and how many rows there is room for.
Room = Mapping[int, tuple[int, int]]


def _room(rows: int, before: int) -> int:
    """A power of two, which seldom changes, since each has a plan of its own."""
    return before if rows <= before <= 8 * max(rows, 8) else 1 << max(rows - 1, 0).bit_length()


class Rows(Bound):
    """`whole`, with a stand-in for each sparse parameter, its gradient and its state."""

    def __init__(self, whole: Bound, room: Room) -> None:
        vars(self).update(vars(whole), rows=None)
        self.whole, self.room = weakref.proxy(whole), room
        self.stand_ins: dict[int, dict[str | None, Tensor]] = {index: {} for index in room}
        objects = list(whole.parameters.objects)
        for index in room:
            objects[index] = self._stand_in(index, None, objects[index])
            with normal_mode():
                objects[index].grad_dtype = None
                objects[index].grad = torch.zeros_like(objects[index], dtype=whole.parameters.objects[index].grad.dtype)
        self.parameters = Borrowed(dict(zip(whole.layout.names, objects)))
        self.gradients = Gradients(self.parameters, whole.sparse, announces=True)
        self._borrow_state()

    def _stand_in(self, index: int, key: str | None, like: Tensor) -> Tensor:
        axes, rows = self.room[index]
        if key not in self.stand_ins[index]:
            with normal_mode():
                self.stand_ins[index][key] = like.detach().new_zeros(rows, *like.shape[axes:])
        return self.stand_ins[index][key]

    def _borrow_state(self) -> None:
        whole = self.whole
        self.source, self.steps, self._uncounted, operands = whole.operands, whole.steps, None, []
        for operand in map(whole.by_key.get, self.keys):
            objects, blanks = list(operand.objects), list(operand.blank.segments)
            for index in self.room:
                if objects[index] is not None:
                    objects[index] = self._stand_in(index, operand.key, objects[index])
                like = self.parameters.objects[index] if objects[index] is None else objects[index]
                blanks[index] = describe(blanks[index].name, like)
            operands.append(State(operand.key, objects, Layout.of(blanks)))
        self.operands = (self.parameters, self.gradients, *operands, *whole.operands[2 + len(self.keys) :])

    def allocate(self, wanted: Mapping[str, Sequence[int]], initial: Any) -> None:
        self.whole.allocate(wanted, initial)
        self._borrow_state()

    def _pairs(self, index: int) -> list[tuple[Tensor, Tensor]]:
        parameter = self.whole.parameters.objects[index]
        entry = self.state[parameter]
        return [
            ((parameter if key is None else entry[key]).detach(), each) for key, each in self.stand_ins[index].items()
        ]

    def gather(self, gradients: Mapping[int, Tensor]) -> None:
        self.positions = {index: gradient.indices() for index, gradient in gradients.items()}
        for index, positions in self.positions.items():
            count, room = positions.shape[1], self.stand_ins[index][None].grad
            assert room is not None
            room[:count] = gradients[index].values().detach()
            room[count:] = 0
            for tensor, stand_in in self._pairs(index):
                if len(positions) == 1:
                    torch.index_select(tensor, 0, positions[0], out=stand_in[:count])
                else:
                    stand_in[:count] = tensor[tuple(positions)]

    def scatter(self) -> None:
        for index, positions in self.positions.items():
            for tensor, stand_in in self._pairs(index):
                if len(positions) == 1:
                    tensor.index_copy_(0, positions[0], stand_in[: positions.shape[1]])
                else:
                    tensor[tuple(positions)] = stand_in[: positions.shape[1]]


def gathered(whole: Bound, chosen: Sequence[int], aside: Sequence[int]) -> Rows:
    """The rows of the parameters `chosen`. Those `aside` get no rows, so that the step only counts them."""
    objects, last = whole.parameters.objects, whole.rows
    gradients = {index: objects[index].grad.coalesce() for index in chosen}
    room = dict.fromkeys(aside, (1, 0))
    for index, gradient in gradients.items():
        axes, rows = gradient.indices().shape
        room[index] = axes, _room(rows, last.room.get(index, (0, 0))[1] if last else 0)
    if not (last and last.room == room and last.source is whole.operands):
        last = whole.rows = Rows(whole, room)
    last.gather(gradients)
    return last
