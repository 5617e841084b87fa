"""A step on 1,024 rows of an embedding of 1M x 64."""

from __future__ import annotations

import copy
import functools

import torch

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, job
from ..models import Setting
from .sides import LR

_TOKENS = 1024


def _sparse(setting: Setting, name: str) -> Contest:
    torch.manual_seed(0)
    ours = torch.nn.Embedding(1 << 20, 64, sparse=True, device=setting.device, dtype=setting.dtype)
    theirs = copy.deepcopy(ours)
    tokens = torch.randint(len(ours.weight), (_TOKENS,), device=setting.device)
    for table in ours, theirs:
        table(tokens).sin().sum().backward()
    check = same_update(lambda: [ours.weight[tokens]], lambda: [theirs.weight[tokens]], tolerance=1e-4)
    peer = getattr(torch.optim, name)(theirs.parameters(), lr=LR)
    return Contest(getattr(fp.optim, name)(ours, lr=LR).step, {"torch": peer.step}, check)


for _name, _target in {"SGD": 1, "Adagrad": 2, "SparseAdam": 2}.items():
    job(f"sparse step, {_name}", targets=_target, models=("embedding",))(functools.partial(_sparse, name=_name))
