"""fp.average against sums in float64."""

import copy
import math
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, assert_near, assert_same, bag, convnet, give_gradients, mlp, state_of
from torch import nn
from zoo import zoo

import flatparams as fp

# A list is read in one pass, and an iterator one source at a time.
BOTH = pytest.mark.parametrize("feed", [list, iter])


def mean_of(models, weights):
    states = [model.state_dict() for model in models]
    return {
        name: (sum(w * state[name].double() for w, state in zip(weights, states)) / sum(weights)).to(last.dtype)
        if last.is_floating_point()
        else last.clone()
        for name, last in states[-1].items()
    }


def assert_all_near(actual, expected, scale=4.0):
    actual = actual if isinstance(actual, dict) else actual.state_dict()
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype
        assert_near(actual[name], tensor, scale)


@BOTH
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_module_is_averaged_whole(feed, dtype, device):
    models = [zoo(seed, dtype, device) for seed in range(3)]
    models[2].norm.num_batches_tracked += 2**40
    result = fp.average(feed(models), weights=[1, 2, 7])
    assert type(result) is fp.Snapshot
    assert_all_near(result, mean_of(models, [1, 2, 7]))


@BOTH
def test_each_engine(feed, on):
    models = [bag((), (0,), (17,), device=on) for _ in range(3)]
    assert_all_near(fp.average(feed(models)), mean_of(models, [1, 1, 1]))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=70), st.sampled_from([list, iter]))
def test_any_count_and_weights(weights, feed):
    models = [bag((33,), (2, 3)) for _ in weights]
    assert_all_near(fp.average(feed(models), weights), mean_of(models, weights))


def test_a_thousand_sources():
    sources = [{"x": torch.full((19,), float(value))} for value in range(1000)]
    assert fp.average(sources)["x"].tolist() == [499.5] * 19


@BOTH
def test_kinds_of_source_mix(feed):
    models = [zoo(seed) for seed in range(4)]
    expected = mean_of(models, [1] * 4)
    wide = models[1].double().to(memory_format=torch.contiguous_format)
    sources = [models[0], wide.state_dict(), fp.flatten(models[2], frozen=True), fp.Snapshot(models[3])]
    assert_all_near(fp.average(feed(sources)), expected)


@BOTH
@pytest.mark.parametrize("kind", [lambda model: model, nn.Module.state_dict, lambda m: fp.flatten(m, frozen=True)])
@pytest.mark.parametrize("position", [0, 2])
def test_out_may_be_a_source(feed, kind, position):
    models = [zoo(seed) for seed in range(3)]
    expected, out = mean_of(models, [3, 2, 1]), kind(models[position])
    assert fp.average(feed(models), torch.tensor([3.0, 2.0, 1.0]), out=out) is out
    assert_all_near(models[position], expected)


@BOTH
def test_vectors_of_weights_and_gradients(feed):
    models = [convnet() for _ in range(2)]
    give_gradients(models[0])
    flats = list(map(fp.flatten, models))
    assert_same(fp.average(feed([flat.grad for flat in flats])).to_vector(), flats[0].grad.to_vector() / 2)
    expected = (flats[0] + flats[1]).to_vector() / 2
    assert_near(fp.average(feed([flats[0].clone(), flats[1]])).to_vector(), expected)
    fp.average(feed([flat.clone() for flat in flats]), out=flats[0])
    assert_near(flats[0].to_vector(), expected)


@BOTH
def test_weights_may_be_kept_as_given(feed):
    first, second = ({"x": torch.tensor([value, 2.0])} for value in (5.0, 1.0))
    assert fp.average(feed([first, second]), [1, -1], normalize=False)["x"].tolist() == [4, 0]
    assert fp.average(feed([first, second]), normalize=False)["x"].tolist() == [6, 4]
    assert fp.average(feed([first, second]), [2, -1])["x"].tolist() == [9, 2]


def test_a_generator_that_yields_one_model_retrained_each_time():
    model, states = convnet(), []

    def rounds():
        for _ in range(4):
            model(torch.randn(2, 3, 5, 5))
            fp.flatten(model).perturb_(1)
            states.append(copy.deepcopy(model))
            yield model

    assert_all_near(fp.average(rounds()), mean_of(states, [1] * 4))


def test_an_iterators_sources_are_let_go_one_by_one():
    alive = []

    def clients():
        for _ in range(5):
            assert sum(reference() is not None for reference in alive) <= 1
            model = mlp()
            alive.append(weakref.ref(model[0].weight))
            yield model
            del model

    fp.average(iter([mlp()]))
    fp.average(clients())
    assert len(alive) == 5


def test_batchnorm_statistics_follow():
    models = [nn.BatchNorm1d(2, momentum=None) for _ in range(3)]
    for model in models:
        model(torch.randn(4000, 2) + 5)
    out = fp.average(models, out=nn.BatchNorm1d(2))
    assert (out.running_mean - 5).abs().max() < 0.05 and out.num_batches_tracked == 1


@BOTH
def test_the_mean_of_ten_bf16_checkpoints_is_correctly_rounded(feed, device):
    values = torch.randn(10, 5000, device=device).bfloat16()
    result = fp.average(feed([{"x": row} for row in values]))["x"].double()
    exact = values.double().sum(0) / 10
    for direction in (-math.inf, math.inf):
        neighbour = torch.nextafter(result.bfloat16(), torch.tensor(direction, device=device).bfloat16()).double()
        assert ((result - exact).abs() <= (neighbour - exact).abs()).all()


@BOTH
def test_fp16_values_near_60000_do_not_overflow(feed, device):
    sources = [{"x": torch.tensor([value], dtype=torch.float16, device=device)} for value in (59968, 60000, 60032)]
    assert fp.average(feed(sources))["x"] == 60000


@BOTH
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("weights", [None, [0.1, 0.2, 0.7], [1, 0, 2], [3, -1, 0.3]])
def test_an_average_of_identical_values_is_that_value(feed, dtype, weights, device):
    special = [-math.inf, math.inf, torch.finfo(dtype).max, torch.finfo(dtype).tiny, 0.0]
    state = {"x": torch.cat([torch.tensor(special, dtype=dtype), torch.randn(100).to(dtype)]).to(device)}
    assert_same(fp.average(feed([copy.deepcopy(state) for _ in range(3)]), weights), state)


def _third(change):
    return lambda: [mlp(), mlp(), change(mlp())]


@BOTH
@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        (list, None, "empty"),
        (_third(lambda model: mlp(9)), None, "'0.weight' has shape"),
        (_third(lambda model: model[:1]), None, "2.weight"),
        (_third(lambda model: model.append(nn.Linear(1, 1))), None, "3.weight"),
        (_third(lambda model: model.to("meta")), None, "'0.weight' is on the meta"),
        (_third(lambda model: nn.Sequential(nn.LazyLinear(8))), None, "'0.weight' is lazy"),
        (_third(lambda model: 3), None, "int"),
        (_third(lambda model: model), [1, 2], "2 weights"),
        (_third(lambda model: model), [1, 2, 3, 4], "4 weights"),
        (_third(lambda model: model), [0.1, 0.2, -0.3], "sum to zero"),
        (_third(lambda model: model), [0, 0, 0], "sum to zero"),
        (_third(lambda model: model), [1, math.nan, 1], "finite"),
        (_third(lambda model: model), [1, 1, math.inf], "finite"),
    ],
)
def test_bad_input_leaves_out_unchanged(feed, sources, weights, message):
    out = mlp()
    before = state_of(out)
    for target in (out, None):
        with pytest.raises((ValueError, TypeError), match=message):
            fp.average(feed(sources()), weights, out=target)
    assert_same(out, before)


def test_one_model_is_not_a_list_of_sources():
    for source in (mlp(), mlp().state_dict(), fp.flatten(mlp())):
        with pytest.raises(TypeError, match="list of sources"):
            fp.average(source)


@pytest.mark.parametrize("into", [lambda: None, lambda: fp.flatten(convnet())])
@pytest.mark.parametrize("order", [1, -1])
def test_an_iterator_gives_what_a_list_does_when_only_some_sources_have_buffers(order, into):
    sources = [fp.flatten(convnet()), convnet(), fp.flatten(convnet()).clone()][::order]
    assert_same(fp.average(iter(sources), out=into()), fp.average(sources, out=into()))


@pytest.mark.parametrize("given", [list, iter])
def test_dicts_of_arrays_are_averaged(given):
    values = np.arange(6, dtype=np.float32)
    dicts = [{"w": values * k, "reversed": (values * k)[::-1], "one": np.float32(k)} for k in (1, 3)]
    expected = {"w": 2 * values, "reversed": 2 * values[::-1], "one": np.float32(2)}
    assert_same(fp.average(given(dicts)), {name: torch.tensor(value) for name, value in expected.items()})
    out = {name: np.zeros_like(value) for name, value in expected.items()}
    fp.average(given(dicts), out=out)
    np.testing.assert_equal(out, expected)
    with pytest.raises(ValueError, match="'reversed' is an array that torch cannot write to"):
        fp.average(given(dicts), out=dicts[0])
    for array in (values[::-1], values.astype(">f4"), np.broadcast_to(values, 6)):
        with pytest.raises(ValueError, match="'w' is an array that torch cannot write to"):
            fp.average(given([{"w": values}]), out={"w": array})


@pytest.mark.parametrize("given", [list, iter])
@pytest.mark.parametrize(("extra", "name"), [({"model": {"w": torch.ones(1)}}, "model"), ({}, "epoch")])
def test_no_entry_is_dropped(given, extra, name):
    checkpoint = {"epoch": 3, "w": torch.ones(1), **extra}
    with pytest.raises(TypeError, match=f"'{name}' is a .* cannot be combined"):
        fp.average(given([checkpoint, checkpoint]))


def test_a_tie_is_kept_only_if_it_holds_in_every_source():
    tied, apart = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    mean = fp.average([tied, apart])
    for layer in range(2):
        torch.testing.assert_close(mean[f"{layer}.weight"], (tied[layer].weight + apart[layer].weight) / 2)
    with pytest.raises(ValueError, match="tied in the first source"):
        fp.average(iter([tied, apart]))
    copies = {name: value.clone() for name, value in tied.state_dict().items()}
    assert fp.average([tied, copies]).names == fp.average(iter([tied, copies])).names == fp.Vector(tied).names


@pytest.mark.parametrize("given", [list, iter])
@pytest.mark.parametrize("at", [0, 2])
def test_a_diverged_source_of_weight_zero_has_no_part(given, at):
    sources, weights = [{"w": torch.tensor([value, 1.0])} for value in (2.0, 6.0)], [3, 1]
    sources.insert(at, {"w": torch.tensor([torch.nan, torch.inf])}), weights.insert(at, 0)
    assert fp.average(given(sources), weights)["w"].tolist() == [3, 1]


@BOTH
@pytest.mark.parametrize("weights", [{0: 0.5, 1: 0.5}, {1, 2}, "12"])
def test_weights_that_are_no_list_are_refused(feed, weights):
    with pytest.raises(ValueError, match="in the order of the sources"):
        fp.average(feed([mlp(), mlp()]), weights=weights)
