"""LAMB."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..rules.rule import rule
from .adam import Betas, corrected_root
from .lion import cautious
from .optimizer import Builtin
from .sgd import penalized


@rule
def lamb(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *,
    lr: float, bias_correction: bool, betas: Betas, eps: float, weight_decay: float, grad_averaging: bool,
    trust_clip: bool, always_adapt: bool, caution: bool, decoupled_decay: bool, step: int,
) -> None:  # fmt: skip
    """u = Adam's update + weight_decay * p; p <- p - lr * u * |p| / |u|, with each parameter's own norms."""
    exp_avg.mul_(betas[0]).add_(g, alpha=1 - betas[0] if grad_averaging else 1)
    exp_avg_sq.mul_(betas[1]).addcmul_(g, g, value=1 - betas[1])
    b1, b2 = betas if bias_correction else (0, 0)
    update = exp_avg * (1 / (1 - b1**step)) / (corrected_root(exp_avg_sq, b2, step) + eps)
    update = cautious(update, g) if caution else update
    if decoupled_decay:
        p *= 1 - lr * weight_decay
    else:
        update = penalized(update, p, weight_decay)
    trust: Any = 1
    if always_adapt or weight_decay != 0:
        weight_norm, update_norm = p.norm(), update.norm()
        trust = torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
        trust = trust.clamp(max=1) if trust_clip else trust
    p.add_(update, alpha=-lr * trust)


class LAMB(Builtin):
    """LAMB (You et al., 2020), as in timm.

    timm clips gradients by default: pass `max_grad_norm=1.0` for that. It counts steps for each group, and this
    for each parameter.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.LAMB([weight], lr=0.1).step()
    >>> weight.data
    tensor([0.9000])
    """

    def __init__(
        self, params: Any, lr: Any = 1e-3, bias_correction: bool = True, betas: Any = (0.9, 0.999), eps: Any = 1e-6,
        weight_decay: Any = 0.01, grad_averaging: bool = True, max_grad_norm: float | None = None,
        trust_clip: bool = False, always_adapt: bool = False, caution: bool = False, decoupled_decay: bool = False,
        **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        options.update(grad_averaging=grad_averaging, max_grad_norm=max_grad_norm, trust_clip=trust_clip)
        super().__init__(
            params, lamb, always_adapt=always_adapt, caution=caution, decoupled_decay=decoupled_decay, **options
        )
