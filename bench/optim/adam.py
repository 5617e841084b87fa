"""The Adam family: alone, with clipping and an EMA, and in a training step."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import flatparams as fp

from ..agreement import same_update
from ..harness import Call, Contest, flat_of, job
from ..models import Setting, trainable
from ..peers import copies
from ..vectors.sides import weights_of
from .sides import LR, adamw_, builtin, forms_of, moments, on_lists, steps


def _heavyball(parameters: list[Tensor]) -> Call:
    import heavyball

    optimizer = heavyball.AdamW(parameters, lr=LR, betas=(0.9, 0.999), weight_decay=0.01, compile_step=True)
    optimizer.consume_grad = False
    return optimizer.step


@job("AdamW step", targets=(4, 12, 2.2, 1.15))
def adamw(setting: Setting) -> Contest:
    peers = on_lists(setting, "_fused_adamw_", adamw_, moments)
    peers["torch.optim, fused"] = lambda p: torch.optim.AdamW(p, LR, fused=True, capturable=setting.graphs).step
    if setting.compile and not setting.graphs and importlib.util.find_spec("heavyball"):
        peers["HeavyBall"] = _heavyball
    return steps(setting, lambda flat: fp.optim.AdamW(flat, LR, capturable=setting.graphs).step, peers, 2, 2)


job("Adam step")(functools.partial(builtin, name="Adam", states=2))
job("Adamax step", targets=2.5)(functools.partial(builtin, name="Adamax", states=2))
job("NAdam step", targets=2.5)(functools.partial(builtin, name="NAdam", states=2))
job("RAdam step", targets=2.5)(functools.partial(builtin, name="RAdam", states=2, lr=100 * LR))


def _bfloat16(setting: Setting, rounding: str) -> Contest:
    setting = dataclasses.replace(setting, dtype=torch.bfloat16)
    options = {"lr": LR, "state_dtype": torch.bfloat16, "rounding": rounding}
    peers = forms_of(setting, torch.optim.AdamW, lr=LR)
    return steps(setting, lambda flat: fp.optim.AdamW(flat, **options).step, peers, 1, 1)


job("bf16 AdamW, nearest", targets=1.5, models=("resnet50",))(functools.partial(_bfloat16, rounding="nearest"))
job("bf16 AdamW, stochastic", models=("resnet50",))(functools.partial(_bfloat16, rounding="stochastic"))


def _clip_adamw_ema(p: list[Tensor], g: list[Tensor], average: list[Tensor], *state: Any) -> None:
    adamw_(p, g, *state, clip=True)
    torch._foreach_lerp_(average, p, 0.4)


@job("clip + AdamW + EMA", targets=(8, 12, 3, 1.7))
def clip_adamw_ema(setting: Setting) -> Contest:
    """The EMA covers the parameters alone, on both sides. Its decay is low, so that its update shows in 16 bits."""
    averages: list[Callable[[], Iterable[Tensor]]] = []

    def ours(flat: fp.FlatParams) -> Call:
        flat._weights.check()
        weights = torch.nn.ParameterList(flat._weights.objects)
        ema = fp.EMA(weights, 0.6)
        averages.insert(0, lambda: weights_of(ema.weights))
        return fp.optim.AdamW(weights.parameters(), LR, max_grad_norm=1.0, ema=ema, capturable=setting.graphs).step

    def state(weights: list[Tensor]) -> tuple[Any, ...]:
        average = copies(weights)
        averages.append(average.copy)
        return average, *moments(weights)

    contest = steps(setting, ours, on_lists(setting, "foreach, fused", _clip_adamw_ema, state), 4, 3)
    checks = contest.check, same_update(*averages, tolerance=1e-4)
    return dataclasses.replace(contest, check=lambda: [check() for check in checks])


def training_step(setting: Setting, model: torch.nn.Module, ours: bool) -> Callable[[], None]:
    """zero_grad, forward, backward and AdamW's step, without dropout."""
    # cuDNN differentiates an RNN only in training mode.
    model.train(setting.name == "lstm")
    torch.manual_seed(0)
    # Training at LR would diverge, and at 1e-5 a 16-bit weight would not move.
    batch, lr = setting.batch(), 1e-5 if setting.dtype == torch.float32 else 0.01
    if ours:
        optimizer = fp.optim.AdamW(flat_of(model, setting), lr)
    else:
        optimizer = torch.optim.AdamW(trainable(model), lr, fused=True)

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
    check = same_update(*(trainable(model).copy for model in models), tolerance=0.01)
    return Contest(ours, {"fused AdamW": theirs}, check)
