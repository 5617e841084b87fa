"""8-bit state on several ranks has the bytes of one process, and a checkpoint of it loads on another number."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, ranks
from stock import assert_all_near, whole
from support import bag, give_gradients

import flatparams as fp

# Three ranks share these rows unevenly, and leave the last with none of the second.
SHAPES = [(35, 128), (2, 2080), (20, 32, 3, 3), (5,)]


def regrouped(p, g, momentum):
    momentum.mul_(0.5).add_(g.flatten().view(-1, 5).t().reshape(p.shape))
    p -= momentum * momentum.abs().amax(0)


MAKERS = {
    "AdamW": lambda model: fp.optim.AdamW(model, 0.1, state_dtype=torch.int8),
    "axes": lambda model: fp.optim.RuleOptimizer(model, regrouped, state_dtype=torch.int8),
}


def twins(shapes):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(torch.nn.Sequential())
        for number, parameter in enumerate(bag(*shapes)):
            models[-1].register_parameter(str(number), parameter)
    return models[0], fully_shard(models[1], mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def share_gradients(model, plain):
    from torch.distributed.tensor import distribute_tensor

    for p, its in zip(model.parameters(), plain.parameters()):
        p.grad = distribute_tensor(its.grad, p.device_mesh, p.placements, src_data_rank=None)


def test_a_flattened_state_dict():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_optimizer_state_dict

    model, options = bag((64, 64)), StateDictOptions(flatten_optimizer_state_dict=True)
    saving, loading = (MAKERS["AdamW"](model) for _ in range(2))
    give_gradients(model, seed=0)
    saving.step()
    saving.zero_grad()
    set_optimizer_state_dict(model, loading, get_state_dict(model, saving, options=options)[1], options=options)
    torch.testing.assert_close(loading.state[model[0]], saving.state[model[0]], rtol=0, atol=0)


def resumable(name, folder, steps):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    plain, model = twins(SHAPES)
    optimizer, unbroken = MAKERS[name](model), MAKERS[name](plain)
    if steps.start:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in range(steps.stop):
        give_gradients(plain, seed=step)
        unbroken.step()
        if step in steps:
            share_gradients(model, plain)
            optimizer.step()
    if not steps.start:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)
    assert_all_near(whole(model), plain, steps=steps.stop)
    for p, its in zip(list(model.parameters())[:3], plain.parameters()):
        for key in optimizer.state[p].keys() - {"step"}:
            assert optimizer.state[p][key].dtype is torch.int8
            assert torch.equal(optimizer.state[p][key].full_tensor(), unbroken.state[its][key])
            decoded = fp.optim.decoded_state(optimizer, p)[key].full_tensor()
            assert torch.equal(decoded, fp.optim.decoded_state(unbroken, its)[key])


@pytest.mark.parametrize("name", MAKERS)
def test_saved_on_three_ranks_it_resumes_on_two(name, tmp_path):
    ranks(3).run(resumable, name, tmp_path, range(2))
    ranks(2).run(resumable, name, tmp_path, range(2, 4))


@on_ranks(2)
def test_short_blocks_keep_within_rows_and_sharded_floats_load():
    plain, model = twins([(45, 100), (67, 65)])
    floats, optimizer = fp.optim.SGD(model, momentum=0.9), fp.optim.SGD(model, momentum=0.9, state_dtype=torch.int8)
    give_gradients(plain)
    share_gradients(model, plain)
    floats.step()
    optimizer.load_state_dict(floats.state_dict())
    optimizer.step()
    floats.load_state_dict(optimizer.state_dict())
    assert [entry["momentum_buffer"].shape for entry in optimizer.state.values()] == [(45, 25, 8), (67, 65)]
    for p, its in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(floats.state[p]["momentum_buffer"].full_tensor(), its.grad * 1.9, rtol=0.25, atol=0)


@on_ranks(2)
def test_shards_of_columns_are_refused():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    weight = distribute_tensor(torch.ones(64, 128), init_device_mesh("cpu", (2,)), [Shard(1)]).requires_grad_()
    weight.grad = torch.ones_like(weight)
    with pytest.raises(ValueError, match="cuts through the blocks"):
        fp.optim.AdamW([weight], state_dtype=torch.int8).step()
    assert weight.to_local().eq(1).all()


@on_ranks(2)
def test_replicas_stay_equal():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 64))
    optimizer = fp.optim.AdamW(model, state_dtype=torch.int8)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        model(torch.randn(4, 100)).square().sum().backward()
        optimizer.step()
    dist.broadcast(first := model.module.weight.detach().clone(), 0)
    assert torch.equal(model.module.weight, first)


@on_ranks(2)
def test_replicated_dtensors_step_as_plain_tensors():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, distribute_tensor

    plain = bag((67, 65), (33, 128))
    mesh = init_device_mesh("cpu", (2,))
    model = torch.nn.ParameterList(distribute_tensor(p.detach().clone(), mesh, [Replicate()]) for p in plain)
    optimizers = [fp.optim.AdamW(each, state_dtype=torch.int8) for each in (plain, model)]
    for step in range(2):
        give_gradients(plain, seed=step)
        share_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert all(torch.equal(p.to_local(), its) for p, its in zip(model, plain))
