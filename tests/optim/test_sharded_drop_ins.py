"""Under FSDP2, optimizers that reduce along axes or multiply matrices equal the unsharded run, and checkpoint."""

import pytest
import torch
import torch.distributed as dist
from ranks import ranks
from stock import assert_all_near, whole
from support import bag, give_gradients

import flatparams as fp

# Two and three ranks share the rows of these unevenly, and leave the last with none of some.
SHAPES = [(7, 5), (2, 6), (5,), (5, 4, 3), (5, 2, 3, 3)]
MAKERS = {
    "Adafactor": lambda model: fp.optim.Adafactor(model, 0.1, weight_decay=0.1, max_grad_norm=1.0),
    "MuonAdamW": lambda model: fp.optim.MuonAdamW(model, adamw_lr=0.1, normalize_rows={"0": False, "*": True}),
    "CAME": lambda model: fp.optim.CAME(model, 1e-3),
    "Prodigy": lambda model: fp.optim.Prodigy(model, d0=0.01),
    "sliced Prodigy": lambda model: fp.optim.Prodigy(model, d0=0.01, slice_p=3),
    "AdamWScheduleFree": lambda model: fp.optim.AdamWScheduleFree(model, 0.1),
    "AdEMAMix": lambda model: fp.optim.AdEMAMix(model, 0.1),
    "SOAP": lambda model: fp.optim.SOAP(model, 0.1, precondition_frequency=2, max_precondition_dim=5),
}


def resumable(name, folder, steps):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(torch.nn.Sequential())
        for number, parameter in enumerate(bag(*SHAPES)):
            models[-1].register_parameter(str(number), parameter)
    plain, model = models[0], fully_shard(models[1], mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer, unbroken = MAKERS[name](model), MAKERS[name](plain)
    if steps.start:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for each in (optimizer, unbroken) if name == "AdamWScheduleFree" else ():
        each.train()
    for step in range(steps.stop):
        give_gradients(plain, seed=step)
        unbroken.step()
        if step in steps:
            for p, its in zip(model.parameters(), plain.parameters()):
                p.grad = distribute_tensor(its.grad, p.device_mesh, p.placements, src_data_rank=None)
            optimizer.step()
    if not steps.start:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)
    for each in (optimizer, unbroken) if name == "AdamWScheduleFree" else ():
        each.eval()
    assert_all_near(whole(model), plain, steps=steps.stop)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (place > 1)) for place, name in enumerate(MAKERS)]
)
def test_saved_on_three_ranks_it_resumes_on_two(name, tmp_path):
    ranks(3).run(resumable, name, tmp_path, range(3))
    ranks(2).run(resumable, name, tmp_path, range(3, 6))
