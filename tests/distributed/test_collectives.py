"""`fp.distributed`. Each rank can build every rank's model, so it knows what to expect."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks, ranks
from stock import examples_in
from support import FLOATS, Tied, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch import nn
from torch.nn.utils import prune

import flatparams as fp

ROOT = Path(__file__).parents[2]
SIZES = pytest.mark.parametrize("size", [2, 3])


def model_of(rank, device="cpu"):
    """Mixed dtypes, ties, a frozen weight, and buffers of every kind."""
    torch.manual_seed(rank)
    model = nn.ModuleDict({"conv": convnet(), "tied": Tied().bfloat16(), "wide": mlp().double()})
    for _ in range(rank + 1):
        model["conv"](torch.randn(2, 3, 5, 5) + rank)
    model["wide"][0].requires_grad_(False)
    model.register_buffer("mask", torch.rand(5) > 0.5)
    model.register_buffer("short", torch.full((3,), rank, dtype=torch.int16))
    model.register_buffer("phases", torch.randn(2, dtype=torch.complex64))
    return model.to(device)


def assert_mean(model, models, weights):
    for name, actual in model.state_dict().items():
        values = [each.state_dict()[name] for each in models]
        if actual.is_floating_point():
            assert_near(actual, sum(w * value.double() for w, value in zip(weights, values)) / sum(weights))
        else:
            assert_same(actual, values[-1])


def _weighted_mean(device):
    rank, everyone = dist.get_rank(), range(dist.get_world_size())
    models, weights = [model_of(each, device) for each in everyone], [1 + 3 * each for each in everyone]
    model = model_of(rank, device)
    if rank % 2:
        fp.flatten(model)
    assert fp.distributed.average_(model, weight=weights[rank]) is model
    assert_mean(model, models, weights)
    assert_same(model, fp.average(models, weights, out=model_of(0, device)))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_average_is_the_weighted_mean_of_weights_and_buffers(size, device):
    ranks(size).run(_weighted_mean, device)


def _unaveraged():
    def make(rank):
        torch.manual_seed(rank)
        return nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
            prune.random_unstructured(nn.Linear(3, 8), "weight", 0.5),
        ).eval()

    models = list(map(make, range(dist.get_world_size())))
    model = fp.distributed.average_(make(dist.get_rank()))
    assert_same(model[1].weight_mask, models[-1][1].weight_mask)
    assert_near(torch.linalg.matrix_norm(model[0].weight, 2), torch.ones(()))
    assert_same(model, fp.average(models))


@SIZES
def test_masks_and_singular_vectors_are_not_averaged(size):
    ranks(size).run(_unaveraged)


def _broadcast(device):
    last = dist.get_world_size() - 1
    model = model_of(dist.get_rank(), device)
    assert fp.distributed.broadcast_(model, src=last) is model
    assert_same(model, model_of(last, device))


@SIZES
def test_broadcast_copies_weights_and_buffers(size, device):
    ranks(size).run(_broadcast, device)


@pytest.mark.cuda
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_nccl_takes_models_on_any_device(home):
    ranks(1, "nccl").run(_weighted_mean, home)
    ranks(1, "nccl").run(_broadcast, home)


def _any_shapes(shapes, dtype, weights):
    models = [(torch.manual_seed(rank), bag(*shapes, dtype=dtype))[1] for rank in (*range(3), dist.get_rank())]
    assert_mean(fp.distributed.average_(models.pop(), weight=weights[dist.get_rank()]), models, weights)


@given(
    st.lists(st.lists(st.integers(0, 4), max_size=2).map(tuple), min_size=1, max_size=3),
    st.sampled_from(FLOATS),
    st.tuples(st.integers(0, 9), st.floats(0.1, 9), st.integers(0, 9)),
)
def test_buffers_of_any_length_are_divided_among_ranks(shapes, dtype, weights):
    ranks(3).run(_any_shapes, shapes, dtype, weights)


def _equal_values():
    torch.manual_seed(0)
    state = {"random": torch.randn(1000), "large": torch.tensor([60000.0, -math.inf]).half()}
    before = {name: value.clone() for name, value in state.items()}
    assert_same(fp.distributed.average_(state, weight=0.1 + dist.get_rank()), before)


@SIZES
def test_what_is_equal_on_every_rank_stays_as_it_is(size):
    ranks(size).run(_equal_values)


def _arrangements():
    rank, everyone = dist.get_rank(), range(dist.get_world_size())
    models = [model_of(each)["conv"] for each in everyone]
    expected = fp.average(models)
    for formats in ([torch.channels_last] * 3, [torch.channels_last, torch.contiguous_format, torch.channels_last]):
        model = model_of(rank)["conv"].to(memory_format=formats[rank])
        fp.flatten(model, align=64 * rank)
        assert_same(fp.distributed.average_(model), expected)
    state = state_of(models[rank])
    fp.distributed.average_({f"module.{name}": state[name] for name in reversed(state)} if rank else state)
    assert_same(state, expected)


@SIZES
def test_memory_format_alignment_order_and_prefixes_may_differ(size):
    ranks(size).run(_arrangements)


def _vectors():
    rank, mean = dist.get_rank(), (dist.get_world_size() - 1) / 2
    model = mlp()
    flat = fp.flatten(model).fill_(rank)
    fp.distributed.average_(flat.select("0.*"))
    assert (flat["0.bias"] == mean).all() and (flat["2.bias"] == rank).all()
    assert (fp.distributed.average_(flat.zeros_like() + rank).to_vector() == mean).all()
    if rank:
        flat.grad.fill_(rank)
    fp.distributed.average_(flat.grad)
    assert all((parameter.grad == mean).all() for parameter in model.parameters())


@SIZES
def test_subsets_vectors_and_gradients(size):
    ranks(size).run(_vectors)


@on_ranks(4)
def test_groups():
    rank = dist.get_rank()
    for members in ([1, 3], [0, 2, 3]):
        group, flat = dist.new_group(members), fp.flatten(mlp()).fill_(rank * 3)
        fp.distributed.average_(flat, group)
        assert (flat.tensor == (3 * sum(members) / len(members) if rank in members else rank * 3)).all()
        fp.distributed.broadcast_(flat.fill_(rank), src=3, group=group)
        assert (flat.tensor == (3 if rank in members else rank)).all()


@on_ranks(4)
def test_replicas_that_are_each_sharded_average_their_shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    models = [model_of(replica)["wide"] for replica in (0, 1, mesh.get_local_rank("replica"))]
    model = fp.distributed.average_(fully_shard(models.pop(), mesh=mesh["shard"]), mesh.get_group("replica"))
    assert_same({name: value.full_tensor() for name, value in model.state_dict().items()}, fp.average(models))


average_, broadcast_ = fp.distributed.average_, fp.distributed.broadcast_
# What the last rank does while the others average an MLP, and what every rank is told.
MISTAKES = {
    "another width": (lambda: average_(mlp(9)), r"rank 0 has '0.bias' \(\(8,\).* has '0.bias' \(\(9,\)"),
    "another dtype": (lambda: average_(mlp().double()), "float32.*float64"),
    "one more layer": (lambda: average_(mlp().append(nn.Linear(3, 3))), "nothing more where .* '3.bias'"),
    "no weights": (lambda: average_(nn.Tanh()), "has nothing more"),
    "transposed": (lambda: average_(mlp().state_dict() | {"0.weight": torch.ones(5, 8)}), r"\(8, 5\).*\(5, 8\)"),
    "another call": (lambda: broadcast_(mlp()), r"called average_, and rank . called broadcast_\(src=0\)"),
    "no such source": (lambda: broadcast_(mlp(), src=7), "src=7 is not the global rank"),
    "meta": (lambda: average_(mlp().to("meta")), "'0.weight' is on the meta device"),
    "not a model": (lambda: average_(None), "got NoneType"),
    "a mask": (lambda: average_(fp.flatten(mlp()) > 0), "torch.bool, which cannot be averaged"),
    "a weight that is no number": (lambda: average_(mlp(), weight="heavy"), "'heavy'"),
    "an infinite weight": (lambda: average_(mlp(), weight=math.inf), "must be finite"),
    "weights that cancel": (lambda: average_(mlp(), weight=1 - dist.get_world_size()), "sum to zero"),
}


def _mistake(case):
    torch.manual_seed(dist.get_rank())
    model, (mistake, message) = mlp(), MISTAKES[case]
    before = state_of(model)
    with pytest.raises((ValueError, TypeError), match=message):
        mistake() if dist.get_rank() == dist.get_world_size() - 1 else average_(model)
    assert_same(model, before)
    _equal_values()


@SIZES
@pytest.mark.parametrize("case", MISTAKES)
def test_one_ranks_mistake_raises_on_every_rank_and_the_group_goes_on(case, size):
    ranks(size).run(_mistake, case)


def _in_turn(calls):
    rank = dist.get_rank()
    for step, (size, prefixed, broadcasts) in enumerate(calls):
        state = {"module.w" if prefixed and rank else "w": torch.full((size,), step + 2.0 * rank)}
        (value,) = (broadcast_ if broadcasts else average_)(state).values()
        assert (value == step + (not broadcasts)).all()


@given(
    st.lists(st.tuples(st.sampled_from([3, 3, 3, 5, 300_000]), st.booleans(), st.booleans()), min_size=4, max_size=8)
)
def test_a_call_does_not_depend_on_the_calls_before_it(calls):
    ranks(2).run(_in_turn, calls)


@on_ranks(2)
def test_no_python_runs_for_each_parameter():
    counts = []
    for model in (bag(*[(4,)] * 3), bag(*[(4,)] * 50)):
        average_(average_(model))
        counts.append(bytecodes(lambda: average_(model)))  # noqa: B023
    assert counts[0] == counts[1]


@on_ranks(2)
def test_the_manual(tmp_path):
    blocks = examples_in("distributed.md")
    assert len(blocks) > 3
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        exec("\n".join(blocks), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 examples/diloco.py", "with 20 exchanges"),
        ("bench.distributed --models mlp --seconds 0", "| mlp |"),
    ],
    ids=["diloco", "benchmark"],
)
def test_programs(command, output):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert output in subprocess.check_output(
        [sys.executable, "-m", *command.split()], cwd=ROOT, env=environment, text=True
    )
