"""A sparse tensor's entries as they lie. The public `indices()` and `values()` ask for coalescing first."""

from __future__ import annotations

from torch import Tensor


def entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices, which may repeat, and its values."""
    if hasattr(tensor, "_indices") and hasattr(tensor, "_values"):
        return tensor._indices(), tensor._values()
    tensor = tensor.detach().coalesce()
    return tensor.indices(), tensor.values()
