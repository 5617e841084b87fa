"""Each way of spelling a torch function in a rule gives what torch gives, in value and in dtype."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from meaning import SHAPES, assert_means_its_loop, vectors, written
from support import INTERPRETED, assert_same

import flatparams as fp
from flatparams.tracing.functions import FUNCTIONS

EXPRESSIONS = {
    "operators": "p + 1, 1 - p, -p, +p, abs(p), k * p, p / k, k / p, p ** 2, p ** 3.0, p ** -1, 2 ** p, k ** p, "
    "p.abs() ** k, p ** step, p.abs() ** (1 / 3), p.abs() ** g, np.float32(2.5) * p, p * np.float64(0.1), p * True",
    "keywords": "torch.add(p, g, alpha=k), torch.sub(p, other=g, alpha=2), torch.rsub(p, g), torch.mul(input=p, "
    "other=g), torch.div(p, g, rounding_mode=None), p.lerp(end=g, weight=k), torch.lerp(p, g, m.sigmoid()), "
    "torch.addcmul(p, g, m, value=-k), p.addcdiv(tensor1=g, tensor2=m.exp()), torch.pow(p, exponent=2)",
    "limits": "p.clamp(min=k), p.clamp(max=g), torch.clip(p, -k, k), p.clamp(1, -1), p.clamp_min(0), p.clamp_max(k), "
    "p.clamp(-g.norm(), g.abs()), torch.max(p, g), p.min(g), torch.max(p, torch.tensor(k)), torch.fmax(p.log(), g), "
    "torch.fmin(p, g.log()), p.relu(), F.relu(p), F.hardtanh(p), F.softshrink(p, k), (1 / p.relu()).nan_to_num(), "
    "torch.nan_to_num(p.log(), nan=k), p.copysign(g), p.copysign(-1)",
    "masks": "(p > 0) & (g < k), (p >= g) | ~(m <= 0), (p > 0) ^ (g != m), (p > 0) * (g > 0), (p > 0) + (g > 0), "
    "(p > 0) == (g > 0), (p > 0) > (g > 0), (p > 0) * g, (p > 0) * 2 - 1, (p > 0) / 2, (p > 0).float() - 0.5, "
    "(p > 0) & (k > 0), p.sign() == g.sign(), torch.logical_and(p.relu(), g), p.signbit(), (1 / p.relu()).isposinf()",
    "where": "torch.where(p > 0, g, m), torch.where(p > 0, 1, 0), torch.where(p > 0, k, 0.0), p.where(g > 0, 0), "
    "torch.where(p.sum() > 0, g, k), torch.where(p > 0, g.norm(), m.max()), p.masked_fill(g > 0, k), "
    "torch.where(condition=p > 0, input=g, other=m), torch.where(p.norm() > 2, p.norm(), 1.0)",
    "casts": "p.double() / 3, p.to(torch.float64), p.to(dtype=torch.float16), p.type(torch.int64), (p * 9).int() * 2, "
    "(p * 9).long() ** 2, (p * 9).long() / 2, p.relu().bool(), (p > 0).to(g.dtype), (p > 0).type_as(g), (p > 0).to(g), "
    "p.to(g.device), p.to(device=g.device, dtype=torch.float64), p.view(-1) * g.double().sum(), p.double() * g.max(), "
    "p.sum().long(), (p * 9).to(torch.int8) * 50, (p > 0).to(torch.uint8) - 1",
    "16 bits": "p.bfloat16() * g.bfloat16(), p.half() + g.half(), p.bfloat16() * g, p.half() * g.bfloat16(), "
    "p.bfloat16() * k, p.view(-1).bfloat16() * g.norm(), p.bfloat16().sum(), p.half().mean(), p.bfloat16().norm(), "
    "(p.half() * 1e5).isinf(), torch.full_like(p.bfloat16(), 0.1) == 0.1, (p.bfloat16() + 256).float() - 256",
    "new tensors": "torch.zeros_like(p), torch.ones_like(p, dtype=torch.bool), torch.full_like(p, k), "
    "torch.zeros(p.shape, device=p.device), torch.ones(p.size(), dtype=p.dtype), torch.full(p.shape, k), "
    "p.new_ones(p.shape), p.new_full(p.shape, 2), p * p.new_tensor(k), p * torch.ones(()), p * torch.tensor(2), "
    "torch.zeros_like(p, memory_format=torch.preserve_format), g.norm().expand_as(p), p + torch.as_tensor(k)",
    "reductions": "p.sum(), torch.mean(p), p.max(), torch.min(p), p.amax(), p.abs().amin(), (p * 9).long().min(), "
    "p.var(False), p.std(unbiased=False), p.var(correction=0), (p > 0).sum(), (p > 0).float().mean(), (p > 1).any(), "
    "(p > -2).all(), (p > 1).max(), (p > -2).min(), p.relu().count_nonzero(), p.sum(dtype=torch.float64), "
    "p.sum().sum()",
    "norms": "p.norm(), torch.norm(p, p=1), p.norm(3), p.norm('fro'), p.norm(float('inf')), p.norm(-math.inf), "
    "p.relu().norm(0), torch.linalg.norm(p), torch.linalg.vector_norm(p, ord=1), torch.linalg.norm(p.flatten(), 1), "
    "torch.dist(p, g), torch.dot(p.flatten(), g.reshape(-1)), p.pow(2).mean().sqrt(), p.norm() / p.numel() ** 0.5",
    "shapes": "p.ndim, p.dim(), len(p.shape), p.numel(), torch.numel(p), p.shape.numel(), math.prod(p.shape[1:]), "
    "p.size(0) if p.ndim else 0, p.shape[-1] if p.ndim else 0, p.shape == g.shape, p.flatten().ndim, "
    "len(p.view(-1)), (p.ravel() * 2).size(0), p.flatten().view_as(g).ndim, p.view(p.numel()).reshape(g.shape) + g, "
    "p.sum().ndim, p.sum().numel(), p.flatten().float().clone().shape[0]",
    "numbers": "math.sqrt(k) * p, math.cos(math.pi * step / 7), math.log(step, 2), math.floor(k * 10), max(k, 0.5), "
    "min(1, step / 10, k), abs(-k), round(k * 7), step // 2, step % 2, divmod(step, 2)[0], 1 << step, float(step), "
    "int(k * 10), bool(k), pow(k, 2), np.sqrt(k), np.float32(2) * k, sum([k, step]), max((k, step)), k > 0 and step, "
    "np.mean([k, step]), np.clip(k, 0, 0.1), step.bit_length()",
    "reduced numbers": "math.sqrt(p.abs().sum()), max(p.norm(), 2.0), min(1.0, p.sum().log()), p.norm().item() * 2, "
    "float(p.mean()) * g, int(p.sum()), math.fabs(p.sum()), abs(p.sum().item()), math.isfinite(p.sum().log()), "
    "(p.norm().item() > 0) + (p.norm().item() > 1)",
    "types": "isinstance(p, torch.Tensor), torch.is_tensor(p), torch.is_tensor(k), isinstance(k, float), "
    "isinstance(step, (int, float)), isinstance(k, int | str), isinstance(k, numbers.Real), type(k) is float, "
    "type(p) is torch.Tensor, isinstance(p.sum().item(), float), p.dtype == torch.float32, p.is_floating_point(), "
    "torch.is_complex(p), p.is_sparse, p.is_cuda == (p.device.type == 'cuda'), torch.finfo(p.dtype).eps",
    "exact powers": "(2 ** (p * 30).round()).log2().floor(), (10 ** (p * 3).round().abs()).log10().floor(), "
    "(p * 9).round().exp2(), p.atan(), torch.special.expit(p), F.tanh(p), (p * 9).frac(), p.fix()",
}
STATEMENTS = [
    "p += g;; p -= 1;; p *= k;; p /= 3;; p **= 2;; m.mul_(k).add_(g, alpha=1 - k).clamp_(-1, 1).abs_().sqrt_().neg_()",
    "p.data.add_(g);; p.data -= k * m;; m.detach().mul_(2);; g[...] = m;; g.contiguous().add_(1)",
    "old = p.data;; p.data = p.data - g;; m.copy_(old)",
    "x = p * 2;; p.data = x;; x += 1",
    "old = p;; kept = p.clone();; p += 1;; m.copy_(old - kept)",
    "p.view(-1).add_(g.view(-1));; torch.as_tensor(m).zero_();; g.to(g.dtype, copy=True).zero_()",
    "torch.add(p, g, out=p);; torch.maximum(m, g, out=m);; F.relu(g, inplace=True);; torch.clamp_(p, max=1)",
    "p[g > 0] = 0;; m[m < 0] = g.mean();; g.masked_fill_(p == 0, k)",
    "p.fill_(k);; m.fill_(g.norm());; g.copy_(g > 0)",
    "p.copy_(g.sum());; torch.nn.init.zeros_(m);; p += g",
    "mask = p > 0;; mask &= g > 0;; mask.logical_not_();; x = mask.float();; x.div_(x.mean().clamp_(min=0.1));; p *= x",
    "x = g.clone();; x.gt_(0);; p *= x;; y = g.bfloat16();; y += 256;; m.copy_(y)",
    "a = g.norm();; b = a;; b += 1;; p *= a",
    "a = g.norm().item() * 2;; b = a;; b += 1;; p *= a",
    "a = k;; a *= 2;; p *= a + k",
    "total = torch.zeros((), device=p.device);; total += g.sum();; total += torch.ones(1).item();; p += total",
    "p -= p.mean();; p /= p.norm() + 1;; m += p.max();; g.copy_(m - m.min())",
    "p.lerp_(g, k);; m.copy_(p.clone().sub_(g).norm());; g += m",
    "for _ in range(step):;;     p.lerp_(g, 0.5)",
    "with torch.no_grad():;;     p += g",
    "g = g + k * p;; g = g.data;; p -= g",
    "x = g * 2;; g = g / 2;; if step > 5:;;     p -= g;; m += x",
    "try:;;     p *= 1 / (step - 3);; except ZeroDivisionError:;;     p *= 2",
]


@pytest.mark.parametrize("group", EXPRESSIONS)
def test_expressions(on, group):
    # Triton's interpreter takes seconds for each shape that a rule looks at.
    operands = vectors(shapes=SHAPES[:1] if INTERPRETED else SHAPES, device=on)
    assert_means_its_loop(written(f"return {EXPRESSIONS[group]}"), operands, steps=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("source", STATEMENTS)
def test_statements(device, source, dtype):
    assert_means_its_loop(written(source), vectors(dtype=dtype, device=device))


NAMES = st.sampled_from("pgmxy")
SHARING = ["{}", "{}.data", "{}.detach()", "{}.clone()", "{}.float()", "{}.view(-1).view_as(p)", "{}[...]", "({} / 2)"]
WRITES = ["{} += {}", "{}.copy_({})", "{}.data.lerp_({}, 0.25)", "{}.sub_({}.mean())", "torch.neg({1}, out={0})"]
sources = st.builds(str.format, st.sampled_from(SHARING), NAMES)
bindings = st.builds("{} = {}".format, st.sampled_from("xy"), sources)
writes = st.builds(str.format, st.sampled_from(WRITES), NAMES, sources)


@given(st.lists(bindings | writes, max_size=6), st.sampled_from([(0, 1, 2), (0, 0, 1), (0, 1, 0), (0, 1, 1)]))
def test_views_copies_and_repeated_vectors(lines, positions):
    """One Vector passed twice may be refused, but nothing may differ from the loop."""
    torch.manual_seed(0)
    operands = vectors(shapes=[(3, 5), (7,)])
    try:
        body = written(";; ".join(["x, y = p * g, m", *lines, "return x"]))
        assert_means_its_loop(body, [operands[position] for position in positions], steps=6)
    except ValueError as error:
        assert len(set(positions)) < 3 and "share memory" in str(error)


UNARY = "abs neg sign sqrt rsqrt square reciprocal exp exp2 expm1 log log2 log10 log1p tanh sigmoid atan floor ceil"
UNARY += " round trunc frac relu nan_to_num"
BINARY = "add sub mul div pow atan2 copysign lt le gt ge eq ne logical_and logical_or logical_xor"


@pytest.mark.parametrize(("names", "other"), [(UNARY, ""), (BINARY, "g")])
def test_as_function_method_and_in_place_method(names, other):
    forms = (f"torch.{n}(p, {other}), p.{n}({other}), p.clone().{n}_({other})" for n in names.split())
    for batch in zip(*[forms] * 8):
        assert_means_its_loop(written(f"return {', '.join(batch)}"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_and_powers_are_exact_where_they_can_be(on, dtype):
    n = torch.arange(-120, 121, dtype=dtype, device=on)
    twos = torch.tensor([2.0**i for i in range(-120, 121)], dtype=dtype, device=on)
    tens = torch.tensor([10.0**i for i in range(11 if dtype == torch.float32 else 23)], dtype=dtype, device=on)
    results = fp.rule(lambda n, x: (2**n, n.exp2(), x.log2()))(fp.Vector({"x": n}), fp.Vector({"x": twos}))
    assert_same([result["x"] for result in results], [twos, twos, n])
    assert fp.rule(lambda x: x.log10())(fp.Vector({"x": tens}))["x"].tolist() == list(range(len(tens)))


def test_the_reference_lists_every_function():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "rules.md").read_text()))
    assert {name.removeprefix("linalg_").rstrip("_") for name in FUNCTIONS} <= {word.rstrip("_") for word in words}
