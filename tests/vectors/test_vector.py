"""Looking at, selecting from and copying Vectors and Snapshots."""

import contextlib
import copy

import pytest
import torch
from support import Tied, assert_near, assert_same, bag, convnet, mlp, state_of
from torch import nn
from zoo import joined, trainable, weights, zoo

import flatparams as fp


@pytest.fixture(params=["flat", "clone", "snapshot", "grad"])
def vector(request, device):
    """Each kind of Vector, holding the weights of zoo(0)."""
    flat = fp.flatten(zoo(0, device=device))
    if request.param == "grad":
        return flat.grad.copy_(flat)
    return flat if request.param == "flat" else getattr(flat, request.param)()


def test_names_and_values(vector):
    expected = trainable(zoo(0))
    assert vector.names == tuple(expected) == tuple(vector)
    assert vector.numel() == len(joined(expected))
    assert "head.weight" in vector and "frozen" not in vector
    assert_same(weights(vector), expected)
    assert_same(vector["head.weight"], expected["embed.weight"])
    assert_same(vector.to_vector(), joined(expected))
    assert f"{vector.numel()} elements, float32" in repr(vector)
    with pytest.raises(KeyError, match="frozen"):
        vector["frozen"]
    with pytest.raises(TypeError, match="indexed by a name"):
        vector[0]


def test_writes_by_name_and_through_the_tensor(vector):
    expected = {name: 2 * tensor for name, tensor in trainable(zoo(0)).items()}
    vector.tensor *= 2
    for each in (vector, expected):
        each["turned"] += 1
        each["conv.weight"][1, 0] -= 3
    vector["head.bias"], expected["head.bias"] = 5, torch.full((7,), 5.0)
    assert_same(weights(vector), expected)
    with pytest.raises(ValueError, match=r"'turned' has shape \(5, 3\)"):
        vector["turned"] = torch.ones(3, 5)


def test_assigning_a_view_of_the_same_weight():
    flat = fp.flatten(bag((3, 3)))
    expected = flat["0"].T.clone()
    flat["0"] = flat["0"].T
    assert_same(flat["0"], expected)


def test_a_write_that_requires_grad_leaves_no_graph(vector):
    x = torch.ones((), requires_grad=True, device=vector.tensor.device)
    vector.tensor += x
    vector["turned"] += x
    assert not vector.tensor.requires_grad and not vector["turned"].requires_grad


def test_load_vector_is_the_inverse_of_to_vector(vector):
    values = torch.arange(vector.numel(), dtype=torch.float64)
    assert_same(joined(weights(vector.load_vector(values))), values.float())
    vector.to_vector().zero_()
    assert_same(vector.to_vector(), values.float())
    with pytest.raises(ValueError, match=f"{vector.numel()} elements"):
        vector.load_vector(values[1:])


def test_copies_have_memory_of_their_own(vector):
    before = vector.to_vector()
    for each in (vector.clone(), copy.copy(vector), copy.deepcopy(vector), vector.to(torch.float32), fp.Vector(vector)):
        assert_same(each.to_vector(), before)
        each.zero_()
    assert_same(vector.to_vector(), before)
    assert_same(vector.to("cpu", torch.bfloat16).to_vector(), before.bfloat16())


def test_select_is_a_live_subset(vector):
    expected = trainable(zoo(0))
    part = vector.select("conv.*", "head.*", where=lambda name, tensor: tensor.ndim > 1)
    assert part.names == ("conv.weight", "embed.weight")
    part.mul_(2).select("conv*").add_(1)
    expected["conv.weight"].mul_(2).add_(1), expected["embed.weight"].mul_(2)
    assert_same(weights(vector), expected)
    assert_same(part.copy_(vector.zeros_like()).norm(), torch.zeros(()))
    vector.select("norm.*").tensor.fill_(7)
    assert vector["norm.bias"].tolist() == [7] * 3
    with pytest.raises(ValueError, match=r"'\*.gamma' matches no parameter"):
        vector.select("conv.*", "*.gamma")
    with pytest.raises(ValueError, match="where"):
        vector.select(where=lambda name, tensor: False)
    with pytest.raises(TypeError, match="globs"):
        vector.select(["conv.*"])


def test_a_selection_with_holes_has_no_tensor():
    with pytest.raises(ValueError, match="'2.bias'.*to_vector"):
        _ = fp.flatten(mlp()).select("*.bias").tensor


def test_state_dict_has_every_name_of_a_tied_weight():
    model, other = Tied(), Tied()
    flat = fp.flatten(model)
    assert flat.names == ("embed.weight", "mix.weight", "mix.bias")
    for vector in (flat, flat.clone(), flat.snapshot()):
        assert {type(tensor) for tensor in vector.state_dict().values()} == {torch.Tensor}
        other.load_state_dict(vector.state_dict())
        assert_same(other, model)


def test_zeros_like_widens_16_bit_weights():
    flat = fp.flatten(nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2).double()))
    assert [tensor.dtype for tensor in flat.zeros_like().tensors] == [torch.float32, torch.float64]
    assert_same(flat.zeros_like(dtype=torch.bool).tensor, torch.zeros(12, dtype=torch.bool))
    assert flat.to_vector().dtype == torch.float64


def test_snapshot_arithmetic_covers_floating_buffers_and_copies_integers(device):
    first, second = zoo(0, device=device), zoo(1, device=device)
    second.norm.num_batches_tracked += 4
    a, b = fp.flatten(first).snapshot(), fp.flatten(second).snapshot()
    for result in (a + 0.25 * (b - a), a.clone().lerp_(b, 0.25), a.clone().lerp_(second, 0.25)):
        assert type(result) is fp.Snapshot
        assert_near(result["norm.running_mean"], first.norm.running_mean.lerp(second.norm.running_mean, 0.25))
    assert a.clone().lerp_(b, 0.25)["norm.num_batches_tracked"] == 5
    assert a.clone().mul_(0.5)["norm.num_batches_tracked"] == 1
    assert a.to(torch.float16)["norm.num_batches_tracked"].dtype == torch.int64


def test_a_snapshots_names_and_reductions_cover_only_weights():
    flat = fp.flatten(convnet())
    snapshot = flat.snapshot()
    assert snapshot.names == flat.names
    assert_same((snapshot.tensor, snapshot.norms(), snapshot.sum()), (flat.to_vector(), flat.norms(), flat.sum()))
    assert_same(snapshot.add_(flat.clone())["1.running_var"], torch.ones(4))


@pytest.mark.parametrize("live", [False, True])
def test_a_selection_covers_only_the_buffers_of_its_own_modules(live):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)))
    flat = fp.flatten(model, buffers=True)
    vector = flat if live else flat.snapshot()

    def variances():
        return [vector[name][0].item() for name in ("0.running_var", "1.1.running_var")]

    vector.select("*.weight").mul_(2)
    assert variances() == [1, 1]
    vector.select("1.*").mul_(2)
    assert variances() == [1, 2]
    vector.select("*").mul_(2)
    assert variances() == [2, 4]


def test_a_snapshot_of_a_module_or_a_state_dict_holds_everything():
    model = zoo(0)
    before, snapshots = state_of(model), [fp.Snapshot(model), fp.Snapshot(model.state_dict())]
    fp.flatten(model).zero_()
    for snapshot in snapshots:
        assert_same(snapshot, before)


def test_a_wrong_name_is_answered_with_the_nearest(vector):
    with pytest.raises(KeyError, match=r"nearest are embed\.weight"):
        vector["embed"]
    with pytest.raises(KeyError, match=r"nearest are embed\.weight"):
        vector.index({"embed.wieght": 0})


@pytest.mark.parametrize("attribute", ["data", "requires_grad"])
def test_assigning_a_tensors_attribute_is_refused(vector, attribute):
    with pytest.raises(AttributeError, match="not a tensor"):
        setattr(vector, attribute, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reshaping_in_place_does_not_outlast_the_call(dtype):
    flat = fp.flatten(nn.Linear(3, 2, dtype=dtype))
    for vector in (flat, flat.clone()):
        for take in (lambda v: v.tensor, lambda v: v["weight"]):
            shape = take(vector).shape
            with contextlib.suppress(RuntimeError):
                take(vector).unsqueeze_(0)
            assert take(vector).shape == shape
        assert vector.tensor[:3].unsqueeze_(0).shape == (1, 3)
