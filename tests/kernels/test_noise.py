"""Noise has the right distribution, and depends on nothing but the seed, the parameter, the element and the draw."""

import math

import pytest
import torch
from meaning import written
from support import assert_near, assert_same, bag

import flatparams as fp

SIZE = 200_000
gaussian = fp.rule(lambda x: torch.randn_like(x))


def zeros(size=SIZE, device="cpu", dtype=torch.float32):
    return fp.Vector({name: torch.zeros(size, device=device, dtype=dtype) for name in "ab"})


def normal_cdf(x):
    return 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def assert_distributed(sample, cdf):
    """Kolmogorov and Smirnov's test, at a level of one in a thousand."""
    levels = cdf(sample.double().cpu().sort().values)
    assert (levels - torch.linspace(0, 1, len(levels))).abs().max() < 1.95 / math.sqrt(len(levels))


def assert_uncorrelated(*samples):
    """Within five standard errors, and so are their squares."""
    stacked = torch.stack(samples).double().cpu()
    for values in (stacked, stacked**2):
        assert (torch.corrcoef(values) - torch.eye(len(samples))).abs().max() < 5 / math.sqrt(len(samples[0]))


def drawn(source, device="cpu"):
    return fp.rule(written(f"return {source}"))(*(zeros(device=device) for _ in range(3)), seed=1)["a"]


@pytest.mark.parametrize(
    ("source", "cdf"),
    [
        ("torch.randn_like(p)", normal_cdf),
        ("torch.randn(p.shape, device=p.device, dtype=torch.float64)", normal_cdf),
        ("torch.randn(*p.size())", normal_cdf),
        ("torch.empty_like(p).normal_(1, std=3)", lambda x: normal_cdf((x - 1) / 3)),
        ("torch.normal(p + 1, k)", lambda x: normal_cdf((x - 1) / 0.3)),
        ("torch.normal(mean=0, std=2, size=p.shape)", lambda x: normal_cdf(x / 2)),
        ("torch.rand_like(p)", lambda x: x),
        ("torch.rand(p.numel()).view_as(p)", lambda x: x),
        ("p.clone().uniform_(-1, 3)", lambda x: (x + 1) / 4),
    ],
)
def test_continuous_distributions(device, source, cdf):
    assert_distributed(drawn(source, device), cdf)


@pytest.mark.parametrize(
    ("source", "shares"),
    [
        ("torch.bernoulli(p + k)", {0: 0.7, 1: 0.3}),
        ("p.clone().bernoulli_()", {0: 0.5, 1: 0.5}),
        ("torch.empty_like(p, dtype=torch.bool).bernoulli_(0.1)", {0: 0.9, 1: 0.1}),
        ("torch.randint_like(p, 2) * 2 - 1", {-1: 0.5, 1: 0.5}),
        ("torch.randint_like(p, -1, high=2)", {-1: 1 / 3, 0: 1 / 3, 1: 1 / 3}),
    ],
)
def test_discrete_distributions(source, shares):
    values, counts = drawn(source).unique(return_counts=True)
    assert dict(zip(values.tolist(), (counts / SIZE).tolist())) == pytest.approx(shares, abs=2.5 / math.sqrt(SIZE))


def test_the_tails_are_a_gaussians(device):
    sample = gaussian(zeros(2_000_000, device), seed=2).to_vector().abs()
    for limit in (3, 4):
        expected = len(sample) * math.erfc(limit / math.sqrt(2))
        assert abs((sample > limit).sum() - expected) < 4 * math.sqrt(expected)


def test_draws_parameters_seeds_and_neighbours_are_independent(device):
    x = zeros(device=device)
    first, second, third = fp.rule(lambda x: (torch.randn_like(x), torch.randn_like(x), torch.rand_like(x)))(x, seed=0)
    others = [gaussian(x, seed=seed)["a"] for seed in (1, 2**32, -1)]
    assert_uncorrelated(first["a"], first["b"], second["a"], third["a"], *others)
    assert_uncorrelated(*first["a"].view(-1, 8).T)


def test_a_draw_is_the_same_in_every_pass_and_in_perturb(on):
    def on_sphere(x):
        noise = torch.randn_like(x)
        x += noise / noise.norm()

    x = zeros(300, on)
    fp.rule(on_sphere)(x, seed=3)
    noise = zeros(300, on).perturb_(1.0, seed=3)
    assert_same(noise, gaussian(x, seed=3))
    assert_near(x["a"], noise["a"] / noise["a"].norm())


def test_threads_padding_selection_layout_and_dtype_do_not_matter(device):
    shapes, threads = [(7,), (64, 33, 5, 5), (SIZE + 1,)], torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = gaussian(fp.flatten(bag(*shapes)), seed=4)
        torch.set_num_threads(3)
        assert_same(gaussian(fp.flatten(bag(*shapes)), seed=4), expected)
    finally:
        torch.set_num_threads(threads)
    model = bag(*shapes, dtype=torch.float64, device=device).to(memory_format=torch.channels_last)
    flat = fp.flatten(model, align=256)
    for name in flat.names:
        assert_near(gaussian(flat.select(name), seed=4)[name].float(), expected[name])


def test_a_seed_leaves_torchs_generator_alone_and_without_one_it_governs(device):
    x, state = zeros(9, device), torch.get_rng_state()
    gaussian(x, seed=torch.tensor(5))
    fp.rule(lambda x: x + 1)(x)
    assert torch.equal(state, torch.get_rng_state())
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([gaussian(x)["a"].tolist() for _ in range(2)])
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


def test_tracing_again_draws_no_other_seed():
    table, results = {"scale": 1.0}, []
    for rule in (gaussian, fp.rule(lambda x: torch.randn_like(x) * table["scale"])):
        torch.manual_seed(0)
        results.append([rule(zeros(9))["a"].tolist() for _ in range(2)])
    assert results[0] == results[1]


# Stochastic rounding


def test_a_bfloat16_target_network_closes_its_gap(device):
    polyak = fp.rule(lambda target, online: target.lerp_(online, 0.005).mean())
    gaps = {}
    for rounding in ("stochastic", "nearest"):
        target = zeros(4096, device, torch.bfloat16).fill_(1)
        online = target + 0.25
        for _ in range(1000):
            polyak(target, online, rounding=rounding)
        gaps[rounding] = (1.25 - target.to_vector().double().mean().item()) / 0.25
    assert gaps == pytest.approx({"stochastic": 0.995**1000, "nearest": 1}, abs=0.002)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_repeatable_and_independent(device, dtype):
    @fp.rule
    def nudge(x, y, z):
        for each in (x, y, z):
            each.copy_(each * 0 + 1 + torch.finfo(dtype).eps / 2)

    def two_calls():
        operands = [zeros(50_000, device, dtype) for _ in range(3)]
        for _ in range(2):
            nudge(*operands)
            yield from (vector[name].float() - 1 for vector in operands for name in "ab")

    state, samples = torch.get_rng_state(), list(two_calls())
    assert torch.equal(state, torch.get_rng_state())
    with fp.engine("eager"):
        assert_same(list(two_calls()), samples)
    assert_uncorrelated(*samples)
    assert_uncorrelated(*samples[0].view(-1, 8).T)
