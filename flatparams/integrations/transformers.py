"""An EMA for the Hugging Face Trainer."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .callback import KeepsEMA


def _training_run() -> dict[str, Any]:
    """The arguments of the running `Trainer.train`. A callback is not told which checkpoint it resumes from."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not Trainer.train.__code__:
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("EMACallback works inside Trainer.train. In a loop of your own, use fp.EMA.")
    return frame.f_locals


class EMACallback(KeepsEMA, TrainerCallback):
    """Updates `self.ema` after each optimizer step, saves it in each checkpoint as `ema.pt`, and resumes it.

    >>> from flatparams.integrations.transformers import EMACallback
    >>> callbacks = [EMACallback(decay=0.999, warmup=True)]
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        run = _training_run()
        trainer, checkpoint = run["self"], run["resume_from_checkpoint"]
        names = [callback.name for callback in trainer.callback_handler.callbacks if isinstance(callback, EMACallback)]
        if names.count(self.name) > 1:
            raise ValueError(f"Two EMACallbacks would both be saved as {self.name}.pt. Give each its own name=.")
        self._folder = Path(trainer._get_output_dir(run["trial"]))
        file = Path(checkpoint, f"{self.name}.pt") if checkpoint else None
        saved = torch.load(file, map_location="cpu", weights_only=True) if file and file.exists() else None
        self._start(given["model"], state.global_step, saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.ema.update()

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        saved = self._gathered()
        if args.should_save:
            file = self._folder / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}" / f"{self.name}.pt"
            torch.save(saved, partial := file.with_suffix(".partial"))
            partial.replace(file)
