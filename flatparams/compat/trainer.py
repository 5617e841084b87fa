"""What the Hugging Face Trainer does not tell a callback. Its state has the step, but not the folder of that step."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .lookup import changed


class Run(NamedTuple):
    trainer: Any
    checkpoint: str | None  # that it resumes from
    folder: Path  # that it writes checkpoints to


def training_run(kind: Any) -> Run:
    """The call of `kind.train` that is running."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not kind.train.__code__:
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("EMACallback works inside Trainer.train. In a loop of your own, use fp.EMA.")
    try:
        trainer, checkpoint, trial = (frame.f_locals[name] for name in ("self", "resume_from_checkpoint", "trial"))
    except KeyError as error:
        raise changed(f"the argument {error} of transformers' Trainer.train", "find the checkpoints") from None
    if hasattr(trainer, "_get_output_dir"):
        return Run(trainer, checkpoint, Path(trainer._get_output_dir(trial)))
    if trial is not None:
        raise changed("transformers' Trainer._get_output_dir", "find the checkpoints of a trial")
    return Run(trainer, checkpoint, Path(trainer.args.output_dir))


def _announced(notify: Callable[[], None], save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    notify()
    return save(*args, **kwargs)


def before_checkpoints(trainer: Any, notify: Callable[[Any], None]) -> None:
    """Has `notify(trainer)` called before each checkpoint. A just-in-time checkpoint is told to no callback."""
    save = getattr(trainer, "_save_checkpoint", None)
    if save is None and getattr(trainer.args, "enable_jit_checkpoint", False):
        raise changed("transformers' Trainer._save_checkpoint", "join just-in-time checkpoints")
    if save is not None and getattr(save, "func", None) is not _announced:
        trainer._save_checkpoint = functools.partial(_announced, functools.partial(notify, trainer), save)
