"""A step on the rows that sparse gradients name. They are gathered, stepped with the dense parameters, and put back."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compat.sparse import entries
from ..memory.alias import normal_mode
from ..memory.layout import Layout, describe
from ..memory.operand import Borrowed
from .bound import Bound, Gradients, State

# By a parameter's index: how many of its axes a row is named by, and how many rows there is room for.
Room = Mapping[int, tuple[int, int]]


def _room(rows: int, before: int) -> int:
    """A power of two, which seldom changes, since each has a plan of its own."""
    return before if rows <= before <= 8 * max(rows, 8) else 1 << max(rows - 1, 0).bit_length()


@functools.lru_cache(maxsize=256)
def _records_at(address: int, rows: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), f"V{size // rows}")


def _records(tensor: Tensor) -> np.ndarray:
    """A contiguous tensor with each row as one item, which NumPy puts back in a third of the time of `index_copy_`.

    `Tensor.numpy` would forbid resizing its storage from then on.
    """
    return _records_at(tensor.data_ptr(), tensor.shape[0], tensor.nbytes)


class Merged(NamedTuple):
    """A sparse gradient with each row once, in order: `values`, or those that `firsts` picks plus the `repeats`."""

    positions: Tensor
    values: Tensor
    firsts: np.ndarray | None = None
    repeats: tuple[Tensor, Tensor] | None = None  # the rows that they add to, and where they lie in `values`

    @classmethod
    def of(cls, gradient: Tensor) -> Merged:
        """On a CPU, while few rows repeat, NumPy's sort makes this quicker than `coalesce`."""
        positions, values = entries(gradient)
        count = positions.shape[1]
        bits = count.bit_length()
        if gradient.is_cpu and positions.shape[0] == 1 and values.numel() and gradient.shape[0] < 1 << 62 - bits:
            keys = np.sort(positions.numpy()[0] << bits | np.arange(count))
            rows, order = keys >> bits, keys & (1 << bits) - 1
            again = (same := rows[1:] == rows[:-1]).nonzero()[0]
            if not len(again):
                return cls(torch.from_numpy(rows[None]), values.contiguous(), order)
            if 8 * len(again) < count:
                new = np.empty(count, bool)
                new[0], new[1:] = True, ~same
                repeats = torch.from_numpy(again - np.arange(len(again))), torch.from_numpy(order[1:][again])
                return cls(torch.from_numpy(rows[new][None]), values.contiguous(), order[new], repeats)
        return cls(*entries(gradient.coalesce()))

    def write(self, rows: Tensor) -> None:
        if self.firsts is None:
            rows.copy_(self.values)
        else:
            _records(self.values).take(self.firsts, out=_records(rows), mode="clip")
        if self.repeats:
            rows.index_add_(0, self.repeats[0], self.values.index_select(0, self.repeats[1]))


class Rows(Bound):
    """`whole`, with a stand-in for each sparse parameter, its gradient and its state."""

    def __init__(self, whole: Bound, room: Room) -> None:
        vars(self).update(vars(whole), rows=None)
        self.whole, self.room = weakref.proxy(whole), room
        self.stand_ins: dict[int, dict[str | None, Tensor]] = {index: {} for index in room}
        self._filled: dict[int, int] = {}  # how many rows of each gradient may not be zero
        self._moved: list[tuple[Tensor, Any, Any, Any]] = []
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
        self.source, self.steps, operands = whole.operands, whole.steps, []
        self.layouts = [operand.layout for operand in whole.operands[2 : 2 + len(whole.keys)]]
        for operand in map(whole.by_key.get, self.keys):
            objects, blanks = list(operand.objects), list(operand.blank.segments)
            for index in self.room:
                block = 0 if objects[index] is None else blanks[index].block
                if block and (self.room[index][0] > 1 or objects[index].ndim < 3):
                    raise ValueError(
                        f"The sparse gradient of {blanks[index].name!r} cuts through the blocks of its 8-bit state. "
                        "Put it in a group with another state_dtype. Nothing was changed."
                    )
                if objects[index] is not None:
                    objects[index] = self._stand_in(index, operand.key, objects[index])
                like = self.parameters.objects[index] if objects[index] is None else objects[index]
                blanks[index] = describe(blanks[index].name, like)._replace(block=block)
            operands.append(State(operand.key, objects, Layout.of(blanks)))
        self.operands = (self.parameters, self.gradients, *operands, *whole.operands[2 + len(self.keys) :])

    def allocate(self, wanted: Mapping[str, Sequence[int]], initial: Any) -> None:
        self.whole.allocate(wanted, initial)
        self._borrow_state()

    def gather(self, gradients: Mapping[int, Merged]) -> None:
        self._moved = []
        for index, gradient in gradients.items():
            parameter, stand_ins = self.whole.parameters.objects[index], self.stand_ins[index]
            positions, room, entry = gradient.positions, stand_ins[None].grad, self.state[parameter]
            assert room is not None
            count = positions.shape[1]
            if room.dtype != gradient.values.dtype:
                room = stand_ins[None].grad = room.to(gradient.values.dtype)
            gradient.write(room[:count])
            if count < self._filled.get(index, 0):
                room[count:] = 0
            self._filled[index] = count
            numbers = positions.numpy()[0] if positions.shape[0] == 1 and positions.is_cpu and count else None
            # They are sorted. Torch's indexing raises for those out of range.
            numbers = numbers if numbers is not None and 0 <= numbers[0] <= numbers[-1] < parameter.shape[0] else None
            for key, stand_in in stand_ins.items():
                tensor = parameter if key is None else entry[key]
                if numbers is not None and tensor.is_cpu and tensor.is_contiguous() and tensor.numel():
                    table, rows = _records(tensor), _records(stand_in)[:count]
                    table.take(numbers, out=rows, mode="clip")
                    self._moved.append((tensor, table, numbers, rows))
                else:
                    where = tuple(positions)
                    stand_in[:count] = tensor.detach()[where]
                    self._moved.append((tensor, None, where, stand_in[:count]))

    def scatter(self) -> None:
        for tensor, table, where, rows in self._moved:
            if table is None:
                tensor.detach()[where] = rows
            else:
                table.put(where, rows)
                torch.autograd.graph.increment_version(tensor)
        self._moved = []


def gathered(whole: Bound, chosen: Sequence[int], aside: Sequence[int]) -> Rows:
    """The rows of the parameters `chosen`. Those `aside` get no rows, so that the step only counts them."""
    objects, last = whole.parameters.objects, whole.rows
    gradients = {index: Merged.of(objects[index].grad) for index in chosen}
    room = dict.fromkeys(aside, (1, 0))
    for index, gradient in gradients.items():
        axes, rows = gradient.positions.shape
        room[index] = axes, _room(rows, last.room.get(index, (0, 0))[1] if last else 0)
    layouts = [operand.check() for operand in whole.operands[2 : 2 + len(whole.keys)]]
    if not (last and last.room == room and last.source is whole.operands and last.layouts == layouts):
        last = whole.rows = Rows(whole, room)
    last.gather(gradients)
    return last
