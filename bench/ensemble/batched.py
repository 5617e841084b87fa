"""Running all of an Ensemble's members."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any

import torch
from torch.func import functional_call, stack_module_state

import flatparams as fp
from flatparams.model.batching.mapped import differentiable_attention

from ..agreement import agree
from ..harness import Contest, job
from ..models import Setting, trainable
from .sides import all_agree, backward, members


def _ensemble(setting: Setting, training: bool) -> Contest:
    models, x = [model.train(training) for model in members(setting, 8)], setting.batch()
    state, base = stack_module_state(models), copy.deepcopy(models[0]).to("meta")
    ens, results = fp.Ensemble(models), list[Any]()

    def vmapped() -> Any:
        with differentiable_attention() if training else contextlib.nullcontext():
            return torch.vmap(lambda state: functional_call(base, state, x))(state)

    if not training:
        ours, theirs = torch.no_grad()(lambda: ens(x)), torch.no_grad()(vmapped)
        return Contest(
            ours, {"stack_module_state, vmap": theirs}, lambda: agree([ours()], [theirs()], 1e-4), changes=False
        )
    ours = backward(lambda: ens(x), trainable(ens), results)
    stacked = list[Any]()
    theirs = backward(vmapped, list(state[0].values()), stacked)

    def check() -> None:
        all_agree(results + [[output, gradients[-1]] for output, gradients in stacked])

    return Contest(ours, {"stack_module_state, vmap": theirs}, check)


job("ensemble of 8, forward", targets=1)(functools.partial(_ensemble, training=False))
job("ensemble of 8, forward + backward")(functools.partial(_ensemble, training=True))
