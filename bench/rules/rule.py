"""A user's own rule."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch import Tensor

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from ..optim.sides import compiled, steps


def lion(p: Tensor, g: Tensor, m: Tensor, *, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99)) -> None:
    p -= lr * torch.sign(betas[0] * m + (1 - betas[0]) * g)
    m.lerp_(g, 1 - betas[1])


@job("a user's rule (Lion)", targets=(3, 8, 2, 1.1))
def users_rule(setting: Setting) -> Contest:
    def ours(flat: fp.FlatParams) -> Any:
        fused, momentum = fp.rule(lion), flat.zeros_like()
        return lambda: fused(flat, flat.grad, momentum, lr=1e-4)

    def lists(parameters: list[Tensor]) -> tuple[list[Tensor], ...]:
        return [p.detach() for p in parameters], [p.grad for p in parameters], [torch.zeros_like(p) for p in parameters]

    def foreach(p: list[Tensor], g: list[Tensor], m: list[Tensor]) -> None:
        update = torch._foreach_lerp(m, g, 0.1)
        torch._foreach_sign_(update)
        torch._foreach_add_(p, update, alpha=-1e-4)
        torch._foreach_lerp_(m, g, 0.01)

    def loop(*columns: list[Tensor]) -> None:
        for row in zip(*columns):
            lion(*row)

    forms = {"foreach": foreach, "loop": loop}
    if os.environ.get("BENCH_COMPILE"):
        forms["torch.compile"] = compiled(foreach if setting.device != "cpu" else loop)
    peers = {name: lambda weights, form=form: functools.partial(form, *lists(weights)) for name, form in forms.items()}
    return steps(setting, ours, peers, 1, 1)
