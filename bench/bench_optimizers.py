"""Optimizers, a user's own rule, and EMA."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from typing import Any

import timm.optim
import timm.utils
import torch
from torch import Tensor
from torch.optim import swa_utils

import flatparams as fp
from examples import published_optimizers as published

from .harness import Contest, agree, flat_of, job
from .models import Setting, trainable


def _steps(
    setting: Setting,
    ours: Callable[[Any], Any],
    peers: dict[str, Callable[[Any], Any]],
    reads: int,
    writes: int,
    tolerance: float = 1e-4,
) -> Contest:
    """`reads` and `writes` count state tensors; each maker takes parameters and gives the call to time."""
    models = {name: setting.model(gradients=True) for name in ("ours", *peers)}
    calls = {name: make(trainable(models[name])) for name, make in peers.items()}
    weights = trainable(models["ours"])

    def check() -> None:
        for name in peers:
            agree(weights, trainable(models[name]), tolerance)

    size, state = sum(p.nbytes for p in weights), sum(4 * p.numel() for p in weights)
    traffic = (2 * size + reads * state, size + writes * state) if reads >= 0 else (0, 0)
    return Contest(ours(flat_of(models["ours"], setting)), calls, check, *traffic)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _forms(setting: Setting, optimizer: Any, **options: Any) -> dict[str, Callable[[Any], Any]]:
    """Every implementation that the peer offers, and with --compile, its step under torch.compile."""
    flags = inspect.signature(optimizer).parameters
    forms = {"foreach": {"foreach": True}, "loop": {"foreach": False}} if "foreach" in flags else {"loop": {}}
    if "fused" in flags and (optimizer is not torch.optim.Adagrad or setting.device == "cpu"):
        # Adam's other forms are several times slower on every model.
        forms = {"fused": {"fused": True}} | ({} if issubclass(optimizer, torch.optim.Adam) else forms)
    peers = {name: lambda p, flag=flag: optimizer(p, **options, **flag).step for name, flag in forms.items()}
    if os.environ.get("BENCH_COMPILE") and optimizer.__module__.startswith("torch."):
        peers["torch.compile"] = lambda p: _compiled(optimizer(p, **options).step)
    return peers


def _heavyball(parameters: list[Tensor]) -> Any:
    import heavyball

    optimizer = heavyball.AdamW(parameters, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.01, compile_step=True)
    optimizer.consume_grad = False
    return optimizer.step


def _builtin(setting: Setting, name: str, states: int, **options: Any) -> Contest:
    peers = _forms(setting, timm.optim.Lion if name == "Lion" else getattr(torch.optim, name), **options)
    if name == "AdamW" and os.environ.get("BENCH_COMPILE") and importlib.util.find_spec("heavyball"):
        peers["HeavyBall"] = _heavyball
    return _steps(setting, lambda flat: getattr(fp.optim, name)(flat, **options).step, peers, states, states)


job("AdamW step", targets=(4, 12, 2.2, 1.15))(functools.partial(_builtin, name="AdamW", states=2))
job("Adam step")(functools.partial(_builtin, name="Adam", states=2))
job("SGD step")(functools.partial(_builtin, name="SGD", states=1, momentum=0.9))
job("Adagrad step")(functools.partial(_builtin, name="Adagrad", states=1))
for _name, _states in {"RMSprop": 1, "Adadelta": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Lion": 1}.items():
    job(f"{_name} step", targets=2.5)(functools.partial(_builtin, name=_name, states=_states))


@job("LAMB step", targets=(15, 30, 7, 2.5))
def lamb(setting: Setting) -> Contest:
    """Both sides clip, as timm does by default."""
    peers = _forms(setting, timm.optim.Lamb)
    return _steps(setting, lambda flat: fp.optim.LAMB(flat, max_grad_norm=1.0).step, peers, 6, 2)


def _example(setting: Setting, rule: Any, peer: Any, reads: int, writes: int, **options: Any) -> Contest:
    peers = _forms(setting, peer, **options)
    return _steps(setting, lambda flat: fp.optim.RuleOptimizer(flat, rule).step, peers, reads, writes)


for _name, _arguments, _options in [
    ("Adan", (published.adan, timm.optim.Adan, 4, 4), {}),
    ("MADGRAD", (published.madgrad, timm.optim.MADGRAD, 3, 2), {}),
    ("LARS", (published.lars, timm.optim.Lars, 3, 1), {"momentum": 0.9, "weight_decay": 5e-4}),
]:
    job(f"a user's optimizer ({_name})")(lambda setting, a=_arguments, o=_options: _example(setting, *a, **o))


@job("Muon step", models=("mlp", "transformer"))
def muon(setting: Setting) -> Contest:
    def matrices(flat: fp.FlatParams) -> Any:
        return fp.optim.Muon(flat.select(where=lambda _, tensor: tensor.ndim == 2)).step

    return _steps(
        setting,
        matrices,
        {"loop": lambda weights: torch.optim.Muon([p for p in weights if p.ndim == 2]).step},
        -1,
        0,
        1e-3,
    )


def _bfloat16(setting: Setting, rounding: str) -> Contest:
    setting = Setting(setting.name, setting.device, torch.bfloat16, setting.flatten)
    options = {"state_dtype": torch.bfloat16, "rounding": rounding}
    peers = _forms(setting, torch.optim.AdamW)
    return _steps(setting, lambda flat: fp.optim.AdamW(flat, **options).step, peers, 1, 1)


job("bf16 AdamW, nearest", targets=1.5, models=("resnet50",))(functools.partial(_bfloat16, rounding="nearest"))
job("bf16 AdamW, stochastic", models=("resnet50",))(functools.partial(_bfloat16, rounding="stochastic"))


def lion(p: Tensor, g: Tensor, m: Tensor, *, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99)) -> None:
    p -= lr * torch.sign(betas[0] * m + (1 - betas[0]) * g)
    m.lerp_(g, 1 - betas[1])


@job("a user's rule (Lion)", targets=(3, 8, 2, 1.1))
def users_rule(setting: Setting) -> Contest:
    def ours(flat: fp.FlatParams) -> Any:
        fused, momentum = fp.rule(lion), flat.zeros_like()
        return lambda: fused(flat, flat.grad, momentum, lr=1e-4)

    def lists(parameters: list[Tensor]) -> tuple[list[Tensor], ...]:
        return [p.detach() for p in parameters], [p.grad for p in parameters], [torch.zeros_like(p) for p in parameters]

    def foreach(p: list[Tensor], g: list[Tensor], m: list[Tensor]) -> None:
        update = torch._foreach_lerp(m, g, 0.1)
        torch._foreach_sign_(update)
        torch._foreach_add_(p, update, alpha=-1e-4)
        torch._foreach_lerp_(m, g, 0.01)

    def loop(*columns: list[Tensor]) -> None:
        for row in zip(*columns):
            lion(*row)

    forms = {"foreach": foreach, "loop": loop}
    if os.environ.get("BENCH_COMPILE"):
        forms["torch.compile"] = _compiled(foreach if setting.device != "cpu" else loop)
    peers = {name: lambda weights, form=form: functools.partial(form, *lists(weights)) for name, form in forms.items()}
    return _steps(setting, ours, peers, 1, 1)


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

    return _steps(setting, ours, {"foreach, fused": theirs}, 4, 3)


@job("EMA update", targets=(6, 20, 6, 1.6))
def ema_update(setting: Setting) -> Contest:
    model = setting.model()
    flat = flat_of(model, setting)
    ours, by_timm = fp.EMA(model, 0.999), timm.utils.ModelEmaV3(model, 0.999)
    by_torch = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999), use_buffers=True)
    by_torch.update_parameters(model)
    flat += 1

    def check() -> None:
        for peer in by_timm.module, by_torch.module:
            agree([ours.weights[name] for name in flat.names], trainable(peer) or peer.parameters())

    size, kept = sum(p.nbytes for p in trainable(model)), 4 * flat.numel()
    peers = {"timm": lambda: by_timm.update(model), "AveragedModel": lambda: by_torch.update_parameters(model)}
    return Contest(ours.update, peers, check, size + kept, kept)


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
