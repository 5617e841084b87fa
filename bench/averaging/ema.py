"""EMA."""

from __future__ import annotations

import timm.optim
import timm.utils
from torch.optim import swa_utils

import flatparams as fp

from ..harness import Contest, agree, flat_of, job
from ..models import Setting, trainable


@job("EMA update", targets=(6, 20, 6, 1.6))
def ema_update(setting: Setting) -> Contest:
    model = setting.model()
    flat = flat_of(model, setting)
    ours, by_timm = fp.EMA(model, 0.999), timm.utils.ModelEmaV3(model, 0.999)
    by_torch = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999), use_buffers=True)
    by_torch.update_parameters(model)
    flat += 1

    def check() -> None:
        for peer in by_timm.module, by_torch.module:
            agree([ours.weights[name] for name in flat.names], trainable(peer) or peer.parameters())

    size, kept = sum(p.nbytes for p in trainable(model)), 4 * flat.numel()
    peers = {"timm": lambda: by_timm.update(model), "AveragedModel": lambda: by_torch.update_parameters(model)}
    return Contest(ours.update, peers, check, size + kept, kept)
