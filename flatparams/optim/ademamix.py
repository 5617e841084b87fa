"""AdEMAMix."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ..rules.rule import rule
from .adam import corrected_root, update_moments
from .formulas import lesser
from .options import require
from .ported import Ported, ThreeBetas, with_decay


@rule
def ademamix(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, exp_avg_slow: Tensor, *,
    lr: float, betas: ThreeBetas, weight_decay: float, weight_decouple: bool, fixed_decay: bool, alpha: float,
    t_alpha_beta3: float | None, eps: float, maximize: bool, step: int,
) -> None:  # fmt: skip
    """p <- p - lr * (m + alpha * slow) / (sqrt(v) + eps), where `slow` is a mean of g over a much longer time."""
    b1, b2, b3 = betas
    if t_alpha_beta3:  # alpha and the slow mean's half-life rise linearly
        warm = lesser(step / t_alpha_beta3, 1)
        alpha, b3 = alpha * warm, lesser(math.e ** (1 / ((1 - warm) / math.log(b1) + warm / math.log(b3))), b3)
    g = with_decay(p, g, lr, weight_decay, weight_decouple, fixed_decay, maximize)
    update_moments(g, exp_avg, exp_avg_sq, (b1, b2))
    exp_avg_slow.lerp_(g, 1 - b3)
    mixed = exp_avg * (1 / (1 - b1**step)) + alpha * exp_avg_slow
    p.addcdiv_(mixed, corrected_root(exp_avg_sq, b2, step) + eps, value=-lr)


class AdEMAMix(Ported):
    """AdEMAMix (Pagliardini et al., 2024), as in pytorch_optimizer. The paper's decay is `weight_decouple=True`.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.AdEMAMix([weight], lr=0.1, betas=(0.9, 0.999, 0.99), alpha=5).step()
    >>> weight.data
    tensor([0.8950])
    """

    _betas = 3
    _delicate: ClassVar = {"exp_avg_slow": None}  # it would gather the rounding errors of 10,000 steps

    def __init__(
        self, params: Any, lr: Any = 1e-3, betas: Any = (0.9, 0.999, 0.9999), weight_decay: Any = 0.0,
        weight_decouple: bool = False, fixed_decay: bool = False, alpha: Any = 5.0, t_alpha_beta3: Any = None,
        eps: Any = 1e-8, maximize: bool = False, foreach: bool | None = None, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, weight_decay=weight_decay, weight_decouple=weight_decouple, alpha=alpha)
        options.update(fixed_decay=fixed_decay, t_alpha_beta3=t_alpha_beta3, eps=eps, maximize=maximize)
        super().__init__(params, ademamix, foreach=foreach, **options)

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        warmup, betas = group["t_alpha_beta3"] or 0, group["betas"]
        require(warmup >= 0, "t_alpha_beta3", warmup, "a number of steps, or None")
        require(not warmup or (betas[0] and betas[2]), "betas", betas, "above 0, for t_alpha_beta3 to warm them up")
