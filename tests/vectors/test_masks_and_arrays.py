"""Reductions to one value, masks and positions as keys, and NumPy arrays as operands."""

import io
import math

import numpy as np
import pytest
import torch
from support import assert_near, assert_same, bag, convnet, mlp
from zoo import joined, trainable, zoo

import flatparams as fp


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("special", [None, math.nan, -math.inf])
def test_reductions_agree_with_torch(dtype, special, on):
    model = bag((3, 5), (0,), (), (40,), dtype=dtype, device=on)
    flat = fp.flatten(model).sub_(9)
    if special is not None:
        flat["3"][17] = special
    values = joined(trainable(model)).float()
    for name in ("mean", "max", "min"):
        assert_near(getattr(flat, name)(), getattr(values, name)())
    finite = flat.isfinite()
    assert_same(finite.to_vector(), values.isfinite())
    assert_near(finite.mean(), values.isfinite().float().mean())
    assert finite.all() == finite.min() == (special is None) and finite.any() and finite.max() == 1
    assert flat.isnan().any() == values.isnan().any() and flat.isinf().any() == values.isinf().any()


def test_no_elements_have_no_maximum():
    with pytest.raises(ValueError, match="no elements"):
        fp.flatten(bag((0,))).max()


def as_they_lie(tensors):
    return joined({name: each.permute(0, 2, 3, 1) if each.ndim == 4 else each for name, each in tensors.items()})


@pytest.mark.parametrize(
    ("form", "joined"),
    [(lambda m: m, joined), (lambda m: m.to_vector(), joined), (lambda m: m.tensor, as_they_lie), (np.asarray, joined)],
)
def test_a_mask_as_a_key(form, joined):
    model = convnet().to(memory_format=torch.channels_last)
    flat, expected = fp.flatten(model), joined(trainable(model))
    mask, chosen = form(flat > 0), expected > 0
    assert_same(flat[mask], expected[chosen])
    for vector, key in ((flat, mask), (expected, chosen)):
        vector[key] = 2
        vector[key] += torch.arange(int(chosen.sum()))
    assert_same(joined(trainable(model)), expected)
    flat[mask] = -flat
    assert_same(joined(trainable(model)), -expected.abs())
    with pytest.raises(ValueError, match="one for each position"):
        flat[mask] = torch.ones(3)
    with pytest.raises(TypeError, match="not booleans"):
        flat[flat]


def test_positions_in_to_vector_order(device):
    model = zoo(device=device)
    flat, expected = fp.flatten(model), joined(trainable(model))
    positions = torch.randperm(len(expected))[:50] - 20
    torch.save(flat.index(positions), file := io.BytesIO())
    for key in (positions, positions.numpy(), flat.index(positions.tolist()), torch.load(io.BytesIO(file.getvalue()))):
        assert_same(flat[key], expected[positions])
    flat[positions] = expected[positions] = torch.randn(50, device=device)
    assert_same(joined(trainable(model)), expected)
    assert_same(flat[flat.index(slice(3, None, 7))], expected[3::7])
    assert len(flat[flat.index([])]) == 0 and len(flat[flat != flat]) == 0
    with pytest.raises(IndexError, match="out of range"):
        flat.index([0, len(expected)])
    with pytest.raises(TypeError, match="integer positions"):
        flat.index([0.5])


@pytest.mark.parametrize(
    "form",
    [
        lambda a: a,
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(">f8"),
        lambda a: np.frombuffer(a.tobytes()),
        lambda a: [a[:40].reshape(8, 5), a[40:48], a[48:72].reshape(3, 8), a[72:]],
    ],
)
def test_arrays_are_operands(form):
    flat, array = fp.flatten(mlp()).fill_(1), np.arange(75.0)
    flat += form(array)
    flat *= np.array(2.0)
    flat.add_(np.float32(1))
    assert np.array_equal(array - flat, -array - 3) and flat.dot(form(array)) == array @ (2 * array + 3)


def test_arrays_that_do_not_fit_are_named():
    flat = fp.flatten(mlp())
    with pytest.raises(ValueError, match=r"ndarray of float64 with shape \(3, 25\)"):
        flat.load_vector(np.ones((3, 25)))
    with pytest.raises(ValueError, match="got list"):
        flat.load_vector([1.0] * 75)
    with pytest.raises(ValueError, match="read-only"):
        flat.swap_(np.frombuffer(bytes(300), dtype=np.float32))


def test_scipy_finds_the_least_squares_fit():
    optimize = pytest.importorskip("scipy.optimize")
    model, x, y = torch.nn.Linear(3, 1).double(), torch.randn(20, 3).double(), torch.randn(20, 1).double()
    flat = fp.flatten(model)

    def objective(weights):
        flat.load_vector(weights).grad = None
        (loss := (model(x) - y).square().sum()).backward()
        return loss.item(), np.asarray(flat.grad)

    flat.copy_(optimize.minimize(objective, np.asarray(flat), jac=True, method="L-BFGS-B", tol=1e-14).x)
    expected = torch.linalg.lstsq(torch.cat([x, torch.ones_like(y)], 1), y).solution
    torch.testing.assert_close(flat.to_vector(), expected[:, 0], atol=1e-6, rtol=0)


def test_a_byte_mask_is_not_taken_for_positions():
    flat = fp.flatten(mlp()).fill_(1)
    with pytest.raises(TypeError, match="mask or positions"):
        flat[torch.ones(flat.numel(), dtype=torch.uint8)] = 0
    assert flat.min() == 1


def test_a_vector_gives_its_values_at_the_positions():
    flat = fp.flatten(mlp())
    start, expected = flat.snapshot(), torch.zeros(flat.numel())
    expected[[1, -1]] = flat.to_vector()[[1, -1]]
    flat.zero_()[flat.index([1, -1])] = start
    assert_same(flat.to_vector(), expected)
