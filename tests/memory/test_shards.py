"""FSDP2 and other DTensors, against the same model unsharded."""

import contextlib
import copy
import functools
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, ranks
from stock import assert_all_near, whole
from support import INTERPRETED, assert_near, assert_same, bag, bytecodes, give_gradients
from torch import nn

import flatparams as fp

# On three ranks these give even, uneven and empty shards, and rows that start in the middle of a noise counter.
SHAPES = [(6, 4), (7, 3), (1, 5), (2,), (5, 3, 3), (0, 2)]
ENGINES = [pytest.param("triton", marks=pytest.mark.engines)] if INTERPRETED else ["auto", "eager"]


@functools.cache
def mesh(*shape, device="cpu"):
    from torch.distributed.device_mesh import init_device_mesh

    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(device, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def spread(model, place, on=None):
    """A copy of a bag and its gradients, in which `place(index)` gives each tensor's placements, or None."""
    from torch.distributed.tensor import distribute_tensor

    def placed(index, tensor):
        tensor = tensor.detach().clone()
        return tensor if place(index) is None else distribute_tensor(tensor, on or mesh(), place(index))

    result = nn.ParameterList(placed(index, parameter) for index, parameter in enumerate(model))
    for index, parameter in enumerate(model):
        result[index].grad = None if parameter.grad is None else placed(index, parameter.grad)
    return result


def rows(_):
    return [torch.distributed.tensor.Shard(0)]


def pair(place=rows, on=None, **options):
    plain = bag(*SHAPES, **options)
    give_gradients(plain)
    return spread(plain, place, on), plain


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 2), nn.Tanh(), nn.Linear(2, 1))


def sharded(on=None, **options):
    from torch.distributed.fsdp import fully_shard

    model = network()
    fully_shard(model[0], mesh=on or mesh(), **options)
    return fully_shard(model, mesh=on or mesh(), **options)


def train(model, optimizer, steps, clip=None):
    """Twelve samples a step: a sharded model takes its rank's, and a plain one takes all."""
    for step in steps:
        batch = torch.randn(12, 5, generator=torch.Generator().manual_seed(step))
        batch = batch.chunk(dist.get_world_size())[dist.get_rank()] if hasattr(model, "reshard") else batch
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


@contextlib.contextmanager
def counted_collectives():
    calls = mock.Mock()
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    ):
        calls.attach_mock(reduce, "reduce")
        calls.attach_mock(gather, "gather")
        yield calls.mock_calls


# Reductions


@fp.rule
def statistics(p, g):
    centred = p - p.mean()
    return p.sum(), g.max(), g.min(), centred.norm(), fp.total(p * g), fp.total(g.norm()), fp.total(centred.abs())


def check_statistics(ours, plain):
    flat, filled = fp.flatten(ours).select("[0-4]"), list(plain)[:5]
    gradients = [parameter.grad for parameter in filled]
    expected = (
        torch.stack([p.sum() for p in filled]),
        torch.stack([g.max() for g in gradients]),
        torch.stack([g.min() for g in gradients]),
        torch.stack([(p - p.mean()).norm() for p in filled]),
        sum((p * p.grad).sum() for p in filled),
        sum(g.norm() for g in gradients),
        sum((p - p.mean()).abs().sum() for p in filled),
    )
    for actual, value in zip(statistics(flat, flat.grad), expected, strict=True):
        assert_near(actual, value, scale=10)


@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(3)
def test_reductions_span_uneven_and_empty_shards(engine):
    with fp.engine(engine):
        check_statistics(*pair())


@pytest.mark.cuda
@on_ranks(1, "nccl")
def test_reductions_go_through_nccl_without_waiting():
    ours, plain = pair(on=mesh(device="cuda"), device="cuda")
    check_statistics(ours, plain)
    optimizers = [fp.optim.LAMB(model, max_grad_norm=1.0) for model in (ours, plain)]
    for step in range(3):
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        for optimizer in optimizers:
            optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    assert_all_near(ours, plain, steps=3)


@on_ranks(3)
def test_vector_reductions_cover_the_whole_model():
    ours, plain = pair()
    flat, vector = fp.flatten(ours), nn.utils.parameters_to_vector(plain.parameters())
    assert flat.numel() == len(vector)
    assert_near(flat.sum(), vector.sum(), scale=10)
    assert_near(flat.dot(flat.clone()), vector @ vector)
    assert_near(flat.norms(), torch.stack([p.norm() for p in plain]))
    for name in ("mean", "max", "min"):
        assert_near(getattr(flat, name)(), getattr(vector, name)())
    assert flat.isfinite().all() and (flat - 9).max() < 0 < (flat + 9).min()
    clipped = flat.clone()
    clipped[clipped > 0] = 0
    assert_near(clipped.sum(), vector.clamp(max=0).sum())
    assert (flat > 0).sum() == (vector > 0).sum()
    for p in (0, 1, 2, 3, math.inf):
        assert_near(flat.norm(p), vector.norm(p))


@on_ranks(3)
def test_a_nan_on_one_rank_reaches_every_rank():
    flat = fp.flatten(ours := pair()[0])
    if dist.get_rank() == 1:
        ours[0].detach().to_local()[0, 0] = math.nan
    assert flat.max().isnan() and flat.min().isnan() and flat.mean().isnan() and not flat.isfinite().all()
    assert flat.norm().isnan() and flat.norms(math.inf).isnan().tolist() == [True] + [False] * 5


@on_ranks(3)
def test_replicated_tensors_count_once():
    from torch.distributed.tensor import Replicate, Shard

    check_statistics(*pair(lambda index: [[Shard(0)], None, [Replicate()]][index % 3]))
    check_statistics(*pair(lambda index: [Replicate()]))


@on_ranks(3)
def test_ranks_agree_on_a_total_when_their_unsharded_tensors_differ():
    ours, plain = pair(lambda index: rows(index) if index else None)
    ours[0].data += dist.get_rank()
    assert_near(fp.flatten(ours).sum(), sum(p.sum() for p in plain), scale=10)


@on_ranks(4)
def test_any_mix_of_placements_on_two_dimensions():
    from torch.distributed.tensor import Replicate, Shard

    placements = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Replicate()], [Shard(0), Shard(0)]]
    ours, plain = pair(lambda index: placements[index % 4], mesh(2, 2))
    check_statistics(ours, plain)
    with pytest.raises(ValueError, match="'0' is placed as.*noise"):
        fp.flatten(ours).perturb_(1.0)
    assert_same(whole(ours), plain)


@on_ranks(3)
def test_one_collective_for_each_pass_that_reduces():
    ours, _ = pair()
    flat = fp.flatten(ours)
    for expected, call in [
        (0, fp.optim.AdamW(ours).step),
        (1, fp.optim.AdamW(ours, max_grad_norm=1.0).step),
        (1, fp.optim.LAMB(ours).step),
        (2, fp.optim.LAMB(ours, max_grad_norm=1.0).step),
        (2, lambda: statistics(flat, flat.grad)),
    ]:
        with counted_collectives() as calls:
            call()
        assert len(calls) == expected


@on_ranks(3)
def test_a_step_runs_no_python_for_each_parameter():
    counts = []
    for size in (3, 30):
        give_gradients(plain := bag(*[(4,)] * size))
        optimizer = fp.optim.LAMB(spread(plain, rows), max_grad_norm=1.0)
        for _ in range(3):
            optimizer.step()
        counts.append(bytecodes(optimizer.step))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(3)
def test_groups_that_take_different_branches_and_gradients_that_come_and_go(engine):
    def rule(p, g, seen: fp.PerParameter, *, largest):
        seen += g.abs().max() if largest else g.norm()
        p -= g / (1 + seen + fp.total(g * g))

    ours, plain = pair()
    optimizers = [fp.optim.RuleOptimizer(model, rule, largest={"[02]": True, "*": False}) for model in (ours, plain)]
    for model, optimizer, its_engine in zip((ours, plain), optimizers, (engine, "auto")):
        with fp.engine(its_engine):
            for step in range(4):
                kept, model[step].grad = model[step].grad, None
                optimizer.step()
                model[step].grad = kept
    assert_all_near(ours, plain, steps=4)


@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(3)
def test_noise_and_stochastic_rounding_do_not_depend_on_the_sharding(engine):
    ours, plain = pair(dtype=torch.bfloat16)
    with fp.engine(engine):
        for model in (ours, plain):
            flat = fp.flatten(model).perturb_(0.1, seed=3)
            flat.add_(flat.grad, alpha=1e-3)
    assert_same(whole(ours), plain)


# Training


@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam", "Adagrad"])
@on_ranks(3)
def test_fsdp_trains_as_torch_does_unsharded(name):
    model, plain = sharded(), network()
    options = {"lr": 0.01, "weight_decay": 0.1} | ({"momentum": 0.9} if name == "SGD" else {})
    train(model, getattr(fp.optim, name)(model.parameters(), max_grad_norm=0.5, **options), range(4))
    train(plain, getattr(torch.optim, name)(plain.parameters(), **options), range(4), clip=0.5)
    assert_all_near(model, plain, steps=4)


def check_lamb_and_ema(model):
    plain, emas = network(), []
    for each in (model, plain):
        emas.append(fp.EMA(each, 0.5))
        train(each, fp.optim.LAMB(each, lr=0.05, max_grad_norm=0.5, ema=emas[-1]), range(4))
    assert_all_near(model, plain, steps=4)
    assert_all_near(emas[0].weights, emas[1].weights, steps=4)


@on_ranks(3)
def test_lamb_and_a_fused_ema():
    check_lamb_and_ema(sharded())


@on_ranks(4)
def test_hybrid_sharding():
    check_lamb_and_ema(sharded(mesh(2, 2)))


@on_ranks(4)
def test_resharding_to_a_smaller_group_after_forward():
    check_lamb_and_ema(sharded(reshard_after_forward=2))


@on_ranks(2)
def test_sharding_by_columns():
    from torch.distributed.tensor import Shard

    check_lamb_and_ema(sharded(shard_placement_fn=lambda p: Shard(1) if p.shape == (1, 2) else None))


@on_ranks(3)
def test_sharding_a_model_that_is_flattened_and_has_its_optimizer():
    from torch.distributed.fsdp import fully_shard

    model, plain = network(), network()
    flat, optimizer = fp.flatten(model), fp.optim.AdamW(model)
    train(fully_shard(model, mesh=mesh()), optimizer, range(2))
    train(plain, torch.optim.AdamW(plain.parameters()), range(2))
    assert_all_near(flat, plain, steps=2)


@pytest.mark.parametrize("given", ["module", "parameters"])
@on_ranks(3)
def test_writes_reach_a_model_that_fsdp_left_gathered(given):
    model, plain, x = sharded(), network(), torch.randn(4, 5)
    flat = fp.flatten(model if given == "module" else model.named_parameters())
    with torch.no_grad():
        before = model(x)
        with flat.preserved():
            flat *= 2
            fp.flatten(plain).mul_(2)
            assert_same(model(x), plain(x))
        assert_same(model(x), before)


@on_ranks(3)
def test_evaluating_an_ema_leaves_the_model_its_own_weights_even_if_forward_raises():
    model, plain, x = sharded(), network(), torch.randn(4, 5)
    ema = fp.EMA(model)
    train(model, fp.optim.SGD(model, lr=0.1), range(1))
    trained = whole(model)
    with torch.no_grad():
        model(x)
        with ema.applied():
            assert_same(model(x), plain(x))
        assert_same(whole(model), trained)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), ema.applied():
            model(x.T)
    assert_same(whole(model), trained)


@on_ranks(3)
def test_averages_and_selections_of_sharded_models():
    (first, a), (second, b) = pair(), pair()
    assert_same(whole(fp.average([first, second], [1, 3])), fp.average([a, b], [1, 3]))
    for vector in (fp.flatten(first), fp.flatten(first).clone()):
        assert vector.select(where=lambda _, tensor: tensor.numel() > 20).names == ("0", "1", "4")


@pytest.mark.parametrize("name", ["SAM", "MeZO"])
@on_ranks(3)
def test_optimizers_that_perturb_and_evaluate(name):
    models, x = (sharded(), network()), torch.randn(4, 5)
    for model in models:

        def closure(model=model):
            loss = model(x).square().mean()
            if loss.requires_grad:
                loss.backward()
            return loss

        options = {"base_optimizer": fp.optim.SGD} if name == "SAM" else {"eps": 0.1, "seed": 1}
        optimizer = getattr(fp.optim, name)(model, lr=0.01, **options)
        for _ in range(3):
            optimizer.step(closure)
    assert_all_near(*models, steps=3)


@on_ranks(3)
def test_mixed_precision_and_accumulation_as_torch_under_fsdp():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    models = [sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)) for _ in range(2)]
    batches = torch.randn(3, 2, 3, 4, 5)[:, :, dist.get_rank()]
    for model, optim in zip(models, (fp.optim, torch.optim)):
        optimizer = optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
        for pair_of_batches in batches:
            for last, batch in enumerate(pair_of_batches):
                model.set_requires_gradient_sync(bool(last))
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_all_near(*models, steps=3)


@on_ranks(3)
def test_swa_and_merges_of_sharded_models():
    results = []
    for first, second, base in zip(pair(), pair(), pair()):
        swa = fp.SWA(first)
        swa.update()
        swa.update(second, weight=3)
        dare = fp.merge([first, second], "dare", base=base, density=0.5, seed=1)
        results.append([swa.weights, dare, fp.merge([first, second], "slerp", t=0.3)])
    for actual, expected in zip(*results):
        assert_all_near(actual, expected)


# Checkpoints


def _resumable(directory, load, steps):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def start(model):
        ema = fp.EMA(model, 0.9, warmup=True)
        return model, fp.optim.NAdam(model, lr=0.01, max_grad_norm=0.5, ema=ema), ema

    model, optimizer, ema = start(sharded())
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), ema=ema)
        dcp.load(state, checkpoint_id=directory)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(model, optimizer, steps)
    if not load:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), ema=ema), checkpoint_id=directory)
        return
    plain, unbroken, plain_ema = start(network())
    train(plain, unbroken, range(steps.stop))
    assert ema.count == steps.stop
    assert_all_near(model, plain, steps=steps.stop)
    assert_all_near(ema.weights, plain_ema.weights, steps=steps.stop)


def test_a_run_saved_on_three_ranks_resumes_on_two(tmp_path):
    ranks(3).run(_resumable, tmp_path, False, range(3))
    ranks(2).run(_resumable, tmp_path, True, range(3, 6))


def factored(
    p,
    g,
    row=fp.state(lambda p: p.new_ones(len(p), 1) if p.ndim > 1 else None),
    column=fp.state(lambda p: p.square().mean(0, keepdim=True) + 1 if p.ndim > 1 else None),
    start=fp.state(torch.clone, exact=True),
    squares=fp.shared(1.0),
):
    squares += fp.total(g * g)
    if row is not None:
        g = g / (row.lerp_(g.square().mean(1, True), 0.5) * column.lerp_(g.square().mean(0, True), 0.5)).sqrt()
    p -= 0.1 * (g + p - start) / squares


def _resumable_with_declared_state(directory, load, steps):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, plain = sharded(), network()
    optimizer, unbroken = (fp.optim.RuleOptimizer(each, factored, max_grad_norm=0.5) for each in (model, plain))
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=directory)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(model, optimizer, steps)
    train(plain, unbroken, range(steps.stop))
    assert_all_near(model, plain, steps=steps.stop)
    assert_near(optimizer.grad_norm, unbroken.grad_norm, steps=steps.stop)
    if not load:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=directory)


def test_state_of_other_shapes_saved_on_three_ranks_resumes_on_two(tmp_path):
    ranks(3).run(_resumable_with_declared_state, tmp_path, False, range(2))
    ranks(2).run(_resumable_with_declared_state, tmp_path, True, range(2, 4))


@pytest.mark.parametrize("in_kernel", [False, True])
@on_ranks(3)
def test_a_nan_on_one_rank_skips_the_step_on_all(in_kernel):
    model, plain = pair()
    if dist.get_rank() == 1:
        model[0].grad.to_local()[0, 0] = math.nan
    optimizer = fp.optim.AdamW(model, skip_nonfinite=True, capturable=in_kernel)
    optimizer.step()
    assert optimizer.skipped == 1
    assert_same(whole(model), whole(plain))


@on_ranks(3)
def test_state_dicts_of_shards_move_between_torch_and_here():
    model, plain = sharded(), network()
    theirs, ours = torch.optim.AdamW(model.parameters()), fp.optim.AdamW(model)
    train(model, theirs, range(2))
    ours.load_state_dict(theirs.state_dict())
    train(model, ours, range(2, 4))
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    train(model, theirs, range(4, 6))
    train(plain, torch.optim.AdamW(plain.parameters()), range(6))
    assert_all_near(model, plain, steps=6)


@on_ranks(3)
def test_a_whole_checkpoint_loads_into_shards_through_torchs_helper_only():
    from torch.distributed.checkpoint import state_dict as helpers

    model, plain = sharded(), network()
    ours, unbroken = fp.optim.NAdam(model), fp.optim.NAdam(plain)
    train(plain, unbroken, range(2))
    with pytest.raises(ValueError, match="sharded in only one"):
        ours.load_state_dict(unbroken.state_dict())
    weights, state = copy.deepcopy(helpers.get_state_dict(plain, unbroken))
    options = helpers.StateDictOptions(full_state_dict=True)
    helpers.set_state_dict(model, ours, model_state_dict=weights, optim_state_dict=state, options=options)
    train(model, ours, range(2, 4))
    train(plain, unbroken, range(2, 4))
    assert_all_near(model, plain, steps=4)


# Refusals


@fp.rule(fallback=True)
def by_sign(p, g):
    p -= g if g.sum() > 0 else -g


REFUSED = {
    "a plain loop": lambda model, flat: by_sign(flat, flat.grad),
    "an optimizer's plain loop": lambda model, flat: fp.optim.RuleOptimizer(model, by_sign).step(),
    "tensor": lambda model, flat: flat.tensor,
    "a copy's tensor": lambda model, flat: flat.clone().tensor,
    "the gradients' tensor": lambda model, flat: flat.grad.tensor,
    "to_vector": lambda model, flat: flat.to_vector(),
    "differentiable to_vector": lambda model, flat: flat.to_vector(differentiable=True),
    "load_vector": lambda model, flat: flat.load_vector(torch.ones(flat.numel())),
    "a strided vector": lambda model, flat: flat.add_(torch.ones(flat.numel(), 2)[:, 0]),
    "a name": lambda model, flat: flat["1"],
    "assigning to a name": lambda model, flat: flat.__setitem__("1", 0.0),
    "index": lambda model, flat: flat.index({"1": [6]}),
    "another model's index": lambda model, flat: flat[fp.Vector(whole(model)).index({"2": [0]})],
    "pickling": lambda model, flat: torch.save(flat.snapshot(), io.BytesIO()),
    "an operand that is whole": lambda model, flat: flat.select("2").add_({"2": torch.ones(1, 5)}),
    "call": lambda model, flat: flat.call(torch.ones(flat.numel())),
    "kthvalue": lambda model, flat: flat.kthvalue(3),
    "prune_": lambda model, flat: fp.prune_(flat, amount=0.5),
    "TIES": lambda model, flat: fp.merge([model, model], method="ties", base=flat.zeros_like(), density=0.5, out=model),
    "Ensemble": lambda model, flat: fp.Ensemble([model, copy.deepcopy(model)]),
    "average_": lambda model, flat: fp.distributed.average_(model),
}


@pytest.mark.parametrize("case", REFUSED)
@on_ranks(3)
def test_what_needs_whole_tensors_is_refused_on_every_rank(case):
    model, plain = pair()
    with pytest.raises((ValueError, RuntimeError), match="shard"):
        REFUSED[case](model, fp.flatten(model))
    assert_same(whole(model), plain)


@on_ranks(3)
def test_a_gradient_that_is_still_to_be_summed_is_refused():
    from torch.distributed.tensor import DTensor, Partial, Replicate

    model, _ = pair(lambda index: [Replicate()])
    optimizer = fp.optim.SGD(model, lr=0.1)
    optimizer.step()
    before = whole(model)
    model[1].grad = DTensor.from_local(torch.ones(SHAPES[1]), mesh(), [Partial()])
    with pytest.raises(ValueError, match="'1' is placed as.*pending"):
        optimizer.step()
    assert_same(whole(model), before)


@pytest.mark.parametrize("original", [False, True])
@on_ranks(2)
def test_the_first_fsdp_is_refused(original):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(network(), use_orig_params=original, device_id=torch.device("cpu"))
    for call in (fp.flatten, fp.EMA, lambda model: fp.optim.AdamW(model.parameters()).step()):
        with pytest.raises(TypeError, match="Use fully_shard"):
            call(model)
