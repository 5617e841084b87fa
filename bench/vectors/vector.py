"""Selections, edits by name, and a Vector as one tensor."""

from __future__ import annotations

import torch

from ..agreement import agree, same_update
from ..harness import Contest, flat_of, job
from ..models import Setting
from .sides import agreement, pair


@job("vector select")
def select(setting: Setting) -> Contest:
    """Ours selects anew at every call, and the peer keeps its list."""
    flat, weights, _, _ = pair(setting)
    biases = [weight for name, weight in zip(flat.names, weights) if "bias" in name]
    peers = {"_foreach_add_": lambda: torch._foreach_add_(biases, 1)}
    return Contest(lambda: flat.select("*bias*").add_(1), peers, agreement(flat, weights))


@job("vector edit by name")
def edit_by_name(setting: Setting) -> Contest:
    flat, model = flat_of(setting.model(), setting), setting.model()
    name = flat.names[-1]

    def ours() -> None:
        flat[name] += 1

    def theirs() -> None:
        with torch.no_grad():
            model.get_parameter(name).add_(1)

    return Contest(
        ours, {"get_parameter, add_": theirs}, same_update(lambda: [flat[name]], lambda: [model.get_parameter(name)])
    )


@job("vector tensor")
def through_the_tensor(setting: Setting) -> Contest:
    flat, weights, _, size = pair(setting)
    peers = {"_foreach_neg_": lambda: torch._foreach_neg_(weights)}
    return Contest(lambda: flat.tensor.neg_(), peers, agreement(flat, weights), size, size)


@job("vector load_vector")
def load_vector(setting: Setting) -> Contest:
    flat, weights, _, size = pair(setting)
    vector, views = 2 * flat.to_vector(), [weight.view(-1) for weight in weights]
    sizes = list(map(len, views))
    peers = {
        "split_with_sizes_copy": lambda: torch.split_with_sizes_copy(vector, sizes, out=views),
        "_foreach_copy_": lambda: torch._foreach_copy_(views, vector.split_with_sizes(sizes)),
    }
    return Contest(lambda: flat.load_vector(vector), peers, agreement(flat, weights), size, size, in_place=False)


@job("to_vector")
def to_vector(setting: Setting) -> Contest:
    flat, weights, _, _ = pair(setting)
    views = [weight.view(-1) for weight in weights]
    return Contest(
        flat.to_vector,
        {"cat": lambda: torch.cat(views)},
        lambda: agree([flat.to_vector()], [torch.cat(views)]),
        changes=False,
    )
