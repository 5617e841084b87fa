"""After its first, a call runs no Python for each parameter, and one that works in place allocates nothing for them."""

import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from support import bytecodes, give_gradients
from torch import nn
from torch.profiler import ProfilerActivity, profile

import flatparams as fp


@fp.rule
def momentum_step(p, g, m, *, lr):
    p -= lr * m.lerp_(g, 0.1)


def network(count, width, dtype):
    """`count` parameters, of which two are one, and buffers."""
    model = nn.Sequential(nn.BatchNorm1d(2), *(nn.Linear(width, width) for _ in range(count // 2 - 1))).to(dtype)
    model[2].weight = model[1].weight
    give_gradients(model)
    return model


def scene(count, width=2, dtype=torch.float32):
    model, other = network(count, width, dtype), network(count, width, dtype)
    flat = fp.flatten(model)
    return SimpleNamespace(
        flat=flat,
        model=model,
        other=other,
        vector=flat.clone(),
        mask=flat > 0,
        snapshot=flat.snapshot(),
        state=other.state_dict(),
        tensors=list(other.parameters()),
        values=flat.to_vector(),
        where=flat.index(dict.fromkeys(flat.names[:: max(1, width // 2)], 0)),
    )


def preserved(s):
    with s.flat.preserved():
        pass


def edit(s):
    s.flat[s.where] -= s.flat.grad[s.where] * s.vector[s.where]


def edit_by_name(s):
    s.flat["1.bias"] += 1


def edit_the_tensor(s):
    s.flat.tensor *= 0.5


def new_gradients(s):
    s.flat.grad = None
    s.flat.grad.tensor.sum()


IN_PLACE = {
    "add_ grad": lambda s: s.flat.add_(s.flat.grad, alpha=-0.1),
    "add_ module": lambda s: s.flat.add_(s.other),
    "add_ state dict": lambda s: s.flat.add_(s.state),
    "add_ sequence": lambda s: s.flat.add_(s.tensors),
    "mul_ div_": lambda s: s.flat.mul_(0.5).div_(s.vector),
    "lerp_": lambda s: s.snapshot.lerp_(s.flat, 0.1),
    "copy_ fill_ clamp_": lambda s: s.flat.fill_(1).copy_(s.vector).clamp_(-1, 1),
    "masked_fill_": lambda s: s.flat.masked_fill_(s.mask, 0),
    "swap_": lambda s: s.flat.swap_(s.snapshot),
    "perturb_": lambda s: s.flat.perturb_(0.1, seed=1).perturb_([1, 2], seed=[3, 4]),
    "grad": lambda s: s.flat.grad.mul_(0.5),
    "select": lambda s: s.flat.select("*.weight").mul_(0.5).add_(s.vector),
    "load_vector": lambda s: s.flat.load_vector(s.values),
    "snapshot restore": lambda s: s.flat.restore(s.flat.snapshot(out=s.snapshot)),
    "restore state dict": lambda s: s.flat.restore(s.state),
    "preserved": preserved,
    "name": edit_by_name,
    "tensor": edit_the_tensor,
    "average": lambda s: fp.average([s.flat, s.other, s.state], [1, 2, 3], out=s.model),
    "rule": lambda s: momentum_step(s.flat, s.flat.grad, s.vector, lr=0.1),
    "reductions": lambda s: (s.flat.sum(), s.flat.norm(), s.flat.dot(s.vector), s.flat.norms(), s.flat.numel()),
}
OTHERS = {
    "index": edit,
    "index_add_": lambda s: s.flat.index_add_(s.where, 1),
    "operators": lambda s: (abs(s.flat - 0.1 * s.flat.grad) > 1) & s.mask,
    "copies": lambda s: (s.flat.clone(), s.flat.snapshot(), s.flat.zeros_like(), s.flat.to(torch.float64)),
    "to_vector": lambda s: (s.flat.to_vector(), s.flat.to_vector(differentiable=True)),
    "a copy's tensor": lambda s: s.flat.clone().tensor,
    "grad.tensor": lambda s: s.flat.grad.tensor,
    "new average": lambda s: fp.average([s.model, s.other]),
    "streamed average": lambda s: fp.average(iter([s.model, s.other])),
    "new grad.tensor": new_gradients,
}


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16])
def scenes(request):
    return scene(10, dtype=request.param), scene(1000, dtype=request.param)


@pytest.mark.parametrize("name", IN_PLACE | OTHERS)
def test_ten_parameters_and_a_thousand_run_the_same_bytecodes(name, scenes):
    call, counts = (IN_PLACE | OTHERS)[name], []
    # Both run first, so that neither traces a branch that the other then has to look past.
    for each in scenes * 2:
        call(each)
    for each in scenes:
        call(each)
        counts.append(bytecodes(lambda: call(each)))  # noqa: B023
    assert counts[0] == counts[1]


def test_in_place_calls_allocate_nothing_that_grows_with_the_weights():
    large = scene(10, width=256)

    def run_all():
        for call in IN_PLACE.values():
            call(large)

    run_all()
    run_all()
    # One matrix has 256 KB. The profiler sees torch's allocations, and tracemalloc those of Python and numpy.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        run_all()
    assert max(event.cpu_memory_usage for event in record.events()) <= 1024
    tracemalloc.start()
    try:
        run_all()
        assert tracemalloc.get_traced_memory()[1] < 32 << 10
    finally:
        tracemalloc.stop()
