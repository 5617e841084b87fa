"""The contract of a rule, against a loop over the real tensors: the same result, or RuleError and nothing written."""

import copy
import runpy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from meaning import FORMS, assert_keeps_contract, assert_means_its_loop, written
from support import assert_same

import flatparams as fp

UNFUSED = "bool(g.sum());; "
forms = st.sampled_from(FORMS)

# Views and copies

NAMES = st.sampled_from("pgmxy")
SHARING = "{} {}.data {}.clone() {}.float() {}.to(torch.float32) {}.type(torch.float32) {}.double() {}.type_as(m)"
SHARING += " {}.contiguous() {}.flatten().view(p.shape) {}.reshape(-1).reshape_as(p) {}.to(p.device) (-{}).float()"
SHARING += " torch.as_tensor({},dtype=torch.float32) {}.contiguous(memory_format=torch.contiguous_format)"
sources = st.builds(str.format, st.sampled_from(SHARING.split()), NAMES)
bindings = st.builds("{} = {}".format, st.sampled_from("xy"), sources)
writes = st.builds(
    str.format, st.sampled_from(["{} += {}", "{}.copy_({})", "{}.mul_(2)", "{}.sub_({})"]), NAMES, sources
)


@given(st.lists(bindings | writes, max_size=5), forms, st.booleans())
def test_views_and_copies(lines, form, fallback):
    body = written(UNFUSED * fallback + ";; ".join(["x, y = -g, m", *lines, "p += x", "m -= y"]))
    with fp.engine("eager"):
        assert_keeps_contract(body, form, fallback=fallback)


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "source",
    [
        "old = p.float();; p -= g;; m.copy_(p.float() - old)",
        "u = g.float();; u.mul_(2);; p -= u",
        "g.type_as(p).add_(1);; m.to(p.device).add_(1)",
        "g.to(p.dtype).add_(1);; p += 1",
        "u = g * 2;; v = u.to(torch.float32);; v += 1;; p -= u",
        "u = g.clone().flatten();; u += 1;; p += u.view(p.shape)",
        "p += g.flatten().dot(m.reshape(-1)).sign()",
    ],
)
def test_a_cast_copies_where_torchs_does(source, form, fallback):
    assert assert_keeps_contract(written(UNFUSED * fallback + source), form, fallback=fallback)


@pytest.mark.parametrize(
    "source",
    [
        "u = g.flatten();; u.mul_(2);; p += u.view(p.shape)",
        "old = p.contiguous();; p += 1;; m.copy_(p - old)",
        "u = g + 1;; u.reshape(-1).zero_();; p += u",
    ],
)
def test_flattening_is_a_view_only_of_contiguous_tensors(source):
    rule = fp.rule(written(source))
    assert [assert_keeps_contract(rule, form) for form in ("float32", "channels_last", "float32")] == [
        True,
        False,
        True,
    ]


def test_a_write_to_a_cast_is_not_lost():
    assert not assert_keeps_contract(written("m += g;; p.bfloat16().sub_(m)"), "bfloat16")


def test_a_branch_that_this_call_does_not_take_does_not_forbid_passing_a_vector_twice():
    @fp.rule
    def accumulate(a, b, *, clear):
        a += b
        if clear:
            b.zero_()

    v = fp.Vector({"x": torch.ones(2)})
    for expected in (2, 4):
        accumulate(v.clone(), v.clone(), clear=True)
        with pytest.raises(ValueError, match="share memory"):
            accumulate(v, v, clear=True)
        accumulate(v, v, clear=False)
        assert v["x"].tolist() == [expected] * 2


# 0-d values

HELD = [
    "g.abs().add(1).clamp(max=k).max()",
    "torch.tensor(k)",
    "g.sum().fill_(k)",
    "g.new_full((), k)",
    "g.sum().abs().add(1).clamp(max=k)",
    "g.sum() * 0 + k",
    "torch.where(g.norm() >= 0, k, g.sum())",
    "torch.zeros(()).add_(k)",
]
TESTS = ["d == k", "d > k", "k <= d", "d != k", "d - k == 0", "(d - k).sign()", "d.item() > k", "float(d) == k"]
TESTS += ["d == torch.tensor(k)", "(d * 10).floor()", "(d * 10).long()", "(d - k).bool()", "max(d, k) > k"]


@given(st.sampled_from(HELD), st.sampled_from(TESTS), st.sampled_from([0.1, 0.7, 1e-6, 0.9, 0.5]))
@example(HELD[0], "max(d, k) > k", 0.1)
def test_comparisons_of_0d_values(value, test, k):
    with fp.engine("eager"):
        assert assert_keeps_contract(written(f"d = {value};; p += {test}"), "float32", k=k)


def test_per_parameter_state_equals_the_number_that_filled_it():
    def rule(p, g, d: fp.PerParameter, *, d0=1e-6, step):
        if step == 1:
            d.fill_(d0)
        p += d == d0

    p = torch.zeros(3, requires_grad=True)
    p.grad, optimizer = torch.ones(3), fp.optim.RuleOptimizer([p], rule)
    for _ in range(3):
        optimizer.step()
    assert p.tolist() == [3, 3, 3]


# Branches on the dtype


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize(
    "test",
    [
        "p.dtype == torch.bfloat16",
        "p.dtype in (torch.float16, torch.bfloat16)",
        "p.dtype is not torch.float32",
        "p.dtype.itemsize == 2",
        "p.dtype == torch.bfloat16 and k",
    ],
)
def test_kahan_summation(test, fallback):
    source = f"if {test}:;;     m += g;; {' ' * 4}old = p.clone();;     p += m;;     m += old - p;; else:;;     p += g"
    body = written(UNFUSED * fallback + source)
    ours = [torch.full((5,), value, dtype=torch.bfloat16) for value in (1, 0.001, 0)]
    theirs, rule = copy.deepcopy(ours), fp.rule(fallback=fallback)(body)
    rule(*(fp.Vector({"x": tensor.clone()}) for tensor in ours), k=0)
    operands = [fp.Vector({"x": tensor}) for tensor in ours]
    for _ in range(20):
        rule(*operands, k=1)
        body(*theirs, k=1)
    assert theirs[2].any()
    assert_same([vector["x"] for vector in operands], theirs)


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "assert p.dtype == torch.float32;; p += g",
        "p += g * (g > 0).to(p.dtype) + torch.finfo(p.dtype).eps",
        "if g.dtype in (torch.float16, torch.bfloat16):;;     g = g.float();; p += g",
        "x = p.float() if p.dtype == torch.bfloat16 else p;; x += g;; if x is not p:;;     p.copy_(x)",
        "x = p.float();; x += g;; p.copy_(x)",
        "p += g.nan_to_num() + torch.finfo(p.dtype).eps * 0 * torch.max(g) * g.min()",
    ],
)
def test_a_rule_that_only_converts_keeps_stochastic_rounding(source, fallback):
    p, g, m = (fp.Vector({"x": torch.full((4096,), value, dtype=torch.bfloat16)}) for value in (1, 2**-10, 0))
    fp.rule(fallback=fallback)(written(UNFUSED * fallback + source))(p, g, m)
    assert p["x"].double().mean().item() == pytest.approx(1 + 2**-10, abs=2**-12)


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "source",
    [
        "p.nan_to_num_()",
        "p.zero_().clamp_(min=torch.finfo(p.dtype).tiny)",
        "p.copy_(torch.nan_to_num(p * 2, 1, 3))",
        "limit = torch.finfo(p.dtype).max;; p.clamp_(-limit, limit)",
        "info = torch.finfo(p.dtype);; p.copy_((4 * p).clamp(info.min / 2, info.max - 1000))",
    ],
)
def test_the_ends_of_the_range_are_those_of_the_16_bit_dtype(source, dtype, fallback):
    body, expected = written(UNFUSED * fallback + source), torch.tensor([1, torch.inf, -torch.inf, 2**14], dtype=dtype)
    p, g, m = (fp.Vector({"x": expected}) for _ in range(3))
    fp.rule(fallback=fallback)(body)(p, g, m)
    body(expected, g["x"], m["x"])
    assert expected.isfinite().all() and torch.equal(p["x"], expected)


# Exceptions

RAISING = ["1 / z", "z ** -1", "k / float(g.sum() * 0)", "int(g.sum() / z)", "round(math.inf + z)", "1 / (step - 3)"]
HANDLERS = ["except (ArithmeticError, ValueError):", "except Exception:", "except:"]


@given(st.sampled_from(RAISING), st.sampled_from(HANDLERS), forms, st.booleans())
def test_exceptions(expression, handler, form, fallback):
    body = written(f"z = (g.sum() * 0).item();; try:;;     x = {expression};; {handler};;     x = 3;; p += x")
    assert assert_keeps_contract(body, form, fallback=fallback) or not fallback


def test_a_division_that_no_handler_covers_fuses():
    source = "with torch.no_grad():;;     x = 2 / (g.sum() * 0 + 1).item();; p += x"
    assert assert_keeps_contract(written(source), "float32")


@pytest.mark.parametrize(
    "source",
    [
        "try:;;     x = 1 if g.sum() < 99 else 2;; except:;;     x = 3;; p += x",
        "try:;;     torch.Generator().manual_seed(step);; except Exception:;;     p += 1;; p += 1",
        "import contextlib;; with contextlib.suppress(ZeroDivisionError):;;     p += 1 / (g.sum() * 0).item();; m += 1",
        "try:;;     x = math.log((g.sum() * 0).item());; except ValueError:;;     x = 3;; p += x",
    ],
)
def test_a_handler_hides_no_refusal(source):
    assert not assert_keeps_contract(written(source), "float32")
    assert assert_keeps_contract(written(source), "float32", fallback=True)


def test_an_error_that_a_real_number_raises_too_may_be_caught():
    source = "try:;;     a, b = step;; except TypeError:;;     a = b = step;; p += a * b"
    assert assert_keeps_contract(written(source), "float32")


# Identity and types

SCOPE = """
import enum, functools, numbers, operator, weakref, numpy as np, torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

def make(model):
    bias, chosen, ids, scales = model.bias, {{model.bias}}, {{id(model.bias)}}, {{model.bias: 2}}
    listed, weak, reference = [model.bias], WeakIdKeyDictionary(scales), weakref.ref(model.bias)
    def test(p, g, k, n):
        return {test}
    class Holder:
        def method(self, *args):
            return test(*args)
    holder, partial, table = Holder(), functools.partial(test), {{"test": test}}
    def rule(p, g, m, *, k=0.5, n=[1, 2]):
        m += g
        p += 1 if {route} else 2
    return rule
"""
IDENTITY = [
    "p not in chosen",
    "id(p) in ids",
    "scales.get(p)",
    "p is not model.bias",
    "bias is p",
    "p is listed[0]",
    "p is listed[len(listed) - 1]",
    "any(p is q for q in listed)",
    "any([q is p for q in listed])",
    "p is model.get_parameter('bias')",
    "(p, g)[k < 0] is (bias if k else None)",
    "operator.is_(p, bias)",
    "p in weak",
    "set(map(id, [p])) & ids",
    "all(map(operator.is_, [p], [bias]))",
    "isinstance(p, torch.FloatTensor)",
    "isinstance(p, (int, torch.FloatTensor))",
    "isinstance(p, tuple([torch.FloatTensor]))",
    "reference() is p",
    "g is bias.grad",
    "p.data_ptr() == bias.data_ptr()",
    "(g.abs().sum().item() > 0) is True",
    "type(p) is nn.Parameter",
    "type(k) is float",
    "holder.method.__self__ is holder and type(g) is Tensor",
]
TYPES = [
    "isinstance(p, Tensor)",
    "isinstance(g * 2, (int, Tensor))",
    "isinstance(p, nn.Parameter)",
    "isinstance(g, nn.Parameter)",
    "isinstance(p.data, nn.Parameter)",
    "isinstance(p if k else g, Tensor)",
    "p.__class__ is nn.Parameter",
    "torch.is_tensor(p)",
    "torch.is_tensor(k)",
    "np.isscalar(k)",
    "isinstance(k, float)",
    "isinstance(k, numbers.Integral)",
    "isinstance(p.ndim, int)",
    "isinstance(g.sum().item(), float)",
    "isinstance(p.shape, torch.Size)",
    "isinstance(n, list)",
    "(p.ndim > 1) is True",
    "(k < 0) is False",
    "n == [1, 2]",
    "[0] + n + [3] == [0, 1, 2, 3]",
    "isinstance(p, int | Tensor)",
    "hasattr(k, 'shape')",
    "n[:1] != [1]",
    "p.dtype is p.dtype",
]
ROUTES = ["{test}", "test(p, g, k, n)", "holder.method(p, g, k, n)", "partial(p, g, k, n)", "table['test'](p, g, k, n)"]


def maker(test, route):
    scope = {}
    exec(SCOPE.format(test=test, route=f"({route.format(test=test)})"), scope)
    return scope["make"]


@pytest.mark.parametrize("test", IDENTITY + TYPES)
def test_identity_and_types_by_every_route(test):
    with fp.engine("eager"):
        for route in ROUTES:
            assert assert_keeps_contract(None, "float32", make=maker(test, route)) or test in IDENTITY


@given(st.sampled_from(IDENTITY + TYPES), st.sampled_from(ROUTES), forms, st.booleans())
def test_with_a_fallback_a_rule_sees_the_real_parameter(test, route, form, optimizer):
    with fp.engine("eager"):
        assert assert_keeps_contract(None, form, fallback=True, optimizer=optimizer, make=maker(test, route))


@pytest.mark.parametrize(
    "source",
    [
        "p += hasattr(k, 'item') + 2 * hasattr(p, 'shape') + getattr(k, 'ndim', 4)",
        "match p:;;     case torch.Tensor():;;         p += 1;; m += 1",
        "p += {float: 1, int: 2}[type(step)] + (math.sqrt in [math.sqrt]) + isinstance(int, type)",
        "x = p;; p += (x is p) + 2 * (p.data is p) + 4 * (p.float() is p)",
    ],
)
def test_other_questions(source):
    assert assert_keeps_contract(written(source), "float32")


# What only the loop can run


def test_the_loop_runs_what_tracing_trips_over():
    @fp.rule
    def inner(p, g):
        p -= g

    def seeded(p, g, m, *, step):
        p += torch.randint(9, p.shape, generator=torch.Generator().manual_seed(step // 200))

    def scheduled(p, g, m, *, rate, step):
        p -= rate(step) * g

    for optimizer in (False, True):
        options = {"fallback": True, "optimizer": optimizer} | ({} if optimizer else {"step": 1})
        assert assert_keeps_contract(seeded, "float32", **options)
        assert assert_keeps_contract(scheduled, "bfloat16", rate=lambda step: 2 * step, **options)
    p, g = (fp.Vector({"x": torch.full((2,), value)}) for value in (3.0, 1.0))
    fp.rule(fallback=True)(lambda p, g: inner(p, g) if g.sum() else None)(p, g)
    assert p["x"].tolist() == [2, 2]
    z = fp.Vector({"x": torch.full((2,), 1j)})
    fp.rule(fallback=True)(lambda z: z.mul_(z))(z)
    assert z["x"].tolist() == [-1, -1]


def test_the_loop_runs_torchs_own_single_tensor_function():
    from torch.optim._adafactor import _single_tensor_adafactor

    def adafactor(p, g, m, *, lr=0.01, step=1):
        options = {"d": 1.0, "beta2_decay": -0.8, "weight_decay": 0.0, "eps1": None, "eps2": 1e-3, "maximize": False}
        state = [None], [None], [m]
        if p.ndim > 1:
            state = [g.mean(-1, keepdim=True) * 0], [g.mean(-2, keepdim=True) * 0], [None]
        count = [torch.tensor(step - 1.0)]
        _single_tensor_adafactor([p], [g], *state, count, None, None, lr=lr, has_complex=False, **options)

    assert_means_its_loop(fp.rule(fallback=True)(adafactor))


@pytest.mark.parametrize(
    "header",
    ["from flatparams import PerParameter as One", "if False:\n    from flatparams import PerParameter as One"],
)
def test_per_parameter_under_another_name(header, tmp_path):
    path = tmp_path / "renamed.py"
    path.write_text(
        f"from __future__ import annotations\n{header}\ndef rule(p, g, d: One, m: Other):\n    d += 1; m += g\n"
    )
    p = torch.zeros(3, requires_grad=True)
    p.grad, optimizer = torch.ones(3), fp.optim.RuleOptimizer([p], runpy.run_path(str(path))["rule"])
    optimizer.step()
    assert [optimizer.state[p][key].shape for key in "dm"] == [(), (3,)]


def cut_bits(p, g):
    p.copy_((g.view(torch.int16) & -256).view(p.dtype))


def one_step_toward(p, g):
    p.copy_(torch.nextafter(p, g))


def cut_bits_in_a_loop(p, g):
    g.unique()
    cut_bits(p, g)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [cut_bits, one_step_toward, cut_bits_in_a_loop])
def test_a_rule_that_works_on_bits_gets_the_real_ones(function, dtype):
    p, g = torch.ones(16, dtype=dtype), torch.randn(16).to(dtype)
    weights = fp.Vector({"w": p.clone()})
    fp.rule(fallback=function is cut_bits_in_a_loop)(function)(weights, fp.Vector({"w": g}))
    function(p, g)
    assert torch.equal(weights["w"], p)
