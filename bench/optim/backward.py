"""A whole training step of a Llama of 41M parameters on 32 tokens, with the optimizer's step inside backward."""

from __future__ import annotations

import copy

import torch

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, job
from ..llama import llama, loss_of, step_in_backward
from ..models import Setting
from .sides import LR


@job("training step, backward_step", targets=1.1, models=("llama",))
def training(setting: Setting) -> Contest:
    model = llama(512, 8, 16_000, setting.dtype, setting.device)
    after, inside = copy.deepcopy(model), copy.deepcopy(model)
    tokens = torch.randint(16_000, (1, 32), device=setting.device)
    ours, theirs = fp.optim.AdamW(model, lr=LR), torch.optim.AdamW(after.parameters(), lr=LR, fused=True)
    step_in_backward(inside, lambda parameters: torch.optim.AdamW(parameters, lr=LR, fused=True))

    def three_calls() -> None:
        loss_of(after, tokens).backward()
        theirs.step()
        theirs.zero_grad()

    peers = {"torch fused": three_calls, "torch fused, in backward": lambda: loss_of(inside, tokens).backward()}
    check = same_update(model.parameters, after.parameters, inside.parameters, tolerance=1e-3)
    return Contest(lambda: ours.backward_step(loss_of(model, tokens)), peers, check)
