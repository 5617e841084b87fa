"""The mean of several models."""

from __future__ import annotations

import functools

import torch

import flatparams as fp

from ..harness import Contest, agree, job
from ..models import Setting


def _average(setting: Setting, given: str) -> Contest:
    models, out = [setting.model(seed) for seed in range(8)], setting.model()
    flats = [fp.flatten(model, frozen=True) if setting.flatten else model for model in (*models, out)]
    sources = {"modules": models, "Vectors": flats[:8], "state dicts": [model.state_dict() for model in models]}[given]
    lists = [[tensor for tensor in model.state_dict().values() if tensor.is_floating_point()] for model in models]
    mean = [torch.empty_like(tensor) for tensor in lists[0]]

    def theirs() -> None:
        torch._foreach_copy_(mean, lists[0])
        for tensors in lists[1:]:
            torch._foreach_add_(mean, tensors)
        torch._foreach_mul_(mean, 1 / 8)

    def check() -> None:
        agree([tensor for tensor in out.state_dict().values() if tensor.is_floating_point()], mean)

    size = sum(tensor.nbytes for tensor in mean)
    return Contest(lambda: fp.average(sources, out=out), {"_foreach_add_": theirs}, check, 8 * size, size, False)


job("average of 8", targets=(5, 10, 2.5, 1.5))(functools.partial(_average, given="modules"))
job("average of 8 Vectors")(functools.partial(_average, given="Vectors"))
job("average of 8 state dicts")(functools.partial(_average, given="state dicts"))
