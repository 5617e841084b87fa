"""AdamW with 8-bit state, beside float32 state and the other 8-bit optimizers that are installed."""

from __future__ import annotations

import dataclasses
import importlib.util

import torch

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting, trainable
from .sides import LR, Maker, forms_of, steps


def _adamw(setting: Setting, peers: dict[str, Maker]) -> Contest:
    """Every side takes its first step from the gradient, before any state is rounded."""
    options = {"state_dtype": torch.int8, "capturable": setting.graphs}
    contest = steps(setting, lambda flat: fp.optim.AdamW(flat, LR, **options).step, peers, 0, 0)
    state = 2 * sum(p.numel() for p in trainable(setting.model()))
    return dataclasses.replace(contest, reads=contest.reads + state, writes=contest.writes + state)


@job("8-bit AdamW step", targets=(6, 9, 2, 1.5))
def beside_float32(setting: Setting) -> Contest:
    return _adamw(setting, forms_of(setting, torch.optim.AdamW, lr=LR, capturable=setting.graphs))


def beside_bitsandbytes(setting: Setting) -> Contest:
    from bitsandbytes.optim import AdamW8bit

    return _adamw(setting, {"bitsandbytes": lambda p: AdamW8bit(p, LR).step})


def beside_torchao(setting: Setting) -> Contest:
    """It compiles a step for each shape, which takes minutes."""
    from torchao.optim import AdamW8bit

    return _adamw(setting, {"torchao": lambda p: AdamW8bit(p, LR).step})


for package, build in ("bitsandbytes", beside_bitsandbytes), ("torchao", beside_torchao):
    if importlib.util.find_spec(package):
        job(f"8-bit AdamW, {package}", models=("mlp", "resnet50"))(build)
