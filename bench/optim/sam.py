"""SAM, without the model's forward and backward passes."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, nn

import flatparams as fp

from ..agreement import agree, same_update
from ..harness import Contest, flat_of, job
from ..models import Setting, trainable

# The length of the excursion, which must show in 16-bit weights.
_RHO = 100.0


class _Idle(torch.optim.Optimizer):
    """A base optimizer that costs nothing, so that what is timed is SAM's own work."""

    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {})

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass

    def step(self, closure: Any = None) -> None:
        pass

    step.hooked = True


class _ForeachSAM:
    """It too restores exactly, and keeps the second pass out of BatchNorm's statistics."""

    def __init__(self, model: nn.Module, rho: float) -> None:
        self.parameters, self.rho, self.base = trainable(model), rho, _Idle(model.parameters())
        self.kept = [torch.empty_like(parameter) for parameter in self.parameters]
        self.norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def step(self, closure: Any) -> None:
        self.base.zero_grad()
        closure()
        with torch.no_grad():
            gradients = [parameter.grad for parameter in self.parameters]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_copy_(self.kept, self.parameters)
            torch._foreach_add_(self.parameters, gradients, alpha=self.rho / (norm.item() + 1e-12))
        momenta = [module.momentum for module in self.norms]
        for module in self.norms:
            module.momentum = 0.0
        self.base.zero_grad()
        closure()
        for module, momentum in zip(self.norms, momenta):
            module.momentum = momentum
        with torch.no_grad():
            torch._foreach_copy_(self.parameters, self.kept)
        self.base.step()


@job("SAM overhead", targets=(2, 2, 2, 1))
def sam(setting: Setting) -> Contest:
    model, twin = (setting.model(gradients=True) for _ in range(2))
    flat_of(model, setting)
    ours, theirs = fp.optim.SAM(model, _Idle, rho=_RHO), _ForeachSAM(twin, rho=_RHO)

    def perturbed(optimizer: Any, its_model: nn.Module) -> list[Tensor]:
        seen: collections.deque[list[Tensor]] = collections.deque(maxlen=1)
        optimizer.step(lambda: seen.append([each.detach().clone() for each in trainable(its_model)]) or 0.0)
        return seen[0]

    def check() -> None:
        seen = trainable(model)
        same_excursion = same_update(seen.copy, lambda: perturbed(theirs, twin), tolerance=1e-3)
        seen[:] = perturbed(ours, model)
        same_excursion()
        agree(trainable(model), trainable(twin), 0)

    size = sum(parameter.nbytes for parameter in trainable(model))
    return Contest(
        lambda: ours.step(float), {"foreach": lambda: theirs.step(float)}, check, 4 * size, 3 * size, changes=False
    )
