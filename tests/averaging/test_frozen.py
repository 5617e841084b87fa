"""A frozen weight gets an average however it comes to change."""

import copy
import gc
import pickle

import pytest
import torch
from support import assert_near, mlp

import flatparams as fp


def fused_adam(layer):
    torch.optim.Adam(layer.parameters(), lr=0.1, fused=True).step()


def through_data(layer):
    for parameter in layer.parameters():
        parameter.data -= parameter.grad


@pytest.mark.parametrize("step", [fused_adam, through_data])
def test_a_layer_that_is_unfrozen_only_for_its_step_is_averaged_from_before_it(device, step):
    model = mlp().to(device)
    layer = model[0].requires_grad_(False)
    ema, expected = fp.EMA(model, 0.75), layer.weight.double()
    for _ in range(3):
        layer.requires_grad_(True)
        model(torch.randn(4, 5, device=device)).square().sum().backward()
        step(layer)
        model.zero_grad()
        layer.requires_grad_(False)
        ema.update()
        expected = expected.lerp(layer.weight.double(), 0.25)
    assert_near(ema.weights["0.weight"], expected, steps=3)


@pytest.mark.parametrize("write", [lambda p: p.data.add_(2), lambda p: setattr(p, "data", p.data + 2)])
@pytest.mark.parametrize("shape", [(), (1,), (3, 5)])
def test_a_write_through_data_is_noticed(write, shape):
    model = mlp()
    model.still = torch.nn.Parameter(torch.full((2,), torch.nan), False)
    model.moved = torch.nn.Parameter(torch.zeros(shape), False)
    ema = fp.EMA(model, 0.5)
    for _ in range(2):
        write(model.moved)
        ema.update()
    assert "still" not in ema.weights and (ema.weights["moved"] == 3).all()


def test_a_cast_is_no_write():
    model = mlp()
    model[0].requires_grad_(False)
    ema = fp.EMA(model)
    model.bfloat16()
    ema.update()
    assert ema.weights.names == ("2.weight", "2.bias")


def test_nothing_is_left_on_the_model():
    model = mlp()
    model[0].requires_grad_(False)
    ema = fp.EMA(model)
    assert not pickle.loads(pickle.dumps(copy.deepcopy(model)))[0].weight._backward_hooks
    gc.disable()
    try:
        del ema
        assert not model[0].weight._backward_hooks
    finally:
        gc.enable()
