"""`ens.mixed(p)` against `functional_call` on weighted sums, and against finite differences."""

import copy
import math

import pytest
import torch
from support import INTERPRETED, Tied, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch import nn
from torch.func import functional_call

import flatparams as fp
from flatparams.memory.pool import LARGE


def reference(models, p, x):
    named = [dict(model.named_parameters()) for model in models]
    shares = p.reshape(len(models), -1).expand(-1, len(named[0]))
    mixed = {
        name: sum(share * each[name] for share, each in zip(shares[:, column], named))
        for column, name in enumerate(named[0])
    }
    return functional_call(models[0], mixed, x)


def first(output):
    return output[0] if isinstance(output, tuple) else output


def largest(tensors):
    return max(float(tensor.detach().abs().max()) for tensor in tensors)


class Unused(nn.Sequential):
    def forward(self, x):
        return self[0](x)


class Transposed(nn.Linear):
    def forward(self, x):
        return (self.weight.T.contiguous() * x[0, :, None]).sum() + self.bias.sum()


def frozen_in_part():
    model = mlp()
    model[0].requires_grad_(False)
    return model


CASES = {
    "mlp": (mlp, (4, 5)),
    "tied": (Tied, None),
    "sparse": (lambda: nn.Embedding(7, 2, sparse=True), None),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 2, 4)),
    "lstm": (lambda: nn.LSTM(5, 3), (3, 2, 5)),
    "batchnorm": (convnet, (4, 3, 5, 5)),
    "channels_last": (lambda: convnet().to(memory_format=torch.channels_last), (4, 3, 5, 5)),
    "transposed and expanded gradients": (lambda: Transposed(5, 3), (1, 5)),
    "unused": (lambda: Unused(mlp(), mlp()), (4, 5)),
    "frozen in part": (frozen_in_part, (4, 5)),
    "frozen": (lambda: mlp().requires_grad_(False), (4, 5)),
}


def compare(case, device, per_layer, learned=True):
    make, shape = CASES[case]
    models = [make().to(device, torch.float64) for _ in range(3)]
    twins, ens = nn.ModuleList(copy.deepcopy(models)), fp.Ensemble(models)
    for twin in twins:
        twin.sparse = False
    p = torch.randn((3, len(ens.names)) if per_layer else (3,), dtype=torch.float64, device=device)
    ours, theirs = p.clone().requires_grad_(learned), p.clone().requires_grad_(learned)
    for _ in range(1 if INTERPRETED else 2):
        x = (torch.randn(shape).double() if shape else torch.randint(7, (9,))).to(device)
        outputs = first(ens.mixed(ours)(x)), first(reference(twins, theirs, x))
        assert_near(*outputs, scale=largest(outputs))
        for output in outputs:
            output.sin().sum().backward()
    leaves = [theirs, *twins.parameters()]
    # A gradient that cancels, as a bias's does before BatchNorm, keeps the rounding of the largest.
    scale = largest(leaf.grad for leaf in leaves if leaf.grad is not None)
    for a, b in zip([ours, *ens.parameters()], leaves):
        assert (a.grad is None) == (b.grad is None)
        if a.grad is not None:
            assert_near(a.grad, b.grad, scale=scale)


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_are_those_of_weighted_sums(device, case, per_layer):
    compare(case, device, per_layer)


@pytest.mark.parametrize(("case", "learned"), [("unused", True), ("frozen in part", False), ("frozen", True)])
def test_on_every_engine(on, case, learned):
    compare(case, on, per_layer=True, learned=learned)


def normalized(**options):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2, **options), nn.Tanh(), nn.BatchNorm1d(2)).double()
    model(torch.randn(8, 3).double() * 5 + 3)
    return model.eval()


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 2).double(), normalized, lambda: normalized(affine=False)])
def test_gradcheck_also_through_running_statistics(device, make, per_layer):
    ens, x = fp.Ensemble([make().to(device) for _ in range(2)]), torch.randn(4, 3).to(device, torch.float64)
    p = torch.rand((2, len(ens.names)) if per_layer else (2,)).to(x).add(0.1).requires_grad_()
    inputs = (p, *ens.parameters())
    assert torch.autograd.gradcheck(lambda p, *_: ens.mixed(p)(x), inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda p, *_: ens.mixed(p)(x).sin(), inputs, fast_mode=True)


def test_torch_func_and_forward_mode():
    ens, x = fp.Ensemble([normalized() for _ in range(3)]), torch.randn(4, 3).double()
    p = torch.rand(3, len(ens.names)).double()

    def loss(p):
        return ens.mixed(p)(x).sin().sum()

    assert_near(torch.func.grad(loss)(p), torch.autograd.functional.jacobian(loss, p))
    assert_near(torch.func.vmap(loss)(torch.stack([p, p / 2])), torch.stack([loss(p), loss(p / 2)]))
    assert torch.autograd.gradcheck(loss, p.requires_grad_(), check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("per_layer", [False, True])
def test_mixed_and_average_hold_the_same_weights(device, per_layer, dtype):
    models, x = [convnet().to(device, dtype) for _ in range(3)], torch.randn(4, 3, 5, 5).to(device, dtype)
    ens = fp.Ensemble(models)
    ens(x)
    p = torch.rand((3, 6) if per_layer else (3,), device=device, requires_grad=True)
    soup, before = convnet().to(device, dtype).eval(), state_of(ens)
    soup.load_state_dict(ens.average(p).state_dict())
    ens.mixed(p)(x)
    assert_same(ens, before)
    assert_same(ens.eval().mixed(p)(x), soup(x))
    for name, column in (("0.weight", 0), ("1.running_var", 2), ("3.bias", 5)):
        values = torch.stack([model.state_dict()[name] for model in models]).double()
        assert_near(soup.state_dict()[name], torch.tensordot((p[:, column] if per_layer else p).double(), values, 1))


def test_infinities_in_a_shared_mask_survive_any_shares(on):
    models = [mlp() for _ in range(3)]
    for model in models:
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
    assert fp.Ensemble(models).to(on).average([1.5, 0, -0.5])["mask"].tolist() == [0, -math.inf]


def test_a_kept_mixture_follows_the_members_and_the_shares():
    ens, x, p = fp.Ensemble([mlp() for _ in range(2)]), torch.randn(5), torch.tensor([0.5, 0.5])
    mixed = ens.mixed(p)
    for _ in range(2):
        mixed(x).sum().backward()
        ens.tensor.mul_(0.5)
        p += 0.25
        assert_near(mixed(x), reference(ens.members, p, x))


def test_memory_is_used_again_only_when_nothing_refers_to_it():
    models = [mlp() for _ in range(2)]
    for model in models:
        model.ballast = nn.Parameter(torch.zeros(LARGE // 4))
    ens, x = fp.Ensemble(models), torch.randn(5, requires_grad=True)
    bias, shares = ens.members[1][2].bias, ([1, 2], [3, 4], [5, 6])
    outputs = [ens.mixed(p)(x).sum() for p in shares]
    kept = [torch.autograd.grad(output, (x, bias)) for output in outputs]
    for p, (by_x, by_bias) in zip(shares, kept):
        assert_near(by_x, torch.autograd.grad(reference(ens.members, torch.tensor(p), x).sum(), x)[0], scale=sum(p))
        assert (by_bias == p[1]).all()
    addresses = {by_bias.data_ptr() for _, by_bias in kept}
    del kept, by_bias
    assert torch.autograd.grad(ens.mixed([1, 1])(x).sum(), bias)[0].data_ptr() in addresses


def test_members_may_be_frozen_and_unfrozen_between_calls():
    ens, x = fp.Ensemble([mlp() for _ in range(3)]), torch.randn(5)
    for frozen in (0, 2):
        ens.requires_grad_().zero_grad()
        ens.members[frozen].requires_grad_(False)
        ens.mixed([1, 2, 3])(x).sum().backward()
        for k, model in enumerate(ens.members):
            assert model[2].bias.grad is None if k == frozen else (model[2].bias.grad == k + 1).all()


def test_a_write_between_forward_and_backward_raises():
    ens = fp.Ensemble([mlp().requires_grad_(False) for _ in range(2)])
    loss = ens.mixed(torch.rand(2, requires_grad=True))(torch.randn(5)).sum()
    ens.tensor.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("p", "message"), [([1.0], r"Give \[2\]"), (torch.ones(4, 2), r"\[2, 4\]"), ([1, math.nan], "finite; got nan")]
)
def test_bad_shares_are_refused(p, message):
    ens = fp.Ensemble([mlp() for _ in range(2)])
    for method in (ens.mixed, ens.average):
        with pytest.raises(ValueError, match=message):
            method(p)


def test_no_python_loop_runs_over_parameters():
    class First(nn.ParameterList):
        def __call__(self):
            return self[0].square().sum()

    def count(tensors):
        ens = fp.Ensemble([First(bag(*[(3,)] * tensors)) for _ in range(3)])
        p = torch.rand(3, requires_grad=True)

        def call():
            (ens.mixed(p)() + ens()).sum().backward()

        call(), call()
        return bytecodes(call)

    assert count(5) == count(50)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_gradients_reach_the_tensors_in_a_list_of_shares(shape):
    models, x = [torch.nn.Linear(3, 2).double() for _ in range(3)], torch.randn(4, 3).double()
    t = torch.full(shape, 0.25, dtype=torch.float64, requires_grad=True)
    (found,) = torch.autograd.grad(fp.Ensemble(models).mixed([t, 1 - t, 0.5])(x).sum(), t)
    torch.testing.assert_close(found.sum(), (models[0](x) - models[1](x)).sum())
