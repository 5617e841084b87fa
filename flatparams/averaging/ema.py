"""The exponential moving average of a model's weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..compat.dynamo import untraced
from ..vectors.vector import copied, snapshot_of
from ..versioning import Format
from . import power
from .aside import opened
from .fingerprints import Fingerprints
from .fusing import Fusable
from .lineage import pinned_part
from .tracked import require_uncaptured

_DEFAULT_DECAY = 0.999


def _checked_decay(value: Any) -> float:
    if not 0 <= float(value) <= 1:
        raise ValueError(f"The decay is {value}; it must be from 0 to 1.")
    return float(value)


@untraced
class EMA(Fusable):
    """average <- decay * average + (1 - decay) * weights, starting from a copy of the model.

    model: a module or a FlatParams. Floating buffers are averaged and integer ones copied.
    decay: a number from 0 to 1, or a function of the update's count, which starts at 1. By default 0.999.
    device: where to keep the average, such as "cpu". It is float32 for 16-bit weights.
    every: only each `every`-th call of `update` changes the average.
    warmup: use min(decay, (1 + count) / (10 + count)), so that the first weights are soon forgotten.
    sigma_rel: in place of a decay, the width of a power-function average as a share of the run (Karras et al., 2024).
    start: the number of calls during which the average only follows the model.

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
    sigma_rel: float | None = None
    # A number that the model's weights gave at each milestone. Averages of one run agree on those that they share.
    _trail: tuple[float, ...] = ()

    def __init__(
        self,
        model: Any,
        decay: float | Callable[[int], float] | None = None,
        *,
        device: Any = None,
        every: int = 1,
        warmup: bool = False,
        sigma_rel: float | None = None,
        start: int = 0,
    ) -> None:
        if sigma_rel is None:
            decay = _DEFAULT_DECAY if decay is None else decay if callable(decay) else _checked_decay(decay)
        elif decay is not None or warmup:
            raise ValueError("sigma_rel= sets each update's decay itself. Leave out decay and warmup, or sigma_rel.")
        self.decay, self.warmup = decay, warmup
        self.sigma_rel = None if sigma_rel is None else power.checked_width(sigma_rel)
        super().__init__(model, device, every, start)

    def update(self, source: Any = None) -> None:
        """Moves the average toward the model's weights, or toward those of `source`."""
        self._update(self._next_weight(), source)

    def _next_weight(self) -> float | None:
        if opened:
            self._require_own_weights()
        decay = self.decay
        if type(decay) is float and not self.warmup and self.every == 1 and self.start <= self.calls:
            return 1 - (decay if 0.0 <= decay <= 1.0 else _checked_decay(decay)) or None
        if decay is None or callable(decay) or self.warmup or self.every > 1 or self.calls < self.start:
            require_uncaptured("With a schedule, warmup=, every=, start= or sigma_rel=, an EMA's decay")
        if self.calls < self.start:
            return 1.0
        count, skipped = divmod(self.calls + 1 - self.start, self.every)
        if skipped:
            return None
        if decay is None:
            return power.update_weight(count, self.sigma_rel)  # type: ignore[arg-type]
        decay = _checked_decay(decay(count) if callable(decay) else decay)
        return 1 - (min(decay, (1 + count) / (10 + count)) if self.warmup else decay) or None

    def _advance(self) -> None:
        # Eight milestones in each doubling of the count: 143 in a million updates.
        if (
            self.decay is None
            and (calls := self.calls + 1 - self.start) > 0
            and not calls % (self.every << ((calls // self.every) >> 4).bit_length())
        ):
            vars(self).update(calls=self.calls + 1, _trail=(*self._trail, self._fingerprint()))
        else:
            self.calls += 1
        if self._spectral:
            self._keep_derived()

    def _fingerprint(self) -> float:
        """Of the weights alone, since buffers may change between the updates of two averages."""
        if (prints := self._cached.get("fingerprints")) is None:
            weights = pinned_part(self._current, self._current.check().weights)
            prints = self._cached["fingerprints"] = Fingerprints(weights)
        return float(sum(map(sum, prints.read())))

    def state_dict(self) -> dict[str, Any]:
        """The average, as views. With `sigma_rel` it is a copy, so that a list of these can go to `posthoc_ema`."""
        state = super().state_dict()
        return state | {"weights": snapshot_of(copied(self._memory)).state_dict()} if self.decay is None else state

    def _progress(self) -> dict[str, Any]:
        decay = None if self.decay is None or callable(self.decay) else float(self.decay)
        progress = super()._progress() | {"decay": decay, "warmup": bool(self.warmup)}
        return progress | {"sigma_rel": self.sigma_rel, "trail": list(self._trail)} if self.decay is None else progress

    def _checked_progress(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A function cannot be stored, so a schedule is the one given to the constructor."""
        progress, decay = super()._checked_progress(state) | {"warmup": state["warmup"]}, state["decay"]
        if state.get("sigma_rel") is not None:
            width, trail = power.checked_width(state["sigma_rel"]), tuple(map(float, state["trail"]))
            return progress | {"decay": None, "sigma_rel": width, "_trail": trail}
        if self.decay is None:
            raise ValueError(
                "This state is of an EMA with a decay, which cannot go on with sigma_rel=. Leave that out."
            )
        if decay is None and not callable(self.decay):
            raise ValueError("This state is of an EMA whose decay is a function. Give this one that function too.")
        return progress | {"decay": self.decay if callable(self.decay) else _checked_decay(decay)}
