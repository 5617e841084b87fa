"""LAMB."""

from __future__ import annotations

import timm.optim
import torch
from torch import Tensor

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from ..peers import recording, zeros
from .sides import LR, adamw_, forms_of, moments, on_lists, steps


def lamb_(
    p: list[Tensor], g: list[Tensor], updates: list[Tensor], m: list[Tensor], v: list[Tensor], count: Tensor
) -> None:
    if torch.compiler.is_compiling():
        updates = [weight.clone() for weight in p]
    else:
        torch._foreach_copy_(updates, p)
    # With these settings, AdamW turns a copy of p into 0.01 * p plus Adam's update.
    adamw_(updates, g, m, v, count, lr=-1.0, weight_decay=0.01 - 1, eps=1e-6, clip=True)
    weight_norms, update_norms = (torch.stack(torch._foreach_norm(each)) for each in (p, updates))
    rates = -LR * torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)
    if rates.is_cuda and not recording():
        # One wait for the numbers costs less than the launch for each tensor that 0-d factors would take.
        torch._foreach_mul_(updates, rates.tolist())
        torch._foreach_add_(p, updates)
    else:
        torch._foreach_addcmul_(p, updates, rates.unbind())


@job("LAMB step", targets=(30, 35, 9, 3))
def lamb(setting: Setting) -> Contest:
    """Both sides clip, as timm does by default."""
    peers = on_lists(setting, "foreach, fused", lamb_, lambda weights: (zeros(weights), *moments(weights)))
    if not setting.graphs:
        peers |= {f"timm, {name}": make for name, make in forms_of(setting, timm.optim.Lamb, lr=LR).items()}
    options = {"lr": LR, "max_grad_norm": 1.0, "capturable": setting.graphs}
    return steps(setting, lambda flat: fp.optim.LAMB(flat, **options).step, peers, 6, 2)
