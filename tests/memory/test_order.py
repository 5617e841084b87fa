"""1-D tensors of the weights, where memory order is not `to_vector` order."""

import copy
import io

import numpy as np
import pytest
import torch
from support import assert_near, assert_same, convnet, give_gradients, state_of
from torch import nn

import flatparams as fp


def channels_last():
    return convnet().to(memory_format=torch.channels_last)


def transposed():
    return nn.ParameterList([torch.randn(3), torch.randn(3, 4).T, torch.randn(2, 6)[:, ::2]])


def overlapping():
    weight = torch.randn(3, 4)
    return nn.ParameterList([weight, torch.randn(2), weight.T])


MODELS = {
    "channels_last": (channels_last, 0),
    "channels_last with gaps": (channels_last, 64),
    "gaps": (convnet, 64),
    "transposed": (transposed, 0),
    "overlapping": (overlapping, 0),
}


@pytest.fixture(params=MODELS)
def case(request):
    make, align = MODELS[request.param]
    give_gradients(model := make())
    return model, fp.flatten(model, align=align)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.parametrize(
    "step",
    [
        lambda flat: flat.sub_(0.1 * flat.grad.tensor),
        lambda flat: flat.add_(flat.grad.tensor, alpha=-0.1),
        lambda flat: flat.tensor.sub_(0.1 * flat.grad.tensor),
        lambda flat: flat.load_vector(flat.tensor - 0.1 * flat.grad.tensor[None].double().mean(0)),
        lambda flat: flat.copy_(flat.tensor - torch.zeros_like(flat.tensor).add_(flat.grad.tensor, alpha=0.1)),
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_step(name, step):
    make, align = MODELS[name]
    give_gradients(model := make())
    twin = copy.deepcopy(model.state_dict())
    for key, parameter in model.named_parameters():
        twin[key] -= 0.1 * parameter.grad
    step(fp.flatten(model, align=align))
    for key, parameter in model.named_parameters():
        assert_near(parameter, twin[key])


@pytest.mark.parametrize("keep", [torch.clone, copy.deepcopy, saved, lambda t: torch.stack([t, t], 1)[:, 0] * 1])
@pytest.mark.parametrize("take", [lambda v: v.tensor, lambda v: v.clone().tensor, lambda v: v.to_vector()])
def test_what_was_taken_comes_back(case, keep, take):
    model, flat = case
    before, kept = state_of(model), keep(take(flat))
    for put in (flat.restore, flat.load_vector):
        flat.zero_()
        put(kept)
        assert_same(model, before)


def test_the_two_orders_mix_in_torch_functions():
    give_gradients(model := channels_last())
    flat, plain = fp.flatten(model), fp.flatten(convnet())
    expected = joined(p - p.grad for p in model.parameters())
    flat.tensor -= flat.grad.to_vector()
    for other in (plain, plain.clone()):
        other.tensor.copy_(flat.tensor)
        assert_same(other.to_vector(), expected)
    flat.tensor = 2 * flat.to_vector()
    assert_same(joined(model.parameters()), 2 * expected)
    assert_same(plain.copy_(flat.tensor * 1).to_vector(), 2 * expected)


def test_a_penalty_may_mix_the_orders():
    flat = fp.flatten(channels_last())
    (flat.to_vector(differentiable=True) * flat.tensor.clone()).sum().backward()
    assert_same(flat.grad.to_vector(), flat.to_vector())


def test_rows_of_an_ensemble():
    models = [channels_last() for _ in range(3)]
    ens, mean = fp.Ensemble(models), torch.stack([joined(model.parameters()) for model in models]).mean(0)
    for row in (ens.tensor.mean(0), torch.full((3,), 1 / 3) @ ens.tensor, ens.tensor.T.mean(1)):
        assert_near(ens[0].clone().copy_(row).to_vector(), mean)
    ens[0] = ens.tensor[1].clone()
    ens.tensor[2] = ens[1].to_vector()
    for model in models:
        assert_same(joined(model.parameters()), joined(models[1].parameters()))


@fp.rule
def accumulate(p, m):
    m += p


def test_a_rule_writes_state_in_memory_order(case):
    _, flat = case
    state = torch.zeros_like(flat.tensor)
    accumulate(flat, state)
    assert_same(state + 0, flat.tensor + 0)


def test_call_takes_memory_order_and_differentiates_in_it():
    model, x = channels_last(), torch.randn(2, 3, 5, 5)
    flat, expected = fp.flatten(model), model(x).square().sum()
    expected.backward()
    weights = flat.tensor.clone().requires_grad_()
    flat.call(weights, x).square().sum().backward()
    transformed = torch.func.grad(lambda w: flat.call(w, x).square().sum())
    assert_near(flat.clone().copy_(weights.grad).to_vector(), flat.grad.to_vector(), scale=100)
    model[1].eval()
    assert_near(transformed(flat.tensor.clone()).norm(), transformed(flat.to_vector()).norm(), scale=100)


@pytest.mark.parametrize(
    "launder",
    [
        lambda t: t.numpy().copy(),
        lambda t: torch.tensor(t.tolist()),
        lambda t: torch.from_numpy(np.array(t.detach().numpy())),
        lambda t: torch.zeros(len(t)).add_(t),
        lambda t: torch.cat([t[:7], t[7:]]),
        lambda t: t.view(2, -1).clone().flatten(),
        lambda t: torch.asarray(t, copy=True),
        lambda t: torch.func.vmap(torch.clone)(t[None])[0],
    ],
)
def test_a_tensor_that_may_be_in_either_order_is_refused_until_told(launder):
    model = channels_last()
    flat, before = fp.flatten(model), state_of(model)
    flat.copy_(joined(model.parameters()))
    unknown = launder(flat.tensor)
    with pytest.raises(ValueError, match="memory_order=False"):
        flat.restore(unknown)
    flat.restore(flat.to_vector()).load_vector(joined(model.parameters()), memory_order=False)
    flat.zero_().load_vector(unknown, memory_order=True)
    assert_same(model, before)


def test_the_summed_gradient_of_overlapping_weights_refuses_a_write():
    give_gradients(model := overlapping())
    with pytest.raises(RuntimeError, match="methods of flat.grad"):
        fp.flatten(model).grad.tensor.zero_()


@pytest.mark.parametrize(
    "find",
    [lambda x: x.topk(9).indices, lambda x: x.argsort()[:9], lambda x: torch.where(x > 0)[0], lambda x: x.argmax()],
)
def test_positions_in_memory_order_are_not_taken_for_others(find):
    flat = fp.flatten(channels_last())
    before, in_memory, positions = flat.to_vector(), find(flat.tensor.abs()), find(flat.to_vector())
    for target, key in (flat, in_memory), (before, in_memory), (flat.tensor, positions):
        with pytest.raises(ValueError, match="found in one of"):
            target[key] = 0
    assert torch.equal(flat[positions], before[positions].reshape(-1))
    assert torch.equal(flat.tensor[in_memory], flat.tensor[torch.tensor(in_memory.tolist())])
    assert_same(flat.to_vector(), before)


@pytest.mark.parametrize("align", [0, 64])
def test_a_mask_lists_values_in_its_own_order(align):
    give_gradients(model := channels_last())
    expected = joined(torch.where(p > 0, p - p.grad, p) for p in model.parameters())
    flat = fp.flatten(model, align=align)
    mask = flat.tensor > 0
    for values, key in (flat.grad.to_vector(), mask), (flat.grad.tensor, flat.to_vector() > 0):
        with pytest.raises(ValueError, match="found in one of"):
            flat[key] -= values[key]
    flat[mask] -= flat.grad.tensor[mask]
    assert_same(joined(model.parameters()), expected)


@pytest.mark.parametrize("take", [lambda v: v.tensor.clone(), lambda v: v.clone().tensor, lambda v: v.tensor])
@pytest.mark.parametrize("make", [channels_last, transposed])
def test_vector_to_parameters_takes_memory_order(make, take):
    model, other = make(), make()
    expected = joined(model.parameters())
    nn.utils.vector_to_parameters(take(fp.flatten(model)), other.parameters())
    assert_same(joined(other.parameters()), expected)


def test_a_weights_stretch_of_memory_order_is_not_reshaped_as_if_contiguous():
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    piece, _ = fp.flatten(conv).tensor.split([48, 4])
    with pytest.raises(ValueError, match="view_as"):
        piece.view(conv.weight.shape)
    assert torch.equal(piece.view(4, 2, 2, 3).permute(0, 3, 1, 2), conv.weight)
    piece.view_as(conv.weight)[0, 1, 0, 1] = 7
    assert conv.weight[0, 1, 0, 1] == 7


@pytest.mark.parametrize(
    "meet",
    [
        lambda flat, x: flat.tensor.copy_(x),
        lambda flat, x: flat.tensor.__setitem__(slice(None), x),
        lambda flat, x: flat.tensor.sub_(x, alpha=0.1),
        lambda flat, x: flat.copy_(x - flat.tensor),
        lambda flat, x: setattr(flat, "tensor", x),
    ],
)
@pytest.mark.parametrize("plain", [lambda m: joined(m.parameters()), lambda m: torch.tensor(np.asarray(fp.flatten(m)))])
def test_memory_order_refuses_a_tensor_that_may_be_in_the_other(plain, meet):
    model = channels_last()
    flat, before, x = fp.flatten(model), state_of(model), plain(model)
    with pytest.raises(ValueError, match="say which"):
        meet(flat, x)
    flat.tensor.copy_(flat.clone().load_vector(x, memory_order=False).tensor)
    assert_same(model, before)


def test_a_program_that_exports_only_memory_order_gets_it_back():
    give_gradients(model := channels_last())
    flat, expected = fp.flatten(model), joined(p - p.grad for p in model.parameters())
    momentum, kept = torch.zeros(flat.numel()).add_(flat.grad.tensor), flat.tensor.numpy().copy()
    flat.zero_().tensor.copy_(torch.from_numpy(kept)).sub_(momentum)
    assert_same(joined(model.parameters()), expected)
    np.asarray(flat)
    with pytest.raises(ValueError, match="say which"):
        flat.tensor.sub_(momentum)


def test_memory_order_that_was_split_and_joined_is_not_taken_for_the_other():
    flat = fp.flatten(channels_last())
    with pytest.raises(ValueError, match="Say which"):
        flat.load_vector(torch.cat(flat.tensor.chunk(3)))


LAUNDERED_POSITIONS = [
    lambda x: x.topk(9).indices.tolist(),
    lambda x: x.topk(9).indices.numpy(),
    lambda x: np.argsort(x.numpy())[-9:],
    lambda x: torch.tensor([int(i) for i in x.argsort()[-9:].int()]),
    lambda x: saved(x.topk(9).indices),
    lambda x: x.numpy() >= float(x.topk(9).values[-1]),
]


@pytest.mark.parametrize("find", LAUNDERED_POSITIONS)
@pytest.mark.parametrize("name", ["channels_last", "gaps"])
@pytest.mark.parametrize("in_memory", [True, False])
def test_positions_that_left_torch_are_refused_by_the_other_order(find, name, in_memory):
    make, align = MODELS[name]
    flat = fp.flatten(make(), align=align).load_vector(values := torch.rand(len(joined(make().parameters()))))
    sides = [flat.tensor, flat.to_vector()]
    own, other = sides if in_memory else sides[::-1]
    key = find(own)
    assert_same(own[key].sort().values, expected := values.sort().values[-9:])
    with pytest.raises(ValueError, match="Say which"):
        other[key] = 0
    if np.asarray(key).dtype != bool:
        with pytest.raises((ValueError, IndexError), match="Say which|out of range"):
            flat.index(key)
    assert_same(flat[flat.index(key, memory_order=in_memory)].sort().values, expected)


def test_positions_in_memory_order_reach_the_same_elements(case):
    _, flat = case
    (positions,) = np.nonzero(values := flat.tensor.numpy())
    assert_same(flat[flat.index(positions - len(values), memory_order=True)], torch.from_numpy(values[positions]))
    if len(values) > flat.numel():
        with pytest.raises(IndexError, match="in a gap"):
            flat.index(np.flatnonzero(values == 0), memory_order=True)


def test_what_reads_the_same_in_both_orders_needs_no_telling():
    flat = fp.flatten(model := channels_last())
    rates = joined(torch.full_like(p, index) for index, p in enumerate(model.parameters()))
    flat.fill_(1).tensor.mul_(rates)
    np.asarray(flat.add_(rates))
    assert_same(joined(model.parameters()), 2 * rates)
    assert flat.tensor[-1] == flat[flat.index([-1])] == 2 * rates[-1]


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda t, n: torch.cat([t[:7], t[7:n]]),
        lambda t, n: torch.cat([t[i : min(i + 5, n)] * 1 for i in range(0, n, 5)]),
        lambda t, n: torch.cat([t.clone()[: n - 30], torch.zeros(30)]),
    ],
)
@pytest.mark.parametrize("align", [0, 64])
def test_slices_of_memory_order_that_were_joined_are_not_taken_for_the_other(rebuild, align):
    flat = fp.flatten(channels_last(), align=align)
    assert flat.tensor[:3].isfinite().all() and flat.load_vector(torch.randn(flat.numel())) is flat
    with pytest.raises(ValueError, match="Say which"):
        flat.load_vector(rebuild(flat.tensor, flat.numel()))


@pytest.mark.parametrize("make", [channels_last, convnet])
@pytest.mark.parametrize("take", [lambda v: v.tensor * 1, lambda v: v.clone().tensor, lambda v: v.tensor])
def test_vector_to_parameters_refuses_gaps(make, take):
    with pytest.raises(ValueError, match="starts in a gap"):
        nn.utils.vector_to_parameters(take(fp.flatten(make(), align=64)), make().parameters())


def test_a_tensor_with_the_length_of_the_gaps_is_in_memory_order():
    flat = fp.flatten(channels_last(), align=64).zero_()
    flat.tensor += (noise := torch.randn(len(flat.tensor)))
    assert torch.equal(flat.tensor, noise)


def test_call_does_not_misread_memory_order_that_went_through_numpy():
    flat = fp.flatten(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last))
    weights, x = torch.from_numpy(flat.tensor.numpy().copy()), torch.randn(1, 3, 5, 5)
    with pytest.raises(ValueError, match="memory order"):
        flat.call(weights, x)
    assert flat.call(flat.to_vector(), x).shape == (1, 4, 3, 3)
