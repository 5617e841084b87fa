"""`backward_step` under FSDP2, DDP and ZeRO, against the three calls."""

import pytest
import torch
from arrivals import live_shares
from ranks import ranks
from stock import whole
from torch import nn

import flatparams as fp

# NCCL takes one rank for each GPU.
GROUPS = {"cpu": (2, "gloo"), "cuda": (1, "nccl")}


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4))).to(device)


def train(model, optimizer, fused, loss):
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(3):
        value = loss(model, torch.randn(4, 5, device=next(model.parameters()).device))
        if fused:
            optimizer.backward_step(value)
        else:
            value.backward(), optimizer.step(), optimizer.zero_grad()
    return whole(model)


def once(model, x):
    return model(x).square().mean()


def twice(model, x):
    return once(model, x) + once(model, 2 * x)


def accumulated(model, x):
    model.set_requires_gradient_sync(False)
    once(model, 2 * x).backward()
    model.set_requires_gradient_sync(True)
    return once(model, x)


def fsdp2(device, limit):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    for loss in (once, twice, accumulated):
        results = []
        for fused in (False, True):
            model = network(device)
            for layer in (*model[:3], model):
                fully_shard(layer, mesh=mesh)
            optimizer = fp.optim.SGD(model, lr=1, momentum=0.9, max_grad_norm=limit)
            with live_shares() as live:
                results.append(train(model, optimizer, fused, loss))
        torch.testing.assert_close(*results)
        assert loss is not once or max(live) <= 0.5
    # One rank alone might have the hook, and the collectives of the two routes differ.
    loss = once(model, torch.randn(4, 5, device=device))
    loss.register_hook(abs)
    with pytest.raises(RuntimeError, match="With a backward hook.*No weight was changed"):
        optimizer.backward_step(loss)
    torch.testing.assert_close(whole(model), results[1], rtol=0, atol=0)


def ddp_and_zero(device):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    models = [nn.parallel.DistributedDataParallel(network(device)) for _ in range(2)]
    expected = train(models[0], fp.optim.AdamW(models[0]), False, once)
    with pytest.warns(UserWarning, match="DDP"):
        torch.testing.assert_close(train(models[1], fp.optim.AdamW(models[1]), True, once), expected, rtol=0, atol=0)
    with pytest.raises(AttributeError):
        train(models[1], ZeroRedundancyOptimizer(models[1].parameters(), fp.optim.AdamW), True, once)


@pytest.mark.parametrize("limit", [None, 0.01])
def test_fsdp2(device, limit):
    ranks(*GROUPS[device]).run(fsdp2, device, limit)


def test_ddp_keeps_gradients_and_zero_has_no_backward_step(device):
    ranks(*GROUPS[device]).run(ddp_and_zero, device)
