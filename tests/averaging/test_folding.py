"""An average of a layer whose mask or parametrization is made permanent."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import flatparams as fp


class Exponential(nn.Module):
    def forward(self, weight):
        return weight.exp()


def remove(layer, leave=True):
    parametrize.remove_parametrizations(layer, "weight", leave)


def exponential(layer):
    parametrize.register_parametrization(layer, "weight", Exponential())


FORMS = {
    "prune": (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), lambda layer: prune.remove(layer, "weight")),
    "weight_norm": (parametrizations.weight_norm, remove),
    "spectral_norm": (parametrizations.spectral_norm, remove),
    "orthogonal": (parametrizations.orthogonal, remove),
    "exponential": (exponential, remove),
    "hooked weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "hooked spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
}
X = torch.linspace(-1, 1, 12).view(3, 4)


def trained(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5))
    wrap(model[0])
    ema = fp.EMA(model, 0.7)
    optimizer = fp.optim.Adam(model, lr=0.1, ema=ema)
    for _ in range(4):
        optimizer.zero_grad()
        (model(X) - 3).square().sum().backward()
        optimizer.step()
    return model.eval(), ema


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMS)
def test_the_average_computes_what_it_did(form):
    model, ema = trained(FORMS[form][0])
    with ema.applied():
        expected = model(X)
    model, ema = trained(FORMS[form][0])
    FORMS[form][1](model[0])
    assert (model(X) - expected).abs().max() > 0.01
    ema.copy_to()
    torch.testing.assert_close(model(X), expected)


def test_a_parametrization_that_is_dropped_leaves_the_raw_average():
    model, ema = trained(exponential)
    expected = ema.weights["0.parametrizations.weight.original"].clone()
    remove(model[0], leave=False)
    assert torch.equal(ema.weights["0.weight"], expected)


def test_pruning_after_the_last_update_counts():
    model, ema = trained(FORMS["prune"][0])
    prune.l1_unstructured(model[0], "weight", 0.5)
    prune.remove(model[0], "weight")
    assert (ema.weights["0.weight"] == 0).sum() == 15


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_layer_that_moves_to_the_name_keeps_its_own_average(form):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    FORMS[form][0](model[0])
    ema, expected = fp.EMA(model), model[1].weight.detach().clone()
    model[1].weight.data += 1
    del model[0]
    assert torch.equal(ema.weights["0.weight"], expected)
