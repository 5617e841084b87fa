"""`Vector.perturb_` with lists of sigmas and seeds."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, assert_same, bag, convnet, state_of

import flatparams as fp


def noise(like, seed):
    return like.zeros_like().perturb_(1.0, seed=seed).to_vector().double()


def check_against_single_calls(flat, sigmas, seeds):
    expected = flat.to_vector().double() + sum(sigma * noise(flat, seed) for sigma, seed in zip(sigmas, seeds))
    assert_near(flat.perturb_(sigmas, seed=seeds).to_vector(), expected, scale=1 + sum(map(abs, sigmas)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_list_is_the_sum_of_its_seeds_noises(on, dtype):
    flat = fp.flatten(bag((3, 5), (), (0,), (70,), dtype=dtype, device=on))
    check_against_single_calls(flat, [0.5, -1.0, 0.25], [7, -1, 2**63 + 5])


@given(st.lists(st.tuples(st.floats(-2, 2), st.integers(-(2**63), 2**64 - 1)), max_size=9), st.integers(1, 40_000))
def test_any_list(device, pairs, size):
    flat = fp.flatten(bag(size, 3, device=device))
    check_against_single_calls(flat, [sigma for sigma, _ in pairs], [seed for _, seed in pairs])


def test_a_population_of_256_on_a_channels_last_subset(device):
    model = convnet().to(device, memory_format=torch.channels_last)
    before = state_of(model)
    check_against_single_calls(fp.flatten(model).select("0.*"), (torch.randn(256) / 256).tolist(), list(range(256)))
    assert_same(model[3].weight, before["3.weight"])


def test_tensors_arrays_ranges_and_one_sigma_for_all(device):
    zeros = fp.flatten(bag(9, device=device)).zeros_like()
    expected = zeros.clone().perturb_([0.5] * 3, seed=[0, 1, 2])
    for sigmas, seeds in [
        (torch.full((3,), 0.5, device=device), torch.arange(3, device=device)),
        (np.full(3, 0.5), np.arange(3)),
        (0.5, range(3)),
    ]:
        assert_same(zeros.clone().perturb_(sigmas, seed=seeds), expected)


def test_it_leaves_torchs_generator_alone():
    flat = fp.flatten(bag(9))
    state = torch.get_rng_state()
    flat.perturb_([1, 2], seed=[3, 4])
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("sigmas", "seeds"),
    [([1, 2], [1]), ([1], [1, 2]), ([1, 2], 5), ([1, 2], None), ([1, 2], [1, 2.5]), ([1, math.nan], [1, 2])]
    + [(torch.ones(2, 2), [1, 2]), (torch.tensor([1, math.inf]), [1, 2]), (math.nan, 1)],
)
def test_bad_lists_are_refused_with_the_weights_unchanged(sigmas, seeds):
    model = bag(9)
    before = state_of(model)
    with pytest.raises((TypeError, ValueError)):
        fp.flatten(model).perturb_(sigmas, seed=seeds)
    assert_same(model, before)
