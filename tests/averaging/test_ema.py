import copy
import gc
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, assert_same, bag, convnet, give_gradients, mlp
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import flatparams as fp


def test_it_agrees_with_averaged_model(device):
    model = mlp().to(device)
    ours, theirs = fp.EMA(model, 0.9), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    theirs.update_parameters(model)
    for seed in range(5):
        fp.flatten(model).perturb_(1.0, seed=seed)
        ours.update()
        theirs.update_parameters(model)
    assert_near(ours.weights.to_vector(), nn.utils.parameters_to_vector(theirs.parameters()), steps=5)


@given(st.sampled_from([0, 0.3, 0.999, 1, lambda count: 1 - 1 / count]), st.integers(1, 3), st.booleans())
def test_schedules_follow_their_formula(decay, every, warmup):
    model = bag((17,), dtype=torch.float64)
    ema, expected = fp.EMA(model, decay, every=every, warmup=warmup), model[0].detach().clone()
    for call in range(1, 8):
        model[0].data.normal_()
        ema.update()
        count = call // every
        if call % every == 0:
            kept = min(decay(count) if callable(decay) else decay, (1 + count) / (10 + count) if warmup else 1)
            expected = kept * expected + (1 - kept) * model[0].detach()
        assert ema.count == count
        assert_near(ema.weights["0"], expected, steps=call)


def test_a_bfloat16_model_does_not_stall_it(device):
    model = bag((3,), dtype=torch.bfloat16, device=device)
    flat = fp.flatten(model).fill_(1)
    ema = fp.EMA(model, 0.999)
    flat.fill_(2)
    for _ in range(1000):
        ema.update()
    assert_near(ema.weights["0"], torch.full((3,), 2 - 0.999**1000, dtype=torch.float64), steps=10)


def test_batchnorm_statistics_follow_the_data(device):
    model = nn.BatchNorm1d(2, device=device)
    ema = fp.EMA(model, 0.8)
    for _ in range(100):
        model(torch.randn(256, 2, device=device) + 5)
        ema.update()
    with ema.applied():
        assert (model.running_mean - 5).abs().max() < 0.1 and model.num_batches_tracked == 100


@pytest.mark.parametrize("options", [{"decay": 0.9, "warmup": True, "every": 2}, {"decay": lambda n: n / (n + 2)}])
@pytest.mark.parametrize("fused", [False, True])
def test_a_resumed_run_is_the_unbroken_one(device, tmp_path, options, fused):
    def train(model, ema, steps):
        optimizer = fp.optim.SGD(model, lr=0.1, rounding="nearest", ema=ema if fused else None)
        for step in steps:
            give_gradients(model, seed=step)
            optimizer.step()
            if not fused:
                ema.update()

    model = convnet().to(device, torch.bfloat16)
    ema = fp.EMA(model, **options)
    train(model, ema, range(3))
    torch.save((model.state_dict(), ema.state_dict()), tmp_path / "run.pt")
    train(model, ema, range(3, 8))
    resumed = convnet().to(device, torch.bfloat16)
    again = fp.EMA(resumed, **options) if callable(options["decay"]) else fp.EMA(resumed)
    for holder, state in zip((resumed, again), torch.load(tmp_path / "run.pt")):
        holder.load_state_dict(state)
    train(resumed, again, range(3, 8))
    assert again.count == ema.count
    assert_same(again.weights, ema.weights)


def test_a_schedule_must_be_given_again():
    with pytest.raises(ValueError, match="decay is a function"):
        fp.EMA(mlp()).load_state_dict(fp.EMA(mlp(), lambda count: 0.5).state_dict())


def wrapped_as(name):
    return lambda model: nn.ModuleDict({name: model})


@pytest.mark.parametrize(
    "wrap", [wrapped_as("module"), wrapped_as("_orig_mod"), pytest.param(torch.compile, marks=pytest.mark.slow)]
)
def test_a_wrapper_is_the_same_as_its_model(wrap):
    model = convnet()
    plain, through, of_wrapper = fp.EMA(model, 0.7), fp.EMA(model, 0.7), fp.EMA(wrap(model), 0.7)
    fp.flatten(model).perturb_(1.0, seed=0)
    plain.update()
    through.update(wrap(model))
    of_wrapper.update()
    assert_same(through.weights, plain.weights)
    through = fp.EMA(convnet())
    through.load_state_dict(of_wrapper.state_dict())
    assert_same(through.weights, plain.weights)


@pytest.mark.parametrize("options", [{"decay": 1.1}, {"decay": math.nan}, {"every": 0}, {"every": 1.5}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fp.EMA(mlp(), **options)


def test_only_a_model_is_taken():
    with pytest.raises(TypeError, match="a module or a FlatParams"):
        fp.EMA(mlp().parameters())


def test_a_bad_scheduled_decay_stops_a_fused_step_before_it_writes():
    model = mlp()
    before, ema = copy.deepcopy(model), fp.EMA(model, lambda count: 2.0)
    give_gradients(model)
    with pytest.raises(ValueError, match="decay is 2.0"):
        fp.optim.SGD(model, lr=1, ema=ema).step()
    assert_same(model, before)
    assert ema.count == 0


def test_a_fused_ema_refuses_update_and_steps_inside_applied():
    model = mlp()
    ema = fp.EMA(model)
    optimizer = fp.optim.SGD(model, lr=1, ema=ema)
    give_gradients(model)
    with pytest.raises(RuntimeError, match="count each step twice"):
        ema.update()
    with ema.applied(), pytest.raises(RuntimeError, match="inside applied"):
        optimizer.step()
    assert ema.count == 0


def compare_fused(model, **options):
    """Buffers, a weight outside the optimizer, one without a gradient, one unfrozen later, and new strides."""
    model[0].weight.requires_grad_(False)
    twin = copy.deepcopy(model)
    fused, apart = fp.EMA(model, 0.5, **options), fp.EMA(twin, 0.5)
    optimizers = [
        fp.optim.AdamW(list(m.parameters())[:-1], lr=0.1, ema=ema) for m, ema in ((model, fused), (twin, None))
    ]
    for step in range(4):
        for each in (model, twin):
            each[0].weight.requires_grad_(step >= 2)
            assert len(fused.weights) == len(apart.weights) or each is model
            give_gradients(each, seed=step)
            each[1].bias.grad = None
            each[0].weight.grad = each[0].weight.grad if step >= 2 else None
            each[1].running_mean += 1
            each[3].bias.data += 1
            each.to(memory_format=torch.channels_last if step else torch.contiguous_format)
        for optimizer in optimizers:
            optimizer.step()
        apart.update()
        assert_same(fused.weights, apart.weights)


def test_fused_equals_step_then_update_as_the_model_changes(on):
    compare_fused(convnet().to(on))


@pytest.mark.cuda
def test_an_offloaded_ema_fuses():
    compare_fused(convnet().cuda(), device="cpu")


@pytest.mark.cuda
def test_a_changing_decay_is_not_captured_in_a_graph():
    ema = fp.EMA(mlp().cuda(), warmup=True)
    ema.update()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
        with pytest.raises(RuntimeError, match="CUDA graph"):
            ema.update()


def test_one_ema_in_two_optimizers_is_updated_by_the_later_and_refused_by_the_earlier():
    model = mlp()
    ema, before = fp.EMA(model), copy.deepcopy(model[0])
    first, second = (fp.optim.SGD(model[at], lr=1, ema=ema) for at in (0, 2))
    give_gradients(model)
    with pytest.raises(RuntimeError, match="also given to a later SGD"):
        first.step()
    second.step()
    assert_same(model[0], before)
    assert ema.count == 1
    del second
    gc.collect()
    first.step()
    assert ema.count == 2


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["warmup", "power", "SWA"])
def test_until_start_it_follows_the_model(kind, fused):
    def make(model, **options):
        options |= {"warmup": {"warmup": True}, "power": {"sigma_rel": 0.2}, "SWA": {}}[kind]
        return (fp.SWA if kind == "SWA" else fp.EMA)(model, **options)

    model = convnet()
    average = make(model, start=3, every=2)
    for call in range(9):
        if call in (2, 6):
            saved, average = average.state_dict(), make(model)
            average.load_state_dict(saved)
        if call == 3:
            later = make(model, every=2)
        give_gradients(model, seed=call)
        model[1].running_mean += 1
        fp.optim.SGD(model, lr=1, ema=average if fused else None).step()
        for each in [average] * (not fused) + ([later] if call >= 3 else []):
            each.update()
        if call != 3:
            assert_same(average.weights, model if call < 3 else later.weights)
    assert average.count == later.count == 3
