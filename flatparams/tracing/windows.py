"""A window is how a view sees the memory that it shares: the nodes that read through one, and that write."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import ir
from ..kernels.ir import F64, OTHER, STORAGE, Node
from ..kernels.maps import Map
from ..kernels.ops import ELEMENT
from ..kernels.script import View
from ..kernels.stages import Form, Function, Input, Stage
from .errors import Unfusable
from .sizes import Sizes


class Window(NamedTuple):
    count: int  # type: ignore[assignment]  # of the memory, which is row-major
    map: Map

    def is_dense(self, sizes: Sizes) -> bool:
        """Whether it shows a stretch of the memory, in order."""
        dense = zip(self.map.axes, sizes.strides(self.map.sizes))
        return all(size == 1 or stride == own for (size, stride), own in dense)

    def is_whole(self, sizes: Sizes) -> bool:
        return self.is_dense(sizes) and self.map.numel == self.count

    def read(self, memory: Node, dtype: torch.dtype) -> Node:
        if not memory.axes & ELEMENT:
            return memory
        dtype = memory.attr if memory.op == "decode" else dtype
        raw = ir.encode(memory, dtype)
        return ir.decode(ir.node("view", raw.type, raw, attr=View(self.count, dtype, self.map)), dtype)

    def written(self, memory: Node, value: Node, dtype: torch.dtype, sizes: Sizes) -> Node:
        """The memory after `value` is stored through the window."""
        axes = [(*axis, own) for axis, own in zip(self.map.axes, sizes.strides(self.map.sizes)) if axis[0] != 1]
        if any(size and not stride for size, stride, _ in axes):
            raise Unfusable("writes into an expanded tensor, whose elements share memory", "Call clone() first.", True)
        axes.sort(key=lambda axis: -axis[1])
        if Window(self.count, Map.of(axis[:2] for axis in axes)).is_whole(sizes):
            return Window(self.count, Map.of(axis[::2] for axis in axes)).read(value, dtype)
        sizes.pin()
        arguments = (Input(0), Input(1), *self.map), dict[str, object]()
        function = Function("a write through a view", _scatter, arguments, repr(self.map), True)
        forms = Form((self.count,), dtype), Form(self.map.sizes, dtype)
        return staged(Stage(function, forms, forms[:1]), [memory, value])[0]


def _scatter(memory: Tensor, values: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    result = memory.clone(memory_format=torch.contiguous_format)
    result.as_strided((*result.shape[:-1], *sizes), (*result.stride()[:-1], *strides), offset).copy_(values)
    return result


def staged(stage: Stage, inputs: list[Node]) -> list[Node]:
    raws = (ir.encode(value, form.dtype) for value, form in zip(inputs, stage.inputs))
    made = ir.node("stage", OTHER, *raws, attr=stage)
    return [
        ir.decode(ir.node("output", STORAGE.get(dtype, (OTHER,))[0], made, attr=index), dtype)
        for index, (_, dtype) in enumerate(stage.outputs)
    ]


def lone(element: Node) -> Node:
    """The only element of a tensor, as one value for the parameter."""
    if not element.axes & ELEMENT:
        return element
    return ir.node("reduce", F64, element.to(F64), attr=("max", True, 1)).to(
        F64 if element.type in ir.FLOATS else element.type
    )
