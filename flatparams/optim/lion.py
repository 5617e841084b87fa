"""Lion."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..rules.rule import rule
from .adam import Betas, decayed
from .optimizer import Builtin


def cautious(update: Tensor, g: Tensor) -> Tensor:
    """Keeps the part of an update that agrees with the gradient, rescaled (Liang et al., 2024)."""
    agrees = (update * g > 0).to(g.dtype)
    return update * (agrees / agrees.mean().clamp(min=1e-3))


@rule
def lion(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    *,
    lr: float,
    betas: Betas,
    weight_decay: float,
    caution: bool,
    maximize: bool,
) -> None:
    """p <- p - lr * sign(b1 * m + (1 - b1) * g); m <- b2 * m + (1 - b2) * g."""
    g = decayed(p, g, lr, weight_decay, True, maximize)
    update = exp_avg.lerp(g, 1 - betas[0]).sign()
    p.add_(cautious(update, g) if caution else update, alpha=-lr)
    exp_avg.lerp_(g, 1 - betas[1])


class Lion(Builtin):
    """Lion (Chen et al., 2023), as in timm.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.Lion([weight], lr=0.1).step()
    >>> weight.data
    tensor([0.9000])
    """

    def __init__(
        self, params: Any, lr: Any = 1e-4, betas: Any = (0.9, 0.99), weight_decay: Any = 0.0, caution: bool = False,
        *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, weight_decay=weight_decay, caution=caution, maximize=maximize)
        super().__init__(params, lion, **options)
