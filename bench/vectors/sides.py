"""Our Vector beside the peer's lists of tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

import flatparams as fp

from ..harness import agree, flat_of
from ..models import Setting, trainable


def _distance(now: list[Tensor], start: list[Tensor]) -> Tensor:
    return torch.stack([(a.detach().float() - b.detach().float()).norm() for a, b in zip(now, start)]).norm()


def moved_as_far(ours: nn.Module, theirs: nn.Module, setting: Setting) -> None:
    """The two sides draw different noise, so only the lengths of their steps can agree."""
    start = trainable(setting.model())
    agree([_distance(trainable(ours), start)], [_distance(trainable(theirs), start)], 0.05)


def pair(setting: Setting) -> tuple[fp.FlatParams, list[torch.Tensor], list[torch.Tensor], int]:
    """Our Vector; the peer's weights and gradients, as kept lists that need no no_grad; and the weights' bytes."""
    flat, parameters = flat_of(setting.model(gradients=True), setting), trainable(setting.model(gradients=True))
    return flat, [p.detach() for p in parameters], [p.grad for p in parameters], sum(p.nbytes for p in parameters)


def weights_of(flat: fp.Vector) -> list[torch.Tensor]:
    state = flat.state_dict()
    return [state[name] for name in flat.names]


def agreement(flat: fp.Vector, weights: list[torch.Tensor]) -> Callable[[], None]:
    return lambda: agree(weights_of(flat), weights)
