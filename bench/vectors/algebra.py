"""A Vector's arithmetic, reductions and noise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flatparams as fp

from ..agreement import agree, same_update
from ..harness import Contest, flat_of, job
from ..models import STANDARD, Setting, trainable
from ..peers import compiled, copies, recording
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
        changes=False,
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
        moved_as_far(model, twin),
    )


def _versus(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], moved: tuple[int, int] = (0, 0)) -> None:
    """A job on the weights and another Vector. It reads and writes `moved` times the weights' bytes."""

    @job(f"vector {name}")
    def build(setting: Setting) -> Contest:
        flat, weights, _, size = pair(setting)
        others = [p.detach() for p in trainable(setting.model(seed=1))]
        other = flat.clone().copy_(others)

        def same_result() -> None:
            result = ours(flat, other)
            # The peer rounds each tensor's total to the weights' dtype.
            tolerance = max(1e-3, 2 * torch.finfo(setting.dtype).eps)
            agree(weights_of(result) if isinstance(result, fp.Vector) else result, theirs(weights, others), tolerance)

        changes = name.endswith("_")
        check = agreement(flat, weights) if changes else same_result
        peers = {"foreach or map": lambda: theirs(weights, others)}
        reads, writes = (passes * size for passes in moved)
        return Contest(
            lambda: ours(flat, other), peers, check, reads, writes, in_place=name != "copy_", changes=changes
        )


def _total(parts: Any) -> list[torch.Tensor]:
    return [torch.stack(list(parts)).float().sum()]


def _clamp(weights: list[torch.Tensor], _: Any) -> None:
    torch._foreach_clamp_min_(weights, -0.1)
    torch._foreach_clamp_max_(weights, 0.1)


_versus("add_", lambda x, y: x.add_(y, alpha=0.4), lambda x, y: torch._foreach_add_(x, y, alpha=0.4), (2, 1))
_versus("mul_", lambda x, y: x.mul_(-1.0), lambda x, y: torch._foreach_mul_(x, -1.0), (1, 1))
_versus("lerp_", lambda x, y: x.lerp_(y, 0.4), lambda x, y: torch._foreach_lerp_(x, y, 0.4), (2, 1))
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

    return Contest(
        lambda: flat.dot(other),
        {"dot": theirs},
        lambda: agree([flat.dot(other)], theirs(), 1e-3),
        2 * size,
        changes=False,
    )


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
    peers = {"_foreach_lerp_": lambda: torch._foreach_lerp_(weights, [state[name] for name in names], 0.4)}
    return Contest(lambda: flat.lerp_(state, 0.4), peers, agreement(flat, weights), 2 * size, size)


def _add_noise(weights: list[Tensor]) -> None:
    torch._foreach_add_(weights, [torch.randn_like(weight) for weight in weights], alpha=0.1)


@job("seeded noise", targets=(5, 6, 6, 6))
def seeded_noise(setting: Setting) -> Contest:
    """The peers draw into one reused scratch tensor, or all at once into a buffer as large as the model."""
    flat, weights, _, size = pair(setting)
    sizes, device = [weight.numel() for weight in weights], weights[0].device
    buffer = weights[0].new_empty(sum(sizes))
    scratches = [buffer[: weight.numel()].view_as(weight) for weight in weights]
    noises = [piece.view_as(weight) for piece, weight in zip(buffer.split(sizes), weights)]
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    def one_by_one(side: list[Tensor]) -> None:
        for weight, noise in zip(side, scratches):
            weight.add_(noise.normal_(), alpha=0.1)

    def at_once(side: list[Tensor]) -> None:
        buffer.normal_()
        torch._foreach_add_(side, noises, alpha=0.1)

    def seeded(form: Callable[[list[Tensor]], None], side: list[Tensor]) -> None:
        if not recording():
            generator.manual_seed(1)
        form(side)

    forms = {"normal_, add_": one_by_one, "normal_, _foreach_add_": at_once}
    forms |= {"torch.compile": compiled(_add_noise)} if setting.compile else {}
    sides = {name: copies(weights) for name in forms}
    peers = {name: functools.partial(seeded, form, sides[name]) for name, form in forms.items()}
    check = same_update(lambda: weights_of(flat), *(side.copy for side in sides.values()), tolerance=0.05, random=True)
    return Contest(lambda: flat.perturb_(0.1, seed=1), peers, check, size, size)
