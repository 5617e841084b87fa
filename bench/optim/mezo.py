"""MeZO, without the model's forward passes."""

from __future__ import annotations

import itertools

import torch

import flatparams as fp

from ..harness import Contest, flat_of, job
from ..models import STANDARD, Setting, trainable
from ..vectors.sides import moved_as_far


@job("MeZO step", targets=[6], models=("distilgpt2", *STANDARD))
def mezo(setting: Setting) -> Contest:
    model, twin, lr, eps = setting.model(), setting.model(), 1e-4, 1e-3
    optimizer = fp.optim.MeZO(flat_of(model, setting), lr=lr, eps=eps)
    parameters, losses, seeds = trainable(twin), itertools.cycle([1.2, 1.0]), itertools.count()
    generator = torch.Generator(setting.device)

    @torch.no_grad()
    def published() -> None:
        seed = next(seeds)

        def add_noise(scale: float) -> None:
            generator.manual_seed(seed)
            for parameter in parameters:
                parameter.add_(torch.empty_like(parameter).normal_(generator=generator), alpha=scale)

        add_noise(eps)
        ahead = next(losses)
        add_noise(-2 * eps)
        behind = next(losses)
        add_noise(eps)
        add_noise(-lr * (ahead - behind) / (2 * eps))

    size = sum(parameter.nbytes for parameter in parameters)
    return Contest(
        lambda: optimizer.step(losses.__next__),
        {"the published loop": published},
        moved_as_far(model, twin),
        3 * size,
        4 * size,
    )
