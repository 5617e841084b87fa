"""An EMA for Lightning."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from .callback import KeepsEMA


class EMACallback(KeepsEMA, Callback):
    """Updates `self.ema` after each optimizer step, saves it in each checkpoint, and resumes it.

    With `validate`, the validation that runs during `fit` sees the average.

    >>> from flatparams.integrations.lightning import EMACallback
    >>> callbacks = [EMACallback(decay=0.999, warmup=True)]
    """

    def __init__(
        self, decay: float | Callable[[int], float] | None = None, *, validate: bool = True, **options: Any
    ) -> None:
        super().__init__(decay, **options)
        self.validate = validate
        self._loaded: dict[str, Any] | None = None
        self._averaged: tuple[LightningModule, int] | None = None  # the model, and its step at the last update
        self._training = False
        self._applied = ExitStack()

    @property
    def state_key(self) -> str:
        return f"flatparams.{self.name}"

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._gathered() if self._ema is not None else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A second `fit` of the same Trainer goes on with the average that it has.
        if self._loaded or trainer.ckpt_path or self._averaged != (pl_module, trainer.global_step):
            self._start(pl_module, trainer.global_step if trainer.ckpt_path else 0, self._loaded)
        self._loaded, self._averaged, self._training = None, (pl_module, trainer.global_step), True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._averaged != (pl_module, trainer.global_step):
            self.ema.update()
            self._averaged = pl_module, trainer.global_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.validate and self._training:
            self._applied.enter_context(self.ema.applied())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._applied.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._training = False
        self._applied.close()
