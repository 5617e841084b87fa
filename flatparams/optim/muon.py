"""Muon."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..rules.rule import rule
from ..tracing.functions.matrices import JORDAN, orthogonalize
from .bound import is_stepped
from .optimizer import Builtin
from .options import require

_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


def direction(g: Tensor, momentum_buffer: Tensor, momentum: float, nesterov: bool) -> Tensor:
    """Updates the momentum, and returns what is to be orthogonalized."""
    momentum_buffer.lerp_(g, 1 - momentum)
    return (g.lerp(momentum_buffer, momentum) if nesterov else momentum_buffer).bfloat16()


def adjustment(matrices: Tensor, adjust_lr_fn: str | None) -> float:
    """The factor on the learning rate for matrices of this shape."""
    rows, columns = matrices.shape[-2:]
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    ratio = rows / max(columns, 1)
    return math.sqrt(ratio if adjust_lr_fn == "spectral_unclamped" else max(1, ratio))


@rule
def muon(
    p: Tensor, g: Tensor, momentum_buffer: Tensor, *,
    lr: float, weight_decay: float, momentum: float, nesterov: bool, ns_coefficients: Any, eps: float, ns_steps: int,
    adjust_lr_fn: str | None,
) -> None:  # fmt: skip
    """p <- p - lr * U V', where U S V' is the momentum."""
    update = orthogonalize(direction(g, momentum_buffer, momentum, nesterov), ns_steps, ns_coefficients, eps=eps)
    p.mul_(1 - lr * weight_decay).add_(update, alpha=-lr * adjustment(p, adjust_lr_fn))


muon_apply = muon  # the name in optimizers that release 0.1 pickled


def check_iteration(group: Mapping[str, Any]) -> None:
    require(group["adjust_lr_fn"] in _ADJUSTMENTS, "adjust_lr_fn", group["adjust_lr_fn"], f"one of {_ADJUSTMENTS}")
    steps = group["ns_steps"]
    require(isinstance(steps, int) and 0 <= steps < 100, "ns_steps", steps, "an integer below 100")
    orthogonalize(torch.ones(1, 1), 0, group["ns_coefficients"])  # raises for those that it does not take


class Muon(Builtin):
    """`torch.optim.Muon` (Jordan et al., 2024): momentum, orthogonalized in bfloat16. It takes matrices only.

    `MuonAdamW` takes a whole model. `ns_coefficients` may be any that `fp.orthogonalize` takes.

    >>> layer = torch.nn.Linear(4, 4)
    >>> optimizer = fp.optim.Muon([layer.weight], lr=0.02)
    """

    def __init__(
        self, params: Any, lr: Any = 1e-3, weight_decay: Any = 0.1, momentum: Any = 0.95, nesterov: bool = True,
        ns_coefficients: Any = JORDAN, eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, eps=eps)
        options.update(ns_coefficients=ns_coefficients, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        super().__init__(params, muon, **options)

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        check_iteration(group)
        for parameter in group["params"]:
            if is_stepped(parameter) and parameter.ndim != 2:
                name = self._model.names.get(parameter, ["a parameter"])[0]
                raise ValueError(
                    f"Muon takes only matrices, and {name} has shape {tuple(parameter.shape)}. "
                    "Give it to another optimizer, or the whole model to MuonAdamW."
                )
