"""Adafactor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..rules.rule import rule
from ..rules.state import state
from .description import widened
from .formulas import inverse_root, lesser, rms, unfactored
from .optimizer import Builtin
from .options import require

# Up to this many elements in the last two axes, one root for each is the quicker: 2.5 times on 1 x 1 kernels.
_SMALL = 9


@rule
def adafactor(
    p: Tensor, g: Tensor,
    row_var: Tensor = state(lambda p: p.new_zeros(*p.shape[:-1], 1) if p.ndim > 1 else None, exact=True),
    col_var: Tensor = state(lambda p: p.new_zeros(*p.shape[:-2], 1, p.shape[-1]) if p.ndim > 1 else None, exact=True),
    variance: Tensor = state(unfactored),
    *, lr: float, beta2_decay: float, eps: tuple[float | None, float], d: float, weight_decay: float, maximize: bool,
    step: int,
) -> None:  # fmt: skip
    """u = g / sqrt(v), with v factored into row and column means; p <- p - lr * rms(p) * u / max(1, rms(u) / d)."""
    tiny = torch.finfo(widened(p.dtype)).eps if eps[0] is None else eps[0]
    weight = step**beta2_decay
    if variance is None:
        row_var.lerp_(g.square().mean(-1, keepdim=True), weight)
        col_var.lerp_(g.square().mean(-2, keepdim=True), weight)
        mean = row_var.mean(-2, keepdim=True).clamp(min=tiny)
        small = p.shape[-2] * p.shape[-1] <= _SMALL
        scale = (row_var / mean * col_var).rsqrt() if small else inverse_root(row_var, col_var, mean)
    else:
        scale = variance.lerp_(g.square(), weight).rsqrt()
    update = g * scale.clamp(max=1 / tiny if tiny else math.inf)
    rate = rms(p).clamp(min=eps[1]) * lesser(lr, step**-0.5) / (rms(update) / d).clamp(min=1)
    p.mul_(1 - lr * weight_decay).add_(update * (rate if maximize else -rate))


class Adafactor(Builtin):
    """`torch.optim.Adafactor` (Shazeer and Stern, 2018). A matrix keeps a number for each row and for each column.

    For 16-bit weights it computes in float32, and so `eps[0]` defaults to float32's epsilon, not to theirs.

    >>> weight = torch.ones(2, 3, requires_grad=True)
    >>> optimizer = fp.optim.Adafactor([weight], lr=0.1)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.data[0], optimizer.state[weight]["row_var"].shape
    (tensor([0.9000, 0.9000, 0.9000]), torch.Size([2, 1]))
    """

    def __init__(
        self, params: Any, lr: Any = 1e-2, beta2_decay: Any = -0.8, eps: Any = (None, 1e-3), d: Any = 1.0,
        weight_decay: Any = 0.0, *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, adafactor, **options)

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check({**group, "eps": 0})
        eps = group["eps"]
        pair = isinstance(eps, (tuple, list)) and len(eps) == 2 and eps[1] is not None
        require(pair and min(eps[0] or 0, eps[1]) >= 0, "eps", eps, "a pair, not negative, whose first may be None")
        require(group["beta2_decay"] <= 0, "beta2_decay", group["beta2_decay"], "0 or negative")
        require(group["d"] >= 1, "d", group["d"], "at least 1")
