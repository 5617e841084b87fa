"""Adafactor."""

from __future__ import annotations

import torch
from transformers.optimization import Adafactor

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from .sides import LR, forms_of, steps


@job("Adafactor step", targets=(15, 30, 8, 5))
def adafactor(setting: Setting) -> Contest:
    """transformers adds eps[0] to the squares, where torch clamps their roots, so the two agree only if it is tiny."""
    options = {"lr": LR, "eps": (1e-22, 1e-3)}
    peers = forms_of(setting, torch.optim.Adafactor, **options)
    peers["transformers"] = lambda p: Adafactor(p, LR, relative_step=False).step
    return steps(setting, lambda flat: fp.optim.Adafactor(flat, **options).step, peers, 0, 0)
