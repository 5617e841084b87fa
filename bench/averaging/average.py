"""The mean of several models."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, job
from ..models import Setting
from ..peers import bound, expert, zeros


def _floats(model: torch.nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _mean(mean: list[Tensor], lists: list[list[Tensor]]) -> None:
    torch._foreach_copy_(mean, lists[0])
    for tensors in lists[1:]:
        torch._foreach_add_(mean, tensors)
    torch._foreach_mul_(mean, 1 / len(lists))


def _average(setting: Setting, given: str) -> Contest:
    models, out = [setting.model(seed) for seed in range(8)], setting.model()
    flats = [fp.flatten(model, frozen=True) if setting.flatten else model for model in (*models, out)]
    sources = {"modules": models, "Vectors": flats[:8], "state dicts": [model.state_dict() for model in models]}[given]
    lists, forms = list(map(_floats, models)), expert(setting, "_foreach_add_", _mean)
    means = {name: zeros(lists[0]) for name in forms}
    check = same_update(lambda: _floats(out), *(mean.copy for mean in means.values()))
    size, peers = sum(tensor.nbytes for tensor in lists[0]), bound(forms, lambda name: (means[name], lists))
    lora = "factors" if setting.name == "lora" else None
    return Contest(lambda: fp.average(sources, out=out, lora=lora), peers, check, 8 * size, size, False)


job("average of 8", targets=(5, 10, 2.5, 1.5))(functools.partial(_average, given="modules"))
job("average of 8 Vectors")(functools.partial(_average, given="Vectors"))
job("average of 8 state dicts")(functools.partial(_average, given="state dicts"))
