"""Published optimizers, written as a user's rules."""

from __future__ import annotations

from typing import Any

import timm.optim
import timm.utils

import flatparams as fp
from examples import published_optimizers as published

from ..harness import Contest, job
from ..models import Setting
from .sides import LR, forms_of, steps


def _example(setting: Setting, rule: Any, peer: Any, reads: int, writes: int, **options: Any) -> Contest:
    peers = forms_of(setting, peer, **options)
    return steps(setting, lambda flat: fp.optim.RuleOptimizer(flat, rule, lr=options["lr"]).step, peers, reads, writes)


for _name, _arguments, _options in [
    ("Adan", (published.adan, timm.optim.Adan, 4, 4), {"lr": LR}),
    ("MADGRAD", (published.madgrad, timm.optim.MADGRAD, 3, 2), {"lr": 100 * LR}),
    ("LARS", (published.lars, timm.optim.Lars, 3, 1), {"lr": 1000 * LR, "momentum": 0.9, "weight_decay": 5e-4}),
]:
    job(f"a user's optimizer ({_name})")(lambda setting, a=_arguments, o=_options: _example(setting, *a, **o))
