"""Muon."""

from __future__ import annotations

from typing import Any

import torch

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from .sides import LR, steps


@job("Muon step", targets=(2, 1.5), models=("vit_tiny", "vit_small", "mlp", "transformer"))
def muon(setting: Setting) -> Contest:
    def matrices(flat: fp.FlatParams) -> Any:
        return fp.optim.Muon(flat.select(where=lambda _, tensor: tensor.ndim == 2), 10 * LR).step

    return steps(
        setting,
        matrices,
        {"loop": lambda weights: torch.optim.Muon([p for p in weights if p.ndim == 2], 10 * LR).step},
        -1,
        0,
        0.05,  # both sides orthogonalise in bfloat16
    )
