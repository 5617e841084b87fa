"""The optimizers with their options and references, and ways to train two models side by side."""

import copy

import pytest
import torch
from support import TOLERANCE, assert_near, bag, give_gradients

SHAPES = [(3, 11), (65, 2), (4, 4), (4, 4)]
MUON_LR = 0.02
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "amsgrad": True, "maximize": True, "betas": (0.3, 0.5)}),
    ("AdamW", {"lr": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.9, "centered": True, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"weight_decay": 0.1, "maximize": True}),
    ("Adamax", {"lr": 0.1, "weight_decay": 0.1}),
    ("NAdam", {"lr": 0.1, "weight_decay": 0.1}),
    ("NAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.1}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.1}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.9, 0.6)}),
    ("Muon", {"lr": MUON_LR}),
    ("Muon", {"lr": MUON_LR, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    ("Lion", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("Lion", {"lr": 0.1, "caution": True}),
    ("LAMB", {"lr": 0.1, "max_grad_norm": 1.0}),
    ("LAMB", {"lr": 0.1, "max_grad_norm": None, "weight_decay": 0, "bias_correction": False, "grad_averaging": False}),
    ("LAMB", {"lr": 0.1, "max_grad_norm": None, "trust_clip": True, "caution": True, "decoupled_decay": True}),
]
NAMES = list(dict.fromkeys(name for name, _ in CASES))
every_case = pytest.mark.parametrize(
    ("name", "options"), CASES, ids=[f"{name}{i}" for i, (name, _) in enumerate(CASES)]
)
torch_cases = pytest.mark.parametrize(("name", "options"), [case for case in CASES if hasattr(torch.optim, case[0])])


def reference(name):
    if name in ("Lion", "LAMB"):
        return getattr(pytest.importorskip("timm.optim"), name.capitalize())
    return getattr(torch.optim, name)


def twins(*shapes, **options):
    model = bag(*(shapes or SHAPES), **options)
    return model, copy.deepcopy(model)


def groups(model):
    return [{"params": list(model)[:2]}, {"params": list(model)[2:], "lr": 0.03}]


def train(pairs, steps, missing=False):
    for step in steps:
        for model, optimizer in pairs:
            give_gradients(model, seed=step)
            if missing and step % 2:
                model[1].grad = None
            optimizer.step()


def assert_agree(name, ours, theirs, steps):
    for a, b in zip(ours.parameters(), theirs.parameters()):
        if name == "Muon":
            # The update is a bfloat16 matrix with entries below one, so each step may differ by its rounding times lr.
            torch.testing.assert_close(a, b, rtol=0, atol=MUON_LR * TOLERANCE[torch.bfloat16] * steps)
        else:
            assert_near(a, b, steps=steps)
