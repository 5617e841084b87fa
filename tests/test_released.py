"""Objects that release 0.1.0 pickled. tests/fixtures/*-1.pt are its own files, and every later release opens them."""

from pathlib import Path

import pytest
import torch
from support import assert_near, assert_same
from torch import nn

import flatparams as fp

FIXTURES = Path(__file__).parent / "fixtures"
X = torch.arange(6.0).view(2, 3) / 4
OPTIMIZERS = "Adadelta Adagrad Adam AdamW Adamax LAMB Lion MeZO Muon NAdam RAdam RMSprop SAM SGD"


def load(name):
    return torch.load(FIXTURES / f"{name}-1.pt", weights_only=False)


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_a_pickled_optimizer_takes_the_step_that_it_would_have(name):
    run = load("pickled-optimizers")[name]
    model, optimizer = run["model"], run["optimizer"]

    def closure():
        loss = model(X).square().sum()
        if name != "MeZO":
            optimizer.zero_grad()
            loss.backward()
        return loss

    if name == "SAM":
        closure()
    optimizer.step(closure)
    assert type(optimizer) is getattr(fp.optim, name)
    for key, value in model.state_dict().items():
        # Muon's update, of size lr = 0.01, is computed in bfloat16.
        assert_near(value, run["after"][key], steps=0.01 * 2**-6 / 2e-6 if name == "Muon" else 1)
        if run["ema"]:
            assert_near(run["ema"].weights[key], run["ema_after"][key])


def test_a_pickled_index_keeps_its_positions():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Linear(4, 2, bias=False))
    where = load("index")
    assert_same(fp.flatten(model)[where], torch.cat([model[1].weight[0, [3, 1]], model[0].weight[:, 2]]).detach())


def test_a_pickled_ensemble_runs_and_drives_its_members():
    saved = load("ensemble")
    ensemble = saved["ensemble"]
    assert_near(ensemble(X), saved["output"])
    assert_same(ensemble.tensor.clone(), saved["tensor"])
    assert_near(saved["swa"].weights.to_vector(), saved["tensor"][:2].mean(0))
    ensemble.tensor[1] = 0
    assert not ensemble.members[1][0].weight.any() and ensemble.members[0][0].weight.all()


def test_a_pickled_soup_opens():
    soup = load("soup")
    assert soup.kept and soup.weights.names == ("0.weight", "1.weight")
