import copy
import math
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, INTERPRETED, Tied, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch.nn.utils import prune

import flatparams as fp
from flatparams.model.params import unpacked


def check_against_a_stable_sort(flat, amount):
    before = flat.to_vector()
    order = before.double().abs().nan_to_num(math.inf, math.inf).argsort(stable=True)
    kept = torch.ones_like(before, dtype=torch.bool).index_fill_(0, order[: round(amount * len(before))], False)
    mask = fp.prune_(flat, amount=amount)
    assert_same(mask.to_vector(), kept)
    assert_same(flat.to_vector(), before.where(kept, 0))


def test_agrees_with_torchs_global_pruning(on):
    model = convnet().to(on)
    twin = copy.deepcopy(model)
    mask = fp.prune_(fp.flatten(model).select(where=lambda _, tensor: tensor.ndim > 1), amount=0.7)
    prune.global_unstructured([(twin[0], "weight"), (twin[3], "weight")], prune.L1Unstructured, amount=0.7)
    for index in (0, 3):
        assert_same(mask[f"{index}.weight"], twin[index].weight_mask.bool())
        prune.remove(twin[index], "weight")
    assert_same(model, twin)


@pytest.mark.parametrize("dtypes", [*([dtype] for dtype in FLOATS), FLOATS], ids=str)
def test_the_count_is_exact_when_magnitudes_tie(on, dtypes):
    sizes = [300, 0, 1, 2100] if INTERPRETED else [300, 0, 1, 40_000, 70_001]
    tensors = [(torch.randn(size) * 2).round().to(on, dtypes[at % len(dtypes)]) for at, size in enumerate(sizes)]
    check_against_a_stable_sort(fp.flatten(tensors, frozen=True), 0.6)


@given(st.lists(st.integers(1, 50_000), min_size=1, max_size=4), st.floats(0, 1), st.sampled_from([0, 1, 3, 7]))
def test_any_sizes_and_amounts(device, sizes, amount, decimals):
    tensors = [torch.randn(size).round(decimals=decimals).to(device) for size in sizes]
    check_against_a_stable_sort(fp.flatten(tensors, frozen=True), amount)


@pytest.mark.parametrize("amount", [0, 0.5, 0.8, 1])
def test_values_that_are_not_finite_go_last(on, amount):
    values = torch.tensor([math.nan, 1, -math.inf, -0.0, math.nan, 2], device=on)
    check_against_a_stable_sort(fp.flatten([values], frozen=True), amount)


def test_a_float64_limit_between_two_float32_values(on):
    tensors = [torch.ones(3, device=on), torch.tensor([1 - 1e-12, 5], dtype=torch.float64, device=on)]
    check_against_a_stable_sort(fp.flatten(tensors, frozen=True), 0.2)


def test_channels_last_tied_weights_and_gradients(on):
    for model in (convnet().to(on, memory_format=torch.channels_last), Tied().to(on)):
        flat = fp.flatten(model)
        flat.grad[flat.names[0]] = 1
        for vector in (flat.copy_(flat.sign()), flat.grad):
            assert fp.prune_(vector, 0.4).sum() == vector.numel() - round(0.4 * vector.numel())


def test_a_snapshots_buffers_are_left_alone():
    snapshot = fp.flatten(convnet()).snapshot()
    mask = fp.prune_(snapshot, 1)
    assert type(mask) is fp.Vector and snapshot.norm() == 0 and snapshot["1.running_var"].eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mask_applies_again_without_touching_the_rest(device, dtype):
    flat = fp.flatten(mlp().to(device, dtype))
    mask = fp.prune_(flat, 0.5)
    before = flat.perturb_(0.1).to_vector()
    flat *= mask
    assert_same(flat.to_vector(), before * mask.to_vector())


@pytest.mark.parametrize("amount", [-0.1, 1.01, 20, math.nan])
def test_an_amount_outside_the_range_is_refused(amount):
    model = mlp()
    before = state_of(model)
    with pytest.raises(ValueError, match=r"outside \[0, 1\]"):
        fp.prune_(fp.flatten(model), amount)
    assert_same(model, before)


def test_a_module_is_refused():
    with pytest.raises(TypeError, match="fp.flatten"):
        fp.prune_(mlp(), 0.5)


def test_no_python_loop_over_parameters(device):
    def count(parameters):
        flat = fp.flatten(bag(*[(600 // parameters,)] * parameters, device=device))
        fp.prune_(flat, 0.1)
        return bytecodes(lambda: fp.prune_(flat, 0.5))

    assert count(3) == count(100)


def peak_bytes(call, device):
    """How far memory rises during a call."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), call()
        return torch.cuda.max_memory_allocated() - before

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("cannot reset the peak of resident memory")
    before, _ = peak(), call()
    return peak() - before


def test_the_mask_is_the_only_large_allocation(device):
    flat = fp.flatten(bag(*[5_000_000] * 5, device=device))
    fp.prune_(flat, 0.01)
    assert peak_bytes(lambda: fp.prune_(flat, 0.5), device) < 1.5 * flat.numel()


@pytest.mark.slow
def test_beyond_two_to_the_31_elements(device):
    size = 2**31 + 1000
    weights = torch.ones(size, dtype=torch.bfloat16, device=device)
    weights[0], weights[-1] = 2, 0.5
    flat = unpacked([weights], frozen=True)
    mask = fp.prune_(flat, (size - 500) / size)
    assert mask.sum() == 500
    assert weights[0] == 2 and weights[-501:].tolist() == [0] + [1] * 499 + [0]
