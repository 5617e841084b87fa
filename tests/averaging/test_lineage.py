"""An average of a model that is changed under it."""

import copy

import pytest
import torch
from support import Tied, assert_near, assert_same, give_gradients, mlp, state_of
from torch import nn
from torch.nn.utils import prune

import flatparams as fp


def averaged(model):
    """An EMA that only moves when told to, the values that it holds, and a model that has moved on."""
    ema, before = fp.EMA(model, 1.0), state_of(model)
    for parameter in model.parameters():
        parameter.data += 0.01
    return ema, before


def swap(model):
    model[0], model[2] = model[2], model[0]


def swap_weights(model):
    model[0].weight, model[2].weight = model[2].weight, model[0].weight


def reload(model):
    model.load_state_dict(state_of(model), assign=True)


def insert(model):
    model.insert(0, nn.Linear(4, 4))


def shift_weights(model):
    model[0].weight, model[1].weight = model[1].weight, nn.Parameter(torch.rand(4, 4))


# Each change, and for each layer afterwards the one whose average it has, or None if it starts from the model.
CHANGES = {
    "insert": (insert, [None, 0, 1, 2]),
    "delete": (lambda model: model.pop(0), [1, 2]),
    "delete and append": (lambda model: (model.pop(0), model.append(nn.Linear(4, 4))), [1, 2, None]),
    "swap": (swap, [2, 1, 0]),
    "swap weights": (swap_weights, [2, 1, 0]),
    "shift weights": (shift_weights, [1, None, 2]),
    "tie": (lambda model: setattr(model[0], "weight", model[2].weight), [2, 1, 2]),
    "replace": (lambda model: model.add_module("1", nn.Linear(4, 4)), [0, 1, 2]),
    "replace by another shape": (lambda model: model.add_module("2", nn.Linear(4, 9)), [0, 1, None]),
    "freeze": (lambda model: model[1].requires_grad_(False), [0, 1, 2]),
    "reload": (reload, [0, 1, 2]),
    "insert and reload": (lambda model: (insert(model), reload(model)), [None, 0, 1, 2]),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("duplicate", [lambda pair: pair, copy.deepcopy])
def test_identity_comes_before_name(name, duplicate):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    ema, before = averaged(model)
    model, ema = duplicate((model, ema))
    change, origins = CHANGES[name]
    change(model)
    held = ema.state_dict()["weights"]
    assert held.keys() == model.state_dict().keys()
    for at, origin in enumerate(origins):
        assert_same(held[f"{at}.weight"], model[at].weight.data if origin is None else before[f"{origin}.weight"])


def test_untied_weights_each_go_on_from_their_average():
    model = Tied()
    ema, before = averaged(model)
    model.head.weight = nn.Parameter(model.embed.weight.detach() + 1)
    ema.decay = 0.5
    ema.update()
    for name in ("embed.weight", "head.weight"):
        assert_near(ema.weights[name], (before[name] + model.get_parameter(name)) / 2)


def test_a_frozen_layer_does_not_take_the_average_of_its_new_name():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 4))
    ema = fp.EMA(model)
    swap(model)
    assert ema.weights.names == ("0.weight", "0.bias")


def test_a_pruned_weight_keeps_its_average_and_takes_the_mask():
    model = mlp()
    ema, before = averaged(model)
    prune.l1_unstructured(model[0], "weight", 0.25)
    ema.decay = 0.5
    ema.update()
    prune.l1_unstructured(model[0], "weight", 0.5)
    ema.update()
    assert_near(ema.weights["0.weight_orig"], before["0.weight"] + 0.0075)
    assert_same(ema.weights["0.weight_mask"], model[0].weight_mask)


@pytest.mark.parametrize("rows", [5, 9])
@pytest.mark.parametrize("update", ["apart", "fused", "beside a step"])
def test_resized_embeddings_keep_the_average_of_their_rows(rows, update):
    model = nn.ModuleDict({"embed": nn.Embedding(7, 4), "head": nn.Linear(4, 7), "other": nn.Linear(1, 1)})
    ema, _ = averaged(model)
    ema.decay = 0.5
    given = {"fused": model, "beside a step": model["other"]}.get(update)
    step = ema.update if given is None else fp.optim.SGD(given, lr=0, ema=ema).step
    step()
    model["embed"].weight.data = torch.cat([model["embed"].weight.data, torch.randn(2, 4)])[:rows]
    if update != "beside a step":
        head, model["head"] = model["head"], nn.Linear(4, rows)
        model["head"].weight.data[:7] = head.weight.data[:rows]
    give_gradients(model)
    step()
    for name in ("embed.weight", "head.weight"):
        now = model.get_parameter(name)
        assert_near(ema.weights[name], torch.cat([now[:7] - 0.0025, now[7:]]))


def test_an_observer_that_takes_its_shape_from_the_data_is_copied():
    model = nn.Sequential(nn.Linear(3, 3))
    model.append(torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1))
    ema = fp.EMA(model)
    for _ in range(2):
        model(torch.randn(8, 3))
        ema.update()
        assert_same(ema.weights["1.min_val"], model[1].min_val)


class Packed(torch.Tensor):
    """Like torchao's weights: a floating dtype, and values that lie elsewhere."""

    __torch_function__ = nn.Parameter.__torch_function__

    def __new__(cls, codes):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes = codes
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return cls(function(*(each.codes if isinstance(each, cls) else each for each in args)))


QUANTIZED = {
    "uint8": lambda codes: codes,
    "fp8": lambda codes: codes.to(torch.float8_e4m3fn),
    "subclass": Packed,
}


@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: model, fp.flatten])
def test_quantized_weights_are_skipped(form, trains, wrap):
    def make():
        model = mlp().requires_grad_(trains or wrap is fp.flatten)
        model[0].codes = nn.Parameter(QUANTIZED[form](torch.randint(9, (9,), dtype=torch.uint8)), False)
        return model

    model, other = make(), make()
    ema, start = fp.EMA(wrap(model), 0.5), model[2].bias.detach().clone()
    model[2].bias.data += 2
    ema.update()
    ema.load_state_dict(ema.state_dict())
    with ema.applied():
        assert_near(model[2].bias, start + 1)
    assert "0.codes" not in ema.weights
    ema.copy_to(other)
    ema.update(other)
    assert_near(other[2].bias, start + 1)
    assert_same(*(getattr(each[0].codes, "codes", each[0].codes).float() for each in (model, other)))
