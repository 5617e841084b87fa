"""SAM's move to the worst point nearby, with each member's own norm."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...ensemble.stacked import stack_of
from ..description import widened


def is_stack(parameters: Sequence[Tensor]) -> bool:
    stacks = list(map(stack_of, parameters))
    if any(stacks) and (not all(stacks) or len(set(map(len, parameters))) > 1):
        raise ValueError("SAM moves each member of a stack by itself, so it takes no other parameters beside one.")
    return any(stacks)


@torch.no_grad()
def ascend_members(parameters: Sequence[Tensor], rho: float, adaptive: bool) -> None:
    moved = [(p, p.grad.to_dense().to(widened(p.dtype))) for p in parameters if p.grad is not None]
    sizes = [torch.where(p.isfinite(), p, 0.0) if adaptive else 1.0 for p, _ in moved]
    squares = [(size * g).reshape(len(g), -1).square().sum(1) for size, (_, g) in zip(sizes, moved)]
    norms = torch.stack(squares).sum(0).sqrt() if squares else torch.zeros(())
    for size, (p, g) in zip(sizes, moved):
        norm = norms.view(-1, *[1] * (p.ndim - 1))
        p.copy_(torch.where(norm < math.inf, p + size * size * g * (rho / (norm + 1e-12)), p))
