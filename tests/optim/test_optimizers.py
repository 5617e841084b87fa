"""One contract for every optimizer, against its namesake in torch.optim or timm."""

import copy
import inspect
import math

import pytest
import torch
from optimizing import MUON_LR, NAMES, SHAPES, assert_agree, every_case, groups, reference, train, twins
from support import assert_same, bag, mlp, state_of
from torch import nn

import flatparams as fp


@every_case
def test_agrees_with_its_reference(on, name, options):
    ours, theirs = twins(device=on)
    pairs = (
        (ours, getattr(fp.optim, name)(groups(ours), **options)),
        (theirs, reference(name)(groups(theirs), **options)),
    )
    train(pairs, range(8), missing=name != "LAMB")  # timm's LAMB counts steps for a whole group
    assert_agree(name, ours, theirs, 8)


@every_case
def test_counts_on_the_device_give_the_same_steps(on, name, options):
    ours, theirs = twins(device=on)
    make = getattr(fp.optim, name)
    train([(ours, make(ours, **options, capturable=True)), (theirs, make(theirs, **options))], range(7), missing=True)
    assert_agree(name, ours, theirs, 7)


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("wrong", [{"momentum": 0.9}, {"weight_decay": 0.09}, {"ns_steps": 4}], ids=str)
def test_the_tolerance_for_muon_notices_a_wrong_hyperparameter(nesterov, wrong):
    ours, theirs = twins()
    options = {"lr": MUON_LR, "nesterov": nesterov}
    pairs = (
        (ours, fp.optim.Muon(groups(ours), **options, **wrong)),
        (theirs, torch.optim.Muon(groups(theirs), **options)),
    )
    train(pairs, range(8), missing=True)
    with pytest.raises(AssertionError, match="not close"):
        assert_agree("Muon", ours, theirs, 8)


def test_float64(on):
    ours, theirs = twins(dtype=torch.float64, device=on)
    train([(ours, fp.optim.AdamW(ours, lr=0.1)), (theirs, torch.optim.AdamW(theirs.parameters(), lr=0.1))], range(4))
    assert_agree("AdamW", ours, theirs, 4)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradients_as_in_torch(name):
    ours = nn.Embedding(6, 3, sparse=True)
    theirs = copy.deepcopy(ours)
    for model, make in (ours, getattr(fp.optim, name)), (theirs, reference(name)):
        optimizer = make(model.parameters(), lr=0.1)
        for tokens in ([1, 1, 4], [0]):
            optimizer.zero_grad()
            model(torch.tensor(tokens)).square().sum().backward()
            optimizer.step()
    assert_agree(name, ours, theirs, 2)


def test_sparse_gradients_and_complex_parameters_are_refused():
    model = nn.Sequential(nn.Embedding(6, 3, sparse=True), nn.Linear(3, 1))
    before, optimizer = state_of(model), fp.optim.AdamW(model)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="'0.weight' has a sparse gradient"):
        optimizer.step()
    assert_same(model, before)
    assert not optimizer.state
    with pytest.raises(TypeError, match="'weight' is torch.complex64"):
        fp.optim.Adam(nn.Linear(2, 2, dtype=torch.complex64))


@pytest.mark.parametrize(
    "options",
    [
        *({"lr": -1}, {"lr": math.nan}, {"lr": torch.ones(2)}, {"eps": -1}, {"betas": (1.0, 0.9)}, {"betas": (0.9,)}),
        *(
            {"weight_decay": -1},
            {"differentiable": True},
            {"rounding": "up"},
            {"state_dtype": torch.int32},
            {"max_grad_norm": 0},
        ),
    ],
)
def test_invalid_hyperparameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fp.optim.AdamW(mlp(), **options)
    optimizer = fp.optim.AdamW(mlp())
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.add_param_group({"params": mlp().parameters(), **options})
    assert len(optimizer.param_groups) == 1


def test_a_misspelt_option_and_a_vector_for_muon_are_refused():
    with pytest.raises(TypeError, match="max_norm"):
        fp.optim.AdamW(mlp(), max_norm=1)
    with pytest.raises(ValueError, match="0.bias has shape"):
        fp.optim.Muon(mlp())


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(torch.optim, name)])
def test_takes_every_argument_of_its_namesake(name):
    """By name and by position, with the same defaults."""
    ours, theirs = getattr(fp.optim, name), reference(name)
    arguments = list(inspect.signature(theirs).parameters.values())[1:]
    positional = [each.name for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert list(inspect.signature(ours).parameters)[1 : 1 + len(positional)] == positional
    weights = list(bag(*SHAPES))
    given = ours(weights, **{each.name: each.default for each in arguments}).defaults
    assert given.items() >= theirs(weights).defaults.items()
    assert given.items() >= ours(weights).defaults.items()


@pytest.mark.parametrize("name", NAMES)
def test_any_layout_and_mix_of_dtypes_gives_the_same_steps(device, name):
    plain, packed = twins(device=device)
    for model in plain, packed:
        model[2].data, model[3].data = model[2].data.bfloat16(), model[3].data.double()
    packed[0].data = packed[0].data.T.contiguous().T
    make = getattr(fp.optim, name)
    pairs = (plain, make(plain, foreach=False)), (packed, make(fp.flatten(packed, align=64), fused=True))
    train(pairs, range(3), missing=True)
    assert_agree(name, packed, plain, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*NAMES, "MeZO", "SAM"])
def test_an_infinite_weight_stays_with_no_decay(name, dtype):
    logits = nn.Parameter(torch.tensor([[0.5, -math.inf], [1.0, 2.0]], dtype=dtype))
    options = {"base_optimizer": fp.optim.SGD, "adaptive": True} if name == "SAM" else {}
    optimizer = getattr(fp.optim, name)([logits], weight_decay=0, **options)

    def closure():
        loss = logits.softmax(1)[1, 0] + logits.exp().sum()
        return loss.backward() or loss if loss.requires_grad else loss

    optimizer.step(closure)
    assert logits[0, 1] == -math.inf and logits.isfinite().sum() == 3


class Packed(torch.Tensor):
    """Like torchao's weights: it claims a float dtype, and has no memory of its own."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2, 2))

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        assert function is torch.ops.aten.detach.default
        return cls()


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "Muon", "MeZO", "SAM"])
def test_frozen_quantized_parameters_are_skipped(name):
    ours, theirs = twins()
    dtypes = torch.uint8, torch.float8_e4m3fn, torch.complex64
    frozen = [nn.Parameter(each, False) for each in (Packed(), *(torch.ones(3).to(dtype) for dtype in dtypes))]
    options = {"SAM": {"base_optimizer": fp.optim.SGD}, "MeZO": {"seed": 0}}.get(name, {})
    for model, others in (ours, frozen), (theirs, []):

        def closure(model=model):
            loss = sum(p.sin().sum() for p in model)
            return loss.backward() or loss if loss.requires_grad else loss

        optimizer = getattr(fp.optim, name)([*model, *others], lr=0.1, **options)
        optimizer.step(closure)
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same(ours, theirs)


def test_a_skipped_parameter_that_gets_a_gradient_is_noticed():
    weight = nn.Parameter(torch.ones(2, dtype=torch.complex64), False)
    optimizer = fp.optim.SGD([weight])
    optimizer.step()
    weight.grad = torch.ones_like(weight)
    with pytest.raises(TypeError, match="complex64"):
        optimizer.step()


def test_momentum_that_starts_late_is_not_dampened_at_first():
    ours, theirs = twins()
    pairs = [(ours, fp.optim.SGD(ours, 0.1, dampening=0.5)), (theirs, torch.optim.SGD(theirs, 0.1, dampening=0.5))]
    train(pairs, range(2))
    for _, optimizer in pairs:
        optimizer.param_groups[0]["momentum"] = 0.9
    train(pairs, range(2, 4))
    assert_agree("SGD", ours, theirs, 4)
