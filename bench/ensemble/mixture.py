"""Running a weighted sum of an Ensemble's members."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.func import functional_call

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting, trainable
from .sides import all_agree, backward, members


def _mixed(setting: Setting, frozen: bool) -> Contest:
    models, x = members(setting, 8), setting.batch()
    for model in models if frozen else ():
        model.requires_grad_(False)
    ens, results = fp.Ensemble(models), list[Any]()
    p = torch.full((8,), 1 / 8, device=setting.device, dtype=setting.dtype, requires_grad=True)
    versions = {name: [model.get_parameter(name) for model in models] for name in ens.names}
    stacks = {name: torch.stack(each) for name, each in versions.items()} if frozen else {}

    def summed() -> Any:
        shares = p.unbind()
        mixed = {name: sum(map(torch.mul, shares, each)) for name, each in versions.items()}
        return functional_call(models[0], mixed, x)

    def stacked() -> Any:
        each = stacks or {name: torch.stack(tensors) for name, tensors in versions.items()}
        return functional_call(models[0], {name: torch.tensordot(p, stack, 1) for name, stack in each.items()}, x)

    mixed, leaves = ens.mixed(p), [p, *trainable(ens)]
    ours, *peers = (backward(forward, leaves, results) for forward in (lambda: mixed(x), summed, stacked))
    names = "functional_call, sums", "functional_call, tensordot"
    return Contest(ours, dict(zip(names, peers)), lambda: all_agree(results, 3))


job("mixed of 8, forward + backward", targets=2)(functools.partial(_mixed, frozen=False))
job("mixed of 8 frozen, forward + backward")(functools.partial(_mixed, frozen=True))
