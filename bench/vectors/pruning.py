"""Global magnitude pruning."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.utils import prune

import flatparams as fp

from ..agreement import agree
from ..harness import Contest, flat_of, job
from ..models import STANDARD, Setting, trainable


@job("prune_", targets=[10], models=STANDARD[::-1])
def prune_(setting: Setting) -> Contest:
    """Ours also restores the weights each time, since pruning what is already pruned is another job."""
    flat, model = flat_of(setting.model(), setting), setting.model()
    dense = flat.clone()
    places = [
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
    ]
    originals, pruned = trainable(model), []

    def theirs() -> None:
        prune.global_unstructured(places, prune.L1Unstructured, amount=0.8)
        pruned[:] = [getattr(module, name) for module, name in places]
        for (module, name), parameter in zip(places, originals):
            del module._parameters[f"{name}_orig"], module._buffers[f"{name}_mask"]
            module._forward_pre_hooks.clear()
            setattr(module, name, parameter)

    def check() -> None:
        # The two may choose differently among equal magnitudes.
        sides = flat.to_vector(), nn.utils.parameters_to_vector(pruned)
        agree(*([side.abs().sort().values] for side in sides), 0)

    return Contest(lambda: fp.prune_(flat.copy_(dense), 0.8), {"global_unstructured": theirs}, check)


@job("apply a pruning mask")
def apply_mask(setting: Setting) -> Contest:
    flat, parameters = flat_of(setting.model(), setting), [each.detach() for each in trainable(setting.model())]
    mask = fp.prune_(flat.clone(), 0.8)
    masks = [mask[name].to(setting.dtype) for name in flat.names]
    size = sum(parameter.nbytes for parameter in parameters)
    return Contest(
        lambda: flat.mul_(mask),
        {"_foreach_mul_": lambda: torch._foreach_mul_(parameters, masks)},
        lambda: agree([flat[name] for name in flat.names], parameters, 0),
        size + flat.numel(),
        size,
    )
