"""Members, and forward and backward passes whose results can be compared."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..agreement import agree
from ..models import Setting


def members(setting: Setting, count: int, spread: float = 0.01) -> list[nn.Module]:
    """Variants of one model, without dropout so that the results can be compared."""
    base = setting.model()
    for module in base.modules():
        for key in ("p", "dropout"):
            if isinstance(getattr(module, key, None), float):
                setattr(module, key, 0.0)
    models = [copy.deepcopy(base) for _ in range(count)]
    with torch.no_grad():
        for model in models:
            for parameter in model.parameters():
                parameter += spread * torch.randn_like(parameter)
    return models


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def backward(forward: Callable[[], Any], leaves: Sequence[Tensor], results: list[Any]) -> Callable[[], None]:
    """A step without its update. The first one leaves its output and the last leaf's gradient in `results`."""
    pending = [True]

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        output = _first(forward())
        output.sin().sum().backward()
        if pending and pending.pop():
            results.append([output.detach(), leaves[-1].grad])

    return step


def all_agree(results: list[Any], sides: int = 2) -> None:
    if len(results) != sides:
        raise AssertionError(f"Only {len(results)} of {sides} sides have run.")
    for other in results[1:]:
        for ours, theirs in zip(results[0], other):
            # A deep network in training mode on two samples magnifies the rounding of its weights.
            agree([ours], [theirs], 1e-2)
