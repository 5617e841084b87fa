"""A training step of K small MLPs, each on its own batch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, job
from ..models import Setting

# Members, width and batch, with the target against vmap.
_SIZES = {(8, 64, 32): 2, (32, 64, 32): 1.5, (256, 32, 16): 1.4, (10, 256, 256): 1.1}
_RATE = 0.1  # large enough to show in 16 bits


class _Custom(nn.Module):
    """The same layers behind a forward of its own, which only vmap can follow."""

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.first, _, self.second, _, self.last = layers

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.second(self.first(x).tanh()).tanh())


def _step(forward: Callable[[], Tensor], optimizer: Any) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        forward().square().mean((1, 2)).sum().backward()
        optimizer.step()

    return step


def _fused(leaves: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(leaves, lr=_RATE, fused=True)


def _vmapped(models: list[nn.Module], x: Tensor) -> tuple[Callable[[], None], Callable[[], list[Tensor]]]:
    state, base = stack_module_state(models)[0], copy.deepcopy(models[0]).to("meta")
    forward = functools.partial(torch.vmap(functools.partial(functional_call, base)), state, x)
    return _step(forward, _fused(state.values())), lambda: list(state.values())


def _by_hand(models: list[nn.Module], x: Tensor) -> tuple[Callable[[], None], Callable[[], list[Tensor]]]:
    """The weights are kept as [K, in, out], so that no gradient is transposed."""
    stacks = stack_module_state(models)[0].values()
    leaves = [(s.mT if s.ndim == 3 else s[:, None]).detach().contiguous().requires_grad_() for s in stacks]
    w1, b1, w2, b2, w3, b3 = leaves

    def forward() -> Tensor:
        return torch.baddbmm(b3, torch.baddbmm(b2, torch.baddbmm(b1, x, w1).tanh(), w2).tanh(), w3)

    return _step(forward, _fused(leaves)), lambda: [w1.mT, b1[:, 0], w2.mT, b2[:, 0], w3.mT, b3[:, 0]]


def _training(setting: Setting, size: tuple[int, int, int], peer: Any, custom: bool = False) -> Contest:
    count, width, batch = size
    torch.manual_seed(0)
    models: list[nn.Module] = []
    for _ in range(count):
        layers = nn.Sequential(nn.Linear(17, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 6))
        models.append((_Custom(layers) if custom else layers).to(setting.device, setting.dtype))
    x = torch.randn(count, batch, 17, device=setting.device, dtype=setting.dtype)
    theirs, weights = peer(models, x)
    stacked = fp.Ensemble(models).stacked
    ours = _step(lambda: stacked(fp.each(x)), fp.optim.AdamW(stacked, lr=_RATE))
    # Adam's first step is the gradient's sign, which rounding flips where the gradient is near zero.
    check = same_update(stacked.parameters, weights, tolerance=0.01 if setting.dtype == torch.float32 else 0.2)
    return Contest(ours, {"vmap, fused AdamW" if peer is _vmapped else "baddbmm, fused AdamW": theirs}, check)


for _size, _target in _SIZES.items():
    _name = "train {} MLPs, width {}, batch {}".format(*_size)
    _build = functools.partial(_training, size=_size)
    job(f"{_name}, against vmap", _target, ("mlp",))(functools.partial(_build, peer=_vmapped))
    job(f"{_name}, against baddbmm", 1, ("mlp",))(functools.partial(_build, peer=_by_hand))
    job(f"{_name}, own forward", models=("mlp",))(functools.partial(_build, peer=_vmapped, custom=True))
