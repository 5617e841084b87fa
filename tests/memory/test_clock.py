"""Small 16-bit updates add up however the weights are reached, and ranks and resumed runs draw the same bits."""

import copy
import pickle

import pytest
import torch
from support import assert_same
from torch import nn

import flatparams as fp


def ones():
    model = nn.Sequential(nn.Linear(64, 64, dtype=torch.bfloat16), nn.Linear(64, 64, dtype=torch.bfloat16))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    return model


def assert_added_up(weights):
    """Each of 100 additions of 0.001 goes up by 2**-7 with chance 0.128: to 1.1, with a deviation of 0.026."""
    values = weights.to_vector().float()
    assert values.mean() == pytest.approx(1.1, abs=0.002)
    assert values.std() == pytest.approx(0.026, abs=0.002)


ROUTES = {
    "clone": lambda model, flat: flat.copy_(flat.clone().add_(0.001)),
    "snapshot": lambda model, flat: flat.restore(flat.snapshot().add_(0.001)),
    "result": lambda model, flat: flat.copy_((flat * 1).add_(0.001)),
    "average": lambda model, flat: flat.copy_(fp.average([model, model]).add_(0.001)),
    "parameters": lambda model, flat: fp.flatten(model.parameters()).add_(0.001),
    "module": lambda model, flat: model.load_state_dict(fp.Snapshot(model).add_(0.001).state_dict()),
    "state dict": lambda model, flat: model.load_state_dict(fp.Vector(model.state_dict()).add_(0.001).state_dict()),
    "selection": lambda model, flat: flat.select(where=lambda *_: True).add_(0.001),
    "second argument": lambda model, flat: nudge(flat.zeros_like(), model.state_dict()),
}


@fp.rule
def nudge(zero, x):
    x += zero + 0.001


@pytest.mark.parametrize("route", ROUTES)
def test_updates_through_a_new_object_each_time_add_up_and_repeat(route):
    models = ones(), ones()
    for model in models:
        flat = fp.flatten(model)
        for _ in range(100):
            ROUTES[route](model, flat)
    assert_added_up(flat)
    assert_same(*models)


@pytest.mark.parametrize("copier", [fp.Vector.clone, copy.deepcopy, lambda vector: fp.Vector(vector.state_dict())])
def test_a_chain_of_copies_adds_up(copier):
    vector = fp.Vector(ones())
    for _ in range(100):
        vector = copier(vector).add_(0.001)
    assert_added_up(vector)


def test_what_only_one_rank_keeps_or_saves_leaves_the_ranks_in_step():
    first, second = fp.flatten(ones()), fp.flatten(ones())
    for _ in range(5):
        pickle.dumps((first.snapshot(), first, first - second))
        for flat in (first, second):
            flat.restore(flat.snapshot().add_(0.001)).add_(0.001)
    assert_same(first, second)


def test_updates_through_copies_resume_exactly():
    flat = fp.flatten(ones())
    ROUTES["snapshot"](None, flat)
    resumed = pickle.loads(pickle.dumps(flat))
    assert_same(ROUTES["snapshot"](None, resumed), ROUTES["snapshot"](None, flat))
