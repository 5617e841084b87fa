"""What the EMA callbacks share: an average that starts with training, and a state that one process can save."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..averaging.ema import EMA
from ..memory.layout import Layout
from ..memory.shards import is_dtensor


class KeepsEMA:
    def __init__(
        self,
        decay: float | Callable[[int], float] | None = None,
        *,
        name: str = "ema",
        strict: bool = True,
        **options: Any,
    ) -> None:
        """`decay` and `options` are those of `fp.EMA`.

        name: what the average is saved under, to tell several apart.
        strict: refuse to resume from a checkpoint that has no average. Otherwise one starts there.
        """
        self.name, self.strict = name, strict
        self._options: dict[str, Any] = options | {"decay": decay}
        self._ema: EMA | None = None

    @property
    def ema(self) -> EMA:
        """The average. It is made when training starts, since only then is the model on its device and sharded."""
        if self._ema is None:
            raise AttributeError("There is no average until training has started in this process.")
        return self._ema

    def _start(self, model: nn.Module, step: int, saved: dict[str, Any] | None) -> None:
        if step and saved is None and self.strict:
            raise ValueError(
                f"Training resumes at step {step}, and the checkpoint holds no average named {self.name!r}. "
                "Pass strict=False to start one here."
            )
        self._ema = self._made(model, saved)

    def _made(self, model: nn.Module, saved: dict[str, Any] | None) -> EMA:
        ema = EMA(model, **self._options)
        if saved is not None:
            ema.load_state_dict(_mapped(saved, functools.partial(_sharded_like, ema._model.layout)))
        return ema

    def _gathered(self) -> dict[str, Any]:
        """The state with whole tensors. Every rank must call this."""
        return _mapped(self.ema.state_dict(), lambda _, t: t.full_tensor().cpu() if is_dtensor(t) else t)


def _mapped(state: dict[str, Any], function: Callable[[str, Any], Any]) -> dict[str, Any]:
    parts = {key: part for key, part in state.items() if isinstance(part, dict)}
    return state | {key: {name: function(name, value) for name, value in part.items()} for key, part in parts.items()}


def _sharded_like(layout: Layout, name: str, tensor: Any) -> Any:
    index = layout.find(name)
    if index is None or (shard := layout.segments[index].shard) is None:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, shard.mesh, shard.placements, src_data_rank=None)
