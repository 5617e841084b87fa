"""A frozen weight gets an average however it comes to change."""

import copy
import gc
import pickle

import pytest
import torch
from support import assert_near, give_gradients, mlp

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


def add_to_a_row(weight):
    weight.data[0] += 2


def swap_two_rows(weight):
    weight.data[:2] = weight.data[[1, 0]]


def with_a_table(rows):
    model = mlp()
    model.table = torch.nn.Parameter(torch.randn(rows, 8), False)
    return model


@pytest.mark.engines
@pytest.mark.parametrize("write", [add_to_a_row, swap_two_rows])
def test_a_sparse_write_to_few_frozen_weights_is_averaged(write):
    model = with_a_table(100)
    ema, values = fp.EMA(model, 0.5), []
    for _ in range(2):
        ema.update()
    for _ in range(2):
        write(model.table)
        values.append(model.table.double())
        ema.update()
    assert_near(ema.weights["table"], sum(values) / 2)


@pytest.mark.parametrize("fused", [False, True])
def test_a_sparse_write_to_many_raises_if_an_update_has_missed_it(device, fused):
    model = with_a_table(10_000).to(device)
    model.early = torch.nn.Parameter(torch.zeros(100, device=device), False)
    ema = fp.EMA(model, 0.5)
    update = fp.optim.SGD(model, lr=0.1, ema=ema).step if fused else ema.update
    give_gradients(model[0])
    add_to_a_row(model.early)
    for _ in range(3):
        update()
    assert ema.weights["early"][0] == 2 and "table" not in ema.weights
    for _ in range(2):
        add_to_a_row(model.table)
        update()
    with pytest.raises(RuntimeError, match="frozen weight 'table' were changed through .data"):
        ema.state_dict()
    assert torch.equal(ema.weights["table"], model.table)


def test_every_engine_finds_the_same_fingerprint(device):
    model = with_a_table(100).to(device)
    ema = fp.EMA(model)
    with fp.engine("eager"):
        ema.update()
        assert "table" not in ema.weights


def test_frozen_weights_may_lie_at_any_address():
    model = with_a_table(10_000)
    model.table.data = torch.frombuffer(bytearray(4 * 80_000 + 1), dtype=torch.float32, offset=1).view(-1, 8)
    ema = fp.EMA(model, 0.5)
    for _ in range(2):
        ema.update()
    with ema.applied():
        assert "table" not in ema.weights
    for _ in range(2):
        model.table.data += 2
        ema.update()
    assert (ema.weights["table"] == 3).all()


@pytest.mark.parametrize("kind", [torch.nn.Linear, torch.nn.Embedding])
def test_what_unmerging_an_adapter_leaves_is_no_missed_write(kind):
    model = mlp()
    model.base_layer = kind(200, 200).requires_grad_(False)
    ema = fp.EMA(model)
    for _ in range(2):
        ema.update()
    model.base_layer.weight.data[0] *= 1 + 2**-23
    if kind is torch.nn.Embedding:
        with pytest.raises(RuntimeError, match="through .data"):
            ema.state_dict()
    assert torch.equal(ema.weights["base_layer.weight"], model.base_layer.weight)
