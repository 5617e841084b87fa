"""A Hugging Face Trainer that steps inside backward."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import Trainer

from .in_backward import prepared


def _skip_next_step(optimizer: Any) -> None:
    """The Trainer's own call would count the step again. A scheduler may have put its own `step` on the optimizer."""
    own = vars(optimizer)
    before = own.get("step")

    def step(closure: Any = None) -> None:
        own.pop("step") if before is None else own.update(step=before)
        if closure is not None:  # an exception came between, and this is the next backward_step
            optimizer.step(closure)

    own["step"] = step


class BackwardStepTrainer(Trainer):
    """Takes each step with `backward_step`, which also clips by the arguments' `max_grad_norm`.

    Callbacks' `on_pre_optimizer_step` comes after the step, and sees no gradients.
    """

    _norm: Tensor | None = None

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        accelerator = self.accelerator
        if not accelerator.sync_gradients:
            return super().training_step(*args, **kwargs)
        wrapper = self.optimizer

        def backward(loss: Tensor, **_: Any) -> None:
            with prepared(wrapper, max(self.args.max_grad_norm or 0, 0), accelerator.scaler) as optimizer:
                if wrapper is optimizer or self.is_deepspeed_enabled:
                    raise ValueError(
                        "BackwardStepTrainer needs an optimizer that accelerate prepares, without DeepSpeed."
                    )
                optimizer.backward_step(loss / accelerator.gradient_accumulation_steps)
                self._norm = optimizer.grad_norm
            _skip_next_step(optimizer)

        vars(accelerator)["backward"] = backward
        try:
            return super().training_step(*args, **kwargs)
        finally:
            del vars(accelerator)["backward"]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "grad_norm" in logs and self._norm is not None:
            logs["grad_norm"] = float(self._norm)
        super().log(logs, *args, **kwargs)
