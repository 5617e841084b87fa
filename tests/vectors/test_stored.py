"""Vectors in files. tests/fixtures/*-1.pt were written in format 1, and every release must open them."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import assert_same, give_gradients, mlp
from torch import nn
from zoo import zoo

import flatparams as fp

FIXTURES = Path(__file__).parents[1] / "fixtures"


def through_torch(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


KINDS = {
    "flat": (lambda flat: flat, fp.FlatParams),
    "selection": (lambda flat: flat.select("norm.*", "head.*"), fp.FlatParams),
    "parameters": (lambda flat: fp.flatten(flat._weights.objects).select("1", "2"), fp.FlatParams),
    "vector": (lambda flat: flat * 2, fp.Vector),
    "mask": (lambda flat: flat > 0, fp.Vector),
    "gradient": (lambda flat: flat.grad, fp.Vector),
    "snapshot": (lambda flat: flat.snapshot(), fp.Snapshot),
    "snapshot's selection": (lambda flat: flat.snapshot().select("norm.*"), fp.Snapshot),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("copier", [through_torch, through_pickle, copy.deepcopy])
def test_every_vector_survives(kind, copier, device):
    model, (make, expected) = zoo(0, torch.bfloat16, device), KINDS[kind]
    model.conv.float()
    give_gradients(model.conv)
    vector = make(fp.flatten(model))
    before, loaded = vector.clone(), copier(vector)
    assert type(loaded) is expected and loaded.names == vector.names
    assert_same(loaded, vector)
    assert all(loaded[name].stride() == vector[name].stride() for name in vector.names if vector[name].numel())
    loaded.zero_()
    assert_same(vector, before)


def test_a_selection_of_a_vector_is_saved_without_the_rest():
    vector = fp.flatten(nn.Linear(500, 500)).clone()
    torch.save(vector.select("bias"), file := io.BytesIO())
    assert len(file.getvalue()) < 6000


def test_gaps_survive():
    flat = fp.flatten(mlp(), align=64)
    for vector in (flat, flat.clone()):
        assert_same(through_torch(vector).tensor.clone(), flat.tensor.clone())


@pytest.mark.parametrize("take", [lambda flat: flat, fp.Vector.clone])
@pytest.mark.parametrize("copier", [through_torch, copy.deepcopy])
def test_16_bit_updates_resume_bit_for_bit(take, copier):
    vector = take(fp.flatten(mlp(64).bfloat16())).add_(1e-4)
    loaded = copier(vector)
    assert_same(loaded.add_(1e-4), vector.add_(1e-4))


def test_map_location_moves_a_snapshot(device):
    model = mlp().to(device)
    loaded = through_torch(fp.flatten(model).snapshot(), map_location="cpu")
    assert loaded.tensor.is_cpu
    assert_same(loaded, model)


def test_a_later_format_is_refused():
    state = fp.flatten(mlp()).snapshot().__getstate__() | {"format": 2}
    with pytest.raises(ValueError, match="newer flatparams"):
        object.__new__(fp.Snapshot).__setstate__(state)


def fixture_model():
    model = nn.Sequential(nn.Linear(2, 2, dtype=torch.bfloat16), nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
    model[2].weight = model[0].weight
    for number, tensor in enumerate(model.state_dict().values()):
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) + 10 * number)
    return model


@pytest.mark.parametrize(("kind", "buffers"), [(fp.Vector, False), (fp.Snapshot, True), (fp.FlatParams, False)])
def test_files_of_format_1_open(kind, buffers):
    loaded, model = torch.load(FIXTURES / f"{kind.__name__.lower()}-1.pt"), fixture_model()
    assert type(loaded) is kind and loaded.names == ("0.weight", "0.bias", "1.weight", "1.bias")
    assert_same(loaded, model.state_dict() if buffers else dict(model.named_parameters(remove_duplicate=False)))
    assert_same(fp.flatten(model).zero_().restore(loaded).to_vector(), fp.flatten(fixture_model()).to_vector())


@pytest.mark.parametrize("copier", [through_torch, through_pickle, copy.deepcopy])
def test_an_index_survives(copier):
    model = fixture_model()
    flat = fp.flatten(model)
    where = copier(flat.index({"2.weight": (1, [1, 0]), "1.bias": 0}))
    assert flat[where].tolist() == [*model[0].weight[1].flip(0).tolist(), model[1].bias[0].item()]
