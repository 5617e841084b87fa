"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..rules.rule import rule
from .bound import Bound
from .optimizer import Builtin


def penalized(g: Tensor, p: Tensor, weight_decay: float) -> Tensor:
    """g + weight_decay * p, also for an infinite weight with no decay. It does not branch, so groups share a kernel."""
    return torch.where(torch.as_tensor(weight_decay == 0), g, g.add(p, alpha=weight_decay))


def descent_direction(p: Tensor, g: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    """The gradient of the loss to minimise, with an L2 penalty."""
    return penalized(-g if maximize else g, p, weight_decay)


@rule
def sgd(
    p: Tensor, g: Tensor, momentum_buffer: Tensor, *,
    lr: float, momentum: float, dampening: float, weight_decay: float, nesterov: bool, maximize: bool, step: int,
) -> None:  # fmt: skip
    """b <- momentum * b + (1 - dampening) * g, undampened at first; p <- p - lr * b."""
    g = descent_direction(p, g, weight_decay, maximize)
    if momentum != 0:
        momentum_buffer.mul_(momentum).add_(g, alpha=1 - dampening * (step > 1))
        g = g.add(momentum_buffer, alpha=momentum) if nesterov else momentum_buffer
    p.add_(g, alpha=-lr)


class SGD(Builtin):
    """`torch.optim.SGD` (Sutskever et al., 2013). Unlike torch's, its state includes the count.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.backward()
    >>> fp.optim.SGD([weight], lr=0.1, momentum=0.9).step()
    >>> weight.data
    tensor([0.9000])
    """

    takes_sparse = True
    _kept_with: ClassVar = {"momentum_buffer": "momentum"}

    def __init__(
        self, params: Any, lr: Any = 1e-3, momentum: Any = 0, dampening: Any = 0, weight_decay: Any = 0,
        nesterov: bool = False, *, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, sgd, nesterov=nesterov, maximize=maximize, **options)

    def _by_rows(self, group: Mapping[str, Any]) -> bool:
        return not (group["momentum"] or group["weight_decay"])

    def _factor(self, group: Mapping[str, Any]) -> float | None:
        return float(group["lr"]) * (1 if group["maximize"] else -1)

    def _allocate(self, bound: Bound, wanted: Mapping[str, Sequence[int]]) -> None:
        super()._allocate(bound, wanted)
        # The count tells the rule that a buffer is new, whenever momentum starts.
        for index in wanted.get("momentum_buffer", ()):
            if bound.groups[bound.grouping.indices[index]]["dampening"]:
                self.state[bound.parameters.objects[index]]["step"].zero_()

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum and no dampening.")
