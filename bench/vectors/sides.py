"""Our Vector beside the peer's lists of tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

import flatparams as fp

from ..agreement import same_update
from ..harness import flat_of
from ..models import Setting, trainable


def pair(setting: Setting) -> tuple[fp.FlatParams, list[torch.Tensor], list[torch.Tensor], int]:
    """Our Vector; the peer's weights and gradients, as kept lists that need no no_grad; and the weights' bytes."""
    flat, parameters = flat_of(setting.model(gradients=True), setting), trainable(setting.model(gradients=True))
    return flat, [p.detach() for p in parameters], [p.grad for p in parameters], sum(p.nbytes for p in parameters)


def weights_of(flat: fp.Vector) -> list[torch.Tensor]:
    state = flat.state_dict()
    return [state[name] for name in flat.names]


def agreement(flat: fp.Vector, weights: list[torch.Tensor]) -> Callable[[], None]:
    return same_update(lambda: weights_of(flat), weights.copy)


def moved_as_far(ours: nn.Module, theirs: nn.Module) -> Callable[[], None]:
    """The two sides draw different noise, so only the lengths of their steps can agree."""
    return same_update(trainable(ours).copy, trainable(theirs).copy, tolerance=0.05, random=True)
