"""FlatParams: what flatten takes, snapshots, and that the model is the truth."""

import copy
import io
import pickle

import pytest
import torch
from support import Tied, assert_near, assert_same, convnet, mlp, state_of
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, prune, vector_to_parameters
from zoo import joined, trainable, weights, zoo

import flatparams as fp


def test_flatten_takes_what_requires_grad_at_the_time():
    model = mlp()
    model[0].requires_grad_(False)
    flat, frozen = fp.flatten(model), model[0].weight.clone()
    model.requires_grad_(True)
    assert flat.add_(1).names == ("2.weight", "2.bias")
    assert_same(model[0].weight, frozen)
    with pytest.raises(ValueError, match="frozen=True"):
        fp.flatten(mlp().requires_grad_(False))
    model = mlp().requires_grad_(False)
    assert len(fp.flatten(model, frozen=True).names) == 4 and not model[0].weight.requires_grad


def test_flatten_takes_iterables():
    model = Tied()
    assert fp.flatten(model.named_parameters()).names == ("embed.weight", "mix.weight", "mix.bias")
    flat = fp.flatten([*model.parameters(), model.head.weight])
    assert flat.names == ("0", "1", "2")
    flat.tensor.fill_(2)
    assert model.head.weight.eq(2).all()


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta")), {}, ValueError, "'1.weight'.*meta"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)), {}, ValueError, "'1.weight' is lazy"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), {}, TypeError, "'weight' is complex"),
        (nn.ReLU, {}, ValueError, "no parameters"),
        (lambda: mlp()[0].weight, {}, TypeError, "Parameter"),
        (lambda: set(mlp().parameters()), {}, TypeError, "ordered"),
        (lambda: [{"params": []}], {}, TypeError, "dict"),
        (lambda: [mlp()[0].weight * 2], {}, ValueError, "computed"),
        (lambda: [("w", p) for p in mlp().parameters()], {}, ValueError, "Two parameters are named 'w'"),
        (lambda: mlp().parameters(), {"buffers": True}, ValueError, "needs the module"),
        (mlp, {"align": 24}, ValueError, "power of two"),
    ],
)
def test_flatten_refuses(make, options, error, message):
    model = make()
    first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    address = None if first is None else first.data_ptr()
    with pytest.raises(error, match=message):
        fp.flatten(model, **options)
    assert first is None or first.data_ptr() == address


def test_a_second_flatten_returns_the_same_object():
    model = convnet()
    flat, covering = fp.flatten(model), fp.flatten(model, buffers=True)
    tensor = flat.tensor
    assert fp.flatten(model) is flat and fp.flatten(model, buffers=True) is covering and flat.tensor is tensor
    assert fp.flatten(model.double()) is flat and flat.tensor.dtype == torch.float64
    parameters = list(mlp().parameters())
    assert fp.flatten(parameters) is fp.flatten(iter(parameters))


def test_arithmetic_covers_buffers_only_on_request():
    model, other = zoo(0), zoo(1)
    other.norm.num_batches_tracked += 2
    mean = model.norm.running_mean.clone()
    fp.flatten(model).lerp_(other, 0.5)
    assert_same(model.norm.running_mean, mean)
    fp.flatten(model, buffers=True).lerp_(other, 0.5)
    assert_near(model.norm.running_mean, mean.lerp(other.norm.running_mean, 0.5))
    assert model.norm.num_batches_tracked == 3


@pytest.mark.parametrize("set_to_none", [True, False])
def test_steps_with_zero_grad_between_equal_the_plain_loop(set_to_none, device):
    model = Tied().to(device)
    twin, flat, tokens = copy.deepcopy(model), fp.flatten(model), torch.arange(7, device=device)
    for _ in range(3):
        for each in (model, twin):
            each.zero_grad(set_to_none)
            each(tokens).square().mean().backward()
        flat -= 0.1 * flat.grad
        for p in twin.parameters():
            p.data -= 0.1 * p.grad
        assert_same(model, twin)


def test_snapshot_and_restore(device):
    model = zoo(0, device=device)
    flat, before = fp.flatten(model), state_of(model)
    snapshot = flat.snapshot()
    assert snapshot.state_dict().keys() == before.keys() - {"frozen"}
    for source in (snapshot, flat.snapshot(device="cpu"), before, copy.deepcopy(model)):
        flat.add_(1)
        model.norm(torch.randn(4, 3, device=device))
        flat.restore(source)
        assert_same(model, before)
    address = snapshot.tensor.data_ptr()
    assert flat.add_(1).snapshot(out=snapshot) is snapshot and snapshot.tensor.data_ptr() == address
    assert_same(weights(snapshot), trainable(model))


def test_restore_takes_weights_alone_but_not_half_of_the_buffers():
    model = convnet()
    flat, before = fp.flatten(model), state_of(model)
    for source in (flat.clone(), flat.clone().state_dict(), flat.to_vector()):
        flat.zero_().restore(source)
        assert_same(model, before)
    with pytest.raises(ValueError, match="1.running_var"):
        flat.restore({name: 0 * tensor for name, tensor in before.items() if name != "1.running_var"})
    assert_same(model, before)


def test_restore_finds_floating_buffers_in_a_snapshot_of_state_dicts():
    model = mlp()
    model.register_buffer("center", torch.ones(3))
    flat, average = fp.flatten(model), fp.average([model.state_dict()] * 2)
    model.center += 1
    flat.restore(average)
    assert model.center.tolist() == [1, 1, 1]


def test_restoring_a_selection_leaves_other_layers_buffers_alone():
    model = convnet()
    flat = fp.flatten(model)
    start = flat.snapshot()
    model(torch.randn(2, 3, 5, 5))
    flat.select("3.*").restore(start)
    assert model[1].num_batches_tracked == 1
    flat.select("1.*").restore(start)
    assert model[1].num_batches_tracked == 0


def test_snapshot_refuses_the_wrong_out():
    flat = fp.flatten(mlp())
    with pytest.raises(ValueError, match="0.weight"):
        flat.snapshot(out=fp.flatten(mlp(9)).snapshot())
    with pytest.raises(ValueError, match="2.weight"):
        flat.snapshot(out=flat.select("0.*").snapshot())
    with pytest.raises(TypeError, match="Snapshot"):
        flat.snapshot(out=flat.clone())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_preserved_brings_back_every_bit(dtype, on):
    model = nn.BatchNorm1d(5).to(on, dtype)
    bits = model.weight.data.view(torch.int32 if dtype == torch.float32 else torch.int16)
    bits.copy_(torch.tensor([-1, 1, torch.iinfo(bits.dtype).min, torch.iinfo(bits.dtype).max, 0x7F81]))
    flat, before = fp.flatten(model), state_of(model)
    with pytest.raises(ZeroDivisionError), flat.preserved():
        flat.fill_(2)
        with flat.select("bias").preserved(), flat.preserved():
            flat.fill_(3)
            model(torch.randn(4, 5).to(on, dtype))
        assert flat.sum() == 20 and model.num_batches_tracked == 0
        model(torch.randn(4, 5).to(on, dtype))
        raise ZeroDivisionError
    assert_same(model, before)
    assert_same(model.weight.data.view(bits.dtype), bits)


def test_preserved_brings_back_the_rest_when_a_buffer_is_added_or_resized():
    model = convnet()
    flat, before = fp.flatten(model), state_of(model)
    with pytest.raises(ValueError, match="cache"), flat.preserved():
        flat.zero_()
        model.register_buffer("cache", torch.ones(3))
    del model.cache
    assert_same(model, before)


def test_frozen_bf16_base_with_fp32_adapters():
    model = nn.ModuleDict({"base": nn.Linear(4, 4).bfloat16().requires_grad_(False), "adapter": nn.Linear(4, 4)})
    base, address = state_of(model.base), model.base.weight.data_ptr()
    flat = fp.flatten(model)
    with flat.preserved():
        flat.add_(1)
    assert flat.tensor.dtype == torch.float32 and flat.numel() == 20
    assert_same(model.base, base)
    assert model.base.weight.data_ptr() == address and not model.base.weight.requires_grad


def test_an_lstm_trains_as_its_twin(device):
    model = nn.LSTM(3, 4, 2, bidirectional=True).to(device)
    twin, x = copy.deepcopy(model), torch.randn(5, 2, 3, device=device)
    twin.flatten_parameters()
    flat = fp.flatten(model)
    for _ in range(2):
        for each in (model, twin):
            each.zero_grad()
            each(x)[0].sum().backward()
        flat.sub_(0.1 * flat.grad)
        for p in twin.parameters():
            p.data -= 0.1 * p.grad
    assert_near(flat.to_vector(), parameters_to_vector(twin.parameters()), steps=4)


def _untie(model):
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())


SURGERY = {
    "vector_to_parameters": lambda m: vector_to_parameters(joined(dict(m.named_parameters())), m.parameters()),
    "double": lambda m: m.double(),
    "bfloat16": lambda m: m.bfloat16(),
    "memory_format": lambda m: m.to(memory_format=torch.contiguous_format),
    "assign": lambda m: m.load_state_dict(zoo(1).state_dict(), assign=True),
    "data": lambda m: setattr(m.turned, "data", torch.ones(2, 2)),
    "transposed in place": lambda m: setattr(m.turned, "data", m.turned.data.T),
    "parameter": lambda m: setattr(m, "scale", nn.Parameter(torch.ones(2))),
    "layer": lambda m: setattr(m, "conv", nn.Conv2d(1, 1, 1)),
    "swap_tensors": lambda m: torch.utils.swap_tensors(m.turned, nn.Parameter(torch.ones(5, 3))),
    "untie": _untie,
    "tie": lambda m: setattr(m.norm, "bias", m.norm.weight),
}


@pytest.mark.parametrize("name", SURGERY)
def test_after_surgery_operations_reach_the_live_model(name):
    model = zoo(0)
    flat = fp.flatten(model)
    part, _ = flat.select("*"), (flat.tensor, flat.grad.sum(), flat.snapshot(), flat.add_(0))
    SURGERY[name](model)
    for step, write in enumerate((flat.fill_, part.fill_, lambda value: flat.tensor.fill_(value)), 2):
        write(step)
        assert joined(trainable(model)).eq(step).all()
        assert flat.names == tuple(trainable(model))
    assert_same(weights(flat.snapshot()), trainable(model))
    assert flat.grad.numel() == flat.numel()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: parametrizations.weight_norm(m[2]),
        lambda m: nn.utils.spectral_norm(m[2]),
        lambda m: prune.l1_unstructured(m[2], "weight", 0.5),
        lambda m: m.__setitem__(2, nn.Identity()),
        lambda m: m[2].to("meta"),
        lambda m: setattr(m[2].weight, "data", torch.ones(3, 8)) or m[2].weight.untyped_storage().resize_(0),
    ],
)
def test_a_parameter_that_is_gone_is_named(change):
    model = mlp()
    flat = fp.flatten(model).add_(0)
    before = state_of(model[0])
    change(model)
    for call in (flat.zero_, flat.snapshot, lambda: flat.grad, lambda: flat.tensor, lambda: flat["2.weight"].zero_()):
        with pytest.raises(ValueError, match="'2.weight'"):
            call()
    assert_same(model[0], before)


def test_a_replaced_layer_is_left_alone():
    model = mlp()
    flat, old = fp.flatten(model), model[2]
    before, model[2] = state_of(old), nn.Linear(8, 3)
    flat.zero_().tensor.add_(1)
    assert_same(old, before)


def _through_torch(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": lambda value: _through_torch(value, weights_only=False),
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copied_flatparams_drives_the_copied_model(copier):
    model = zoo(0)
    flat, before = fp.flatten(model), state_of(model)
    fp.flatten(COPIERS[copier](model)).tensor.zero_()
    twin_flat, twin = COPIERS[copier]((flat, model))
    twin_flat.fill_(1).tensor.add_(1)
    assert joined(trainable(twin)).eq(2).all() and twin.head.weight is twin.embed.weight
    twin.conv = nn.Conv2d(1, 1, 1)
    assert twin_flat.fill_(3).select("conv.*").sum() == 6 and twin.conv.bias == 3
    assert_same(model, before)


@pytest.mark.parametrize("copier", ["deepcopy", "pickle"])
def test_copies_of_a_flatparams_and_its_selection_share_one_buffer(copier):
    model = convnet()
    flat = fp.flatten(model, buffers=True)
    part, whole, twin = COPIERS[copier]((flat.select("0.*"), flat, model))
    part.fill_(3).tensor.add_(1)
    whole.tensor.add_(1)
    assert fp.flatten(twin, buffers=True) is whole
    assert twin[0].weight.eq(5).all() and twin[1].running_var.eq(1).all()


@pytest.mark.parametrize("copier", COPIERS)
def test_a_model_may_hold_its_own_flatparams(copier):
    model = mlp()
    model.flat = fp.flatten(model)
    twin = COPIERS[copier](model)
    twin.flat.zero_()
    assert not twin[0].weight.any() and model[0].weight.all()


def test_to_vector_can_be_differentiable():
    model = zoo(0)
    flat = fp.flatten(model)
    assert not flat.to_vector().requires_grad and not flat.norm().requires_grad
    flat.to_vector(differentiable=True).square().sum().backward()
    assert_same(flat.grad.to_vector(), 2 * flat.to_vector())


def test_flatten_and_writes_in_inference_mode_leave_the_model_trainable():
    model = mlp()
    with torch.inference_mode():
        flat = fp.flatten(model).add_(1)
        flat.tensor.mul_(0.5)
        flat["0.bias"] += 1
        snapshot = flat.snapshot()
        flat.grad.tensor.zero_()
    model(torch.ones(5)).sum().backward()
    flat.restore(snapshot.add_(flat.grad)).tensor.add_(1)
    snapshot["0.bias"].add_(1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*jit.*")
def test_a_scripted_module():
    model = torch.jit.script(mlp())
    flat = fp.flatten(model).zero_()
    flat["2.bias"] += 1
    assert model(torch.ones(5)).tolist() == [1, 1, 1]


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    model = nn.ParameterList([torch.zeros(2**31 + 1, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.bfloat16)])
    flat = fp.flatten(model).add_(1)
    flat[flat.index({"0": [0, -1], "1": 2})] += torch.tensor([1.0, 2.0, 3.0])
    assert model[0][[0, 1, 2**31 - 1, 2**31]].tolist() == [2, 1, 1, 3]
    assert flat.tensor[-4:].tolist() == [3, 1, 1, 4]
    assert flat.sum() == float(2**31)


def test_a_vector_from_before_a_tie_was_broken_drops_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    flat = fp.flatten(model)
    best, momentum = flat.snapshot(), flat.zeros_like()
    model[1].weight = nn.Parameter(torch.ones(2, 2))
    model(torch.ones(2)).sum().backward()
    for call in (lambda: flat.snapshot(out=best), lambda: momentum.add_(flat.grad)):
        with pytest.raises(ValueError, match="one tensor in this Vector, but two"):
            call()
    assert not momentum.any()
    flat.restore(best)
    assert torch.equal(model[1].weight, model[0].weight)


def test_preserved_leaves_a_tensor_alone_that_was_assigned_to_a_buffer():
    model, output = nn.Sequential(nn.BatchNorm1d(2)), torch.full((2,), 3.0)
    with fp.flatten(model).preserved():
        model[0].running_mean = output.detach()
    assert output.tolist() == [3, 3] and model[0].running_mean.tolist() == [0, 0]


@pytest.mark.parametrize("path", ["", "0"])
def test_a_module_whose_dict_is_replaced_is_followed(path):
    model, other = (nn.Sequential(nn.Linear(4, 2)) for _ in range(2))
    flat, old = fp.flatten(model).fill_(0), model[0].bias
    fp.average([model, model])
    model.get_submodule(path).__dict__ = other.get_submodule(path).__dict__
    flat.fill_(1)
    assert model[0].bias.tolist() == fp.average([model, model])["0.bias"].tolist() == [1, 1] and not old.any()
