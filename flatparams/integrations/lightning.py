"""An EMA for Lightning."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from .callback import KeepsEMA


def _with_averages(trainer: Trainer, save: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """A checkpoint of weights alone asks no callback for its state, though the average may have chosen it."""
    if "callbacks" not in checkpoint:
        ours = (each for each in trainer.callbacks if isinstance(each, EMACallback))  # type: ignore[attr-defined]
        if states := {each.state_key: each.state_dict() for each in ours if each.validate and each._ema is not None}:
            checkpoint["callbacks"] = states
    save(checkpoint, *args, **kwargs)


class EMACallback(KeepsEMA, Callback):
    """Updates `self.ema` after each optimizer step, saves it in each checkpoint, and resumes it.

    With `validate`, the validation that runs during `fit` sees the average, and `validate`, `test` and `predict` with
    a `ckpt_path` see that checkpoint's.

    >>> from flatparams.integrations.lightning import EMACallback
    >>> callbacks = [EMACallback(decay=0.999, warmup=True)]
    """

    def __init__(
        self, decay: float | Callable[[int], float] | None = None, *, validate: bool = True, **options: Any
    ) -> None:
        super().__init__(decay, **options)
        self.validate = validate
        self._loaded: dict[str, Any] | None = None
        self._evaluated: dict[str, Any] | None = None  # the state, if this run of the Trainer loaded it
        self._averaged: tuple[LightningModule, int] | None = None  # the model, and its step at the last update
        self._training = False
        self._applied = ExitStack()

    @property
    def state_key(self) -> str:
        return f"flatparams.{self.name}"

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._gathered() if self._ema is not None else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = self._evaluated = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._evaluated = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A second `fit` of the same Trainer goes on with the average that it has.
        if self._loaded or trainer.ckpt_path or self._averaged != (pl_module, trainer.global_step):
            self._start(pl_module, trainer.global_step if trainer.ckpt_path else 0, self._loaded)
        self._loaded, self._averaged, self._training = None, (pl_module, trainer.global_step), True
        self._evaluated, save = None, trainer.strategy.save_checkpoint
        if getattr(save, "func", None) is not _with_averages:
            vars(trainer.strategy)["save_checkpoint"] = functools.partial(_with_averages, trainer, save)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._averaged != (pl_module, trainer.global_step):
            self.ema.update()
            self._averaged = pl_module, trainer.global_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.validate and self._training:
            self._applied.enter_context(self.ema.applied())
        elif self.validate and self._evaluated:
            self._applied.enter_context(self._made(pl_module, self._evaluated).applied())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._applied.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._training = False
        self._applied.close()
