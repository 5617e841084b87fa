"""What ZeroRedundancyOptimizer and distributed checkpoints do unannounced.

Neither passes an argument or leaves a mark. Zero is also the first rate of a warm-up, and a bucket's storage looks like
that of any parameter which is a view. So this looks at callers and live objects, and knows both by public names only.
"""

from __future__ import annotations

import sys
from typing import Any

from .heap import instances
from .lookup import changed


def _zero() -> Any:
    return getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)


def _called_from(module: str) -> bool:
    frame: Any = sys._getframe() if module in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def called_by_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is making the optimizer for its rank's share of the parameters."""
    return (kind := _zero()) is not None and _called_from(kind.__module__)


def called_to_create_state() -> bool:
    """Whether this is the step, at a learning rate of zero, with which a distributed checkpoint fills an optimizer."""
    return _called_from("torch.distributed.checkpoint.state_dict")


def zero_bucketed() -> set[int]:
    """The ids of the parameters that a ZeroRedundancyOptimizer updates through its buckets, where they must stay."""
    kind = _zero()
    if kind is None or not sys.modules["torch.distributed"].is_initialized():
        return set()
    found: set[int] = set()
    for optimizer in instances(kind, older=kind):
        # One whose constructor raised has no local optimizer, and no buckets.
        if hasattr(optimizer, "optim") or getattr(optimizer, "initialized", False):
            if not hasattr(optimizer, "parameters_as_bucket_view"):
                raise changed("ZeroRedundancyOptimizer.parameters_as_bucket_view", "leave its buckets in place")
            if optimizer.parameters_as_bucket_view:
                found.update(id(parameter) for group in optimizer.param_groups for parameter in group["params"])
    return found
