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
    "moved parameters": lambda model, flat: (flat.release(), fp.flatten(model.parameters()).add_(0.001).release()),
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


def descend(p, g, *, lr):
    p -= lr * g


@fp.rule(fallback=True)
def looped(p, g, *, lr):
    if g.any():
        p -= lr * g


OPTIMIZERS = {
    "SGD": lambda parameters: fp.optim.SGD(parameters, lr=0.001),
    "capturable": lambda parameters: fp.optim.RuleOptimizer(parameters, descend, lr=0.001, capturable=True),
    "loop": lambda parameters: fp.optim.RuleOptimizer(parameters, looped, lr=0.001),
}


def pushed():
    model = ones()
    for parameter in model.parameters():
        parameter.grad = -torch.ones_like(parameter)
    return model


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_new_optimizer_for_each_step_adds_up_and_repeats(kind):
    models = pushed(), pushed()
    for _ in range(100):
        for model in models:
            OPTIMIZERS[kind](model.parameters()).step()
    assert_added_up(fp.Vector(models[0]))
    assert_same(*models)


def test_a_later_optimizer_resumes_exactly_and_so_does_its_successor():
    model, resumed = pushed(), pushed()
    for _ in range(3):
        (optimizer := fp.optim.SGD(model, lr=0.001)).step()
    resumed.load_state_dict(model.state_dict())
    (loaded := fp.optim.SGD(resumed, lr=0.001)).load_state_dict(optimizer.state_dict())
    for each in (optimizer, loaded, fp.optim.SGD(model, lr=0.001), fp.optim.SGD(resumed, lr=0.001)):
        each.step()
    assert_same(resumed, model)


def test_one_optimizer_for_each_parameter_rounds_each_in_its_own_way_and_repeats():
    def run():
        model = pushed()
        optimizers = [fp.optim.SGD([parameter], lr=0.001) for parameter in model.parameters()]
        for optimizer in optimizers * 100:
            optimizer.step()
        return model

    model = run()
    assert torch.corrcoef(torch.stack([layer.weight.flatten().float() for layer in model]))[0, 1].abs() < 0.06
    assert_same(run(), model)


def test_optimizers_that_are_made_and_stepped_in_turn_round_in_their_own_ways():
    weights = [torch.full((4096,), value, dtype=torch.bfloat16, requires_grad=True) for value in (1.0, 1.25)]
    for weight in weights:
        weight.grad = -torch.ones_like(weight)
        fp.optim.SGD([weight], lr=0.004).step()
    assert torch.corrcoef(torch.stack(weights).detach().float())[0, 1].abs() < 0.06


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_steps_go_on_counting_where_float32_stops(kind):
    model = pushed()
    optimizer = OPTIMIZERS[kind](model)
    for parameter in model.parameters():
        optimizer.state[parameter]["step"] = torch.tensor(2.0**24 - 3)
    for _ in range(50):
        optimizer.step()
    saved, optimizer = optimizer.state_dict(), OPTIMIZERS[kind](model)
    optimizer.load_state_dict(saved)
    for _ in range(50):
        optimizer.step()
    assert_added_up(fp.Vector(model))
    assert [int(state["step"]) for state in optimizer.state.values()] == [2**24 + 97] * 4


def test_seeded_noise_goes_on_changing_there():
    weight = torch.zeros(100, requires_grad=True)
    weight.grad = torch.zeros(100)
    optimizer = fp.optim.RuleOptimizer([weight], lambda p, g: p.copy_(torch.rand_like(p)), seed=1)
    optimizer.state[weight]["step"] = 2**24 - 1
    assert len({(optimizer.step(), weight.sum().item()) for _ in range(5)}) == 5


def test_flattening_anew_with_a_new_optimizer_each_time_adds_up():
    model = pushed()
    for _ in range(100):
        fp.optim.SGD(fp.flatten(model.parameters()), lr=0.001).step()
    assert_added_up(fp.Vector(model))


def test_parameters_can_still_be_swapped():
    model = pushed()
    optimizer = fp.optim.SGD(model, lr=0.001)
    model.append(nn.Linear(2, 2, dtype=torch.bfloat16))
    fp.flatten(model.parameters()).add_(0.001)
    optimizer.step()
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros_like(parameter)))
    assert not fp.Vector(model).to_vector().any()
