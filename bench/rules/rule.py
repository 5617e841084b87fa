"""A user's own rule."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from ..optim.sides import LR, on_lists, steps
from ..peers import zeros


def lion(p: Tensor, g: Tensor, m: Tensor, *, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99)) -> None:
    p -= lr * torch.sign(betas[0] * m + (1 - betas[0]) * g)
    m.lerp_(g, 1 - betas[1])


def _foreach(p: list[Tensor], g: list[Tensor], m: list[Tensor]) -> None:
    update = torch._foreach_lerp(m, g, 0.1)
    torch._foreach_sign_(update)
    torch._foreach_add_(p, update, alpha=-LR)
    torch._foreach_lerp_(m, g, 0.01)


def _loop(*columns: list[Tensor]) -> None:
    for p, g, m in zip(*columns):
        p.add_(m.lerp(g, 0.1).sign_(), alpha=-LR)
        m.lerp_(g, 0.01)


@job("a user's rule (Lion)", targets=(3, 8, 2, 1.1))
def users_rule(setting: Setting) -> Contest:
    def ours(flat: fp.FlatParams) -> Any:
        fused, momentum = fp.rule(lion), flat.zeros_like()
        return lambda: fused(flat, flat.grad, momentum, lr=LR)

    def state(weights: list[Tensor]) -> list[list[Tensor]]:
        return [zeros(weights)]

    peers = on_lists(setting, "foreach", _foreach, state)
    peers |= on_lists(dataclasses.replace(setting, compile=False), "loop", _loop, state)
    return steps(setting, ours, peers, 1, 1)
