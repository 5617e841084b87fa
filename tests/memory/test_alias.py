"""What autograd and autocast see of each way to write, and the tensors that stand for a model's memory."""

import copy
import io

import pytest
import torch
from support import assert_same, mlp, state_of
from torch import nn

import flatparams as fp


@fp.rule
def halve(p):
    p *= 0.5


WRITES = {
    "method": lambda flat: flat.mul_(0.5),
    "selection": lambda flat: flat.select("2.weight").zero_(),
    "rule": halve,
    "tensor": lambda flat: flat.tensor.mul_(0.5),
    "tensor slice": lambda flat: flat.tensor[48:].view(3, 9).T.mul_(0.5),
    "tensor chunk": lambda flat: flat.tensor.split(48)[1].zero_(),
    "tensor data": lambda flat: flat.tensor.data.mul_(0.5),
    "tensor data assignment": lambda flat: setattr(flat.tensor, "data", torch.ones(75)),
    "tensor item": lambda flat: flat.tensor.__setitem__(slice(None), 1),
    "tensor out": lambda flat: torch.mul(flat.tensor, 0.5, out=flat.tensor),
    "tensor foreach": lambda flat: torch._foreach_mul_([flat.tensor], 0.5),
    "tensor init": lambda flat: nn.init.constant_(flat.tensor, 1),
    "tensor assignment": lambda flat: setattr(flat, "tensor", torch.ones(75)),
    "tensor as operand": lambda flat: flat.zeros_like().swap_(flat.tensor),
    "selection's tensor": lambda flat: flat.select("2.*").tensor.zero_(),
    "name": lambda flat: flat["2.weight"][1].mul_(0.5),
    "name, augmented": lambda flat: flat.__setitem__("2.weight", flat["2.weight"].__imul__(0.5)),
    "name, one element": lambda flat: flat["2.weight"].__setitem__((0, 1), 5),
    "zero_": lambda flat: flat.zero_(),
    "name assignment": lambda flat: flat.__setitem__("2.weight", 1),
    "index": lambda flat: flat.__setitem__(flat.index({"2.weight": 1}), 1),
    "index_add_": lambda flat: flat.index_add_(flat.index({"2.weight": 1}), 1),
    "load_vector": lambda flat: flat.load_vector(torch.ones(75)),
    "restore": lambda flat: flat.restore(mlp()),
    "swap_": lambda flat: flat.zeros_like().swap_(flat),
    "perturb_": lambda flat: flat.perturb_(1),
    "average": lambda flat: fp.average([mlp(), mlp()], out=flat),
}
READS = {
    "operators": lambda flat: (flat * 2 - flat.grad).add_(flat),
    "reductions": lambda flat: (flat.norm(), flat.dot(flat)),
    "copies": lambda flat: (flat.snapshot(), flat.clone(), flat.to_vector(), flat.state_dict()),
    "tensor": lambda flat: (flat.tensor.sum(), flat.tensor[3:].clone().zero_(), torch.ones(75).add_(flat.tensor)),
    "name and index": lambda flat: (flat["2.weight"] * 2, flat[flat.index({"2.weight": 0})].zero_()),
    "gradients": lambda flat: (flat.grad.add_(flat), flat.grad.tensor.zero_()),
    "another layer": lambda flat: (flat["0.bias"].add_(1), flat.select("0.*").mul_(2).tensor.add_(1)),
    "average": lambda flat: fp.average([flat, flat]),
}


@pytest.mark.parametrize("route", WRITES)
def test_a_write_between_forward_and_backward_raises(route):
    model = mlp()
    flat = fp.flatten(model)
    loss = model(torch.ones(2, 5)).sum()
    WRITES[route](flat)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("route", READS)
def test_a_read_does_not(route):
    model = mlp()
    flat = fp.flatten(model)
    loss = model(torch.ones(2, 5)).sum()
    READS[route](flat)
    model.zero_grad()
    loss.backward()
    assert model[2].bias.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("route", WRITES)
def test_the_next_forward_in_an_autocast_block_sees_a_write(route):
    model, x = mlp(), torch.ones(2, 5)
    flat = fp.flatten(model)
    with torch.autocast("cpu", torch.bfloat16):
        before = model(x)
        WRITES[route](flat)
        after = model(x)
        assert_same(after, copy.deepcopy(model)(x))
    assert not torch.equal(before, after)


@pytest.mark.parametrize(
    "take", [lambda flat: flat.tensor, lambda flat: flat.tensor[50:], lambda flat: flat["2.weight"]]
)
def test_a_view_taken_earlier_is_noticed_too(take):
    model = mlp()
    view = take(fp.flatten(model))
    loss = model(torch.ones(2, 5)).sum()
    view.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("take", [lambda v: v.tensor, lambda v: v["0.bias"]])
@pytest.mark.parametrize("live", [False, True])
def test_a_view_saved_for_backward_notices_a_write(take, live):
    vector = fp.flatten(mlp()) if live else fp.flatten(mlp()).clone()
    loss = (take(vector) * torch.ones((), requires_grad=True)).sum()
    vector.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_the_tensor_of_nameless_parameters_notices_a_write_to_a_selection():
    flat = fp.flatten(mlp().parameters())
    loss = (flat.tensor * torch.ones((), requires_grad=True)).sum()
    flat.select("0").add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_view_of_a_name_is_assigned_to_it_unless_it_is_that_name():
    flat = fp.flatten(layer := nn.Linear(3, 3))
    expected = layer.weight.detach().T.clone()
    flat["weight"] = flat["weight"].T
    assert_same(layer.weight.data, expected)


@pytest.mark.parametrize("value", [3, -1e9])
def test_a_number_is_assigned_as_a_copy_would_round_it(value):
    flat = fp.flatten(layer := nn.Linear(3, 3, dtype=torch.float16))
    flat["bias"] = flat[flat.index({"weight": 1})] = value
    expected = torch.full((3,), float(value)).half()
    assert_same((layer.bias.data, layer.weight.data[1]), (expected, expected))


def test_a_gan_may_step_only_the_other_network():
    gan = nn.ModuleDict({"generator": nn.Linear(2, 5), "critic": mlp()})
    flat = fp.flatten(gan)
    fake = gan.generator(torch.ones(4, 2, requires_grad=True))
    gan.critic(fake.detach()).sum().backward()
    critic = flat.select("critic.*")
    critic -= 0.1 * critic.grad
    gan.critic(fake).sum().backward()
    assert gan.generator.weight.grad.any()


def test_an_alias_computes_saves_and_copies_as_a_plain_tensor():
    flat = fp.flatten(mlp())
    tensor, values, file = flat.tensor, flat.to_vector(), io.BytesIO()
    torch.save(tensor, file)
    copies = [tensor * 1, tensor.clone(), copy.deepcopy(tensor), torch.load(io.BytesIO(file.getvalue()))]
    for each in (*copies, torch.cat([tensor]), torch.from_numpy(tensor.numpy().copy())):
        assert type(each) is torch.Tensor
        assert_same(each, values)
        each.zero_()
    assert_same(flat.to_vector(), values)
    assert repr(tensor) == repr(values) and tensor.tolist() == values.tolist() and f"{tensor[0]:.2f}"
    assert_same(tuple(tensor.topk(3)), tuple(values.topk(3)))


def test_a_torch_optimizer_can_step_the_tensor():
    model = mlp()
    twin, flat = copy.deepcopy(model), fp.flatten(model)
    optimizers = torch.optim.SGD([flat.tensor], 0.125, 0.5), torch.optim.SGD(twin.parameters(), 0.125, 0.5)
    for _ in range(2):
        for each in (model, twin):
            each.zero_grad()
            each(torch.ones(5)).sum().backward()
        flat.tensor.grad = flat.grad.tensor
        for optimizer in optimizers:
            optimizer.step()
    assert_same(model, twin)


@pytest.mark.parametrize(
    "move", [lambda m: m[2].double(), lambda m: m.__setitem__(2, nn.Linear(8, 3)), lambda m: m[2].share_memory()]
)
def test_a_stale_alias_raises_and_names_the_parameter(move):
    model = mlp()
    flat = fp.flatten(model)
    held = [flat.tensor, flat.tensor[:3], flat["2.weight"]]
    move(model)
    before = state_of(model)
    for view in held:
        for use in (view.zero_, view.sum, lambda: repr(view)):  # noqa: B023
            with pytest.raises(RuntimeError, match="'2.weight' has moved"):
                use()
    with pytest.raises(RuntimeError, match="'2.weight' has moved"):
        flat.add_(held[0])
    assert_same(model, before)


@pytest.mark.parametrize(
    "call", [lambda t: t.resize_(3), lambda t: t.set_(torch.ones(75)), lambda t: t.share_memory_()]
)
def test_an_alias_cannot_be_cut_off_from_the_model(call):
    flat = fp.flatten(mlp())
    with pytest.raises(RuntimeError, match="cut this tensor off"):
        call(flat.tensor)
    flat.tensor.fill_(1)
    assert flat.sum() == 75
