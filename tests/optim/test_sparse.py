"""Sparse gradients, against torch's optimizers."""

import copy
import inspect
import math

import pytest
import torch
from optimizing import assert_agree
from stock import PlainEMA, assert_all_near
from support import assert_near, assert_same, state_of
from torch import nn

import flatparams as fp

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
BATCHES = [[1, 1, 4], [0], list(range(40)) * 2, [], [7, 3, 7], [9, 2, *range(49, 0, -1), 9, 49]]
CASES = [
    ("SGD", {"maximize": True}),
    ("SGD", {"momentum": 0.9}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("SparseAdam", {"maximize": True, "betas": (0.5, 0.8)}),
]


def network(name):
    table = nn.Embedding(50, 3, sparse=True)
    return nn.Sequential(table) if name == "SparseAdam" else nn.Sequential(table, nn.Linear(3, 2))


def backward(model, tokens):
    model.zero_grad()
    model(torch.tensor(tokens, dtype=torch.int64)).sin().sum().backward()


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_agrees_with_torch_with_clipping_an_ema_and_a_reload(name, options, limit):
    ours = network(name)
    theirs = copy.deepcopy(ours)
    ema, plain = fp.EMA(ours, 0.5), PlainEMA(theirs, 0.5)
    optimizer = getattr(fp.optim, name)(ours, lr=0.1, max_grad_norm=limit, ema=ema, **options)
    stock = getattr(torch.optim, name)(theirs.parameters(), lr=0.1, **options)
    for tokens in BATCHES:
        backward(ours, tokens)
        backward(theirs, tokens)
        norm = torch.cat([p.grad.to_dense().flatten() for p in theirs.parameters()]).norm()
        for p in theirs.parameters() if limit else ():
            p.grad = p.grad * (limit / (norm + 1e-6)).clamp(max=1)
        optimizer.step()
        stock.step()
        plain.update()
        if limit or len(tokens) > 3:
            assert_near(optimizer.grad_norm, norm)
        if tokens == [0]:
            optimizer.load_state_dict(stock.state_dict())
    assert_agree(name, ours, theirs, 5)
    assert_all_near(ema.weights, plain.average, 5)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_nothing_the_size_of_the_table_is_made_or_read(name, monkeypatch):
    table = nn.Embedding(1000, 2, sparse=True)
    table.weight.data[500:] = math.inf
    optimizer = getattr(fp.optim, name)(table, max_grad_norm=1.0, **({} if name == "SGD" else {"eps": 0}))
    monkeypatch.setattr(torch.Tensor, "to_dense", None)
    for tokens in ([3, 9], [9]):
        backward(table, tokens)
        optimizer.step()
    assert not table.weight.isnan().any()


def test_bfloat16_rows_are_rounded_stochastically():
    table = nn.Embedding.from_pretrained(torch.ones(3, 4096, dtype=torch.bfloat16), freeze=False, sparse=True)
    optimizer = fp.optim.SGD(table, lr=1e-3)
    table(torch.tensor([1])).sum().backward()
    for _ in range(100):
        optimizer.step()
    assert table.weight.double().mean(1).tolist() == pytest.approx([1, 0.9, 1], abs=2e-3)
    assert table.weight[1].max() < 1


def test_a_gradient_that_is_sparse_along_both_axes_then_dense():
    ours = nn.Parameter(torch.randn(3, 4).T)
    theirs = copy.deepcopy(ours)
    pairs = (ours, fp.optim.Adagrad([ours], lr=0.1)), (theirs, torch.optim.Adagrad([theirs], lr=0.1))
    for dense in (False, True, False):
        gradient = torch.randn(4, 3).relu()
        for weight, optimizer in pairs:
            weight.grad = gradient.clone() if dense else gradient.to_sparse()
            optimizer.step()
    assert_near(ours, theirs, steps=3)


def test_sparse_adam_is_a_drop_in():
    assert list(inspect.signature(fp.optim.SparseAdam).parameters)[:-1] == list(
        inspect.signature(torch.optim.SparseAdam).parameters
    )
    ours = network("SparseAdam")
    theirs = copy.deepcopy(ours)
    first, straight = fp.optim.SparseAdam(ours, skip_nonfinite=True), torch.optim.SparseAdam(theirs.parameters())
    assert first.defaults.items() >= straight.defaults.items()
    backward(ours, [2])
    ours[0].weight.grad *= math.nan
    first.step()
    second = torch.optim.SparseAdam(ours.parameters())
    for optimizer in first, second:
        for model, each in (ours, optimizer), (theirs, straight):
            backward(model, [2, 5])
            each.step()
        second.load_state_dict(first.state_dict())
    assert_agree("", ours, theirs, 2)
    before, ours[0].weight.grad = state_of(ours), torch.ones(50, 3)
    with pytest.raises(RuntimeError, match="'0.weight' has a dense gradient"):
        first.step()
    assert_same(ours, before)


def test_state_can_be_edited_and_a_step_before_backward_is_noticed():
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = fp.optim.Adagrad(table, lr=1.0)
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    before, loss = table.weight.detach().clone(), table.weight.square().sum()
    optimizer.state[table.weight]["sum"].data = torch.full((5, 2), 3.0, dtype=torch.float64)
    optimizer.step()
    assert_near(before - table.weight, torch.tensor([0, 0.5, 0, 0, 0])[:, None].expand(5, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    optimizer.state[table.weight]["sum"].data = torch.zeros(1, 2)
    with pytest.raises(ValueError, match="has shape"):
        optimizer.step()
