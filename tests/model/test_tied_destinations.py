"""A tied weight that is given a value for each of its names."""

import copy

import pytest
import torch
from support import assert_same, state_of
from torch import nn

import flatparams as fp

WRITES = {
    "restore": lambda model, source: fp.flatten(model).restore(source),
    "copy_": lambda model, source: fp.flatten(model).copy_(fp.Vector(source)),
    "lerp_": lambda model, source: fp.flatten(model).lerp_(source.state_dict(), 1.0),
    "average": lambda model, source: fp.average([source, source], out=model),
    "average into a dict": lambda model, source: fp.average([source], out=model.state_dict()),
    "streamed": lambda model, source: fp.average(iter([source]), out=model),
    "merge": lambda model, source: fp.merge([source, source], "linear", out=model),
    "copy_to": lambda model, source: fp.EMA(source).copy_to(model),
}


def layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_equal_values_are_taken_and_others_refused(write):
    model, source = layers(), layers()
    model[1].weight, source[1].weight = model[0].weight, copy.deepcopy(source[0].weight)
    write(model, source)
    assert_same(model, before := state_of(source))
    with torch.no_grad():
        source[0].bias += 1
        source[1].weight[1, 1] += 1
    with pytest.raises(ValueError, match="'0.weight' and '1.weight' are one tensor in the destination"):
        write(model, source)
    assert_same(model, before)


def test_preserved_restores_the_rest_after_a_tie_was_made():
    model = layers()
    bias = model[0].bias.detach().clone()
    with pytest.raises(ValueError, match="one tensor in the destination"), fp.flatten(model).preserved() as flat:
        flat.zero_()
        model[1].weight = model[0].weight
    assert_same(model[0].bias, bias)
