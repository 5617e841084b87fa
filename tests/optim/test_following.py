"""An optimizer and an EMA that were given a module, while the module changes under them."""

import copy
import random

import pytest
import torch
from support import Tied, assert_near, assert_same, give_gradients, mlp, state_of
from torch import nn

import flatparams as fp


class Twin:
    """Plain torch, with one AdamW for each parameter. Each change to the model says which inherits from which."""

    def __init__(self, model):
        self.model, self.optimizers = model, {}
        self.averages = {p: p.detach().clone() for p in model.parameters()}

    def optimizer(self, p):
        return self.optimizers.setdefault(p, torch.optim.AdamW([p], lr=0.1, foreach=False))

    def inherit(self, new, old):
        self.optimizer(new).load_state_dict(copy.deepcopy(self.optimizer(old).state_dict()))
        if old in self.averages:
            self.averages[new] = self.averages[old].clone()

    def step(self):
        for p in self.model.parameters():
            self.optimizer(p).step()
            self.averages[p].lerp_(p.detach(), 0.5)


def mutate(model, kind, i, j, layer, inherit):
    if kind == "tie":
        model[i].weight = model[j].weight
    elif kind == "untie":
        old, model[i].weight = model[i].weight, nn.Parameter(model[i].weight.detach().clone())
        inherit(model[i].weight, old)
    elif kind == "insert":
        model.insert(i, layer)
    elif kind == "swap":
        model[i], model[j] = model[j], model[i]
    elif kind == "delete" and len(model) > 2:
        del model[i]
    elif kind == "replace":
        old, model[i] = model[i], layer
        inherit(layer.weight, old.weight)
        inherit(layer.bias, old.bias)
    elif kind == "freeze":
        model[i].requires_grad_(not model[i].bias.requires_grad)
    elif kind == "reload":
        old = dict(model.named_parameters(remove_duplicate=False))
        model.load_state_dict(state_of(model), assign=True)
        for name, p in model.named_parameters():
            inherit(p, old[name])


KINDS = ["tie", "untie", "insert", "swap", "delete", "replace", "freeze", "reload", "resume"]


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_random_changes_to_the_model_against_plain_torch(seed, averaged):
    choose = random.Random(seed)
    ours = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    twin, ema = Twin(copy.deepcopy(ours)), fp.EMA(ours, 0.5) if averaged else None
    optimizer = fp.optim.AdamW(ours, lr=0.1, ema=ema)
    for step in range(25):
        kind, layer = choose.choice(KINDS), nn.Linear(3, 3)
        i, j = choose.randrange(len(ours)), choose.randrange(len(ours))
        mutate(twin.model, kind, i, j, copy.deepcopy(layer), twin.inherit)
        mutate(ours, kind, i, j, layer, lambda *_: None)
        if kind == "resume":
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), None
            optimizer = fp.optim.AdamW(ours, ema=ema)
            optimizer.load_state_dict(saved)
        give_gradients(ours, twin.model, seed=step)
        for p in (*ours.parameters(), *twin.model.parameters()):
            p.grad = p.grad if p.requires_grad else None
        twin.averages = {p: twin.averages.get(p, p.detach().clone()) for p in twin.model.parameters()}
        optimizer.step()
        twin.step()
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, ours.parameters()))
        for (name, p), q in zip(ours.named_parameters(), twin.model.parameters(), strict=True):
            assert_near(p, q, steps=step + 1)
            if averaged:
                assert_near(ema.weights[name], twin.averages[q], steps=step + 1)


def stepped(model, optimizer, seed=0):
    give_gradients(model, seed=seed)
    optimizer.step()
    return optimizer


def test_an_insertion_and_a_reload_between_two_steps():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = stepped(model, fp.optim.Adam(model))
    before = [optimizer.state[layer.weight]["exp_avg"].clone() for layer in model]
    model.insert(0, nn.Linear(3, 3))
    model.load_state_dict(state_of(model), assign=True)
    optimizer.zero_grad()
    assert model[0].weight not in optimizer.state
    assert_same([optimizer.state[layer.weight]["exp_avg"] for layer in model[1:]], before)


def test_a_layer_that_comes_back_has_its_own_state_and_one_of_another_shape_has_none():
    model = mlp()
    optimizer, head = stepped(model, fp.optim.Adam(model)), model[2]
    before = copy.deepcopy(optimizer.state[head.weight])
    for other in (nn.Linear(8, 3), nn.Linear(8, 5)):
        model[2] = other
        stepped(model, optimizer)
    assert optimizer.state[model[2].weight]["step"] == 1
    model[2] = head
    optimizer.zero_grad()
    assert_same(optimizer.state[head.weight], before)


def test_a_new_layer_takes_its_globs_or_a_group_of_its_own():
    model = mlp()
    optimizer = fp.optim.SGD(model, weight_decay={"*.bias": 0.0, "*": 0.5})
    model.extend([nn.Linear(3, 3), nn.Linear(3, 3)])
    optimizer.add_param_group({"params": model[3].parameters(), "weight_decay": 0.25})
    stepped(model, optimizer)
    optimizer.add_param_group({"params": [model[4].weight], "weight_decay": 0.125})
    decay = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert [decay[p] for p in model.parameters()] == [0.5, 0, 0.5, 0, 0.25, 0.25, 0.125, 0]
    assert sum(len(group["params"]) for group in optimizer.param_groups) == 8


def test_a_selection_gains_nothing():
    model = mlp()
    optimizer = fp.optim.SGD(fp.flatten(model).select("2.*"))
    model.insert(0, nn.Linear(5, 5))
    model.load_state_dict(state_of(model), assign=True)
    optimizer.zero_grad()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model[3].parameters()))


@pytest.mark.parametrize("given", [lambda model: model, fp.flatten])
def test_a_glob_matches_any_name_of_a_tied_weight(given):
    model = Tied()
    before = state_of(model)
    stepped(model, fp.optim.SGD(given(model), lr={"head.*": 0.0, "*": 0.1}))
    assert [name for name, value in state_of(model).items() if not value.equal(before[name])] == [
        "mix.weight",
        "mix.bias",
    ]


def test_a_state_dict_pairs_by_name():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    twin = copy.deepcopy(model)
    first = stepped(model, fp.optim.Adam(model, lr={"1.*": 0.5, "*": 0.1}))
    twin.load_state_dict(model.state_dict())
    second = fp.optim.Adam(twin, lr={"3.*": 0.5, "*": 0.1})
    second.load_state_dict(first.state_dict())
    stepped(model, first, 1)
    stepped(twin, second, 1)
    assert_same(twin, model)
    flat = fp.flatten(model)
    with pytest.raises(ValueError, match="has '1.weight' where this optimizer has '3.weight'"):
        fp.optim.Adam(flat.select("3.*")).load_state_dict(fp.optim.Adam(flat.select("1.*")).state_dict())
    renamed = fp.optim.Adam(nn.ModuleDict({"body": model[1]}))
    renamed.load_state_dict(stepped(model, fp.optim.Adam(flat.select("1.*"))).state_dict())
    assert renamed.state[model[1].weight]["step"] == 1


def test_globs_without_names_say_what_to_give():
    with pytest.raises(ValueError, match='"params": model'):
        fp.optim.AdamW(mlp().parameters(), weight_decay={"*.bias": 0.0, "*": 0.1})


@pytest.mark.parametrize(("name", "sparse"), [("SGD", False), ("Adam", False), ("SparseAdam", True)])
def test_a_weight_that_is_resized_in_place_starts_anew(name, sparse):
    table = nn.Embedding(4, 2, sparse=sparse)
    optimizer = getattr(fp.optim, name)(table, lr=0.5)
    for rows in (4, 6):
        table.weight.data, table.weight.grad = torch.ones(rows, 2), None
        table(torch.tensor([rows - 1])).sum().backward()
        optimizer.step()
    assert_near(table.weight[:, 0], torch.tensor([1, 1, 1, 1, 1, 0.5]))
    assert optimizer.state[table.weight]["step"] == 1


def test_state_that_is_resized_with_its_weight_is_kept():
    table = nn.Embedding(4, 2)
    state = stepped(table, optimizer := fp.optim.SGD(table, momentum=0.5)).state[table.weight]
    table.weight.data, state["momentum_buffer"] = torch.ones(6, 2), torch.ones(6, 2)
    stepped(table, optimizer)
    assert_same(optimizer.state[table.weight]["momentum_buffer"], table.weight.grad + 0.5)


def test_globs_reach_the_optimizer_through_the_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    model, arguments = mlp(), transformers.TrainingArguments(tmp_path, use_cpu=True)
    keywords = {"params": model, "lr": 1e-4, "weight_decay": {"*.bias": 0.0, "*": 0.1}}
    trainer = transformers.Trainer(model, arguments, optimizer_cls_and_kwargs=(fp.optim.AdamW, keywords))
    found = [(group["weight_decay"], group["params"][0].ndim) for group in trainer.create_optimizer().param_groups]
    assert found == [(0.1, 2), (0.0, 1)]
