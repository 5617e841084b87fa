"""The norm of an optimizer's gradients, measured before a step, and the step that is skipped if it is not finite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..averaging.tracked import COPIED
from ..execution.routine import Routine
from ..tracing.functions import total
from .bound import Bound
from .step import gated_update

_COUNTS = ("calls", "total", "_trail")  # what an average changes when it counts a call


class Norms(NamedTuple):
    clipped: Tensor  # over the groups that clip
    whole: Tensor


def norms(g: Any, *, max_grad_norm: float | None = None) -> tuple[Any, Any]:
    squares = (g * g).sum()
    found = total(squares.new_zeros(()) if max_grad_norm is None else squares).sqrt(), total(squares).sqrt()
    # In float64, as a kernel has them when it measures for itself.
    return found if g.device.type == "mps" else (found[0].double(), found[1].double())


def update_if_finite(average: Tensor, current: Tensor, *, weight: Tensor, norm: Tensor) -> None:
    gated_update(average, current, weight=weight, finite=torch.as_tensor(norm).isfinite())


_NORMS = Routine(norms, skip=True)
_UPDATE = Routine(update_if_finite, integers_from=1, rounding="nearest")


def measure(bound: Bound) -> Norms:
    # Where every gradient is None, nothing is returned.
    found = _NORMS.run((bound.gradients,), bound.groups, bound.grouping) if bound.layout.segments else None
    return Norms(*found or [torch.zeros((), dtype=torch.float64)] * 2)


def combined(parts: Sequence[Norms]) -> Norms:
    """Those of several sets of gradients together. A set with no gradient has its zeros on the host."""
    device = max((part.whole.device for part in parts), key=lambda device: device.type != "cpu")
    columns = ([norm.to(device, non_blocking=norm.is_cpu) for norm in column] for column in zip(*parts))
    return Norms(*(torch.linalg.vector_norm(torch.stack(column)) for column in columns))


def update_rest(split: Any, weight: float | None, norm: Tensor) -> None:
    """What `split.update_rest` does, unless the norm is not finite."""
    if split.rest is not None and weight:
        _UPDATE.run(split.rest, [{"weight": weight, "norm": norm}, COPIED | {"norm": norm}], split.grouping)


class Verdict:
    """Whether a step was skipped on a GPU. An EMA counts on the host, which asks only when the next step begins."""

    def __init__(self, skipped: Tensor, averages: Sequence[Any]) -> None:
        """Made before the averages count the step."""
        self.before = [(each, {key: getattr(each, key) for key in _COUNTS if hasattr(each, key)}) for each in averages]
        self.skipped = skipped.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream(skipped.device).record_event() if skipped.is_cuda else None

    def settle(self) -> None:
        if self.arrived is not None:
            self.arrived.synchronize()
        for average, counts in self.before if self.skipped else ():
            if average.calls == counts["calls"] + 1:
                vars(average).update(counts)
