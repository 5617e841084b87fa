"""Tensors that are no quantities, in every kind of average."""

import copy
import warnings

import pytest
import torch
from support import assert_near, assert_same, state_of
from torch import nn
from torch.nn.utils import parametrizations, prune

import flatparams as fp
from flatparams.averaging.spectral import leading_pair


def in_place(models):
    return fp.average(models, out=models[-1])


WAYS = {
    "modules": fp.average,
    "state dicts": lambda models: fp.average([model.state_dict() for model in models]),
    "Snapshots": lambda models: fp.average([fp.Snapshot(model) for model in models]),
    "FlatParams": lambda models: fp.average([fp.flatten(model) for model in models]),
    "an iterator": lambda models: fp.average(iter(models)),
    "into the last": in_place,
}


@pytest.fixture(params=WAYS)
def mean(request):
    return lambda models: WAYS[request.param](models).state_dict()


@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (5, 5), (300, 200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("rank", [1, 300])
def test_the_leading_pair_gives_the_norm(shape, dtype, rank):
    matrix = torch.randn(shape[0], rank, dtype=dtype) @ torch.randn(rank, shape[1], dtype=dtype)
    u, v = leading_pair(matrix)
    assert abs(u.conj() @ matrix @ v / torch.linalg.matrix_norm(matrix, 2) - 1) < 1e-4


NORMALIZED = {
    "parametrized": lambda: parametrizations.spectral_norm(nn.Linear(6, 5)),
    "hooked": lambda: nn.utils.spectral_norm(nn.Linear(6, 5)),
    "transposed": lambda: parametrizations.spectral_norm(nn.ConvTranspose1d(6, 6, 3)),
    "hooked transposed": lambda: nn.utils.spectral_norm(nn.ConvTranspose1d(6, 6, 3)),
}


@pytest.mark.parametrize("form", NORMALIZED)
def test_a_normalized_weight_keeps_a_norm_of_one(mean, form):
    models, x = [NORMALIZED[form]() for _ in range(4)], torch.randn(6, 6)
    with torch.no_grad():
        for model in models * 10:
            model(x)
        result = models.pop().eval()
        result.load_state_dict(mean(models))
        result(x)
    matrix = result.weight.transpose(0, int("transposed" in form)).flatten(1)
    assert_near(torch.linalg.matrix_norm(matrix, 2), torch.ones(()))


def test_the_weight_passes_through_earlier_parametrizations():
    def make():
        return parametrizations.spectral_norm(parametrizations.weight_norm(nn.Linear(6, 5)))

    result = fp.average([make(), make()], out=make()).eval()
    assert_near(torch.linalg.matrix_norm(result.weight, 2), torch.ones(()))


def test_the_mean_of_identical_models_is_still_that_model(mean):
    model = NORMALIZED["parametrized"]()
    assert_same(mean([copy.deepcopy(model), copy.deepcopy(model)]), model)


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def assorted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantizer = torch.ao.quantization.FakeQuantize()
        histogram = torch.ao.quantization.HistogramObserver(bins=8)
    quantizer(torch.randn(9)), histogram(torch.randn(9))
    learned = nn.ParameterDict({"mask": torch.rand(4), "mask_token": torch.rand(4), "scale": torch.rand(4)})
    copied = {
        "pruned": prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5),
        "sparse": holding(mask=torch.randint(2, (16,)).float()),
        "quantizer": quantizer,
        "histogram": histogram,
        "codes": holding(embed=torch.randn(4, 2), cluster_size=torch.rand(4), inited=torch.rand(1)),
        "packed": holding(weight=torch.randint(9, (4,), dtype=torch.int8), weight_scale=torch.rand(1)),
        "moco": holding(queue=torch.randn(4), queue_ptr=torch.randint(9, (1,))),
        "orthogonal": parametrizations.orthogonal(nn.Linear(4, 4)),
    }
    averaged = {"learned": learned, "other": holding(running_var=torch.rand(4), scale=torch.rand(1))}
    return nn.ModuleDict({"copied": nn.ModuleDict(copied), "averaged": nn.ModuleDict(averaged)})


def assert_sorted_out(result, first, last, model):
    whole = {name for name, _ in model.named_buffers() if name.startswith("copied")}
    for name, value in last.items():
        assert_near(result[name], value if name in whole else (first[name].double() + value) / 2)


def test_what_is_valid_only_whole_comes_from_the_last_source(mean):
    models = [assorted(), assorted()]
    first, last = map(state_of, models)
    assert_sorted_out(mean(models), first, last, models[0])


def test_a_module_can_name_its_own():
    models = [holding(seen=torch.rand(3)) for _ in range(2)]
    models[-1].not_averaged = ("seen",)
    assert_same(fp.average(models), models[-1])


def test_a_model_that_is_pruned_later_is_looked_at_again():
    models = [nn.Linear(8, 8), nn.Linear(8, 8)]
    fp.average(models)
    for model in models:
        prune.random_unstructured(model, "weight", 0.5)
    assert_same(fp.average(models)["weight_mask"], models[-1].weight_mask)


def halfway(kind, model, other):
    average = fp.EMA(model, 0.5) if kind == "EMA" else fp.SWA(model)
    average.update()
    model.load_state_dict(other.state_dict())
    if kind == "fused":
        fp.optim.SGD(model, lr=0, ema=average).step()
    else:
        average.update()
    return average


@pytest.mark.parametrize("kind", ["EMA", "SWA", "fused"])
def test_a_kept_average_copies_them_too(kind):
    model, other = assorted(), assorted()
    first = state_of(model)
    assert_sorted_out(halfway(kind, model, other).weights.state_dict(), first, other.state_dict(), model)


def test_a_soup_copies_them_too():
    models = [assorted(), assorted()]
    soup = fp.greedy_soup(models, lambda _: 0)
    assert_sorted_out(soup.weights.state_dict(), *map(state_of, models), models[0])


@pytest.mark.parametrize("normalized", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_an_ema_of_normalized_layers_has_norms_of_one_at_all_times(normalized):
    model, x = nn.Sequential(*(normalized(nn.Linear(8, 8)) for _ in range(3))), torch.randn(16, 8)
    ema = fp.EMA(model, 0.9)
    optimizer, held = fp.optim.Adam(model, lr=0.1, ema=ema), ema.weights
    for _ in range(10):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
    other = nn.Sequential(*(normalized(nn.Linear(8, 8)) for _ in range(3)))
    other.load_state_dict(held.state_dict())
    with ema.applied(), torch.no_grad():
        assert_same(model.eval()(x), other.eval()(x))
        for layer in model:
            assert_near(torch.linalg.matrix_norm(layer.weight, 2), torch.ones(()))


def packed(seed, kind=nn.Linear):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), kind(4, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("torch.ao.quantization").quantize_dynamic(model, {"1"})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM])
def test_copy_to_writes_packed_weights(kind):
    model, other, x = packed(0, kind), packed(1, kind), torch.randn(3, 2, 4)
    fp.EMA(model).copy_to(other)
    assert_same(other(x)[0], model(x)[0])
    with pytest.raises(ValueError, match="'1' is quantized differently"):
        fp.EMA(nn.Sequential(nn.Linear(4, 4), kind(4, 4))).copy_to(other)
    assert_same(other(x)[0], model(x)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM])
@pytest.mark.parametrize("combine", [fp.average, lambda m: fp.average(iter(m)), lambda m: fp.merge(m, "linear")])
def test_packed_weights_must_be_the_same_in_every_source(combine, kind):
    first, same, other = packed(0, kind), packed(0, kind), packed(1, kind)
    fp.flatten(same).add_(2.0)
    assert_near(combine([first, same])["0.bias"], first[0].bias + 1)
    with pytest.raises(ValueError, match="weights of '1' differ"):
        combine([other, same])
