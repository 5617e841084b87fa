import copy
from collections import UserDict

import pytest
import torch
from support import assert_near, assert_same, convnet, mlp, state_of
from torch import nn

import flatparams as fp


def batches(*sizes):
    return [torch.randn(size, 3, 5, 5) * 2 + 5 for size in sizes]


def test_it_agrees_with_torch_on_equal_batches(device):
    ours, loader = nn.Sequential(convnet(), nn.BatchNorm1d(8)).to(device, torch.float64), batches(4, 4, 4)
    theirs, loader = copy.deepcopy(ours), [(x.double(), "label") for x in loader]
    fp.update_bn(loader, ours)
    torch.optim.swa_utils.update_bn(loader, theirs, device)
    for a, b in zip(ours.buffers(), theirs.buffers()):
        assert_near(a, b, steps=10)


def test_every_value_counts_equally_and_dropout_is_off():
    model, loader = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(3)), batches(16, 16, 1)
    model[1].running_mean.fill_(torch.nan)
    loader[2] += 50
    fp.update_bn(iter(loader), model)
    assert_near(model[1].running_mean, torch.cat(loader).double().mean((0, 2, 3)), steps=3)
    assert model[1].num_batches_tracked == 3


def test_modes_and_momenta_come_back():
    model = convnet()
    model[1].eval().momentum = 0.3
    fp.update_bn(batches(2), model)
    assert [part.training for part in (model, *model[:2])] == [True, True, False]
    assert model[1].momentum == 0.3 and not model[1]._forward_pre_hooks


@pytest.mark.parametrize(
    ("form", "forward"),
    [(lambda x: [x, 0], None), (lambda x: UserDict(input=x), None), (lambda x: (0, x), lambda model, b: model(b[1]))],
)
def test_forms_of_batches(device, form, forward):
    model, (x,) = nn.BatchNorm2d(3, device=device), batches(4)
    fp.update_bn([form(x)], model, forward=forward)
    assert_near(model.running_mean, x.double().mean((0, 2, 3)))


@pytest.mark.parametrize("kind", ["EMA", "SWA"])
def test_an_average_gets_the_statistics_and_its_model_keeps_its_own(device, kind):
    model, loader = convnet().to(device), batches(4, 4)
    expected, average = copy.deepcopy(model), getattr(fp, kind)(model)
    average.update()
    fp.flatten(model).perturb_(1.0)
    raw = state_of(model)
    fp.update_bn(loader, average)
    fp.update_bn(loader, expected)
    assert_same(model, raw)
    assert_same(average.weights, expected)


@pytest.mark.parametrize(
    ("loader", "error"), [([], "Is the loader empty"), ([*batches(4), torch.ones(4, 9, 5, 5)], "channels")]
)
def test_a_failed_pass_changes_nothing(loader, error):
    model = convnet()
    model(*batches(2))
    before = state_of(model)
    with pytest.raises((ValueError, RuntimeError), match=error):
        fp.update_bn(loader, model)
    assert_same(model, before)
    assert model.training and model[1].momentum == 0.1


def test_without_batchnorm_the_loader_is_not_read():
    loader = iter([1])
    fp.update_bn(loader, mlp())
    assert list(loader) == [1]


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="a loader, then a module"):
        fp.update_bn(convnet(), batches(2))


def test_a_stack_is_refused_and_its_ensemble_is_measured():
    ens, batch = fp.Ensemble([torch.nn.BatchNorm1d(3) for _ in range(2)]), torch.randn(8, 3)
    with pytest.raises(TypeError, match="the Ensemble"):
        fp.update_bn([batch], ens.stacked)
    fp.update_bn([batch], ens)
    torch.testing.assert_close(ens.members[1].running_mean, batch.mean(0))
