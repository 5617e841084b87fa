"""Undoes what a backward pass changes besides an optimizer's gradients, so that the pass can be run again."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

_LARGEST = 1 << 20  # elements. A larger buffer is a table or a quantized weight, and a copy would defeat the purpose.


class Traces:
    """The gradients of other tensors, and the buffers of the modules that are recomputed, as they were."""

    def __init__(self, own: Container[int]) -> None:
        self.own = own
        self.gradients: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}
        self.buffers: dict[nn.Module, list[tuple[str, Tensor, int, Tensor | None]]] = {}

    def note_gradient(self, tensor: Tensor) -> None:
        """Weakly, since a reentrant checkpoint makes a leaf of each activation that it starts from."""
        known = self.gradients.get(id(tensor))
        if id(tensor) not in self.own and (known is None or known[0]() is not tensor):
            self.gradients[id(tensor)] = weakref.ref(tensor), tensor.grad
            tensor.grad = None

    def note_module(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and module not in self.buffers:
            self.buffers[module] = [
                (name, buffer, buffer._version, buffer.detach().clone() if buffer.numel() <= _LARGEST else None)
                for name, buffer in module.named_buffers(recurse=False)
            ]

    def undo(self) -> None:
        for reference, gradient in self.gradients.values():
            if (tensor := reference()) is not None:
                tensor.grad = gradient
        for module, buffers in self.buffers.items():
            for name, buffer, version, before in buffers:
                module._buffers[name] = buffer
                if before is not None and 0 not in buffer.stride():
                    buffer.data.copy_(before)  # the graph may have saved it, and checks its version
                elif buffer._version != version:
                    raise RuntimeError(
                        f"Recomputing a {type(module).__name__} writes to its buffer {name!r}, which is too large to "
                        "put back after backward_step's first pass. No weight was changed. Use backward() and step()."
                    )


@contextmanager
def undone(
    own: Container[int], others: Iterable[Tensor], devices: set[torch.device], modules: bool
) -> Iterator[Traces]:
    """`own` has the ids of the parameters whose gradients are the caller's business."""
    traces = Traces(own)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device for device in devices if device.type == "cuda"]))
        stack.callback(traces.undo)
        for tensor in others:
            traces.note_gradient(tensor)
        if modules:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(traces.note_module))
        yield traces
