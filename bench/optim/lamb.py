"""LAMB."""

from __future__ import annotations

import timm.optim
import timm.utils

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from .sides import forms_of, steps


@job("LAMB step", targets=(15, 30, 7, 2.5))
def lamb(setting: Setting) -> Contest:
    """Both sides clip, as timm does by default."""
    peers = forms_of(setting, timm.optim.Lamb)
    return steps(setting, lambda flat: fp.optim.LAMB(flat, max_grad_norm=1.0).step, peers, 6, 2)
