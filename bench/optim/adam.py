"""The Adam family: alone, with clipping and an EMA, and in a training step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flatparams as fp

from ..harness import Contest, agree, flat_of, job
from ..models import Setting, trainable
from .sides import builtin, forms_of, steps

job("AdamW step", targets=(4, 12, 2.2, 1.15))(functools.partial(builtin, name="AdamW", states=2))
job("Adam step")(functools.partial(builtin, name="Adam", states=2))
for _name in "Adamax", "NAdam", "RAdam":
    job(f"{_name} step", targets=2.5)(functools.partial(builtin, name=_name, states=2))


def _bfloat16(setting: Setting, rounding: str) -> Contest:
    setting = Setting(setting.name, setting.device, torch.bfloat16, setting.flatten)
    options = {"state_dtype": torch.bfloat16, "rounding": rounding}
    peers = forms_of(setting, torch.optim.AdamW)
    return steps(setting, lambda flat: fp.optim.AdamW(flat, **options).step, peers, 1, 1)


job("bf16 AdamW, nearest", targets=1.5, models=("resnet50",))(functools.partial(_bfloat16, rounding="nearest"))
job("bf16 AdamW, stochastic", models=("resnet50",))(functools.partial(_bfloat16, rounding="stochastic"))


@job("clip + AdamW + EMA", targets=(8, 12, 3, 1.7))
def clip_adamw_ema(setting: Setting) -> Contest:
    """The EMA covers the parameters alone, on both sides."""

    def ours(flat: fp.FlatParams) -> Any:
        flat._weights.check()
        weights = torch.nn.ParameterList(flat._weights.objects)
        return fp.optim.AdamW(weights.parameters(), max_grad_norm=1.0, ema=fp.EMA(weights)).step

    def theirs(parameters: list[Tensor]) -> Any:
        optimizer, weights = torch.optim.AdamW(parameters, fused=True), [p.detach() for p in parameters]
        average = [weight.clone() for weight in weights]

        def step() -> None:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_lerp_(average, weights, 0.001)

        return step

    return steps(setting, ours, {"foreach, fused": theirs}, 4, 3)


def training_step(setting: Setting, model: torch.nn.Module, ours: bool) -> Callable[[], None]:
    """zero_grad, forward, backward and AdamW's step, without dropout."""
    # cuDNN differentiates an RNN only in training mode.
    model.train(setting.name == "lstm")
    torch.manual_seed(0)
    batch = setting.batch()
    if ours:
        optimizer = fp.optim.AdamW(flat_of(model, setting), 1e-5)
    else:
        optimizer = torch.optim.AdamW(trainable(model), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        output = model(batch)
        (output if isinstance(output, Tensor) else output[0]).square().mean().backward()
        optimizer.step()

    return step


@job("training step", targets=1)
def training(setting: Setting) -> Contest:
    models = setting.model(), setting.model()
    ours, theirs = (training_step(setting, *pair) for pair in zip(models, (True, False)))
    return Contest(ours, {"fused AdamW": theirs}, lambda: agree(*map(trainable, models), 1e-3))
