"""The exponential moving average of a model's weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..compat.dynamo import untraced
from ..memory.operand import Borrowed, Operand
from ..memory.owned import Owned
from ..versioning import Format
from .tracked import UPDATE, Tracked, require_uncaptured


def _checked_decay(value: Any) -> float:
    if not 0 <= float(value) <= 1:
        raise ValueError(f"The decay is {value}; it must be from 0 to 1.")
    return float(value)


class Split(NamedTuple):
    """An EMA's tensors: those that an optimizer's kernel updates, under the optimizer's names, and the rest."""

    fused: Owned
    rest: tuple[Operand, Operand] | None

    def update_rest(self, weight: float | None) -> None:
        if self.rest is not None and weight:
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

    __module__ = "flatparams"
    _format = Format("EMA state")

    def __init__(
        self,
        model: Any,
        decay: float | Callable[[int], float] = 0.999,
        *,
        device: Any = None,
        every: int = 1,
        warmup: bool = False,
    ) -> None:
        self.decay, self.warmup = decay if callable(decay) else _checked_decay(decay), warmup
        self._optimizer: Callable[[], Any] | None = None
        super().__init__(model, device, every)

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
        """The weight of the coming update, or None if it changes nothing."""
        self._require_own_weights()
        scheduled = callable(self.decay)
        if scheduled or self.warmup or self.every > 1:
            require_uncaptured("With a schedule, warmup= or every=, an EMA's decay")
        count, skipped = divmod(self.calls + 1, self.every)
        if skipped:
            return None
        decay = _checked_decay(self.decay(count) if scheduled else self.decay)  # type: ignore[operator]
        return 1 - (min(decay, (1 + count) / (10 + count)) if self.warmup else decay) or None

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

    def _split(self, parameters: Borrowed) -> Split:
        model = self._refresh()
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
        decay = None if callable(self.decay) else float(self.decay)
        return super()._progress() | {"decay": decay, "warmup": bool(self.warmup)}

    def _checked_progress(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A function cannot be stored, so a schedule is the one given to the constructor."""
        if state["decay"] is None and not callable(self.decay):
            raise ValueError("This state is of an EMA whose decay is a function. Give this one that function too.")
        decay = self.decay if callable(self.decay) else _checked_decay(state["decay"])
        return super()._checked_progress(state) | {"decay": decay}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_optimizer": None}
