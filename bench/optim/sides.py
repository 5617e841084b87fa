"""Our optimizer beside its peers, each on a model of its own."""

from __future__ import annotations

import importlib.util
import inspect
import os
from collections.abc import Callable
from typing import Any

import timm.optim
import timm.utils
import torch
from torch import Tensor

import flatparams as fp

from ..harness import Contest, agree, flat_of
from ..models import Setting, trainable


def steps(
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


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def forms_of(setting: Setting, optimizer: Any, **options: Any) -> dict[str, Callable[[Any], Any]]:
    """Every implementation that the peer offers, and with --compile, its step under torch.compile."""
    flags = inspect.signature(optimizer).parameters
    forms = {"foreach": {"foreach": True}, "loop": {"foreach": False}} if "foreach" in flags else {"loop": {}}
    if "fused" in flags and (optimizer is not torch.optim.Adagrad or setting.device == "cpu"):
        # Adam's other forms are several times slower on every model.
        forms = {"fused": {"fused": True}} | ({} if issubclass(optimizer, torch.optim.Adam) else forms)
    peers = {name: lambda p, flag=flag: optimizer(p, **options, **flag).step for name, flag in forms.items()}
    if os.environ.get("BENCH_COMPILE") and optimizer.__module__.startswith("torch."):
        peers["torch.compile"] = lambda p: compiled(optimizer(p, **options).step)
    return peers


def _heavyball(parameters: list[Tensor]) -> Any:
    import heavyball

    optimizer = heavyball.AdamW(parameters, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.01, compile_step=True)
    optimizer.consume_grad = False
    return optimizer.step


def builtin(setting: Setting, name: str, states: int, **options: Any) -> Contest:
    peers = forms_of(setting, timm.optim.Lion if name == "Lion" else getattr(torch.optim, name), **options)
    if name == "AdamW" and os.environ.get("BENCH_COMPILE") and importlib.util.find_spec("heavyball"):
        peers["HeavyBall"] = _heavyball
    return steps(setting, lambda flat: getattr(fp.optim, name)(flat, **options).step, peers, states, states)
