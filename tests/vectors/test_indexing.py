"""Indexed reads and edits against torch's own indexing of each parameter."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, assert_same, bag, give_gradients, mlp, state_of
from torch import nn
from zoo import overlapping, trainable, weights, zoo

import flatparams as fp
from flatparams.model.params import unpacked

INDICES = {
    "conv.weight": (slice(1, None), [0, 1], Ellipsis, -1),
    "scale": (),
    "turned": torch.arange(15).view(5, 3) % 4 == 0,
    "empty": slice(None),
    "head.weight": (torch.tensor([[6], [0]]), np.array([2, -3])),
    "head.bias": [5, 1],
    "norm.weight": [],
}


def picked(tensors):
    tensors = tensors | {"head.weight": tensors["embed.weight"]}
    return torch.cat([tensors[name][index].reshape(-1) for name, index in INDICES.items()])


@pytest.fixture(params=["flat", "unmoved", "clone", "grad", "mixed"])
def vector(request, device):
    model = zoo(0, device=device)
    if request.param == "mixed":
        model.conv.double()
    flat = unpacked(model) if request.param == "unmoved" else fp.flatten(model)
    return flat.clone() if request.param == "clone" else flat.grad.copy_(flat) if request.param == "grad" else flat


def test_values_are_in_dict_order_then_row_major(vector):
    where, start = vector.index(INDICES), weights(vector)
    assert_same(vector[where], picked(start))
    values, total = torch.arange(len(where)), vector.sum()
    vector[where] += values.to(total.device)
    assert_near(picked(weights(vector)).float(), picked(start) + values.to(total.device))
    vector.index_add_(where, values, alpha=-0.5)
    assert_near(vector.sum().float(), total + values.sum() / 2, scale=200)
    vector[where] = values.tolist()
    assert picked(weights(vector)).tolist() == values.tolist()
    vector[where] = 3
    assert picked(weights(vector)).eq(3).all()
    vector[where] = picked(start)
    assert_same(weights(vector), start)


def items(size):
    positions = st.integers(-size, size - 1)
    return st.one_of(
        positions,
        positions.map(torch.tensor),
        st.builds(slice, st.none() | st.integers(-9, 9), st.none() | st.integers(-9, 9), st.integers(1, 3)),
        st.lists(positions, min_size=2, max_size=2),
        st.lists(positions, min_size=6, max_size=6).map(lambda values: torch.tensor(values).view(3, 2)),
        st.just(torch.arange(size) < 2),
    )


@given(st.data())
def test_any_torch_index(data):
    shape = data.draw(st.lists(st.integers(2, 8), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    flat = fp.flatten(nn.ParameterList([torch.randn(shape).permute(order)]))
    for _ in range(4):
        index = [data.draw(items(size)) for size in flat["0"].shape]
        at, kind = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.integers(0, 3))
        index[at : at + 1] = [[index[at]], [None, index[at]], [Ellipsis], [True, index[at]]][kind]
        index = tuple(index)
        assert_same(flat[flat.index({"0": index})], flat["0"][index].reshape(-1))


def test_repeated_positions_accumulate_only_in_index_add(device):
    flat = fp.flatten(bag((3,), device=device)).zero_()
    where = flat.index({"0": [1, 1, 2]})
    assert flat.index_add_(where, [1, 2, 4]).to_vector().tolist() == [0, 3, 4]
    flat[where] += 1
    assert flat.to_vector().tolist() == [0, 4, 5]
    narrow = flat.to(torch.bfloat16).index_add_(where, torch.tensor([1, 2, 4]), alpha=torch.tensor(2.0))
    assert narrow.to_vector().tolist() == [0, 10, 13]


def test_positions_that_share_memory_accumulate():
    flat = fp.flatten(overlapping())
    flat.index_add_(flat.index({"low": (1, 2), "high": 1}), 10)
    assert flat["high"][1] == 25


def test_values_may_be_a_view_of_the_weights():
    flat = fp.flatten(bag((4,))).load_vector(torch.arange(4.0))
    flat[flat.index({"0": [1, 2, 3]})] = flat.tensor[:3]
    assert flat.to_vector().tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("route", ["+=", "index_add_"])
@pytest.mark.parametrize("beside", [torch.bfloat16, torch.float32])
def test_16_bit_weights_keep_small_updates(route, beside, device):
    flat = fp.flatten(bag((4097,), dtype=torch.bfloat16).extend(bag((1,), dtype=beside)).to(device)).fill_(1)
    where = flat.index({"0": slice(1, None), "1": 0})
    for _ in range(200):
        if route == "+=":
            flat[where] += torch.tensor(1e-3, requires_grad=True)
        else:
            flat.index_add_(where, 1e-3)
    # The mean's standard deviation is at most sqrt(200) / 256 / 64.
    assert abs(flat[where].float().mean() - 1.2) < 0.004 and flat["0"][0] == 1
    before = flat["0"].clone()
    flat[where] = flat[where].float() + 1e-3
    assert_same(flat.index_add_(where, 1e-3, rounding="nearest")["0"], before)


def test_16_bit_values_compute_and_save_as_a_plain_tensor():
    flat = fp.flatten(bag((3,), dtype=torch.bfloat16))
    values, file = flat[flat.index({"0": slice(None)})], io.BytesIO()
    torch.save(values, file)
    for each in (values * 1, copy.deepcopy(values), torch.load(io.BytesIO(file.getvalue()))):
        assert type(each) is torch.Tensor
        assert_same(each, flat.to_vector())
    assert repr(values) == repr(flat.to_vector())


def test_one_index_serves_many_vectors_and_follows_the_model():
    model = mlp()
    flat = fp.flatten(model)
    where = pickle.loads(pickle.dumps(flat.index({"2.weight": (1, 2), "0.bias": 0})))
    assert flat.grad[where].tolist() == [0, 0] and model[0].bias.grad is None
    for step, change in enumerate([model.double, flat.release, lambda: model.__setitem__(2, nn.Linear(8, 3))] * 2):
        change()
        give_gradients(model, seed=step)
        expected, kept = model[2].weight[1, 2] - model[2].weight.grad[1, 2], flat.clone()
        flat[where] -= flat.grad[where]
        assert_near(model[2].weight[1, 2], expected)
        flat[where] = kept[where]
        assert_same(flat, kept)


def test_writing_gradients_creates_only_those_that_are_indexed():
    model = mlp()
    flat = fp.flatten(model)
    flat.grad[flat.index({"0.bias": 1})] += 2
    assert [p.grad is not None for p in model.parameters()] == [False, True, False, False]
    assert flat.grad[flat.index({"2.bias": 0, "0.bias": [0, 1]})].tolist() == [0, 0, 2]


def test_an_index_keeps_no_memory_alive():
    model = mlp()
    flat = fp.flatten(model)
    where, memory = flat.index({"0.bias": 1}), weakref.ref(model[0].bias.untyped_storage())
    flat[where] += 1
    del model, flat
    gc.collect()
    assert memory() is None


def test_an_empty_index():
    flat = fp.flatten(mlp())
    for where in (flat.index({}), flat.index({"0.bias": []})):
        flat[where] += 1
        assert flat[where].shape == (0,)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda flat, _: flat.index({"0.bias": 0, "2.bias": [3]}), IndexError, "'2.bias'.*out of bounds"),
        (lambda flat, _: flat.index({"2.bias": torch.tensor([-4])}), IndexError, "'2.bias'.*out of bounds"),
        (lambda flat, _: flat.index({"2.bias": (0, 0)}), IndexError, "'2.bias'.*too many"),
        (lambda flat, _: flat.index({"2.bias": torch.ones(1)}), IndexError, "'2.bias'"),
        (lambda flat, _: flat.index({"2.bias": torch.ones(2, dtype=torch.bool)}), IndexError, "'2.bias'.*mask"),
        (lambda flat, _: flat.index({"bias": 0}), KeyError, "'bias'"),
        (lambda flat, _: flat.index("0.bias"), TypeError, "dict"),
        (lambda flat, where: flat.index_add_(where, torch.ones(3)), ValueError, "one real value or 2"),
        (lambda flat, where: flat.index_add_(where, torch.ones(2, dtype=torch.complex64)), ValueError, "real"),
        (lambda flat, where: flat.index_add_(where, 1, alpha="2"), TypeError, "alpha"),
        (lambda flat, where: flat.index_add_(where, 1, rounding="up"), ValueError, "rounding"),
        (lambda flat, _: flat.index_add_({"0.bias": 0}, 1), TypeError, r"index\(\)"),
        (lambda flat, _: flat.index_add_(fp.flatten(mlp(9)).index({"0.bias": 8}), 1), ValueError, "'0.bias'.*shape"),
        (lambda flat, where: flat.select("0.*").index_add_(where, 1), ValueError, "'2.bias'"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    model = mlp()
    flat, before = fp.flatten(model), state_of(model)
    with pytest.raises(error, match=message):
        call(flat, flat.index({"0.bias": 0, "2.bias": 0}))
    assert_same(model, before)


def test_a_snapshots_buffers_can_be_indexed():
    snapshot = fp.flatten(zoo()).snapshot()
    snapshot[snapshot.index({"norm.num_batches_tracked": (), "norm.bias": 0})] += 2
    assert (
        snapshot["norm.num_batches_tracked"] == 3 and snapshot["norm.bias"][0] == trainable(zoo())["norm.bias"][0] + 2
    )
