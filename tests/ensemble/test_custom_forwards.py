"""Forwards that question autograd, draw numbers, or write to their inputs and weights, against separate models."""

import collections
import copy
import functools
import random
import weakref
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_near, assert_same
from torch import nn

import flatparams as fp


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer = body, nn.Linear(3, 3, dtype=torch.float64)
        self.config = SimpleNamespace(scales={"output": [1]})

    def forward(self, x):
        return self.body(self, x) * self.config.scales["output"][0]


def plain(self, x):
    return self.layer(x)


def penalized(self, x):
    return self.layer(x) + sum(p.square().sum() for p in self.parameters() if p.requires_grad)


def reverses_its_gradient(self, x):
    y = self.layer(x)
    if y.grad_fn is not None:
        y.register_hook(torch.neg)
    return y


def adds_to_its_input(self, x):
    x += self.layer(x.clone())
    return x


def scales_its_input_and_branches(self, x):
    y = self.layer(x.mul_(2))
    return y if y.sum() > 0 else -y


def assigns_its_weight(self, x):
    self.layer.weight.data = self.layer.weight.data.renorm(2, 0, 0.1)
    return self.layer(x)


def limits_its_rows(self, x):
    return x + nn.functional.embedding(torch.tensor([0, 2]), self.layer.weight, max_norm=0.1)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        *(penalized, reverses_its_gradient, adds_to_its_input, scales_its_input_and_branches),
        *(assigns_its_weight, limits_its_rows),
    ],
)
def test_outputs_gradients_and_weights_are_those_of_separate_models(body, stacked):
    models = [Custom(body) for _ in range(3)]
    twins, ens = copy.deepcopy(models), fp.Ensemble(models)
    for x in torch.randn(2, 2, 3, dtype=torch.float64):
        ours, theirs = (ens.stacked if stacked else ens)(x.clone()), torch.stack([twin(x.clone()) for twin in twins])
        assert_near(ours, theirs)
        (ours.sin() + theirs.sin()).sum().backward()
    for k, (model, twin) in enumerate(zip(models, twins)):
        assert_near(model.layer.weight, twin.layer.weight)
        assert_near(ens.stacked.layer.weight.grad[k] if stacked else model.layer.weight.grad, twin.layer.weight.grad)


@pytest.mark.parametrize("body", [adds_to_its_input, scales_its_input_and_branches])
def test_a_write_to_an_input_is_kept_apart_in_inference_mode(body):
    ens = fp.Ensemble([Custom(body) for _ in range(3)])
    with torch.inference_mode():
        x = torch.randn(2, 3, dtype=torch.float64)
        expected = torch.stack([model(x.clone()) for model in ens.members])
        assert_near(ens.stacked(x), expected)


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand()])
def test_each_member_draws_its_own_numbers(draw):
    model = Custom(lambda self, x: x * draw())
    ens = fp.Ensemble([copy.deepcopy(model) for _ in range(3)])
    for _ in range(2):
        assert len(ens(torch.ones(1, dtype=torch.float64)).unique()) == 3


@pytest.mark.parametrize("member", [0, 1])
def test_a_change_deep_inside_a_config_is_noticed(member):
    ens, x = fp.Ensemble([Custom(plain) for _ in range(2)]), torch.randn(3, dtype=torch.float64)
    ens(x)
    ens.members[member].config.scales["output"][0] = 2
    assert_same(ens(x), torch.stack([model(x) for model in ens.members]))


def test_zero_grad_reaches_the_stack_and_apply_the_members():
    ens = fp.Ensemble([nn.Linear(3, 2) for _ in range(2)])
    ens.stacked(torch.randn(3)).sum().backward()
    ens.zero_grad()
    assert ens.stacked.weight.grad is None
    ens.stacked.apply(lambda module: isinstance(module, nn.Linear) and nn.init.ones_(module.weight))
    assert (ens.stacked.weight == 1).all()


Pair = collections.namedtuple("Pair", "name tensor")
# How a model keeps a weight, and how its forward finds it again.
KEEPERS = {
    "list": (lambda w: [w], lambda kept: kept[0]),
    "nested": (lambda w: {"a": [Pair("w", w)]}, lambda kept: kept["a"][0].tensor),
    "set": (lambda w: {w}, lambda kept: next(iter(kept))),
    "object": (lambda w: SimpleNamespace(inner=SimpleNamespace(w=w)), lambda kept: kept.inner.w),
    "method": (lambda w: MethodType(lambda self: self.w, SimpleNamespace(w=w)), lambda kept: kept()),
    "beside a dead proxy": (lambda w: [weakref.proxy(nn.ReLU()), w], lambda kept: kept[1]),
    "closure": (lambda w: lambda: w, lambda kept: kept()),
    "partial": (lambda w: functools.partial(torch.mul, w, other=1), lambda kept: kept()),
    "unregistered layer": (lambda w: [nn.ParameterList([w])], lambda kept: kept[0][0]),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("how", KEEPERS)
def test_a_weight_that_is_kept_somewhere_else_is_stood_in_for(how, late):
    keep, find = KEEPERS[how]
    models = [Custom(lambda self, x: self.layer(x) @ (find(self.kept) if self.kept else x.diag())) for _ in range(2)]
    ens, x = fp.Ensemble(models), torch.randn(3, dtype=torch.float64)
    rows, p = torch.randn(2, 12, dtype=torch.float64, requires_grad=True), torch.tensor([0.3, 0.7], dtype=torch.float64)
    for model in models:
        model.kept = None
    if late:
        ens.stacked(x), ens.mixed(p)(x), ens[0].call(rows, x), ens[0].call(rows[0], x)
    for model in models:
        model.kept = keep(model.layer.weight)

    def expected(row):
        weight = row[:9].view(3, 3)
        return (weight @ x + row[9:]) @ weight

    own = ens.tensor.clone().requires_grad_()
    ens.stacked(x).sum().backward()
    sum(map(expected, own)).sum().backward()
    assert_near(ens.stacked.layer.weight.grad.flatten(1), own.grad[:, :9])
    assert_near(ens.mixed(p)(x), expected(p @ own))
    assert_near(ens[0].call(rows, x), torch.stack(list(map(expected, rows))))
    assert_near(*(torch.autograd.grad(y.sum(), rows)[0] for y in (ens[0].call(rows[1], x), expected(rows[1]))))
    assert all(
        model.layer.weight.grad is None and torch.equal(find(model.kept), model.layer.weight) for model in models
    )


def catches_an_error(self, x):
    y = self.layer(x)
    try:
        return y / float(y.detach().abs().max())
    except RuntimeError:
        return y


def seeds_its_noise(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(torch.initial_seed() ^ 1)
        return self.layer(x) + torch.randn(3)


def has_a_generator(self, x):
    return self.layer(x) + torch.randn(3, generator=torch.Generator().manual_seed(0))


def freezes_for_a_while(self, x):
    self.layer.weight.requires_grad = False
    y = self.layer(x)
    self.layer.weight.requires_grad = True
    return self.layer(y)


@pytest.mark.parametrize("body", [catches_an_error, seeds_its_noise, has_a_generator, freezes_for_a_while])
def test_what_vmap_would_change_runs_in_turn(body):
    test_outputs_gradients_and_weights_are_those_of_separate_models(body, stacked=False)


TABLE = {}
WEIGHT = None


def looks_itself_up(self, x):
    return self.layer(x) * TABLE[self]


def global_weight():
    return WEIGHT


class ReadsAGlobal(nn.Linear):
    @torch.enable_grad()
    def forward(self, x):
        return x @ global_weight().T + self.bias


@pytest.mark.parametrize("value", [lambda model: model.layer.bias, lambda model: random.random()])
def test_each_member_finds_its_own_entry_in_a_global(monkeypatch, value):
    models, x = [Custom(looks_itself_up) for _ in range(2)], torch.randn(3, dtype=torch.float64)
    monkeypatch.setitem(globals(), "TABLE", {model: value(model) for model in models})
    ours, theirs = fp.Ensemble(models).stacked(x), torch.stack([model(x) for model in models])
    assert_near(ours, theirs)
    ours.sum().backward()
    assert all(model.layer.bias.grad is None for model in models)


def test_a_weight_in_a_global_is_stood_in_for(monkeypatch):
    model, x, rows = ReadsAGlobal(2, 1), torch.randn(2), torch.randn(2, 3)
    monkeypatch.setitem(globals(), "WEIGHT", model.weight)
    assert_near(fp.flatten(model).call(rows, x)[:, 0], rows[:, :2] @ x + rows[:, 2])
    ens = fp.Ensemble([model, ReadsAGlobal(2, 1)])
    assert_near(ens.mixed([0.0, 1.0])(x), nn.Linear.forward(ens.members[1], x))
    assert_near(ens(x), torch.stack([member(x) for member in ens.members]))
    assert WEIGHT is model.weight
