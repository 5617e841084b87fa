"""What a run that switches to narrow state or to `backward_step` must keep."""

import pytest
import torch
from torch import nn

import flatparams as fp
from flatparams.integrations.in_backward import prepared


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_centred_rmsprop_keeps_a_positive_variance(dtype):
    torch.manual_seed(0)
    ours, theirs, mean = nn.Parameter(torch.zeros(64, 64)), nn.Parameter(torch.zeros(64, 64)), torch.randn(64, 64)
    options = {"lr": 1e-3, "alpha": 0.9, "centered": True}
    optimizers = fp.optim.RMSprop([ours], state_dtype=dtype, **options), torch.optim.RMSprop([theirs], **options)
    for _ in range(60):
        ours.grad = theirs.grad = mean + 0.3 * torch.randn(64, 64)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_state_loads_to_and_from_a_glob_of_dtypes():
    model = net()
    floats, back = fp.optim.AdamW(model, lr=0.25), fp.optim.AdamW(model)
    mixed = fp.optim.AdamW(model, state_dtype={"1.*": torch.float32, "*": torch.int8})
    floats.backward_step(model(torch.randn(4, 64)).square().mean())
    mixed.load_state_dict(floats.state_dict())
    back.load_state_dict(mixed.state_dict())
    assert [mixed.state[layer.weight]["exp_avg"].dtype for layer in model] == [torch.int8, torch.float32, torch.int8]
    assert {group["lr"] for group in mixed.param_groups + back.param_groups} == {0.25}
    for parameter in model.parameters():
        torch.testing.assert_close(back.state[parameter], floats.state[parameter], rtol=0.13, atol=1e-7)
    mixed.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match="its groups hold"):
        back.load_state_dict(mixed.state_dict())


def test_a_trainers_limit_stays_out_of_checkpoints():
    model = net()
    optimizer, before = fp.optim.SGD(model, lr=1), nn.utils.parameters_to_vector(model.parameters()).detach()
    with prepared(optimizer, 0.01, None):
        optimizer.backward_step(model(torch.randn(4, 64)).sum())
    moved = nn.utils.parameters_to_vector(model.parameters()).detach() - before
    assert float(moved.norm()) == pytest.approx(0.01, rel=1e-3)
    assert optimizer.state_dict()["param_groups"][0]["max_grad_norm"] is None
