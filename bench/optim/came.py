"""CAME."""

from __future__ import annotations

import came_pytorch
import pytorch_optimizer

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from .sides import forms_of, steps

_LR = 0.01  # the first update is eleven times the rate


@job("CAME step", targets=(10, 15, 5, 3))
def came(setting: Setting) -> Contest:
    forms = forms_of(setting, pytorch_optimizer.CAME, lr=_LR)
    peers = {f"pytorch_optimizer, {name}": make for name, make in forms.items()}
    peers["came_pytorch"] = lambda p: came_pytorch.CAME(p, _LR).step
    return steps(setting, lambda flat: fp.optim.CAME(flat, _LR).step, peers, 1, 1)
