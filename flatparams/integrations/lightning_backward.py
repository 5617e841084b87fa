"""A LightningModule that steps inside backward."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from .in_backward import prepared


class BackwardStepModule(LightningModule):
    """Takes each automatic step with `backward_step`, which also clips by the Trainer's `gradient_clip_val`.

    `on_after_backward` sees no gradients. `on_before_optimizer_step` and `configure_gradient_clipping` are not called.
    """

    _pending: Any = None  # the optimizer, while the last backward of its step is to come

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        trainer = self.trainer
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            raise ValueError("BackwardStepModule clips by norm. Use gradient_clip_algorithm='norm'.")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        try:
            with prepared(optimizer, trainer.gradient_clip_val, scaler) as self._pending:
                optimizer_closure()
                if self._pending is not None:  # training_step returned no loss
                    self._pending.step()
        finally:
            self._pending = None

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        optimizer, self._pending = self._pending, None
        if optimizer is None:
            super().backward(loss, *args, **kwargs)
        else:
            optimizer.backward_step(loss)
