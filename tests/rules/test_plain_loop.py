"""The contract of a rule, against a loop over the real tensors: the same result, or RuleError and nothing written."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from meaning import FORMS, assert_keeps_contract, written
from support import assert_same

import flatparams as fp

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
    body = written(";; ".join(["x, y = -g, m", *lines, "p += x", "m -= y"]))
    with fp.engine("eager"):
        assert_keeps_contract(body, form, fallback=fallback)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "source",
    [
        "old = p.float();; p -= g;; m.copy_(p.float() - old)",
        "u = g.float();; u.mul_(2);; p -= u",
        "u = g * 2;; v = u.to(torch.float32);; v += 1;; p -= u",
        "u = g.clone().flatten();; u += 1;; p += u.view(p.shape)",
        "p += g.flatten().dot(m.reshape(-1)).sign()",
    ],
)
def test_a_cast_copies_where_torchs_does(source, form):
    assert assert_keeps_contract(written(source), form)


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


@pytest.mark.parametrize("fallback", [False])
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
    body = written("g = g.transpose(0, 0);; " * fallback + source)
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
    ],
)
def test_a_rule_that_only_converts_keeps_stochastic_rounding(source, fallback):
    p, g, m = (fp.Vector({"x": torch.full((4096,), value, dtype=torch.bfloat16)}) for value in (1, 2**-10, 0))
    fp.rule(fallback=fallback)(written("g = g.transpose(0, 0);; " * fallback + source))(p, g, m)
    assert p["x"].double().mean().item() == pytest.approx(1 + 2**-10, abs=2**-12)


# Exceptions

RAISING = ["1 / z", "z ** -1", "k / float(g.sum() * 0)"]
HANDLERS = ["except ZeroDivisionError:", "except (ArithmeticError, ValueError):", "except Exception:", "except:"]


@given(st.sampled_from(RAISING), st.sampled_from(HANDLERS), forms, st.booleans())
def test_exceptions(expression, handler, form, fallback):
    body = written(f"z = (g.sum() * 0).item();; try:;;     x = {expression};; {handler};;     x = 3;; p += x")
    assert assert_keeps_contract(body, form, fallback=fallback) or not fallback


def test_a_division_that_no_handler_covers_fuses():
    source = "with torch.no_grad():;;     x = 2 / (g.sum() * 0 + 1).item();; p += x"
    assert assert_keeps_contract(written(source), "float32")
