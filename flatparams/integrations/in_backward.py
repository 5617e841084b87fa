"""What the trainers that step inside backward share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def prepared(wrapped: Any, max_grad_norm: float | None, scaler: Any) -> Iterator[Any]:
    """The optimizer in a trainer's wrapper, which takes over the clipping, since the trainer will see no gradient."""
    optimizer = getattr(wrapped, "optimizer", wrapped)
    if not hasattr(optimizer, "backward_step"):
        raise TypeError(f"Stepping in backward needs an optimizer from fp.optim; got {type(optimizer).__name__}.")
    if scaler is not None:
        raise ValueError("Stepping in backward cannot share a trainer's float16 GradScaler. Train in bfloat16.")
    # For this step only, or a checkpoint would carry the trainer's limit into runs that set another.
    limits = [(group, group.get("max_grad_norm")) for group in optimizer.param_groups]
    for group in optimizer.param_groups if max_grad_norm else ():
        group["max_grad_norm"] = min(max_grad_norm, group.get("max_grad_norm") or max_grad_norm)  # type: ignore[type-var]
    try:
        yield optimizer
    finally:
        for group, limit in limits:
            group["max_grad_norm"] = limit
