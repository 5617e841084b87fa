"""Every engine against the meaning of a rule: the same function run on each parameter in turn."""

import math
import platform

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, INTERPRETED, TOLERANCE, assert_near, assert_same, bag

import flatparams as fp
from flatparams.execution.routine import Routine
from flatparams.tracing.functions import ranked_sum

# Empty, 0-d, around a vector, and one past a task of each engine.
SHAPES = [(0,), (), (1,), (15,), (4, 4), (3, 11), (2, 3, 2, 2), (65,), (2049,), *([] if INTERPRETED else [(16385,)])]

# Smooth and bounded on inputs of size one, so that errors do not grow along a chain.
TERMS = [
    "({0} + {1}) / 2", "({0} - {1}) * 0.5", "{0}.tanh() * {1}.sigmoid()", "{0} / ({1}.abs() + 1)",
    "torch.maximum({0}, {1})", "torch.minimum({0}, {1})", "{0}.lerp({1}, k)",
    "torch.addcmul({0}, {1}.tanh(), {0}.sigmoid(), value=k) / 2", "({0} * {0} + 1).sqrt() / 2",
    "({0}.abs() + 1).rsqrt()", "(-{0}.abs()).exp()", "{0}.abs().log1p()", "{0}.clamp(-k, 1)",
    "torch.where(a > b, {0}, {1})", "{0} * math.sqrt(k)", "-{0} * min(k, 0.3)", "({0}.abs() + 1) ** -k",
    "torch.atan2({0}, {1}.abs() + 1)", "{0} * (1 if a.ndim > 1 else 0.5)",
    "{0} - ({1} + 0 * a).sum() / (a.numel() + 1)", "{0} / (({1} + 0 * a).norm() + 1)", "{0} + 0 * b * (k > 0.5)",
    "a.sign() * {0}", "torch.full_like(a, k) * {0}",
]  # fmt: skip
terms = st.recursive(
    st.sampled_from("abc"),
    lambda inner: st.builds(lambda form, x, y: form.format(f"({x})", f"({y})"), st.sampled_from(TERMS), inner, inner),
    max_leaves=5,
)
statements = st.builds(
    lambda form, target, term: form.format(target, term),
    st.sampled_from(["{}.copy_(({}) * 0.75)", "{} += 0.25 * ({})", "{}.lerp_(({}) * 0.75, k)", "{}.mul_(({}).tanh())"]),
    st.sampled_from("ac"),
    terms,
)


def vectors(shapes, dtype, device, count=3):
    return [fp.flatten(bag(*shapes, dtype=dtype, device=device)) for _ in range(count)]


def widened(tensor):
    return tensor.cpu().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


@given(st.lists(statements, min_size=1, max_size=3), st.sampled_from(FLOATS), st.floats(0.1, 0.9), st.booleans())
def test_random_rules(on, lines, dtype, k, transposed):
    torch.manual_seed(0)
    scope = {"torch": torch, "math": math}
    exec("def body(a, b, c, *, k):\n" + "".join(f"    {line}\n" for line in lines), scope)
    models = [bag(*SHAPES, dtype=dtype, device=on) for _ in range(3)]
    if transposed:
        models[2][5] = models[2][5].detach().T.contiguous().T
    a, b, c = map(fp.flatten, models)
    expected = {name: [widened(v[name]) for v in (a, b, c)] for name in a.names}
    for row in expected.values():
        scope["body"](*row, k=k)
    fp.rule(scope["body"])(a, b, c, k=k, rounding="nearest")
    for name, row in expected.items():
        for vector, value in zip((a, b, c), row):
            assert_near(vector[name], value.to(dtype), steps=1 if dtype.itemsize == 2 else 3)


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.0, 2.5, -3.0, 1e-40, -1e-30, 1e-8, 88.5, -100.0, 709.0, -740.0, 3e38]
SPECIAL += [-1e300, 5e-324, math.inf, -math.inf, math.nan]
UNARY = "sqrt rsqrt exp expm1 log log1p log2 log10 tanh sigmoid floor ceil trunc round sign abs neg reciprocal square"
UNARY += " isnan isinf isfinite nan_to_num logical_not"
BINARY = "add sub mul div pow atan2 maximum minimum copysign lt le gt ge eq ne logical_and logical_or logical_xor"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("names", [UNARY, BINARY], ids=["unary", "binary"])
def test_functions_on_special_and_ordinary_values(on, dtype, names):
    special = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=torch.float64)] * 2)
    ordinary = torch.randn(1500, 2, dtype=torch.float64) * torch.logspace(-3, 1, 1500, dtype=torch.float64)[:, None]
    inputs = list(torch.cat([special, ordinary]).to(dtype).T.contiguous())[: 1 if names is UNARY else 2]
    functions = [getattr(torch, name) for name in names.split()]
    results = fp.rule(lambda *x: [function(*x) for function in functions])(
        *(fp.Vector({"x": x.to(on)}) for x in inputs)
    )
    for function, result in zip(functions, results):
        expected = function(*(x if function is torch.nan_to_num else x.double() for x in inputs)).to(result["x"].dtype)
        # In float64, pow multiplies the logarithm's rounding by up to 700.
        tolerance = TOLERANCE[dtype] * (50 if function is torch.pow and dtype == torch.float64 else 0.25)
        options = {"rtol": tolerance, "atol": torch.finfo(dtype).tiny} if expected.is_floating_point() else {}
        torch.testing.assert_close(
            result["x"].cpu(), expected, equal_nan=True, msg=lambda m, f=function: f"{f}: {m}", **options
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_converts_as_in_torch(on, dtype):
    every = torch.arange(-(2**15), 2**15, 13 if INTERPRETED else 1).to(torch.int16).view(dtype).to(on)
    assert_same(fp.Vector({"x": every}).to(torch.float32)["x"], every.float())
    ordered = every.float().sort().values
    between = torch.cat([(ordered[1:] + ordered[:-1]) / 2, ordered * (1 + 2**-20), ordered * 1.0004])
    assert_same(fp.Vector({"x": between}).to(dtype)["x"], between.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_reductions_and_totals(on, dtype):
    def body(x, y):
        return (
            x.sum(),
            x.mean(),
            x.norm(),
            x.max(),
            x.min(),
            x.norm(1),
            (x * y).sum(),
            (x > y).sum(),
            x.std(correction=0),
        )

    x, y = vectors(SHAPES[1:], dtype, on, 2)
    wide = torch.promote_types(dtype, torch.float32)
    expected = zip(*(body(x[name].double(), y[name].double()) for name in x.names))
    for result, column in zip(fp.rule(body)(x, y), expected):
        assert result.dtype == (wide if column[0].is_floating_point() else torch.int64)
        assert_near(result, torch.stack(column), scale=100)

    @fp.rule
    def standardize(x):
        mean = fp.total(x) / fp.total(x.numel())
        return (x - mean) / (fp.total((x - mean) ** 2) / fp.total(torch.ones_like(x))).sqrt(), fp.total(x.norm())

    result, norms = standardize(x)
    whole = x.to_vector().double()
    assert_near(result.to_vector(), (whole - whole.mean()) / whole.std(correction=0))
    assert_near(norms, sum(x[name].double().norm() for name in x.names))


@pytest.mark.parametrize("forced", ["", "avx2"] if platform.machine() == "x86_64" else [""])
def test_short_rows_are_reduced_and_broadcast_exactly(forced, monkeypatch):
    def spread(x, y):
        x.copy_(y.sum(-1, keepdim=True) - 3 * y.sum(-2, keepdim=True) + y.amax(-1, keepdim=True) * y.amax(-2, True))

    monkeypatch.setenv("FLATPARAMS_CPU", forced)
    shapes = [(2100, 3, 3), (700, 5, 5), (400, 7, 7), (300, 2, 7), (33, 4, 2), (129, 9, 6)]
    given = {str(at): torch.randint(-99, 99, shape).float() for at, shape in enumerate(shapes)}
    given["0"][1234, 1, 2] = math.nan
    fp.rule(spread)(found := fp.Vector(bag(*shapes)), given)
    for name, y in given.items():
        spread(expected := torch.empty_like(y), y)
        assert_same(found[name], expected)


def test_nan_reaches_every_reduction(on):
    x = fp.Vector({"a": torch.ones(3000, device=on), "b": torch.ones(2, device=on)})
    x["a"][2100] = math.nan
    for result in fp.rule(lambda x: (x.max(), x.min(), x.sum()))(x):
        assert result.isnan().tolist() == [True, False]


def test_a_total_is_shared_by_branches_and_dtypes(on):
    @fp.rule
    def body(x):
        scaled = x / x.norm() if x.ndim > 1 else x
        x /= fp.total(scaled * scaled)

    x = fp.Vector({"a": torch.randn(3, 4, device=on), "b": torch.randn(5, device=on).double()})
    expected = x.to_vector() / (1 + x["b"].square().sum())
    body(x)
    assert_near(x.to_vector().float(), expected)


def philox(counter, key):
    """Philox4x32-10 from its paper, on Python's integers."""
    for _ in range(10):
        a, b = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [b >> 32 ^ counter[1] ^ key[0], b & 0xFFFFFFFF, a >> 32 ^ counter[3] ^ key[1], a & 0xFFFFFFFF]
        key = [key[0] + 0x9E3779B9 & 0xFFFFFFFF, key[1] + 0xBB67AE85 & 0xFFFFFFFF]
    return counter


def test_uniform_noise_is_philox(on):
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's known answer
    x = fp.Vector({"w": torch.zeros(2051, device=on)})
    key, seed = x._weights.layout.keys[0], 0xDEADBEEF_12345678
    words = [word for i in range(513) for word in philox([i, key >> 32, key % 2**32, 0], [seed % 2**32, seed >> 32])]
    assert fp.rule(lambda x: torch.rand_like(x))(x, seed=seed)["w"].tolist() == [
        (word >> 8) / 2**24 for word in words[:2051]
    ]


def test_noise_depends_on_seed_name_and_logical_position_alone(on):
    reference = bag((4, 3, 2, 2), (2100,), (2100,))
    with fp.engine("eager"):
        expected = fp.flatten(reference).zero_().perturb_(1.0, seed=7)
    flat = fp.flatten(
        bag((4, 3, 2, 2), (2100,), (2100,), device=on).to(memory_format=torch.channels_last), align=64
    ).zero_()
    before = torch.get_rng_state()
    flat.select("2").perturb_(1.0, seed=7)
    flat.select("0", "1").perturb_([0.25, 0.75], seed=[7, 7])
    assert torch.equal(before, torch.get_rng_state())
    assert_near(flat.to_vector(), expected.to_vector())
    assert abs(np.corrcoef(flat["1"].cpu(), flat["2"].cpu())[0, 1]) < 0.1


@pytest.mark.parametrize(("dtype", "start"), [(torch.bfloat16, 1.0), (torch.float16, -1.0), (torch.float16, 2.0**-20)])
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(on, dtype, start):
    x = fp.Vector({"x": torch.full((8192,), start, dtype=dtype, device=on)})
    beyond = torch.nextafter(x["x"][0].cpu(), torch.tensor(start * 2, dtype=dtype)).item()
    x += 0.3 * (beyond - start)
    assert set(x["x"].tolist()) == {start, beyond}
    assert abs((x["x"] == beyond).double().mean() - 0.3) < 4 * math.sqrt(0.21 / 8192)
    kept = torch.tensor([math.inf, -math.inf, math.nan, 0.0, 3.0, torch.finfo(dtype).max], dtype=dtype, device=on)
    assert_same(fp.Vector({"x": kept}).mul_(1.0)["x"], kept)


@pytest.mark.parametrize("count", [1, 3, 8, 16, 20, *([] if INTERPRETED else [130])])
def test_stacks_are_folded_and_ranked(on, count):
    longest = (2100 if count < 8 else 70) if INTERPRETED else 16500
    sources = vectors([(0,), (5, 7), (longest,)], torch.float32, on, count)
    stacked = torch.stack([source.to_vector() for source in sources]).double()
    out = fp.average(sources, weights=range(1, count + 1))
    weights = torch.arange(1, count + 1, dtype=torch.float64, device=on)
    assert_near(out.to_vector(), weights @ stacked / weights.sum())
    low, high = count // 3, count - count // 4

    def middle(out, stack):
        out.copy_(ranked_sum(stack, low, high))

    Routine(middle, stack=1).run(tuple(vector._weights for vector in (out, *sources)), [{}])
    assert_near(out.to_vector(), stacked.sort(0).values[low:high].sum(0))


def test_buffers_of_any_dtype_are_copied_exactly(on):
    model = bag((3,), device=on)
    for index, dtype in enumerate([torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.complex128]):
        model.register_buffer(f"b{index}", torch.arange(250, 290).to(on, dtype))
    model.register_buffer("large", torch.tensor([2**62 + 1], device=on))
    assert_same(fp.flatten(model).snapshot(), model)
    assert_same(fp.average([model, model]), model)


def test_a_reduction_waits_for_a_pass_that_reads_its_input_anyway(on):
    def body(p, g, total=fp.total):
        scaled = g / total(g * g)
        p -= scaled * p.norm() / (p + scaled).norm()

    p, g = vectors([(70,)], torch.float32, on, 2)
    expected = p["0"].clone()
    body(expected, g["0"], torch.sum)
    fused = fp.rule(lambda p, g: body(p, g))
    assert "3 passes, 24 bytes per element" in fused.explain(p, g)
    fused(p, g)
    assert_near(p["0"], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (9, 10), (9, 11), (2, 17), (1, 19), (0, 19)])
def test_ranks_with_ties_zeros_and_infinities(on, dtype, low, high):
    choices = torch.tensor([-math.inf, -2.0, -1e-30, -0.0, 0.0, 1.0, 1.0, 3.0, math.inf], dtype=dtype)
    # Later columns have fewer of the values, so that whole ranges of ranks tie.
    stacked = choices[(torch.rand(19, 45) * torch.linspace(9, 1, 45)).long().add(torch.arange(45)) % 9].to(on)
    out, *sources = (fp.Vector({"x": row}) for row in (stacked[0], *stacked))

    def middle(out, stack):
        out.copy_(ranked_sum(stack, low, high))

    Routine(middle, stack=1).run(tuple(vector._weights for vector in (out, *sources)), [{}])
    assert_near(out["x"], stacked.double().sort(0).values[low:high].sum(0))
