"""Adam on the rows that a sparse gradient names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..rules.rule import rule
from .adam import Betas
from .bound import Bound
from .optimizer import Builtin


@rule
def sparse_adam(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *,
    lr: float, betas: Betas, eps: float, maximize: bool, step: int,
) -> None:  # fmt: skip
    """p <- p - lr * sqrt(1 - b2 ** t) / (1 - b1 ** t) * m / (sqrt(v) + eps), with m and v the means of g and g ** 2."""
    exp_avg.lerp_(-g if maximize else g, 1 - betas[0])
    exp_avg_sq.lerp_(g * g, 1 - betas[1])
    p.addcdiv_(exp_avg, exp_avg_sq.sqrt() + eps, value=-lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step))


class SparseAdam(Builtin):
    """`torch.optim.SparseAdam`: only the rows in a gradient move, and only their moments decay.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([1])).backward()
    >>> fp.optim.SparseAdam(table, lr=0.1).step()
    >>> table.weight.data.flatten()
    tensor([1.0000, 0.9000, 1.0000])
    """

    takes_sparse = True

    def __init__(
        self, params: Any, lr: Any = 1e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-8, maximize: bool = False,
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(params, sparse_adam, lr=lr, betas=betas, eps=eps, maximize=maximize, **options)

    def _by_rows(self, group: Mapping[str, Any]) -> bool:
        return True

    def _bind(self) -> Bound:
        bound = super()._bind()
        for index, (name, parameter) in enumerate(zip(bound.layout.names, bound.parameters.objects)):
            if parameter.grad is not None and not parameter.grad.is_sparse:
                raise RuntimeError(f"{name!r} has a dense gradient. Give it to Adam. Nothing was changed.")
            bound.sparse.add(index)
        return bound
