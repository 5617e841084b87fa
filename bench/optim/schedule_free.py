"""Schedule-free AdamW."""

from __future__ import annotations

import functools
from typing import Any

import schedulefree

import flatparams as fp

from ..harness import Call, Contest, job
from ..models import Setting
from .sides import LR, steps


def _training(make: Any, params: Any, **options: Any) -> Call:
    optimizer = make(params, LR, **options)
    optimizer.train()
    return optimizer.step


@job("AdamWScheduleFree step", targets=(10, 15, 5, 3))
def schedule_free(setting: Setting) -> Contest:
    theirs = functools.partial(_training, schedulefree.AdamWScheduleFree)
    peers = {"foreach": theirs, "loop": functools.partial(theirs, foreach=False)}
    return steps(setting, functools.partial(_training, fp.optim.AdamWScheduleFree), peers, 2, 2)
