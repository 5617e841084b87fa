"""What a training loop expects of an optimizer: schedulers, hooks, scaling, clipping and EMAs."""

import copy
import math

import pytest
import torch
from meaning import nothing_compiles, traces
from optimizing import NAMES, assert_agree, groups, reference, train, twins
from support import assert_near, assert_same, bag, bytecodes, give_gradients, mlp
from torch import nn

import flatparams as fp


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_gradient_changes_nothing(name):
    model = bag((4, 2), (4, 2))
    optimizer = getattr(fp.optim, name)(model, weight_decay=0.5)
    train([(model, optimizer)], [0])
    before, state, version = model[1].clone(), copy.deepcopy(optimizer.state[model[1]]), model[1]._version
    train([(model, optimizer)], [1], missing=True)
    assert_same((model[1], optimizer.state[model[1]]), (before, state))
    assert model[1]._version == version
    assert [int(optimizer.state[p]["step"]) for p in model] == [2, 1]


def test_clipping_spans_groups_and_leaves_gradients_alone(on):
    ours, theirs = twins(device=on)
    fused, plain = (
        fp.optim.SGD(groups(ours), momentum=0.9, max_grad_norm=2.0),
        torch.optim.SGD(groups(theirs), momentum=0.9),
    )
    for step in range(3):
        give_gradients(ours, theirs, seed=step)
        ours[1].grad = theirs[1].grad = None
        gradient = ours[0].grad.clone()
        fused.step()
        nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        plain.step()
        assert_same(ours[0].grad, gradient)
    assert_agree("SGD", ours, theirs, 3)


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_skips_an_infinite_step(device, unscale):
    ours, theirs = twins(device=device)
    for model, optimizer in (ours, fp.optim.Adam(ours)), (theirs, torch.optim.Adam(theirs.parameters())):
        scaler = torch.amp.GradScaler(device)
        for factor in (1.0, math.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in model) * factor).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model[0]]["step"] == 2
        if model is ours:
            moment = optimizer.state[model[0]]["exp_avg"]
    assert_near(moment, optimizer.state[theirs[0]]["exp_avg"])
    assert_agree("Adam", ours, theirs, 2)


@pytest.mark.parametrize("name", NAMES)
def test_a_scheduler_works_and_never_traces_or_compiles_again(name, monkeypatch):
    ours, theirs = twins()
    options = {"LAMB": {"max_grad_norm": 1.0}, "RMSprop": {"momentum": 0.9}}.get(name, {})
    makers = (ours, getattr(fp.optim, name)), (theirs, reference(name))
    pairs = [(model, make(groups(model), **options)) for model, make in makers]
    cycles = name not in ("Adagrad", "Adadelta")
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.02, 20, cycle_momentum=cycles) for _, each in pairs]

    def run(steps):
        for step in steps:
            train(pairs, [step])
            for scheduler in schedulers:
                scheduler.step()

    run([0])
    seen = traces(monkeypatch)
    with nothing_compiles():
        run(range(1, 12))
    assert not seen
    assert_agree(name, ours, theirs, 12)


def test_tensor_hyperparameters(device):
    ours, theirs = twins(device=device)
    lr = torch.tensor(0.1, device=device)
    pairs = (ours, fp.optim.Adam(ours, lr=lr)), (theirs, torch.optim.Adam(theirs.parameters(), lr=0.1))
    train(pairs, [0])
    pairs[1][1].param_groups[0]["lr"] = lr.fill_(0.25).item()
    train(pairs, [1])
    assert_agree("Adam", ours, theirs, 2)


def test_closures_hooks_and_accumulation():
    ours = mlp()
    theirs, x, calls = copy.deepcopy(ours), torch.randn(4, 5), []
    for model, optimizer in (ours, fp.optim.Adam(fp.flatten(ours))), (theirs, torch.optim.Adam(theirs.parameters())):
        optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
        optimizer.register_step_post_hook(lambda *_: calls.append("post"))

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad(set_to_none=False)
            for half in x.split(2):
                model(half).square().sum().backward()
            return "loss"

        with torch.no_grad():
            assert [optimizer.step(closure) for _ in range(2)] == ["loss"] * 2
    assert calls == ["pre", "post"] * 4
    assert_agree("Adam", ours, theirs, 2)


def test_bfloat16_weights_decay(device):
    model = nn.ParameterList([torch.ones(4096, dtype=torch.bfloat16, device=device)])
    model[0].grad = torch.zeros_like(model[0])
    optimizer = fp.optim.AdamW(model, lr=1e-3, weight_decay=0.01)
    for _ in range(1000):
        optimizer.step()
    assert model[0].double().mean().item() == pytest.approx((1 - 1e-5) ** 1000, abs=5e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon"])
def test_fused_emas_equal_step_then_update(on, name, dtype):
    ours, theirs = twins(dtype=dtype, device=on)
    for model in ours, theirs:
        model.register_buffer("level", torch.zeros(2, device=on))
    fused, apart = ([fp.EMA(model, 0.5), fp.EMA(model, 0.9, every=2, warmup=True)] for model in (ours, theirs))
    make = getattr(fp.optim, name)
    pairs = (
        (ours, make(list(ours)[1:], lr=0.1, max_grad_norm=1.0, ema=fused)),
        (theirs, make(list(theirs)[1:], lr=0.1, max_grad_norm=1.0)),
    )
    for step in range(4):
        for model in ours, theirs:
            model.level += 1
            model[0].data += 1
        train(pairs, [step], missing=True)
        for ema in apart:
            ema.update()
    assert_same(ours, theirs)
    for a, b in zip(fused, apart):
        assert_same(a.weights, b.weights)
    with pytest.raises(RuntimeError, match="updated by its optimizer"):
        fused[0].update()


def test_a_step_runs_the_same_python_for_any_number_of_parameters():
    counts = []
    for size in (10, 1000):
        model = bag(*[(3,)] * size)
        optimizer = fp.optim.AdamW(model, max_grad_norm=1.0, ema=fp.EMA(model))
        train([(model, optimizer)], range(3))
        give_gradients(model)
        counts.append((bytecodes(optimizer.step), bytecodes(optimizer.zero_grad)))
    assert counts[0] == counts[1]
    assert min(counts[0]) > 0
