"""An Ensemble keeps its rows when something around it is flattened."""

import copy
import pickle

import pytest
from support import mlp
from torch import nn

import flatparams as fp


def reloaded(ens):
    ens.load_state_dict(copy.deepcopy(ens.state_dict()), assign=True)
    return ens


@pytest.mark.parametrize("change", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e)), nn.Module.double, reloaded])
@pytest.mark.parametrize("around", [lambda ens: ens, nn.Sequential, nn.Module.parameters])
def test_a_copied_or_moved_ensemble_is_flattened_as_a_new_one_is(change, around):
    ens = change(fp.Ensemble([mlp(), mlp()]))
    flat = fp.flatten(around(ens)).fill_(1)
    ens.tensor[1] += 1
    assert flat.sum() == 3 * 75 and ens.members[1][2].bias.tolist() == [2, 2, 2]
