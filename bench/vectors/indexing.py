"""Indexed edits."""

from __future__ import annotations

import torch
from torch import nn

from ..harness import Contest, flat_of, job
from ..models import Setting
from .sides import agreement


@job("indexed edit, 200 x 10", targets=10, models=("mlp",))
def indexed_edit(setting: Setting) -> Contest:
    """It has a model of its own: 200 matrices."""
    models = [
        nn.ParameterList(torch.ones(64, 64) for _ in range(200)).to(setting.device, setting.dtype) for _ in range(2)
    ]
    flat, weights = flat_of(models[0], setting), [p.detach() for p in models[1]]
    spots = [torch.randperm(4096, device=setting.device)[:10] for _ in weights]
    indices = [(spot // 64, spot % 64) for spot in spots]
    values = torch.randn(2000, device=setting.device, dtype=setting.dtype)
    where, pieces = flat.index(dict(zip(flat.names, indices))), values.split(10)

    def ours() -> None:
        flat[where] += values

    def theirs() -> None:
        for weight, index, piece in zip(weights, indices, pieces):
            weight.index_put_(index, piece, accumulate=True)

    return Contest(ours, {"index_put_": theirs}, agreement(flat, weights))
