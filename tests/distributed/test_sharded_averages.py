"""Kept averages of an FSDP2 model, against the same model unsharded."""

import torch
from ranks import on_ranks
from stock import assert_all_near, whole
from support import assert_same
from torch import nn

import flatparams as fp


def network():
    torch.manual_seed(0)
    layers = nn.Linear(5, 6).requires_grad_(False), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))
    return nn.Sequential(*layers)


@on_ranks(2)
def test_frozen_and_normalized_shards_and_a_power_ema():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    models, x = (fully_shard(network(), mesh=init_device_mesh("cpu", (2,))), network()), torch.ones(4, 5)
    outputs, made = [], []
    for model in models:
        ema, states = fp.EMA(model, sigma_rel=0.2), []
        optimizer = fp.optim.SGD(model, lr=0.1, ema=ema)
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            states.append(ema.state_dict())
        trained = whole(model.eval())
        with torch.no_grad(), ema.applied():
            model[0].weight.add_(1)
            outputs.append({"output": model(x)})
        assert_same(whole(model), trained)
        assert "0.weight" not in ema.weights
        made.append(fp.posthoc_ema(states, 0.1).select("1.bias"))
    assert_all_near(*outputs, steps=20)
    assert_all_near(*made, steps=3)
