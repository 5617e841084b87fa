"""Tensors that are no quantities, in every way of combining an Ensemble."""

import copy

import pytest
import torch
from support import assert_near, assert_same, convnet
from torch import nn

import flatparams as fp

SHARES = [0.2, 0.5, 0.3]
COMBINE = {
    "mean": lambda ens, out: ens.average(out=out),
    "weighted": lambda ens, out: ens.average(SHARES, out=out),
    "median": lambda ens, out: ens.median(out=out),
    "trimmed": lambda ens, out: ens.trimmed_mean(0.4, out=out),
}


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("mask", (torch.rand(4) > 0.5).float())
        self.gate_mask = nn.Parameter((torch.rand(4) > 0.5).float(), requires_grad=False)

    def forward(self, x):
        return super().forward(x) * (self.mask + self.gate_mask)


def normalized():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4, bias=False)).eval()


def largest_singular_value(model):
    return torch.linalg.matrix_norm(model(torch.eye(6)), 2).item()


@pytest.mark.parametrize("how", COMBINE)
@pytest.mark.parametrize("member", [0, 2])
def test_spectral_vectors_fit_the_combined_weight_and_masks_come_whole(how, member):
    models = [nn.ModuleList([normalized(), Masked()]) for _ in range(3)]
    last = copy.deepcopy(models[-1][1])
    result = COMBINE[how](fp.Ensemble(models), models[member])
    assert largest_singular_value(result[0]) == pytest.approx(1, abs=0.02)
    assert_same(result[1].mask, last.mask)


def test_a_mixture_is_normalized_also_under_torch_func():
    ens, p = fp.Ensemble([normalized() for _ in range(3)]), torch.tensor(SHARES)
    assert largest_singular_value(ens.mixed(p)) == pytest.approx(1, abs=0.02)
    output, _ = torch.func.vjp(lambda p: ens.mixed(p)(torch.eye(6)), p)
    assert torch.linalg.matrix_norm(output, 2).item() == pytest.approx(1, abs=0.02)


def test_the_shares_get_no_gradient_from_what_is_not_mixed():
    ens, x = fp.Ensemble([Masked().double() for _ in range(3)]), torch.randn(2, 6).double()
    p = torch.tensor(SHARES, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda p: ens.mixed(p)(x), p)
    expected = torch.autograd.grad(ens.mixed(p)(x).sum(), p)[0]
    assert_near(torch.func.grad(lambda p: ens.mixed(p)(x).sum())(p), expected)


def test_a_mixture_has_a_mode_of_its_own():
    ens, x, soup = fp.Ensemble([convnet() for _ in range(3)]), torch.randn(4, 3, 5, 5), convnet()
    mixed = ens.mixed(SHARES)
    for mode in (False, True):
        ens.train(not mode)
        assert_near(mixed.train(mode)(x), ens.average(SHARES, out=soup).train(mode)(x))
        assert mixed.training is mode and all(module.training is not mode for module in ens.modules())


@pytest.mark.parametrize("how", COMBINE)
def test_a_tensor_that_was_pointed_elsewhere_is_read_there(how):
    ens = fp.Ensemble([nn.Linear(2, 2) for _ in range(3)])
    COMBINE[how](ens, None)
    kept = ens.members[1].bias.data, ens.members[2].bias
    ens.members[1].bias.data = torch.full((2,), 8.0)
    ens.members[2].bias = nn.Parameter(torch.full((2,), 9.0))
    expected = COMBINE[how](fp.Ensemble(copy.deepcopy(ens.members)), None)["bias"]
    assert_same(COMBINE[how](ens, None)["bias"], expected)
    assert expected.min() > 4 > max(each.max() for each in kept)
