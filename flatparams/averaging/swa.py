"""The running mean of a model's weights: stochastic weight averaging (Izmailov et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..compat.dynamo import untraced
from ..memory.owned import Owned
from ..versioning import Format
from .tracked import Tracked, require_uncaptured


def _checked_weight(name: str, value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is not a finite number of at least 0.")
    return float(value)


@untraced
class SWA(Tracked):
    """The weighted mean of the samples given so far. It starts with none, and has the interface of an EMA.

    model: a module or a FlatParams. Floating buffers are averaged and integer ones copied.
    device: where to keep the average, such as "cpu". It is float32 for 16-bit weights.
    every: only each `every`-th call of `update` takes a sample.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> swa = fp.SWA(model)
    >>> for value in (1, 2, 6):
    ...     _ = fp.flatten(model).fill_(value)
    ...     swa.update()
    >>> swa.weights["weight"]
    tensor([[3.]])
    """

    __module__ = "flatparams"
    _format = Format("SWA state")

    def __init__(self, model: Any, *, device: Any = None, every: int = 1) -> None:
        self.total = 0.0
        super().__init__(model, device, every)

    def update(self, source: Any = None, weight: float = 1) -> None:
        """Adds the model's weights, or those of `source`, as a sample that counts `weight` times."""
        self._require_own_weights()
        require_uncaptured("A sample's share of an SWA")
        weight = _checked_weight("weight", weight)
        if weight and (self.calls + 1) % self.every == 0:
            total = _checked_weight("The sum of the weights", self.total + weight)
            self._apply(weight / total, source)
            self.total = total
        self.calls += 1

    def reset(self) -> None:
        """Forgets every sample."""
        self.calls, self.total = 0, 0.0

    def _average(self) -> Owned:
        if not self.total:
            raise RuntimeError("This SWA has no sample yet, so there is no average. Call update() first.")
        return super()._average()

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | {"total": self.total}

    def _checked_progress(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return super()._checked_progress(state) | {"total": _checked_weight("total", state["total"])}
