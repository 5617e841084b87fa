"""Terms that several optimizers' rules share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def lesser(a: Any, b: Any) -> Any:
    """`min`, also of a learning rate or a count that lies on the device."""
    if isinstance(a, Tensor):
        return a.clamp(max=b)
    return b.clamp(max=a) if isinstance(b, Tensor) else min(a, b)


def rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


def inverse_root(rows: Tensor, columns: Tensor, mean: Tensor) -> Tensor:
    """1 / sqrt(rows * columns / mean), with a root for each row and column and none for each element."""
    return (rows / mean).rsqrt() * columns.rsqrt()


def unfactored(p: Tensor) -> Tensor | None:
    """Zeros for the mean square of a tensor that has no rows and columns to factor it by."""
    return torch.zeros_like(p) if p.ndim < 2 else None
