"""What MeZO and SAM share: moving the weights, evaluating a closure there, and coming back exactly."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..compat.dynamo import untraced
from ..execution.planning import Grouping
from ..memory.clock import Clock
from ..memory.modules import ParametersOperand
from ..memory.operand import Borrowed, GradientOperand, Operand
from ..memory.owned import Owned
from ..vectors.arithmetic import COPY, NO_NUMBERS
from ..vectors.vector import like

_requires_grad = operator.attrgetter("requires_grad")


class Kept:
    """A copy of an operand, in memory that serves every step."""

    def __init__(self, source: Operand, device: Any = None) -> None:
        self.source, self.device = source, device
        self.layout: Any = None
        # A kernel that writes the copy bumps this tensor's version before Python can see a Ctrl-C.
        with torch.inference_mode(False):
            self._witness = torch.empty(0, device="cpu")
        self._version = 0

    def prepare(self) -> Owned:
        """The memory for a kernel to save the operand in. Until one has, `restore` does nothing."""
        if self.source.check() is not self.layout:
            self.memory = Owned.allocate(like(self.source.layout, device=self.device, pinned=True))
            self.memory.watchers.append(self._witness)
            self.layout = self.source.layout
        self._version = self._witness._version
        return self.memory

    def save(self) -> None:
        memory = self.prepare()
        if self.layout.segments:
            COPY.run((memory, self.source), NO_NUMBERS)

    def restore(self) -> None:
        if self._witness._version != self._version:
            COPY.run((self.source, self.memory), NO_NUMBERS)


class Moving:
    """Those of an optimizer's parameters that are not frozen."""

    def __init__(self, listed: Borrowed, groups: Sequence[int] | None, frozen_too: bool, device: Any = None) -> None:
        self._listed, self._flags = listed, bytes(map(_requires_grad, listed.objects))
        indices = tuple(index for index, flag in enumerate(self._flags) if flag or frozen_too)
        if not indices:
            raise ValueError("None of the optimizer's parameters requires grad, so there is nothing to move.")
        self.parameters = listed.subset(indices)
        self.parameters.clock = Clock()
        self.gradients = GradientOperand(self.parameters)
        self.grouping = Grouping([groups[index] for index in indices]) if groups else None
        self.kept = Kept(self.parameters, device)

    def holds(self, listed: Borrowed) -> bool:
        return listed is self._listed and bytes(map(_requires_grad, listed.objects)) == self._flags


@untraced
class Evaluations:
    """Runs a closure twice a step, and lets only the first run change buffers such as BatchNorm's statistics.

    An optimizer is often given parameters alone, so it learns their modules by watching which ones the closure calls.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.replicas: Any = None  # the process group of a DistributedDataParallel that the closure calls
        self._model = model
        self._parameters: Borrowed | None = None

    def _start(self, parameters: Borrowed) -> None:
        self._parameters, self._buffers = parameters, list[Kept]()
        self._homeless = set(map(id, parameters.objects))
        self._placed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._watch = self._model is None or (torch.distributed.is_available() and torch.distributed.is_initialized())
        if self._model is not None:
            self._adopt(self._model)

    def _adopt(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            self.replicas = module.process_group
        if module in self._placed:
            return
        own = self._homeless.intersection(map(id, module.parameters()))
        if own or module is self._model or getattr(module, "track_running_stats", False):
            self._homeless -= own
            self._placed.update(module.modules())
            self._buffers.append(Kept(ParametersOperand(module, (), buffers=True)))

    def first(self, closure: Callable[[], Any], parameters: Borrowed) -> Any:
        if parameters is not self._parameters:
            self._start(parameters)
        loss = self._watched(closure) if self._watch else closure()
        for kept in self._buffers:
            kept.save()
        return loss

    def _watched(self, closure: Callable[[], Any]) -> Any:
        called: list[nn.Module] = []

        def note(module: nn.Module, _: Any) -> None:
            if not torch.compiler.is_compiling():
                called.append(module)

        with nn.modules.module.register_module_forward_pre_hook(note):
            loss = closure()
        for module in called:
            self._adopt(module)
        self._watch = bool(self._homeless)
        return loss

    def second(self, closure: Callable[[], Any]) -> Any:
        try:
            return closure()
        finally:
            for kept in self._buffers:
                kept.restore()


def require_closure(closure: Any, optimizer: str, task: str) -> None:
    if not callable(closure):
        raise TypeError(
            f"{optimizer} evaluates the loss twice a step. Call step(closure), with a function that {task}."
        )


def loss_value(loss: Any) -> float:
    if loss is None or (isinstance(loss, Tensor) and loss.numel() != 1):
        got = None if loss is None else f"shape {tuple(loss.shape)}"
        raise TypeError(f"The closure must return the loss, as one number; got {got}. The weights are unchanged.")
    return loss.item() if isinstance(loss, Tensor) else float(loss)


def require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise ValueError(f"The closure returned a loss of {loss}, so no step was taken. The weights are unchanged.")
