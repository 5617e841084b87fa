"""`fp.orthogonalize` against what its polynomials do to singular values."""

import pytest
import torch
from support import assert_near

import flatparams as fp
from flatparams.kernels import orthogonal

MUON = (3.4445, -4.775, 2.0315)


@pytest.fixture(autouse=True)
def small_matrices_take_the_gram_iteration(monkeypatch):
    monkeypatch.setattr(orthogonal, "_SHORTEST", 1)


def with_singular_values(values, columns):
    u, _, v = torch.linalg.svd(torch.randn(len(values), columns, dtype=values.dtype), full_matrices=False)
    return u * values @ v


@pytest.mark.parametrize("shape", [(5, 5), (4, 5), (3, 12), (12, 3), (1, 6), (2, 3, 4, 9), (0, 4)])
@pytest.mark.parametrize("steps", [0, 1, 2, 5, 7])
def test_it_applies_the_polynomials_to_the_singular_values(shape, steps):
    x, rows = torch.randn(shape, dtype=torch.float64), [MUON, (2, -1.5, 0.5), (1.875, -1.25, 0.375)]
    u, s, v = torch.linalg.svd(x, full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    for a, b, c in [*rows, *rows[-1:] * steps][:steps]:
        s = a * s + b * s**3 + c * s**5
    assert_near(fp.orthogonalize(x, steps, rows), u * s[..., None, :] @ v, steps=100)


def test_polar_express_converges_from_a_thousandth():
    x = with_singular_values(torch.logspace(0, -2.7, 12, dtype=torch.float64), 30)
    u, _, v = torch.linalg.svd(x, full_matrices=False)
    torch.testing.assert_close(fp.orthogonalize(x, 9, "polar_express"), u @ v, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("coefficients", [MUON, "polar_express"])
def test_rounding_does_not_make_it_diverge(dtype, coefficients):
    spectra = [torch.logspace(0, -fall, 16) for fall in (1, 3, 6)] + [torch.arange(1.0, 17) ** -k for k in (1, 3)]
    matrices = [with_singular_values(values, 48) for values in spectra for _ in range(8)]
    x = torch.stack([*matrices, torch.ones(16, 48), torch.rand(16, 48), torch.full((16, 48), 6e4)]).to(dtype)
    for steps in (5, 10):
        largest = torch.linalg.matrix_norm(fp.orthogonalize(x, steps, coefficients).float(), 2)
        assert largest.min() > 0.6 and largest.max() < 1.25


def test_zero_stays_zero():
    assert not fp.orthogonalize(torch.zeros(3, 7, dtype=torch.float16)).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3),), "takes matrices"),
        ((torch.ones(2, 2).long(),), "floating-point"),
        ((torch.ones(2, 2), -1), "negative"),
        ((torch.ones(2, 2), 5, "polar"), "polar_express"),
        ((torch.ones(2, 2), 5, (1, 2)), "three numbers"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp.orthogonalize(*arguments)
