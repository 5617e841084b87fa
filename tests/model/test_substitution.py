"""`flat.call` and `to_vector(differentiable=True)`, against `functional_call` and finite differences."""

import copy

import pytest
import torch
from support import Tied, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import flatparams as fp

CASES = {
    "mlp": (mlp, (4, 5)),
    "tied": (Tied, None),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 2, 4)),
    "lstm": (lambda: nn.LSTM(5, 3), (3, 2, 5)),
    "channels_last": (lambda: convnet().to(memory_format=torch.channels_last), (4, 3, 5, 5)),
    "parametrized": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)), (4, 5)),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("case", CASES)
def test_it_is_functional_call_on_the_pieces(device, case):
    make, shape = CASES[case]
    model = make().to(device, torch.float64)
    twin, flat = copy.deepcopy(model), fp.flatten(model)
    x = (torch.randn(shape).double() if shape else torch.randint(7, (9,))).to(device)
    ours = torch.randn_like(flat.to_vector(), requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    pieces = theirs.split([p.numel() for p in twin.parameters()])
    named = {name: piece.view(p.shape).clone() for (name, p), piece in zip(twin.named_parameters(), pieces)}
    outputs = first(flat.call(ours, x)), first(functional_call(twin, named, x))
    for output in outputs:
        output.sin().sum().backward()
    assert_near(*outputs, steps=10)
    assert_near(ours.grad, theirs.grad, scale=100, steps=10)
    assert all(p.grad is None for p in model.parameters())
    for a, b in zip(copy.deepcopy(model).state_dict().values(), twin.state_dict().values()):
        assert_near(a, b, steps=10)


def test_second_derivatives_by_every_route():
    model, x = mlp(2).double(), torch.randn(4, 5).double()
    flat = fp.flatten(model)
    weights, direction = flat.to_vector().requires_grad_(), torch.randn(flat.numel()).double()

    def loss(weights):
        return flat.call(weights, input=x).sin().sum()

    assert torch.autograd.gradcheck(loss, weights, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, weights, fast_mode=True)
    expected = torch.autograd.functional.hessian(loss, weights) @ direction
    assert_near(torch.func.hessian(loss)(weights) @ direction, expected, steps=10)
    assert_near(torch.func.jvp(torch.func.grad(loss), (weights,), (direction,))[1], expected, steps=10)
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(loss(flat.to_vector(differentiable=True)), parameters, create_graph=True)
    product = torch.autograd.grad(nn.utils.parameters_to_vector(gradients) @ direction, parameters)
    assert_near(nn.utils.parameters_to_vector(product), expected, steps=10)


def test_vmap_over_weights_and_per_sample_gradients(device):
    models, x = [mlp().to(device) for _ in range(3)], torch.randn(4, 5, device=device)
    flat = fp.flatten(models[0])
    rows = torch.stack([fp.flatten(model).to_vector() for model in models])
    assert_near(torch.vmap(flat.call, (0, None))(rows, x), torch.stack([model(x) for model in models]))
    each = torch.vmap(torch.func.grad(lambda weights, x: flat.call(weights, x).square().sum()), (None, 0))(rows[0], x)
    models[0](x[2]).square().sum().backward()
    assert_near(each[2], flat.grad.to_vector(), steps=4)


@pytest.mark.parametrize("make", [Tied, CASES["channels_last"][0], lambda: bag((), (0,), (2, 3))])
def test_a_penalty_on_the_differentiable_vector_reaches_the_parameters(device, make):
    flat = fp.flatten(make().to(device))
    vector, scale = flat.to_vector(differentiable=True), torch.randn(flat.numel(), device=device)
    assert_same(vector.detach(), flat.to_vector())
    (scale * vector.square()).sum().backward()
    assert_near(flat.grad.to_vector(), 2 * scale * vector)
    assert_near(torch.func.grad(lambda s: s @ flat.to_vector(differentiable=True))(scale), vector)


def test_a_subset_leaves_the_other_weights_to_the_model():
    model, x = mlp(), torch.randn(5)
    head = fp.flatten(model).select("2.*")
    weights = torch.ones(head.numel(), requires_grad=True)
    output = head.call(weights, x)
    output.sum().backward()
    assert_near(output, (model[:2](x).sum() + 1).expand(3))
    assert model[0].bias.grad is not None and model[2].bias.grad is None


def test_each_weight_keeps_its_dtype():
    class Mixed(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).bfloat16())

    model, x = Mixed(nn.Linear(5, 4), nn.Linear(4, 3).bfloat16()), torch.randn(5)
    for flat in (fp.flatten(model), fp.flatten(model).select("1.*")):
        assert_same(flat.call(flat.to_vector().double(), x), model(x))


def test_it_follows_the_model_and_leaves_it_whole():
    model, x = mlp(), torch.randn(5)
    flat = fp.flatten(model)
    assert_same(flat.call(flat.tensor, x), model(x))
    model[2] = nn.Linear(8, 2)
    before, parameters = state_of(model), list(model.parameters())
    assert flat.call(torch.zeros(flat.numel()), x).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        flat.call(torch.zeros(flat.numel()), torch.randn(1, 9))
    assert all(a is b for a, b in zip(model.parameters(), parameters))
    assert_same(model, before)


def test_bad_arguments_are_refused():
    flat = fp.flatten(mlp())
    with pytest.raises(ValueError, match=r"75 elements in to_vector\(\) order; got shape \(74,\)"):
        flat.call(torch.zeros(74))
    with pytest.raises(TypeError, match="got Vector"):
        flat.call(flat.clone())
    with pytest.raises(TypeError, match="needs the module"):
        fp.flatten(mlp().parameters()).call(torch.zeros(75))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_is_refused_and_around_is_right(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    x, weights = torch.randn(2, 5, requires_grad=True), torch.randn(75, requires_grad=True)
    ens = fp.Ensemble([Checkpointed(*mlp()) for _ in range(2)])
    for refused in (lambda: ens[0].call(weights, x), lambda: ens.mixed([1, 1])(x)):
        with pytest.raises(RuntimeError, match="checkpoint the whole call"):
            refused()
    ens(x).sum().backward()
    assert (ens[1].grad["2.bias"] == 2).all()
    flat = fp.flatten(mlp())
    checkpoint(flat.call, weights, x, use_reentrant=reentrant).sum().backward()
    assert_same(weights.grad, torch.autograd.grad(flat.call(weights, x).sum(), weights)[0])


def test_no_python_loop_runs_over_parameters():
    class Idle(nn.ParameterList):
        def __call__(self):
            pass

    def count(tensors):
        flat = fp.flatten(Idle(bag(*[(3, 2)] * tensors)))

        def call():
            flat.call(flat.to_vector(differentiable=True))

        call()
        return bytecodes(call)

    assert count(5) == count(50)
