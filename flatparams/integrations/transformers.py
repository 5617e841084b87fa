"""An EMA for the Hugging Face Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..compat.trainer import before_checkpoints, training_run
from .callback import KeepsEMA


def _save_averages(trainer: Any) -> None:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EMACallback) and callback._ema is not None:
            callback._save(trainer.args, trainer.state.global_step)


class EMACallback(KeepsEMA, TrainerCallback):
    """Updates `self.ema` after each optimizer step, saves it in each checkpoint as `ema.pt`, and resumes it.

    >>> from flatparams.integrations.transformers import EMACallback
    >>> callbacks = [EMACallback(decay=0.999, warmup=True)]
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer, checkpoint, self._folder = training_run(Trainer)
        names = [callback.name for callback in trainer.callback_handler.callbacks if isinstance(callback, EMACallback)]
        if names.count(self.name) > 1:
            raise ValueError(f"Two EMACallbacks would both be saved as {self.name}.pt. Give each its own name=.")
        file = Path(checkpoint, f"{self.name}.pt") if checkpoint else None
        saved = torch.load(file, map_location="cpu", weights_only=True) if file and file.exists() else None
        self._start(given["model"], state.global_step, saved)
        self._step, self._saved = state.global_step, -1
        before_checkpoints(trainer, _save_averages)

    def _reach(self, step: int) -> None:
        if step != self._step:
            self.ema.update()
            self._step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._reach(state.global_step)

    def _save(self, args: Any, step: int) -> None:
        # An earlier callback may make a checkpoint before this one has heard of the step.
        self._reach(step)
        saved = self._gathered()
        if args.should_save:
            file = self._folder / f"{PREFIX_CHECKPOINT_DIR}-{step}" / f"{self.name}.pt"
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(saved, partial := file.with_suffix(".partial"))
            partial.replace(file)
        self._saved = step

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._saved != state.global_step:
            self._save(args, state.global_step)
