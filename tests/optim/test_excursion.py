"""MeZO and SAM on several ranks, against one process that sees the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from support import assert_near, mlp
from torch import nn

import flatparams as fp


def wrapped(model, wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if wrapper == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, make, params, batch):
    def closure():
        loss = model(batch).square().mean()
        if torch.is_grad_enabled():
            loss.backward()
        return loss

    optimizer = make(params)
    for _ in range(3):
        optimizer.step(closure)


OPTIMIZERS = {
    "MeZO": lambda params: fp.optim.MeZO(params, lr=0.05, eps=0.1, seed=1),
    "SAM": lambda params: fp.optim.SAM(params, fp.optim.SGD, rho=0.5, lr=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@pytest.mark.parametrize("given", ["module", "parameters"])
@on_ranks(2)
def test_ranks_with_their_own_batches_take_the_whole_batchs_step(optimizer, wrapper, given):
    plain, batch = mlp().double(), torch.randn(8, 5, dtype=torch.float64)
    inner = copy.deepcopy(plain)
    outer = wrapped(inner, wrapper)
    for model, holder, share in ((plain, plain, batch), (outer, inner, batch.chunk(2)[dist.get_rank()])):
        train(model, OPTIMIZERS[optimizer], holder if given == "module" else holder.parameters(), share)
    for ours, expected in zip(inner.state_dict().values(), plain.state_dict().values()):
        assert_near(ours.full_tensor() if wrapper == "FSDP2" else ours, expected, steps=3)


@on_ranks(2)
def test_mezo_refuses_ranks_with_different_seeds():
    model = wrapped(mlp(), "DDP")
    with pytest.raises(ValueError, match="seeds differ"):
        fp.optim.MeZO(model, seed=dist.get_rank()).step(lambda: model(torch.ones(5)).sum())
