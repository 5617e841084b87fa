"""The running mean of a model's weights: stochastic weight averaging (Izmailov et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..compat.dynamo import untraced
from ..memory.owned import Owned
from ..versioning import Format
from .aside import opened
from .fusing import Fusable
from .tracked import require_uncaptured


def _checked_weight(name: str, value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is not a finite number of at least 0.")
    return float(value)


@untraced
class SWA(Fusable):
    """The weighted mean of the samples given so far. It starts with none, and has the interface of an EMA.

    model: a module or a FlatParams. Floating buffers are averaged and integer ones copied.
    device: where to keep the average, such as "cpu". It is float32 for 16-bit weights.
    every: only each `every`-th call of `update` takes a sample.
    start: the number of calls during which it only follows the model, and takes no sample.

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

    def __init__(self, model: Any, *, device: Any = None, every: int = 1, start: int = 0) -> None:
        self.total = 0.0
        super().__init__(model, device, every, start)

    def update(self, source: Any = None, weight: float = 1) -> None:
        """Adds the model's weights, or those of `source`, as a sample that counts `weight` times."""
        self._update(self._next_weight(1.0 if weight == 1 else _checked_weight("weight", weight)), source)

    def _next_weight(self, weight: float = 1.0) -> float | None:
        if opened:
            self._require_own_weights()
        require_uncaptured("A sample's share of an SWA")
        if self.calls < self.start or not weight or (self.every > 1 and (self.calls + 1 - self.start) % self.every):
            self._next_total = self.total
            return 1.0 if self.calls < self.start else None
        self._next_total = total = self.total + weight
        return weight / (total if total < math.inf else _checked_weight("The sum of the weights", total))

    def _advance(self) -> None:
        self.calls, self.total = self.calls + 1, self._next_total
        if self._spectral:
            self._keep_derived()

    def reset(self) -> None:
        """Forgets every sample and call."""
        self._await_verdict()
        self.calls, self.total, self._began = 0, 0.0, None

    def _average(self) -> Owned:
        self._await_verdict()
        if not (self.total or (self.start and self.calls)):
            raise RuntimeError("This SWA has no sample yet, so there is no average. Call update() first.")
        return super()._average()

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | {"total": self.total}

    def _checked_progress(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return super()._checked_progress(state) | {"total": _checked_weight("total", state["total"])}
