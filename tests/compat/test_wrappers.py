"""DistributedDataParallel and ZeroRedundancyOptimizer, against torch's own optimizers under the same wrappers."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from stock import PlainEMA, assert_all_near
from support import assert_same, convnet, state_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import flatparams as fp


def network():
    torch.manual_seed(dist.get_rank())
    model = convnet()
    model[0].bias = None  # BatchNorm cancels it, so its gradient is rounding noise, which Adam would amplify
    return model


def train(model, optimizer, steps, between=lambda: None, after=lambda: None, set_to_none=True):
    """Each step accumulates two batches of this rank's own."""
    for step in steps:
        first, second = torch.randn(2, 4, 3, 5, 5, generator=torch.Generator().manual_seed(9 * step + dist.get_rank()))
        optimizer.zero_grad(set_to_none)
        with model.no_sync():
            model(first).sin().mean().backward()
        model(second).sin().mean().backward()
        between()
        optimizer.step()
        after()


def stock(steps):
    model = DistributedDataParallel(network())
    ema, optimizer = PlainEMA(model.module, 0.75), torch.optim.AdamW(model.parameters(), lr=0.01)
    train(model, optimizer, range(steps), lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1), ema.update)
    return model, ema.average


def assert_as_stock(model, ema, steps):
    for actual, expected in zip((model, ema.weights), stock(steps)):
        assert_all_near(actual, expected, steps)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("flattened", ["before", "after", "after a step", "never"])
@on_ranks(2)
def test_ddp_trains_saves_and_resumes(flattened, bucket_view, set_to_none):
    def start():
        model = network()
        flat = fp.flatten(model) if flattened == "before" else None
        model = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
        flat = fp.flatten(model) if flattened == "after" else flat
        ema = fp.EMA(model.module, 0.75)
        return flat, model, fp.optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.1, ema=ema), ema

    _, *parts = start()
    train(*parts[:2], range(2), set_to_none=set_to_none)
    flat, model, optimizer, ema = start()
    for new, old in zip((model, optimizer, ema), parts):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    for step in range(2, 5):
        train(model, optimizer, [step], set_to_none=set_to_none)
        flat = fp.flatten(model) if flattened == "after a step" else flat
    assert_as_stock(model, ema, 5)
    if flat is not None:
        assert_same(flat.tensor.clone(), nn.utils.parameters_to_vector(model.parameters()))


@pytest.mark.parametrize("static_graph", [False, True])
@pytest.mark.parametrize("bucket_view", [False, True])
@on_ranks(2)
def test_ddp_with_gradients_that_are_packed_and_edited(bucket_view, static_graph):
    models = [
        DistributedDataParallel(network(), gradient_as_bucket_view=bucket_view, static_graph=static_graph)
        for _ in range(2)
    ]
    flat, optimizer = fp.flatten(models[0]), torch.optim.SGD(models[1].parameters(), lr=0.1)
    for _ in range(4):
        x = torch.randn(4, 3, 5, 5)
        for model in models:
            model.zero_grad(set_to_none=False)
            model(x).sin().mean().backward()
        flat.grad.tensor.clamp_(-0.01, 0.01)
        flat.add_(flat.grad, alpha=-0.1)
        nn.utils.clip_grad_value_(models[1].parameters(), 0.01)
        optimizer.step()
    assert_all_near(*models, steps=4)


@on_ranks(2)
def test_ddp_replicas_stay_identical_under_stochastic_rounding():
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Linear(30, 30).bfloat16())
    flat, optimizer = fp.flatten(model), fp.optim.AdamW(model)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 30).bfloat16()).sum().backward()
        optimizer.step()
        flat.mul_(0.999)
    assert_same(model, fp.distributed.broadcast_(state_of(model)))


@on_ranks(2)
def test_ddp_replicas_draw_the_same_noise():
    def langevin(p, g):
        p += torch.randn_like(p)

    model = DistributedDataParallel(network())
    before = model.module[0].weight.clone()
    train(model, fp.optim.RuleOptimizer(model.parameters(), langevin), range(2))
    weights = dict(model.named_parameters())
    assert_same(weights, fp.distributed.broadcast_({name: p.detach().clone() for name, p in weights.items()}))
    assert (model.module[0].weight - before).std() > 1


def test_filling_an_optimizer_for_a_distributed_checkpoint_is_no_update_of_its_ema():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    ema = fp.EMA(model := convnet())
    before = state_of(ema.weights.fill_(7))
    assert get_optimizer_state_dict(model, fp.optim.AdamW(model, ema=ema))["state"]["0.weight"]["exp_avg"].ndim == 4
    assert ema.count == 0
    assert_same(ema.weights, before)


def zero(model, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), options.pop("kind", fp.optim.AdamW), lr=0.01, **options)


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("flattened", ["before", "after"])
@on_ranks(2)
def test_zero_trains_saves_and_resumes(flattened, bucket_view):
    model, saved = DistributedDataParallel(network()), [None]
    ema = fp.EMA(model.module, 0.75)
    for steps in (range(2), range(2, 4)):
        flat = fp.flatten(model) if flattened == "before" and not steps.start else None
        optimizer = zero(model, parameters_as_bucket_view=bucket_view)
        flat = flat if flat is not None else fp.flatten(model)
        if steps.start:
            optimizer.load_state_dict(saved[0])
        if bucket_view:
            with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
                flat.tensor  # noqa: B018
        train(model, optimizer, steps, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1), ema.update)
        optimizer.consolidate_state_dict()
        saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
    assert_as_stock(model, ema, 4)
    assert_same(flat.to_vector(), nn.utils.parameters_to_vector(model.parameters()))


@on_ranks(2)
def test_zero_refuses_what_would_cover_one_ranks_share():
    def normalized(p, g, *, lr):
        p -= lr * g / fp.total(g * g).sqrt()

    model = DistributedDataParallel(network())
    before = [parameter.detach().clone() for parameter in model.parameters()]
    with pytest.raises(ValueError, match=r"Call ema.update\(\)"):
        zero(model, ema=fp.EMA(model))
    for options in ({"max_grad_norm": 1.0}, {"kind": fp.optim.RuleOptimizer, "rule": normalized}):
        with pytest.raises(ValueError, match="one rank's parameters"):
            train(model, zero(model, **options), range(1))
    assert_same(list(model.parameters()), before)
    train(model, zero(model), range(1))
    assert not any(map(torch.equal, model.parameters(), before))
