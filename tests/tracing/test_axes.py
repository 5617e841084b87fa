"""Reductions along axes, broadcasts, views and stages mean what they do in the plain loop, on every engine."""

import os
import random

import pytest
import torch
from meaning import assert_means_its_loop, traces, vectors, written
from support import INTERPRETED, assert_near, assert_same, bag

import flatparams as fp

MATRICES = [(3, 5), (3, 5), (6, 4), (4, 4)]
ANY = [(3, 5), (4, 1), (1, 1), (2, 3, 2, 2), (5, 4, 3, 3), (4, 2, 2)]

# These need no stage, and one trace serves every shape of a pattern.
FUSED = [
    "p -= g.mean(-1, keepdim=True) * m.sum(0) + g.amax((0, 1), keepdim=True)",
    "r, c = g.square().mean(-1, True), g.square().mean(-2, True);; p -= g * (r * c / r.mean(-2, True)).rsqrt()",
    "p *= (k / p.norm(2, dim=tuple(range(1, p.ndim)), keepdim=True)).clamp(max=1)",
    "m.lerp_(g, k);; p -= (m.flatten(1) / m.flatten(1).norm(dim=1, keepdim=True)).view_as(p)",
    "p += g.max(0, keepdim=True).values + g.min(dim=-1)[0][..., None] + (g > 0).sum(0) + (g > 1).any(1, True)",
    "p += g.var(0, correction=0) + F.normalize(g, dim=0) + g.renorm(2, 0, k)",
    "p += F.cosine_similarity(g.reshape(g.shape[0], -1), m.reshape(len(m), -1)).view(-1, *[1] * (p.ndim - 1))",
    "p += (g.transpose(0, 1) * m.sum(0)[:, None]).transpose(1, 0);; return p.sum(0).norm(), m.sum(1).amax()",
    "p += torch.where(g.sum(0) > 0, g, m.mean(1, keepdim=True)) + g.sum(keepdim=True, dim=None)",
    "p.transpose(0, -1).mul_(g.transpose(0, -1).sum(0))",
    "mask = g > 0;; p[mask] -= k * g[mask] / m[mask].norm();; m[m > p] = torch.where(g[m > p] > 0, 1.0, p[m > p])",
    "top = g >= g.amax(0);; x = g.sum(0);; x[x > 0] *= 2;; p += x + m[top].mean() + m[top].min() + (p > 0)[top].sum()",
    "x = torch.zeros(p.shape[-1]);; x += g.flatten(0, -2).sum(0);; p += x.expand_as(p)",
]
STAGED = [
    "p += g @ g.T @ m",
    "p.addmm_(g @ m.T, g, alpha=-k, beta=k)",
    "p += torch.sin(g) + g.cumsum(1) + g.softmax(0) + g // 1 + g % 2 + g.round(decimals=1) + g.median()",
    "p += (torch.eye(len(p)) + torch.arange(len(p)).diag()) @ g + torch.tensor([1.0, k]).sum()",
    "e, q = torch.linalg.eigh(g.T @ g + torch.eye(p.shape[1]));; p += g @ (q * e.rsqrt()) @ q.mT",
    "u, s, v = torch.linalg.svd(g, full_matrices=False);; p += u @ v;; return s[0], torch.linalg.norm(g, 'nuc')",
    "found = torch.linalg.qr(g);; p += found.Q @ found.R",
    "p[0] += g[1];; p[:, ::2] = k;; m[1:, 1:].mul_(g[:-1, :-1]);; m[0, 0] += p[1, 1];; m.diagonal().add_(1)",
    "p[:, g[0].argsort()] = m;; m[g.sum(1) > 0] = 0;; p += g[[0]] + g[g.max(1).indices % 3, 0][:, None]",
    "a, b = g.chunk(2, 1);; p += torch.cat([b, a], 1) + torch.stack([g, m]).amax(0) + g.flip(0)",
    "top = g.abs().topk(2, dim=1);; p.scatter_(1, top.indices, top.values)",
    "p += torch.fft.ifft(torch.fft.fft(g) * 2).real + torch.fft.fft(g).abs()",
    "p += torch.einsum('ij,kj,kl->il', g, m, g) + torch.outer(g[:, 0], m[0]) + (g @ m[0])[:, None]",
    "p -= fp.orthogonalize(g) + fp.orthogonalize(m.T, 3, 'polar_express', eps=k).T",
    "x = g.clone();; x.t_().unsqueeze_(0);; torch.sin(x[0].T, out=m);; m.tril_();; p.copy_(p.flip(1))",
    "p += g[g.norm(dim=1).argmax()] + m.narrow(1, (g[0, 0] > 0).long(), 1) + F.one_hot(g.argmax(1), p.shape[1])",
    "p += torch.fake_quantize_per_channel_affine(g, g.abs().amax(1) / 7, torch.zeros(len(g)).int(), 0, -8, 7)",
    "p += (g.view(torch.int32) >> 23 & 0xFF) + g.to(torch.float8_e4m3fn).float() + F.softplus(g, beta=k)",
    "x = g.T.contiguous().mul_(2);; p[1].contiguous().add_(1);; m.T.reshape(-1).zero_();; p += x.T",
    "i = g[:, 0].argmax();; p[i] = p[i] + m[0] * (g.layout == torch.strided) * (g.is_cpu != g.is_cuda)",
    "p += g.sin() * (str(p.shape) == 'torch.Size([6, 4])') + len(f'{p.shape[1:]}{tuple(g.shape)}')",
    "y = torch.empty(0);; torch.mm(g, g.T, out=y);; p += y @ m",
    "p += g @ torch.ones(g.shape[1], 1) + torch.zeros(*g.shape) + torch.rand(g.size(0), 2).sum(1, True) * 0",
    "p *= max(k, m[:1, :1]) + math.tanh(g[:1, 0]) + float(g[0, :1]) + m[:1, 1].item()",
    "x = g / g.norm();; for _ in range(3): x = 1.5 * x - 0.5 * x @ x.T @ x;; p -= x",
]


def lying(shapes, layout=torch.contiguous_format, **options):
    operands = [bag(*shapes, **options) for _ in range(3)]
    for parameter in (parameter for module in operands for parameter in module if parameter.ndim == 4):
        parameter.data = parameter.data.contiguous(memory_format=layout)
    return list(map(fp.flatten, operands))


@pytest.mark.parametrize("source", FUSED)
def test_axes_fuse(on, source):
    rule = fp.rule(written(source))
    operands = lying(ANY, device=on)
    assert "  stage" not in rule.explain(*operands)
    assert_means_its_loop(rule, operands, steps=4)
    operands = lying([(7, 6, 3, 3), (6, 2, 3, 5)], torch.channels_last, device=on)
    assert "copied first" not in rule.explain(*operands)
    assert_means_its_loop(rule, operands, steps=4)


@pytest.mark.parametrize("source", FUSED)
def test_axes_over_many_strands(source):
    shapes = [(301, 70), (130, 41, 3, 3), (3, 17000), (9, 50, 90), (5000, 9)]
    assert_means_its_loop(written(source), lying(shapes, dtype=torch.float64), steps=2000)


@pytest.mark.parametrize("source", STAGED)
def test_any_other_function_is_a_stage(on, source, monkeypatch):
    rule, operands = fp.rule(written(source)), vectors(shapes=MATRICES, device=on)
    assert_means_its_loop(rule, operands, steps=20)
    seen = traces(monkeypatch)
    rule(*operands, rounding="nearest")
    assert not seen


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(on, dtype):
    source = "m.lerp_(g, k);; p -= m @ (m / m.norm(dim=0)).T @ g.T.T;; p += (g.half() * 2).amax(0);; return p.T.T"
    assert_means_its_loop(written(source), vectors(shapes=MATRICES, dtype=dtype, device=on), steps=4)


@pytest.mark.parametrize(
    "shape", [(0, 3), (3, 0), (1, 17), (2049, 3), (37, 1031), (3, 20000), (700, 5, 3, 3), (2, 130, 129)]
)
def test_awkward_sizes(on, shape):
    source = "p += g.sum(0) * m.mean(-1, True).nan_to_num() + g.square().mean(-2, True).nan_to_num() + m.sum()"
    assert_means_its_loop(written(source), vectors(shapes=[shape], dtype=torch.float64, device=on), steps=2000)


def test_a_sum_of_no_rows_is_zero(on, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda *args, empty=torch.empty, **kwargs: empty(*args, **kwargs).fill_(7))
    assert_means_its_loop(
        written("p += g[:0].sum(0) + (m[:, :0] + 1).sum(1, True)"), vectors(shapes=[(3, 9)], device=on)
    )


def test_a_large_model_goes_through_its_passes_a_parameter_at_a_time():
    shapes = [(300_000,), *[(20_000,), (17,), (0,)] * 12, (70_001,)]
    source = "m += g / g.norm();; p += m * (m - m.sum()).square().sum().tanh();; return p.sum(), g.norm()"
    assert_means_its_loop(written(source), vectors(shapes=shapes, dtype=torch.float64), steps=10**4)


def test_a_maximum_along_an_axis_keeps_nan(on):
    operands = vectors(shapes=[(40, 70)], device=on)
    operands[1]["0"][3, 5] = operands[1]["0"][39, 69] = torch.nan
    assert_means_its_loop(written("p += g.amax(0);; m += g.amin(1, True)"), operands)


def test_one_vector_may_be_passed_twice(on):
    p, g = vectors(2, [(40, 40), (3, 3)], device=on)
    assert_means_its_loop(written("p += m.T * m.sum(0) + g"), [p, g, p], steps=4)


def test_operands_may_lie_in_any_order(on):
    p, g, m = vectors(shapes=[(40, 24), (9, 30)], device=on)
    turned = fp.Vector({name: g[name].T.contiguous().T for name in g.names})
    gapped = fp.Vector({name: m[name].repeat(1, 2)[:, ::2] for name in m.names})
    for operands in ([p, turned, gapped], [turned, p, gapped]):
        assert_means_its_loop(
            written("m += g.sum(0);; p += m * g.mean(1, True) @ (g.T @ g).tanh()"), operands, steps=200
        )


def test_each_row_is_rounded_with_bits_of_its_own(on):
    p = fp.Vector({"p": torch.ones(128, 200, dtype=torch.bfloat16, device=on)})
    fp.rule(lambda p: p.add_(p.mean(1, True), alpha=2**-9).sum())(p)
    assert p["p"].double().mean().item() == pytest.approx(1 + 2**-9, abs=2**-13)
    assert len(p["p"].float().unique(dim=0)) == 128


def test_noise_is_the_same_beside_a_reduction(on):
    p, g, m = lying([(5, 6, 3, 3), (9, 7)], torch.channels_last, device=on)
    fp.rule(written("m.copy_(torch.randn_like(g))"))(p, g, m, seed=1)
    fp.rule(written("x = torch.randn_like(g);; p.copy_(x - x.mean(0))"))(p, g, m, seed=1)
    for name in p.names:
        assert_near(p[name], m[name] - m[name].mean(0))


def test_totals_come_before_and_after_stages(on):
    def body(p, g):
        g = g / fp.total(g * g).sqrt()
        u = g @ g.T @ g if g.ndim > 1 else g
        scale = fp.total((u.sum(-1, keepdim=True) * g).abs())
        p -= u / scale * g.amax(0)
        return scale

    p, g = vectors(2, [*MATRICES, (5,)], dtype=torch.float64, device=on)
    before, unit = p.clone(), [each / g.norm() for each in map(g.__getitem__, g.names)]
    updates = [each @ each.T @ each if each.ndim > 1 else each for each in unit]
    scale = sum((u.sum(-1, keepdim=True) * each).abs().sum() for u, each in zip(updates, unit))
    assert_near(fp.rule(body)(p, g), scale)
    for name, u, each in zip(p.names, updates, unit):
        assert_near(p[name], before[name] - u / scale * each.amax(0))


def random_value(rng, depth):
    """An expression that broadcasts to the parameter's shape, which has two axes or more."""
    if not depth:
        return rng.choice(["p", "g", "m", "g.tanh()"])
    a, b, axis = random_value(rng, depth - 1), random_value(rng, rng.randrange(depth)), rng.choice([0, 1, -1, -2])
    whole = f"({a}).expand_as(p)"
    return rng.choice(
        [
            f"({a} {rng.choice('+-*')} {b})",
            f"torch.where({a} > k, {b}, 0.5)",
            f"{whole}.{rng.choice(['mean', 'amax', 'amin'])}({axis}, keepdim=True)",
            f"({a}).norm(dim=(0, -1), keepdim=True).tanh()",
            f"({a} - ({b}).mean())",
            f"({a}).mean(0).expand_as(p)",
            f"({whole}.mT * ({b}).mT.mean({axis}, True)).mT",
            f"({whole} @ (g.mT @ ({b}).expand_as(p)).tanh())",
            f"{whole}.flatten(1).mean(1).view(-1, *[1] * (p.ndim - 1))",
            f"{whole}.flip({axis})",
            f"({a})[..., :1]",
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 4 if INTERPRETED else 12))))
def test_random_rules(on, seed):
    rng = random.Random(seed)
    lines = [f"{rng.choice('pm')}.{rng.choice(['add_', 'mul_'])}(({random_value(rng, 2)}) + 0)" for _ in range(3)]
    shapes = [tuple(rng.choice([1, 2, 3, 4, 6, 17]) for _ in range(rng.choice([2, 2, 3, 4]))) for _ in range(3)]
    shapes += [] if INTERPRETED else [(rng.randrange(150, 300), *rng.choice([(97,), (24, 3, 3), (5, 16)]))]
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    operands = lying([*shapes, shapes[0]], layout, dtype=torch.float64, device=on)
    assert_means_its_loop(written(";; ".join([*lines, "return p.mean(0).amax()"])), operands, steps=10**5)


@pytest.mark.parametrize("axes", [f"{FUSED[1]};; m += p.amax(0)", FUSED[2], "p += g / g.abs().max()"])
def test_the_result_does_not_depend_on_the_threads(axes):
    rule = fp.rule(written(f"{axes};; m += p / p.norm();; p += m / fp.total(m * m) / m.std()"))
    start, results, threads = (
        vectors(shapes=[(1900, 301), (64, 64), (300, 40, 3, 3), (70, 300)]),
        [],
        torch.get_num_threads(),
    )
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append([each.clone() for each in start])
            rule(*results[-1])
    finally:
        torch.set_num_threads(threads)
    for other in results[1:]:
        assert_same([each.to_vector() for each in other], [each.to_vector() for each in results[0]])
