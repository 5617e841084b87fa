"""A Vector's arithmetic, reductions and noise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import flatparams as fp

from ..harness import Contest, agree, flat_of, job
from ..models import STANDARD, Setting, trainable
from .sides import agreement, moved_as_far, pair, weights_of


@job("kthvalue")
def kthvalue(setting: Setting) -> Contest:
    flat = flat_of(setting.model(), setting)
    vector, k = flat.to_vector(), flat.numel() // 3
    peers = {"torch.kthvalue": lambda: vector.kthvalue(k).values}
    if setting.device != "cpu":
        peers["torch.sort"] = lambda: vector.sort().values[k - 1]
    return Contest(
        lambda: flat.kthvalue(k),
        peers,
        lambda: agree([flat.kthvalue(k)], [vector.kthvalue(k).values], 0),
        vector.nbytes,
    )


@job("update from 256 seeds", targets=8, models=STANDARD[:3])
def evolution(setting: Setting) -> Contest:
    model, twin, seeds = setting.model(), setting.model(), list(range(256))
    flat, sigmas = flat_of(model, setting), (0.01 * torch.randn(len(seeds))).tolist()
    parameters, generator = trainable(twin), torch.Generator(setting.device)
    noises = [torch.empty_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def theirs() -> None:
        for sigma, seed in zip(sigmas, seeds):
            generator.manual_seed(seed)
            for parameter, noise in zip(parameters, noises):
                parameter.add_(noise.normal_(generator=generator), alpha=sigma)

    return Contest(
        lambda: flat.perturb_(sigmas, seed=seeds),
        {"normal_ and add_": theirs},
        lambda: moved_as_far(model, twin, setting),
    )


def _versus(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], moved: tuple[int, int] = (0, 0)) -> None:
    """A job on the weights and another Vector. It reads and writes `moved` times the weights' bytes."""

    @job(f"vector {name}")
    def build(setting: Setting) -> Contest:
        flat, weights, _, size = pair(setting)
        others = [p.detach() for p in trainable(setting.model(seed=1))]
        other = flat.clone().copy_(others)

        def check() -> None:
            # An in-place foreach function may return its list or None.
            results = ours(flat, other), theirs(weights, others) or weights
            agree(*(weights_of(each) if isinstance(each, fp.Vector) else each for each in results), 1e-3)

        peers = {"foreach or map": lambda: theirs(weights, others)}
        reads, writes = (passes * size for passes in moved)
        return Contest(lambda: ours(flat, other), peers, check, reads, writes, in_place=name != "copy_")


def _total(parts: Any) -> list[torch.Tensor]:
    return [torch.stack(list(parts)).float().sum()]


def _clamp(weights: list[torch.Tensor], _: Any) -> None:
    torch._foreach_clamp_min_(weights, -0.1)
    torch._foreach_clamp_max_(weights, 0.1)


_versus("add_", lambda x, y: x.add_(y, alpha=1e-3), lambda x, y: torch._foreach_add_(x, y, alpha=1e-3), (2, 1))
_versus("mul_", lambda x, y: x.mul_(-1.0), lambda x, y: torch._foreach_mul_(x, -1.0), (1, 1))
_versus("lerp_", lambda x, y: x.lerp_(y, 0.01), lambda x, y: torch._foreach_lerp_(x, y, 0.01), (2, 1))
_versus("copy_", lambda x, y: x.copy_(y), torch._foreach_copy_, (1, 1))
_versus("zero_", lambda x, y: x.zero_(), lambda x, y: torch._foreach_zero_(x))
_versus("clamp_", lambda x, y: x.clamp_(-0.1, 0.1), _clamp, (1, 1))
_versus("x - y", lambda x, y: x - y, torch._foreach_sub)
_versus("abs", lambda x, y: x.abs(), lambda x, y: torch._foreach_abs(x))
_versus("x > y", lambda x, y: x > y, lambda x, y: list(map(torch.gt, x, y)))
_versus("clone", lambda x, y: x.clone(), lambda x, y: list(map(torch.clone, x)))
_versus("zeros_like", lambda x, y: x.zeros_like(), lambda x, y: list(map(torch.zeros_like, x)))
_versus("sum", lambda x, y: [x.sum()], lambda x, y: _total(map(torch.sum, x)), (1, 0))
_versus("norms", lambda x, y: [x.norms()], lambda x, y: [torch.stack(torch._foreach_norm(x))], (1, 0))


@job("vector dot")
def dot(setting: Setting) -> Contest:
    flat, weights, _, size = pair(setting)
    other, views = flat.clone(), [weight.view(-1) for weight in weights]
    others = [view.clone() for view in views]

    def theirs() -> list[torch.Tensor]:
        return _total(map(torch.dot, views, others))

    return Contest(lambda: flat.dot(other), {"dot": theirs}, lambda: agree([flat.dot(other)], theirs(), 1e-3), 2 * size)


@job("vector masked_fill_")
def masked_fill(setting: Setting) -> Contest:
    flat, weights, _, size = pair(setting)
    mask, masks = flat < 0, [weight < 0 for weight in weights]

    def theirs() -> None:
        for weight, each in zip(weights, masks):
            weight.masked_fill_(each, 0)

    return Contest(lambda: flat.masked_fill_(mask, 0), {"masked_fill_": theirs}, agreement(flat, weights), size, size)


@job("vector swap_")
def swap(setting: Setting) -> Contest:
    flat, weights, _, size = pair(setting)
    other, others, spare = 2 * flat, torch._foreach_mul(weights, 2), torch._foreach_mul(weights, 0)

    def theirs() -> None:
        torch._foreach_copy_(spare, weights)
        torch._foreach_copy_(weights, others)
        torch._foreach_copy_(others, spare)

    return Contest(lambda: flat.swap_(other), {"_foreach_copy_": theirs}, agreement(flat, weights), 2 * size, 2 * size)


@job("vector lerp_ to a state dict")
def state_dict_operand(setting: Setting) -> Contest:
    flat, weights, _, size = pair(setting)
    state, names = setting.model(seed=1).state_dict(), flat.names
    peers = {"_foreach_lerp_": lambda: torch._foreach_lerp_(weights, [state[name] for name in names], 0.01)}
    return Contest(lambda: flat.lerp_(state, 0.01), peers, agreement(flat, weights), 2 * size, size)


@job("seeded noise", targets=(5, 6, 6, 6))
def seeded_noise(setting: Setting) -> Contest:
    flat, weights, _, size = pair(setting)
    start, generator = flat.clone(), torch.Generator(setting.device)
    scratch = torch.empty(max(map(torch.numel, weights)), dtype=setting.dtype, device=setting.device)
    noises = [scratch[: weight.numel()].view_as(weight) for weight in weights]

    def theirs() -> None:
        generator.manual_seed(1)
        for weight, noise in zip(weights, noises):
            weight.add_(noise.normal_(generator=generator), alpha=0.1)

    def check() -> None:
        agree([(flat - start).norm()], [(start - weights).norm()], 0.05)

    return Contest(lambda: flat.perturb_(0.1, seed=1), {"normal_, add_": theirs}, check, size, size)
