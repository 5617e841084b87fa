"""SWA."""

from __future__ import annotations

from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, flat_of, job
from ..models import Setting, trainable


@job("SWA update")
def swa_update(setting: Setting) -> Contest:
    model = setting.model()
    flat = flat_of(model, setting)
    ours, theirs = fp.SWA(model), AveragedModel(model, multi_avg_fn=get_swa_multi_avg_fn())
    ours.update()
    theirs.update_parameters(model)
    flat.perturb_(1.0, seed=0)
    kept = list(map(theirs.module.get_parameter, flat.names))
    check = same_update(lambda: [ours.weights[name] for name in flat.names], kept.copy)
    size = ours.weights.tensor.nbytes
    reads = size + sum(tensor.nbytes for tensor in trainable(model))
    return Contest(ours.update, {"AveragedModel": lambda: theirs.update_parameters(model)}, check, reads, size)
