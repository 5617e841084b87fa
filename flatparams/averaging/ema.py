"""The exponential moving average of a model's weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dynamo import untraced
from ..operand import Listed, Operand, Owned
from ..routine import Routine
from .tracked import Tracked


def ema_update(average: Tensor, current: Tensor, *, weight: float) -> None:
    """average <- (1 - weight) * average + weight * current. Infinities stay, where lerp would make them NaN."""
    blended = torch.where(average.isfinite(), average.lerp(current, weight), average + current)
    average.copy_(torch.where(weight == 1, current, blended))  # type: ignore[call-overload]


UPDATE = Routine(ema_update, carry=1, rounding="nearest")


class Split(NamedTuple):
    """An EMA's tensors: those that an optimizer's kernel updates, under the optimizer's names, and the rest."""

    fused: Owned
    rest: tuple[Operand, Operand] | None

    def update_rest(self, weight: float | None) -> None:
        if self.rest is not None and weight is not None:
            UPDATE.run(self.rest, [{"weight": weight}])


@untraced
class EMA(Tracked):
    """average <- decay * average + (1 - decay) * weights, starting from a copy of the model.

    model: a module or a FlatParams. Floating buffers are averaged and integer ones copied.
    decay: a number from 0 to 1, or a function of the update's count, which starts at 1.
    device: where to keep the average, such as "cpu". It is float32 for 16-bit weights.
    every: only each `every`-th call of `update` changes the average.
    warmup: use min(decay, (1 + count) / (10 + count)), so that the first weights are soon forgotten.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> flat = fp.flatten(model).fill_(0)
    >>> ema = fp.EMA(model, decay=0.75)
    >>> flat += 4
    >>> ema.update()
    >>> with ema.applied():
    ...     model.weight.item()
    1.0
    """

    def __init__(
        self,
        model: Any,
        decay: float | Callable[[int], float] = 0.999,
        *,
        device: Any = None,
        every: int = 1,
        warmup: bool = False,
    ) -> None:
        if type(every) is not int or every < 1:
            raise ValueError(f"every={every!r} is not a positive integer.")
        self.decay, self.every, self.warmup = decay, every, warmup
        self.calls = 0
        self._optimizer: Callable[[], Any] | None = None
        if not callable(decay):
            self._weight(1)
        super().__init__(model, device)

    @property
    def count(self) -> int:
        """How many updates have changed the average."""
        return self.calls // self.every

    def _weight(self, count: int) -> float:
        decay = float(self.decay(count) if callable(self.decay) else self.decay)
        if not 0 <= decay <= 1:
            raise ValueError(f"The decay is {decay}; it must be from 0 to 1.")
        return 1 - (min(decay, (1 + count) / (10 + count)) if self.warmup else decay)

    def update(self, source: Any = None) -> None:
        """Moves the average toward the model's weights, or toward those of `source`."""
        if self._optimizer is not None and self._optimizer() is not None:
            raise RuntimeError(
                "This EMA is updated by its optimizer's step(). Calling update() too would count each step twice."
            )
        weight = self._next_weight()
        self._apply(weight, source)
        self._advance()

    def _next_weight(self) -> float | None:
        """The weight of the coming update, or None if `every` skips it."""
        self._require_own_weights()
        count, skipped = divmod(self.calls + 1, self.every)
        return None if skipped else self._weight(count)

    def _apply(self, weight: float | None, source: Any = None) -> None:
        if weight is not None:
            UPDATE.run(self._operands(source), [{"weight": weight}])

    def _advance(self) -> None:
        self.calls += 1

    @staticmethod
    def fuse(emas: Sequence[EMA], optimizer: Any) -> None:
        """Hands these EMAs to an optimizer, which then updates them."""
        for ema in emas:
            if not isinstance(ema, EMA):
                raise TypeError(f"ema= takes an fp.EMA or a list of them; got {type(ema).__name__}.")
        if len(set(emas)) < len(emas):
            raise ValueError("One EMA is listed twice in ema=.")
        for ema in emas:
            ema._optimizer = weakref.ref(optimizer)

    def _split(self, parameters: Listed) -> Split:
        self._refresh()
        model = self._model
        key = (self._memory, model.table, parameters.table)
        if self._cached.get("split", (None,))[0] != key:
            model.check()
            names = dict(zip(map(id, parameters.objects), parameters.layout.names))
            entries = self._memory.layout.pair(model.layout)
            fused = {
                index: names[id(model.objects[entry])]
                for index, entry in enumerate(entries)
                if id(model.objects[entry]) in names
            }
            rest = tuple(index for index in range(len(entries)) if index not in fused)
            others = (
                (self._memory.subset(rest), model.subset(tuple(entries[index] for index in rest))) if rest else None
            )
            split = Split(self._memory.subset(tuple(fused), tuple(fused.values())), others)
            self._cached["split"] = (self._memory, model.table, parameters.table), split
        return self._cached["split"][1]

    def _progress(self) -> dict[str, Any]:
        return {"calls": self.calls}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_optimizer": None}
