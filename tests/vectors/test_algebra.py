"""A Vector's arithmetic against the same torch operation on each parameter."""

import math
import operator

import numpy as np
import pytest
import torch
from support import FLOATS, assert_near, assert_same, bag, convnet, mlp, state_of
from torch import nn
from zoo import joined, overlapping, trainable, weights, zoo

import flatparams as fp

IN_PLACE = {
    "copy_": lambda x, y: x.copy_(y),
    "add_": lambda x, y, **k: x.add_(y, alpha=-0.3, **k),
    "sub_": lambda x, y, **k: x.sub_(y, alpha=2, **k),
    "mul_": lambda x, y, **k: x.mul_(y, **k),
    "div_": lambda x, y, **k: x.div_(y, **k),
    "lerp_": lambda x, y, **k: x.lerp_(y, 0.25, **k),
    "lerp_ by element": lambda x, y, **k: x.lerp_(y, y, **k),
    "clamp_ to operand": lambda x, y: x.clamp_(max=y),
    "add_ number": lambda x, y, **k: x.add_(0.5, alpha=3, **k),
    "mul_ 0-d": lambda x, y, **k: x.mul_(torch.tensor(1.5, requires_grad=isinstance(x, fp.Vector)), **k),
    "div_ int": lambda x, y, **k: x.div_(3, **k),
    "pow_": lambda x, y, **k: x.pow_(3, **k),
    "clamp_": lambda x, y: x.clamp_(-0.25, 0.5),
    "fill_": lambda x, y: x.fill_(0.1),
    "zero_": lambda x, y: x.zero_(),
    "masked_fill_": lambda x, y: x.masked_fill_(y > 0, -2.0),
}
OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne")},
    "numbers": lambda x, y: 1 - 2 * x,
    "reflected": lambda x, y: 2 / x,
    "numpy": lambda x, y: np.float64(0.5) * x,
    "0-d first": lambda x, y: torch.tensor(0.5) * x,
    "power": lambda x, y: abs(x) ** y,
    "square": lambda x, y: x**2,
    "exponential": lambda x, y: 2**x,
    "sqrt": lambda x, y: (-x).abs().sqrt(),
    "logic": lambda x, y: ((x > 0) & ~(y > 0)) | ((x < -1) ^ (y < 0)),
    "masked": lambda x, y: x * (y > 0),
}


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_place_methods(name, dtype, device):
    model, twin, other = zoo(0, dtype, device), zoo(0, dtype, device), zoo(1, dtype, device)
    flat = fp.flatten(model)
    assert IN_PLACE[name](flat, fp.flatten(other)) is flat
    for x, y in zip(trainable(twin).values(), trainable(other).values()):
        x.copy_(IN_PLACE[name](x.float(), y.float()))
    for key, expected in twin.state_dict().items():
        assert_near(model.state_dict()[key], expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_step_on_each_engine(dtype, on):
    model, other = (bag((), (0,), (17,), dtype=dtype, device=on) for _ in range(2))
    expected = joined(trainable(model)).double() - 0.1 * joined(trainable(other)).double()
    flat = fp.flatten(model).add_(other, alpha=-0.1)
    assert_near(flat.to_vector(), expected)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float32), (torch.bfloat16, torch.float64)])
def test_operators_give_torchs_values_and_dtypes(name, dtypes, device):
    first, second = zoo(0, dtypes[0], device), zoo(1, dtypes[1], device)
    before = state_of(first)
    result = OPERATORS[name](fp.flatten(first), fp.flatten(second))
    assert type(result) is fp.Vector
    for (key, x), y in zip(trainable(first).items(), trainable(second).values()):
        expected = OPERATORS[name](x.reshape(-1), y.reshape(-1)).view(x.shape)
        assert result[key].dtype == expected.dtype
        assert_near(result[key], expected)
    assert_same(first, before)


def test_augmented_assignments_need_no_no_grad():
    model = mlp()
    flat = same = fp.flatten(model)
    expected = ((joined(trainable(model)) + 1 - 0.5) * 3 / 2) ** 2
    flat += 1
    flat -= 0.5
    flat *= 3
    flat /= 2
    flat **= 2
    assert flat is same
    assert_near(joined(trainable(model)), expected)


OPERANDS = {
    "vector": lambda model: fp.flatten(model).clone(),
    "module": lambda model: model,
    "state dict": lambda model: dict(reversed(model.state_dict().items())),
    "sequence": lambda model: [p for p in model.parameters() if p.requires_grad],
    "generator": lambda model: iter(trainable(model).values()),
    "1-D tensor": lambda model: joined(trainable(model)),
    "strided 1-D tensor": lambda model: joined(trainable(model)).repeat_interleave(2)[::2],
    "1-D tensor with a graph": lambda model: joined(trainable(model)).requires_grad_() * 1,
    "float64": lambda model: model.double(),
    "contiguous": lambda model: {name: tensor.contiguous() for name, tensor in model.state_dict().items()},
    "wrapped names": lambda model: {f"module.{name}": tensor for name, tensor in model.state_dict().items()},
}


@pytest.mark.parametrize("kind", OPERANDS)
def test_every_kind_of_operand_pairs_by_name_and_logical_index(kind, device):
    model, other = zoo(0, device=device), zoo(1)
    expected = joined(trainable(model)).cpu() + joined(trainable(other))
    assert_near(fp.flatten(model).add_(OPERANDS[kind](other)).to_vector(), expected)


BAD_OPERANDS = {
    "missing name": (lambda: {k: v for k, v in mlp().state_dict().items() if k != "2.bias"}, ValueError, "2.bias"),
    "other shape": (lambda: mlp(9), ValueError, r"'0.weight' has shape \(8, 5\).*\(9, 5\)"),
    "other architecture": (convnet, ValueError, "0.weight"),
    "broadcastable": (lambda: mlp().state_dict() | {"2.bias": torch.ones(1)}, ValueError, "2.bias"),
    "short sequence": (lambda: list(mlp().parameters())[:3], ValueError, "4 tensors"),
    "sequence with None": (lambda: [*list(mlp().parameters())[:3], None], TypeError, "2.bias"),
    "short tensor": (lambda: torch.ones(74), ValueError, "75 elements"),
    "matrix": (lambda: torch.ones(75, 1), ValueError, "75 elements"),
    "meta": (lambda: mlp().to("meta"), ValueError, "'0.weight' is on the meta device"),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(8)), ValueError, "'0.weight' is lazy"),
    "complex": (lambda: 1j, TypeError, "complex"),
    "string": (lambda: "1", TypeError, "str"),
    "None": (lambda: None, TypeError, "None"),
}


@pytest.mark.parametrize("kind", BAD_OPERANDS)
@pytest.mark.parametrize("method", ["add_", "copy_", "swap_", "restore"])
def test_a_bad_operand_changes_nothing(kind, method):
    model, (make, error, message) = mlp(), BAD_OPERANDS[kind]
    flat, before = fp.flatten(model), state_of(model)
    with pytest.raises(error, match=message):
        getattr(flat, method)(make())
    assert_same(model, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda flat: flat.add_(1, rounding="up"), "rounding"),
        (lambda flat: flat.add_(flat, alpha="1"), "alpha"),
        (lambda flat: flat.add_(flat, alpha=flat), "alpha"),
        (lambda flat: flat.clamp_(), "min, max or both"),
        (lambda flat: flat.fill_(flat), "copy_"),
        (lambda flat: flat.masked_fill_(flat, 0), "booleans"),
        (lambda flat: flat.add_(torch.ones(75, dtype=torch.complex64)), "[Cc]omplex"),
        (lambda flat: flat.perturb_([1, 2], seed=[1]), "one seed for each"),
        (lambda flat: flat.swap_(flat.to(torch.bfloat16)), "'0.weight'.*round"),
        (lambda flat: flat.to("meta"), "meta device"),
        (lambda flat: bool(flat > 0), "neither true nor false"),
    ],
)
def test_a_bad_argument_changes_nothing(call, message):
    model = mlp()
    flat, before = fp.flatten(model), state_of(model)
    with pytest.raises((TypeError, ValueError, fp.RuleError), match=message):
        call(flat)
    assert_same(model, before)


def test_swap_notices_a_dtype_that_changed_since_the_last_call():
    model = mlp()
    flat = fp.flatten(model)
    other = flat.clone()
    flat.swap_(other)
    model.half()
    with pytest.raises(TypeError, match="round"):
        flat.swap_(other)


def test_swap(device):
    first, second = zoo(0, device=device), zoo(1, device=device).to(memory_format=torch.contiguous_format)
    a, b = joined(trainable(first)), joined(trainable(second))
    flat = fp.flatten(first).swap_(second)
    assert_same((joined(trainable(first)), joined(trainable(second))), (b, a))
    assert_same(flat.swap_(flat).swap_(a).to_vector(), joined(trainable(second)))
    assert_same(a, b)


def test_a_vector_may_be_its_own_operand(device):
    flat = fp.flatten(bag((4, 3), (5,), device=device))
    start = flat.to_vector()
    assert_near(flat.add_(flat).mul_(flat).lerp_(flat, 0.5).copy_(flat).to_vector(), 4 * start * start)


def test_an_operand_shifted_within_the_weights_is_refused():
    model = bag((4,), (4,))
    flat, before = fp.flatten(model), state_of(model)
    with pytest.raises(ValueError, match="share memory"):
        flat.add_({"0": model[1], "1": model[0]})
    assert_same(model, before)


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions(dtype, device):
    first, second = zoo(0, dtype, device), zoo(1, dtype, device)
    flat, x, y = fp.flatten(first), joined(trainable(first)).double(), joined(trainable(second)).double()
    assert flat.sum().dtype == torch.promote_types(dtype, torch.float32)
    assert_near(flat.sum(), x.sum(), float(x.abs().sum()))
    assert_near(flat.dot(second), x @ y, float(x.abs() @ y.abs()))
    for p in (2, 1, 0, 3, math.inf, -math.inf):
        assert_near(flat.norm(p), x.norm(p))
    assert_near(flat.norms(), torch.stack([t.double().norm() for t in trainable(first).values()]))
    count = (flat > 0).sum()
    assert count.dtype == torch.int64 and count == (x > 0).sum()


def test_overlapping_parameters_have_each_element_updated_once(device):
    model = overlapping(device)
    flat = fp.flatten(model).add_(1).mul_(2)
    assert flat.tensor[:10].tolist() == [2.0 * i for i in range(1, 11)]
    flat.copy_({name: torch.full_like(p, i) for i, (name, p) in enumerate(model.named_parameters())})
    assert flat.tensor[:10].tolist() == [0] * 6 + [1] * 4, "the first name wins"


def test_an_expanded_parameter_is_updated_once():
    model = nn.ParameterList([torch.ones(3).expand(2, 3)])
    assert fp.flatten(model).add_(1).to_vector().tolist() == [2] * 6


SMALL_UPDATES = {
    "add_": lambda flat: flat.add_(1e-3),
    "-=": lambda flat: flat.__isub__(-1e-3),
    "mul_": lambda flat: flat.mul_(1.2**0.005),
    "lerp_": lambda flat: flat.lerp_(2.0, 1 - 0.8**0.005),
    "selection": lambda flat: flat.select(where=lambda name, tensor: True).add_(1e-3),
}


@pytest.mark.parametrize("name", SMALL_UPDATES)
def test_16_bit_weights_keep_small_updates(name, device):
    flat = fp.flatten(bag((4096,), dtype=torch.bfloat16, device=device)).fill_(1)
    for _ in range(200):
        SMALL_UPDATES[name](flat)
    # One weight's error has a standard deviation of at most sqrt(200) / 256, and the mean's is 64 times less.
    values = flat.to_vector().float()
    assert abs(values.mean() - 1.2) < 0.004 and values.std() < 0.056


def test_flattening_anew_for_each_step_does_not_repeat_the_rounding():
    model = bag((4096,), dtype=torch.bfloat16)
    fp.flatten(model).fill_(1)
    for _ in range(100):
        fp.flatten(model).add_(1e-3)
    assert model[0].float().std() < 0.04


def test_rounding_is_repeatable_and_leaves_torchs_generator_alone():
    flats = [fp.flatten(zoo(0, torch.bfloat16)) for _ in range(2)]
    state = torch.get_rng_state()
    assert_same(*(flat.add_(1e-3).mul_(0.999) for flat in flats))
    assert_same(torch.get_rng_state(), state)


def test_nearest_rounding_is_torchs_and_copies_use_it():
    model, source = zoo(0, torch.bfloat16), zoo(1)
    expected = {name: tensor + 2**-9 for name, tensor in trainable(model).items()}
    flat = fp.flatten(model)
    assert_same(weights(flat.add_(2**-9, rounding="nearest")), expected)
    assert_same(weights(flat.copy_(source)), trainable(source.bfloat16()))


def test_perturb_adds_seeded_gaussian_noise(device):
    flat = fp.flatten(bag((100, 100), (100, 100), device=device)).zero_()
    first = flat.perturb_(0.5, seed=1).clone()
    assert abs(first.to_vector().std() - 0.5) < 0.01 and not torch.equal(first["0"], first["1"])
    assert_same(flat.zero_().select("1").perturb_(0.5, seed=1)["1"], first["1"])
    second = flat.zero_().perturb_(2, seed=7).clone()
    assert_near(flat.zero_().perturb_([0.5, 2], seed=[1, 7]).to_vector(), (first + second).to_vector(), scale=8)
