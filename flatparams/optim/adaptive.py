"""The adaptive optimizers that came before Adam."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..ensemble.stacked import stack_of
from ..rules.rule import rule
from .bound import Bound
from .optimizer import Builtin
from .sgd import descent_direction


@rule
def adagrad(
    p: Tensor, g: Tensor, sum: Tensor, *,
    lr: float, lr_decay: float, weight_decay: float, eps: float, maximize: bool, step: int,
) -> None:  # fmt: skip
    """p <- p - lr * g / (sqrt(sum of g ** 2) + eps)."""
    g = descent_direction(p, g, weight_decay, maximize)
    sum.addcmul_(g, g)
    p.addcdiv_(g, sum.sqrt() + eps, value=-lr / (1 + (step - 1) * lr_decay))


@rule
def rmsprop(
    p: Tensor, g: Tensor, square_avg: Tensor, momentum_buffer: Tensor, grad_avg: Tensor, *,
    lr: float, alpha: float, eps: float, weight_decay: float, momentum: float, centered: bool, maximize: bool,
) -> None:  # fmt: skip
    """p <- p - lr * g / (sqrt(mean of g ** 2) + eps); centred, the mean is a variance."""
    g = descent_direction(p, g, weight_decay, maximize)
    v = square_avg.mul_(alpha).addcmul_(g, g, value=1 - alpha)
    if centered:
        v = v - grad_avg.lerp_(g, 1 - alpha) ** 2
    update = g / (v.sqrt() + eps)
    if momentum > 0:
        update = momentum_buffer.mul_(momentum).add_(update)
    p.add_(update, alpha=-lr)


@rule
def adadelta(
    p: Tensor, g: Tensor, square_avg: Tensor, acc_delta: Tensor, *,
    lr: float, rho: float, eps: float, weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    """delta = g * RMS(earlier deltas) / RMS(g); p <- p - lr * delta."""
    g = descent_direction(p, g, weight_decay, maximize)
    square_avg.mul_(rho).addcmul_(g, g, value=1 - rho)
    delta = ((acc_delta + eps) / (square_avg + eps)).sqrt() * g
    acc_delta.mul_(rho).addcmul_(delta, delta, value=1 - rho)
    p.add_(delta, alpha=-lr)


class Adagrad(Builtin):
    """`torch.optim.Adagrad` (Duchi et al., 2011). As there, the state exists from the start.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.Adagrad([weight], lr=0.1).step()
    >>> weight.data
    tensor([0.9000])
    """

    takes_sparse = True

    def __init__(
        self, params: Any, lr: Any = 1e-2, lr_decay: Any = 0, weight_decay: Any = 0, initial_accumulator_value: Any = 0,
        eps: Any = 1e-10, foreach: bool | None = None, *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps, foreach=foreach, maximize=maximize)
        super().__init__(params, adagrad, initial_accumulator_value=initial_accumulator_value, **options)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if not any(p.is_meta or torch.nn.parameter.is_lazy(p) or stack_of(p) for p in parameters):
            bound = Bound(self)
            bound.allocate({"sum": range(len(bound.layout.segments))}, self._initial)

    def _other_options(self) -> set[str]:
        return {"initial_accumulator_value"}

    def _initial(self, key: str, group: Mapping[str, Any]) -> float:
        return group["initial_accumulator_value"] if key == "sum" else 0.0

    def _by_rows(self, group: Mapping[str, Any]) -> bool:
        return not group["weight_decay"]

    def share_memory(self) -> None:
        """Moves the sums to memory that other processes can share."""
        for state in self.state.values():
            state["sum"] = state["sum"].clone().share_memory_()


class RMSprop(Builtin):
    """`torch.optim.RMSprop` (Hinton, 2012; centred as in Graves, 2013).

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.RMSprop([weight], lr=0.01).step()
    >>> weight.data
    tensor([0.9000])
    """

    _kept_with: ClassVar = {"momentum_buffer": "momentum", "grad_avg": "centered"}
    # A centred variance is the difference of these two. Rounding makes it negative, and its root NaN.
    _delicate: ClassVar = {"square_avg": "centered", "grad_avg": "centered"}

    def __init__(
        self, params: Any, lr: Any = 1e-2, alpha: Any = 0.99, eps: Any = 1e-8, weight_decay: Any = 0, momentum: Any = 0,
        centered: bool = False, capturable: bool = False, foreach: bool | None = None, maximize: bool = False,
        differentiable: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered)
        options.update(capturable=capturable, foreach=foreach, maximize=maximize, differentiable=differentiable)
        super().__init__(params, rmsprop, **options)


class Adadelta(Builtin):
    """`torch.optim.Adadelta` (Zeiler, 2012).

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.Adadelta([weight]).step()
    >>> weight.data
    tensor([0.9968])
    """

    def __init__(
        self, params: Any, lr: Any = 1.0, rho: Any = 0.9, eps: Any = 1e-6, weight_decay: Any = 0,
        foreach: bool | None = None, *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach, maximize=maximize)
        super().__init__(params, adadelta, **options)
