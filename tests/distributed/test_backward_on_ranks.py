"""`backward_step` under FSDP2, DDP and ZeRO, against the three calls."""

import pytest
import torch
from ranks import on_ranks
from stock import whole
from torch import nn

import flatparams as fp


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4)))


def train(model, optimizer, fused, loss):
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(3):
        value = loss(model, torch.randn(4, 5))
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


@pytest.mark.parametrize("limit", [None, 0.01])
@on_ranks(2)
def test_fsdp2(limit):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for loss in (once, twice, accumulated):
        results = []
        for fused in (False, True):
            model, live = network(), []
            for layer in (*model[:3], model):
                fully_shard(layer, mesh=mesh)
            shards = list(model.parameters())
            shards[0].register_post_accumulate_grad_hook(
                lambda _: live.append(sum(p.grad is not None for p in shards))  # noqa: B023
            )
            results.append(train(model, fp.optim.SGD(model, lr=1, momentum=0.9, max_grad_norm=limit), fused, loss))
        torch.testing.assert_close(*results)
        assert loss is not once or max(live) <= 2


@on_ranks(2)
def test_ddp_keeps_gradients_and_zero_has_no_backward_step():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    models = [nn.parallel.DistributedDataParallel(network()) for _ in range(2)]
    expected = train(models[0], fp.optim.AdamW(models[0]), False, once)
    with pytest.warns(UserWarning, match="DDP"):
        torch.testing.assert_close(train(models[1], fp.optim.AdamW(models[1]), True, once), expected, rtol=0, atol=0)
    with pytest.raises(AttributeError):
        train(models[1], ZeroRedundancyOptimizer(models[1].parameters(), fp.optim.AdamW), True, once)
