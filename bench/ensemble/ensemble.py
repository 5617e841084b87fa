"""Averages, medians and trimmed means of an Ensemble."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, job
from ..models import STANDARD, Setting
from .sides import members

# A hundred ResNet-50s are 10 GB, and torch takes seconds to sort a hundred MobileNets.
_SMALLER, _SMALLEST = STANDARD[:3], STANDARD[:2]
# In elements. Up to here the peer also gets to rank one stack of whole vectors, which is quicker for small tensors.
_ONE_STACK = 1 << 25
# Members this far apart have a mean that differs from their base in 16 bits.
_SPREAD = 1.0


def _floats(model: Any) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _ranked(setting: Setting, count: int, median: bool) -> Contest:
    ens, out = fp.Ensemble(members(setting, count, _SPREAD)), setting.model()
    cut = (count - 1) // 2 if median else count // 8
    versions = list(zip(*map(_floats, ens.members)))

    def trimmed(stack: Tensor) -> Tensor:
        return stack.sort(0).values[cut : count - cut].mean(0)

    # torch.median gives the lower of two middle values, which is less work than our midpoint.
    name, combine = ("median", lambda stack: stack.median(0).values) if median else ("sort", trimmed)
    peers = {f"stack, {name}": lambda: [combine(torch.stack(each)) for each in versions]}
    size = sum(tensor.nbytes for tensor in _floats(out))
    if count * ens[0].numel() <= _ONE_STACK:
        vectors = [flat.to_vector() for flat in ens]
        peers[f"one stack, {name}"] = lambda: combine(torch.stack(vectors))

    def expected() -> list[Tensor]:
        return [trimmed(torch.stack([tensor.flatten()[::97] for tensor in each])) for each in versions]

    check = same_update(lambda: [tensor.flatten()[::97] for tensor in _floats(out)], expected)
    ours = functools.partial(ens.median, out=out) if median else functools.partial(ens.trimmed_mean, 1 / 8, out=out)
    return Contest(ours, peers, check, count * size, size, in_place=False)


for _count, _models in ((8, STANDARD), (100, _SMALLEST)):
    job(f"median of {_count}", 5, _models)(functools.partial(_ranked, count=_count, median=True))
    job(f"trimmed mean of {_count}", 5, _models)(functools.partial(_ranked, count=_count, median=False))


def _average(setting: Setting, weighted: bool) -> Contest:
    ens, out = fp.Ensemble(members(setting, 100, _SPREAD)), setting.model()
    p = torch.rand(100, device=setting.device).softmax(0) if weighted else None
    shares, lists = [0.01] * 100 if p is None else p.tolist(), list(map(_floats, ens.members))
    mean = [torch.empty_like(tensor, dtype=torch.float32) for tensor in lists[0]]

    def theirs() -> None:
        torch._foreach_zero_(mean)
        for tensors, share in zip(lists, shares):
            torch._foreach_add_(mean, tensors, alpha=share)

    size = sum(tensor.nbytes for tensor in lists[0])
    peers = {"_foreach_add_": theirs}
    return Contest(
        lambda: ens.average(p, out=out),
        peers,
        same_update(lambda: _floats(out), mean.copy),
        100 * size,
        size,
        in_place=False,
    )


job("ensemble average of 100", models=_SMALLER)(functools.partial(_average, weighted=False))
job("ensemble average of 100, weighted", models=_SMALLER)(functools.partial(_average, weighted=True))
