"""The rules of examples/published_optimizers.py against timm's and their authors' implementations."""

import pytest
import torch
from optimizing import assert_agree, groups, train, twins

import flatparams as fp
from examples import published_optimizers as published

# Our rule and options, then the reference and the options that make it the paper's algorithm.
CASES = {
    "adan": ({"weight_decay": 0.1}, "Adan", {"weight_decay": 0.1}),
    "adopt": ({}, "Adopt", {"clip_exp": 0.25}),
    "adabelief": ({"eps": 1e-6}, "AdaBelief", {"eps": 1e-6, "rectify": False}),
    # timm adds eps to the learning rate too.
    "madgrad": ({"eps": 0}, "MADGRAD", {"eps": 0}),
    "lars": ({"trust": 0.1}, "Lars", {"trust_coeff": 0.1, "momentum": 0.9, "weight_decay": 5e-4, "eps": 0}),
    "cautious_adamw": ({}, "AdamWLegacy", {"caution": True}),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_timm(on, name):
    options, its_name, its_options = CASES[name]
    reference = getattr(pytest.importorskip("timm.optim"), its_name)
    ours, theirs = twins(device=on)
    optimizer = fp.optim.RuleOptimizer(groups(ours), getattr(published, name), lr=0.1, **options)
    train([(ours, optimizer), (theirs, reference(groups(theirs), lr=0.1, **its_options))], range(8))
    assert_agree(name, ours, theirs, 8)


@pytest.mark.parametrize("rates", [[0.1] * 8, [0, 0, 0.1, 0.2, 0.1, 0.05, 0.01, 0]])
def test_schedule_free_adamw_agrees_with_its_authors(on, rates):
    schedulefree = pytest.importorskip("schedulefree")
    ours, theirs = twins(device=on)
    optimizer = fp.optim.RuleOptimizer(groups(ours), published.schedule_free_adamw, lr=0.1, weight_decay=0.1, warmup=3)
    reference = schedulefree.AdamWScheduleFree(groups(theirs), lr=0.1, weight_decay=0.1, warmup_steps=3)
    reference.train()
    for step, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = rate
        train([(ours, optimizer), (theirs, reference)], [step])
    assert_agree("", ours, theirs, 8)
    published.move_to_average(ours, optimizer)
    reference.eval()
    assert_agree("", ours, theirs, 8)


def test_lars_moves_a_layer_that_starts_at_zero():
    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.ones(3)
    fp.optim.RuleOptimizer([weight], published.lars, lr=0.5).step()
    assert weight.tolist() == [-0.5] * 3
