"""EMA."""

from __future__ import annotations

import timm.optim
import timm.utils
import torch
from torch import Tensor
from torch.optim import swa_utils

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, flat_of, job
from ..models import Setting
from ..peers import bound, copies, expert


def _lerp(average: list[Tensor], weights: list[Tensor]) -> None:
    torch._foreach_lerp_(average, weights, 0.001)


@job("EMA update", targets=(2, 5, 2, 1.1))
def ema_update(setting: Setting) -> Contest:
    """Every side averages the floating buffers too. The kept lists leave out frozen weights and integer buffers."""
    model = setting.model()
    flat = flat_of(model, setting)
    named = {name: model.get_parameter(name) for name in flat.names}
    live = [tensor.detach() for tensor in (*named.values(), *model.buffers()) if tensor.is_floating_point()]
    forms = expert(setting, "_foreach_lerp_", _lerp)
    averages = {name: copies(live) for name in forms}
    ours, peers = fp.EMA(model, 0.999), bound(forms, lambda name: (averages[name], live))
    sides = [average[: len(named)] for average in averages.values()]
    if not setting.graphs:
        by_timm = timm.utils.ModelEmaV3(model, 0.999)
        by_torch = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999), use_buffers=True)
        by_torch.update_parameters(model)
        peers |= {"timm": lambda: by_timm.update(model), "AveragedModel": lambda: by_torch.update_parameters(model)}
        sides += [list(map(peer.module.get_parameter, named)) for peer in (by_timm, by_torch)]
    check = same_update(lambda: [ours.weights[name] for name in named], *(side.copy for side in sides), tolerance=1e-4)
    # A thousandth of this shows in 16 bits.
    flat += 100
    size, kept = sum(p.nbytes for p in named.values()), 4 * flat.numel()
    return Contest(ours.update, peers, check, size + kept, kept)
