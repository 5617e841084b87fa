"""Prodigy."""

from __future__ import annotations

import prodigyopt

import flatparams as fp

from ..harness import Contest, job
from ..models import Setting
from .sides import steps


@job("Prodigy step", targets=(10, 15, 5, 3))
def prodigy(setting: Setting) -> Contest:
    """The gradient never changes, so the rate would grow until it overflowed, were it allowed to."""
    options = {"d0": 0.03, "growth_rate": 1.0}
    peers = {"prodigyopt": lambda p: prodigyopt.Prodigy(p, **options).step}
    return steps(setting, lambda flat: fp.optim.Prodigy(flat, **options).step, peers, 7, 3)
