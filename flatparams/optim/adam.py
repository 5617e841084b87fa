"""Adam and its variants."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..rules.rule import PerParameter, rule
from .optimizer import Builtin
from .sgd import descent_direction

Betas = tuple[float, float]


def decayed(p: Tensor, g: Tensor, lr: float, weight_decay: float, decoupled: bool, maximize: bool) -> Tensor:
    """Applies weight decay, to the weights if it is decoupled and else to the gradient, and returns the gradient."""
    if not decoupled:
        return descent_direction(p, g, weight_decay, maximize)
    p *= 1 - lr * weight_decay
    return -g if maximize else g


def update_moments(g: Tensor, m: Tensor, v: Tensor, betas: Betas) -> None:
    m.lerp_(g, 1 - betas[0])
    v.mul_(betas[1]).addcmul_(g, g, value=1 - betas[1])


def corrected_root(v: Tensor, beta: float, step: int) -> Tensor:
    """sqrt(v / (1 - beta ** step)), with the division outside the loop over elements."""
    return v.sqrt() * (1 / math.sqrt(1 - beta**step))


@rule
def adam(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, max_exp_avg_sq: Tensor, *,
    lr: float, betas: Betas, eps: float, weight_decay: float,
    amsgrad: bool, maximize: bool, decoupled_weight_decay: bool, step: int,
) -> None:  # fmt: skip
    """p <- p - lr * m / (sqrt(v) + eps), with m and v the bias-corrected means of g and of its square."""
    g = decayed(p, g, lr, weight_decay, decoupled_weight_decay, maximize)
    update_moments(g, exp_avg, exp_avg_sq, betas)
    v = max_exp_avg_sq.clamp_(min=exp_avg_sq) if amsgrad else exp_avg_sq
    p.addcdiv_(exp_avg, corrected_root(v, betas[1], step) + eps, value=-lr / (1 - betas[0] ** step))


@rule
def adamax(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_inf: Tensor, *,
    lr: float, betas: Betas, eps: float, weight_decay: float, maximize: bool, step: int,
) -> None:  # fmt: skip
    """Adam with a decaying maximum of |g| in place of sqrt(v)."""
    g = descent_direction(p, g, weight_decay, maximize)
    exp_avg.lerp_(g, 1 - betas[0])
    exp_inf.mul_(betas[1]).clamp_(min=g.abs() + eps)
    p.addcdiv_(exp_avg, exp_inf, value=-lr / (1 - betas[0] ** step))


@rule
def nadam(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, mu_product: PerParameter, *,
    lr: float, betas: Betas, eps: float, weight_decay: float, momentum_decay: float,
    decoupled_weight_decay: bool, maximize: bool, step: int,
) -> None:  # fmt: skip
    """Adam with Nesterov momentum, whose coefficient mu rises with the step."""
    g = decayed(p, g, lr, weight_decay, decoupled_weight_decay, maximize)
    mu, mu_next = (betas[0] * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
    mu_product *= mu
    update_moments(g, exp_avg, exp_avg_sq, betas)
    ahead = g * ((1 - mu) / (1 - mu_product)) + exp_avg * (mu_next / (1 - mu_product * mu_next))
    p.addcdiv_(ahead, corrected_root(exp_avg_sq, betas[1], step) + eps, value=-lr)


@rule
def radam(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *,
    lr: float, betas: Betas, eps: float, weight_decay: float, decoupled_weight_decay: bool, maximize: bool, step: int,
) -> None:  # fmt: skip
    """Momentum alone while the variance of Adam's step size is intractable (rho <= 5), then Adam, rectified."""
    g = decayed(p, g, lr, weight_decay, decoupled_weight_decay, maximize)
    update_moments(g, exp_avg, exp_avg_sq, betas)
    correction = 1 - betas[1] ** step
    limit = 2 / (1 - betas[1]) - 1
    rho = limit - 2 * step * betas[1] ** step / correction
    r, r_limit = max(rho, 5), max(limit, 5)
    rectifier = math.sqrt((r - 4) * (r - 2) * r_limit / ((r_limit - 4) * (r_limit - 2) * r))
    scale = torch.where(rho > 5, rectifier * math.sqrt(correction) / (exp_avg_sq.sqrt() + eps), 1.0)  # type: ignore[call-overload]
    p.addcmul_(exp_avg, scale, value=-lr / (1 - betas[0] ** step))


class Adam(Builtin):
    """`torch.optim.Adam` (Kingma and Ba, 2015).

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.Adam([weight], lr=0.1).step()
    >>> weight.data
    tensor([0.9000])
    """

    _kept_with: ClassVar = {"max_exp_avg_sq": "amsgrad"}

    def __init__(
        self, params: Any, lr: Any = 1e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-8, weight_decay: Any = 0,
        amsgrad: bool = False, *, maximize: bool = False, decoupled_weight_decay: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        super().__init__(params, adam, decoupled_weight_decay=decoupled_weight_decay, **options)


class AdamW(Adam):
    """`torch.optim.AdamW` (Loshchilov and Hutter, 2019).

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.AdamW([weight], lr=0.1, weight_decay=0.5).step()
    >>> weight.data
    tensor([0.8500])
    """

    def __init__(
        self, params: Any, lr: Any = 1e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-8, weight_decay: Any = 1e-2,
        amsgrad: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class Adamax(Builtin):
    """`torch.optim.Adamax` (Kingma and Ba, 2015).

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.Adamax([weight], lr=0.1).step()
    >>> weight.data
    tensor([0.9000])
    """

    def __init__(
        self, params: Any, lr: Any = 2e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-8, weight_decay: Any = 0,
        foreach: bool | None = None, *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach, maximize=maximize)
        super().__init__(params, adamax, **options)


class NAdam(Builtin):
    """`torch.optim.NAdam` (Dozat, 2016).

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.NAdam([weight], lr=0.1).step()
    >>> weight.data
    tensor([0.8944])
    """

    def __init__(
        self, params: Any, lr: Any = 2e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-8, weight_decay: Any = 0,
        momentum_decay: Any = 4e-3, decoupled_weight_decay: bool = False, *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
        super().__init__(params, nadam, decoupled_weight_decay=decoupled_weight_decay, maximize=maximize, **options)

    def _initial(self, key: str, group: Mapping[str, Any]) -> float:
        return float(key == "mu_product")


class RAdam(Builtin):
    """`torch.optim.RAdam` (Liu et al., 2020).

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.RAdam([weight], lr=0.1).step()
    >>> weight.data
    tensor([0.9000])
    """

    def __init__(
        self, params: Any, lr: Any = 1e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-8, weight_decay: Any = 0,
        decoupled_weight_decay: bool = False, *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, radam, decoupled_weight_decay=decoupled_weight_decay, **options)
