"""Undoes what a backward pass changes besides an optimizer's gradients, so that the pass can be run again."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..memory.shards import local

_LARGEST = 1 << 20  # elements. A larger buffer is a table or a quantized weight, and a copy would defeat the purpose.


def _is_copied(buffer: Tensor) -> bool:
    """Floats of a byte are quantized weights too, and torch cannot compare all of them."""
    plain = type(buffer) is Tensor and buffer.layout is torch.strided and not (buffer.is_nested or buffer.is_meta)
    quantized = buffer.is_floating_point() and buffer.itemsize == 1
    return plain and not quantized and buffer.numel() <= _LARGEST and 0 not in buffer.stride()


class Traces:
    """The gradients of other tensors, and the buffers of the modules that may be recomputed, as they were."""

    def __init__(self, own: Container[int]) -> None:
        self.own = own
        self.gradients: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}
        self.buffers: list[tuple[nn.Module, str, Tensor, int, Tensor | None]] = []

    def note_gradient(self, tensor: Tensor) -> None:
        """Weakly, since a reentrant checkpoint makes a leaf of each activation that it starts from."""
        known = self.gradients.get(id(tensor))
        if id(tensor) not in self.own and (known is None or known[0]() is not tensor):
            self.gradients[id(tensor)] = weakref.ref(tensor), tensor.grad
            tensor.grad = None

    def note_module(self, module: nn.Module) -> None:
        """It may be any live module: one that is half made, lazy or fake, say."""
        for name, buffer in vars(module).get("_buffers", {}).items():
            values = None if buffer is None else local(buffer)
            if isinstance(values, Tensor) and not (nn.parameter.is_lazy(values) or values.is_inference()):
                before = values.detach().clone() if _is_copied(values) else None
                self.buffers.append((module, name, buffer, buffer._version, before))

    def undo(self) -> None:
        for reference, gradient in self.gradients.values():
            if (tensor := reference()) is not None:
                tensor.grad = gradient
        for module, name, buffer, version, before in self.buffers:
            module._buffers[name] = buffer
            if before is None and buffer._version != version:
                raise RuntimeError(
                    f"Recomputing a {type(module).__name__} writes to its buffer {name!r}, which is too large to "
                    "put back after backward_step's first pass. No weight was changed. Use backward() and step()."
                )
            if before is not None and not (before.is_cpu and before.equal(local(buffer))):
                local(buffer).data.copy_(before)  # the graph may have saved it, and checks its version


def _refill(store: Any, before: Any) -> None:
    store.clear()
    (store.update if isinstance(store, dict) else store.extend)(before)


@contextmanager
def undone(
    own: Container[int],
    others: Iterable[Tensor],
    devices: set[torch.device],
    modules: Iterable[nn.Module],
    stores: Iterable[Any],
) -> Iterator[Traces]:
    """`own` has the ids of the parameters whose gradients are the caller's business."""
    traces = Traces(own)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device for device in devices if device.type == "cuda"]))
        stack.callback(traces.undo)
        for tensor in others:
            traces.note_gradient(tensor)
        for module in modules:
            traces.note_module(module)
        for store in stores:
            stack.callback(_refill, store, store.copy())
        yield traces
