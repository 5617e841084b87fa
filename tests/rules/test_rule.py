"""What a call of a rule promises: its arguments, branches, returned values, totals and passes."""

import copy
import functools
import gc
import math
import multiprocessing
import pickle
import re
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from meaning import assert_means_its_loop, nothing_compiles, traces, vectors, written
from support import FLOATS, assert_near, assert_same, bag, bytecodes, give_gradients, mlp

import flatparams as fp


@fp.rule
def lion(p, g, m, *, lr=1e-4, betas=(0.9, 0.99)):
    p -= lr * torch.sign(betas[0] * m + (1 - betas[0]) * g)
    m.lerp_(g, 1 - betas[1])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_rule_means_its_loop(on, dtype):
    assert_means_its_loop(lion, vectors(dtype=dtype, device=on), lr=0.25)


def test_16_bit_values_are_widened_and_rounded_once(on):
    @fp.rule
    def there_and_back(p):
        assert p.dtype == torch.float32
        p += 4096
        p -= 4096

    p = fp.Vector({"p": torch.full((9,), 1.5, dtype=torch.bfloat16, device=on)})
    there_and_back(p)
    assert p["p"].tolist() == [1.5] * 9


def test_a_rule_updates_the_model_and_skips_missing_gradients():
    model = mlp()
    flat, plain = fp.flatten(model), copy.deepcopy(model)
    give_gradients(model, plain)
    model[0].bias.grad = None
    norms = fp.rule(lambda p, g: p.sub_(g).norm())(flat, flat.grad)
    for index, (ours, theirs) in enumerate(zip(model.parameters(), plain.parameters())):
        skipped = ours.grad is None
        assert_near(ours, theirs if skipped else theirs - theirs.grad)
        assert_near(norms[index], ours.norm() * (not skipped))
        assert ours.is_leaf


# Keywords


@pytest.mark.parametrize(
    "value", [2, 0.25, True, np.float32(0.5), np.int64(3), torch.tensor(0.75), torch.tensor([3]), math.inf]
)
def test_kinds_of_number(device, value):
    value = value.to(device) if isinstance(value, torch.Tensor) and not value.ndim else value
    p = fp.Vector({"p": torch.ones(3, device=device)})
    fp.rule(lambda p, *, k: p.mul_(k if k > 0 else 0))(p, k=value)
    assert p["p"].tolist() == [float(value)] * 3


def test_strings_none_booleans_and_nested_tuples():
    @fp.rule
    def body(p, *, mode, limit=None, flip=False, pairs=((1, 2), (3, 4))):
        p *= {"double": 2, "halve": 0.5}[mode] * sum(a * b for a, b in pairs)
        if limit is not None:
            p.clamp_(-limit, limit)
        return -p if flip else p

    for keywords in [{}, {"limit": 1}, {"flip": True}, {"pairs": [(1, 0.5)]}, {"limit": None}, {"limit": 0.0}]:
        for mode in ("double", "halve"):
            assert_means_its_loop(body, mode=mode, **keywords)


def test_a_tensor_keyword_is_read_at_every_call(device):
    scale, p = torch.tensor(2.0, device=device), fp.Vector({"p": torch.ones(2, device=device)})
    multiply = fp.rule(lambda p, *, k: p.mul_(k.square() + math.sqrt(k * k)))
    multiply(p, k=scale)
    multiply(p, k=scale.fill_(3))
    assert p["p"].tolist() == [72, 72]


def test_globs_give_each_parameter_its_first_match(on):
    @fp.rule
    def fill(p, *, a, b={"0.*": (1, 10), "*": (2, 20)}):  # noqa: B006
        p.fill_(a + b[1] if a else -1)

    flat = fp.flatten(mlp().to(on))
    fill(flat, a={"2.bias": 0, "*.bias": 1, "*": 2.5})
    assert [flat[name].unique().item() for name in flat.names] == [12.5, 11, 22.5, -1]
    fill(flat, a={"2.bias": 4, "*.bias": 0, "*": 0}, b=(0, 0))
    assert [flat[name].unique().item() for name in flat.names] == [-1, -1, -1, 4]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "covers '0.weight'", lambda v: lion(v, v + 1, v + 2, lr={"*.bias": 1})),
        (ValueError, "bais", lambda v: lion(v, v + 1, v + 2, lr={"*.bais": 1, "*": 0})),
        (ValueError, "covers", lambda v: lion(v, v + 1, v + 2, lr={})),
        (TypeError, "no keyword 'rate'", lambda v: lion(v, v + 1, v + 2, rate=1)),
        (TypeError, "takes 3 Vectors; got 2", lambda v: lion(v, v + 1)),
        (TypeError, "numbers by keyword", lambda v: lion(v, v + 1, 0.1)),
        (TypeError, "takes 3 Vectors; got 4", lambda v: lion(v, v + 1, v + 2, v + 3)),
        (TypeError, "is a Vector, such as", lambda v: lion(torch.ones(3), v, v)),
        (TypeError, "Pass a Vector as a positional", lambda v: lion(v, v + 1, v + 2, lr=v)),
        (TypeError, "not a number", lambda v: lion(v, v + 1, v + 2, lr=torch.ones(2))),
        (TypeError, "needs a value for 'k'", lambda v: fp.rule(lambda p, *, k: p.mul_(k))(v)),
        (TypeError, "Name each keyword", lambda v: fp.rule(lambda p, **k: p.mul_(2))),
        (TypeError, "plain function", lambda v: fp.rule(functools.partial(torch.mul, other=2))),
        (ValueError, "rounding='up'", lambda v: lion(v, v + 1, v + 2, rounding="up")),
    ],
)
def test_a_bad_call_changes_nothing(error, message, call):
    flat = fp.flatten(mlp())
    before = flat.clone()
    with pytest.raises(error, match=message):
        call(flat)
    assert_same(flat, before)


# Branches


def test_branches_on_numbers_and_shapes(on):
    @fp.rule
    def body(p, g, *, decay, step):
        if p.ndim > 1 and decay:
            p *= 1 - decay
        if step % 2:
            p += g / math.sqrt(p.numel())

    for decay, step in [(0, 2), (0, 1), (0.1, 2), (0.5, 3), (0, 4)]:
        assert_means_its_loop(body, vectors(2, device=on), decay=decay, step=step)


def test_a_late_branch_may_be_the_first_to_look_at_shapes():
    @fp.rule
    def body(p, *, step):
        p += p.shape[1] if step > 1 else 1

    for step in (1, 2):
        assert_means_its_loop(body, vectors(1, [(2, 3), (4, 5)]), step=step)


def test_new_numbers_are_neither_traced_nor_compiled_again(monkeypatch):
    @fp.rule
    def body(p, *, lr, step, decay={"0": 0.1, "*": 0.2}):  # noqa: B006
        rate = min(lr, 1) * math.cos(float(step)) * np.sqrt(step) * int(step / 2) * max(step, 4)
        p += rate * (1 - decay**step) if step > 1 else rate

    (p,) = vectors(1)
    body(p, lr=1, step=2)
    seen = traces(monkeypatch)
    with nothing_compiles():
        for step, lr in enumerate([0, 0.5, 1, 2, 0.123], 3):
            body(p, lr=lr, step=step)
    assert not seen
    body(p, lr=1, step=1)
    assert seen


def test_an_error_in_the_numbers_comes_from_the_rules_line_before_any_write():
    @fp.rule
    def body(p, *, k):
        p += 1
        p *= 1 / k

    p = fp.Vector({"p": torch.zeros(2)})
    body(p, k=1)
    with pytest.raises(ZeroDivisionError) as raised:
        body(p, k=0)
    assert any("p *= 1 / k" in str(entry.statement) for entry in raised.traceback if entry.name == "body")
    assert p["p"].tolist() == [1, 1]


# Returned values and totals


def test_the_three_kinds_of_returned_value(on):
    p, g = vectors(2, device=on)
    everything, each, whole = fp.rule(lambda p, g: (p * g, (p * g).sum(), fp.total(p * g).abs().sqrt()))(p, g)
    products = [p[name] * g[name] for name in p.names]
    assert type(everything) is fp.Vector
    assert everything.names == p.names
    assert_near(everything.to_vector(), torch.cat([product.flatten() for product in products]))
    assert_near(each, torch.stack([product.sum() for product in products]))
    assert_near(whole, sum(product.sum() for product in products).abs().sqrt())
    assert {each.device.type, whole.device.type} == {on}


def test_a_returned_vector_is_a_copy():
    (p,) = vectors(1)
    before = p.clone()
    fp.rule(lambda p: p)(p).zero_()
    assert_same(p, before)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("return fp.total(p) * k", 4),
        ("return fp.total(p.numel())", 8),
        ("return fp.total(1)", 2),
        ("return fp.total(p.max())", 2),
        ("return fp.total((p.sum() * 0.3).long())", 1),
        ("return fp.total(p > 0)", 8),
        ("x = p if p.ndim > 1 else 2 * p;; return fp.total(x) / 2", 5),
        ("t = fp.total(p);; if p.ndim > 1:;;     m += 1;; return t * k", 4),
        ("return sum(fp.total(x) for x in (p, 2 * p))", 24),
        ("return fp.total(p) / p.numel()", [8 / 6, 4]),
        ("return fp.total(p) * (3 if p.ndim > 1 else 4)", [24, 32]),
        ("t = fp.total(p);; return t if p.ndim > 1 else -t", [8, -8]),
        ("return fp.total(p) - p.sum()", [2, 6]),
    ],
)
def test_a_value_made_from_totals_is_one_number_only_if_all_parameters_agree(source, expected):
    p, g, m = (vector.fill_(1) for vector in vectors(shapes=[(2, 3), (2,)]))
    assert_near(fp.rule(written(source))(p, g, m, k=0.5), torch.tensor(expected))


def test_a_total_that_the_compiler_copies_into_two_branches_is_still_one():
    p, g, m = (vector.fill_(1) for vector in vectors(shapes=[(2, 3), (2,)]))
    body = fp.rule(written("return fp.total(p if p.ndim > 1 else 2 * p) / 2"))
    if sys.version_info < (3, 11):
        with pytest.raises(fp.RuleError, match="earlier line"):
            body(p, g, m, k=0.5)
    else:
        assert body(p, g, m, k=0.5).item() == 5


def test_a_total_times_a_glob_is_per_parameter():
    scaled, p = fp.rule(lambda p, *, k: k * fp.total(p)), fp.flatten(bag((2,), (3,))).fill_(1)
    assert [scaled(p, k=k).tolist() for k in (2, {"0": 1, "1": 3}, 3)] == [10, [5, 15], 15]


def test_a_branch_traced_much_later_shares_its_total():
    @fp.rule
    def body(p, *, k):
        return sum(fp.total(x) for x in [p * 2 if k > 0 else p] * 20)

    p = fp.flatten(bag((2,), (3,))).fill_(1)
    assert [body(p, k={"0": 1, "1": k}).item() for k in (1, 0)] == [200, 140]


def test_a_total_sees_earlier_writes_to_every_parameter(on):
    @fp.rule
    def body(p, g):
        g += p
        p /= fp.total(g * g).sqrt()

    p, g = vectors(2, device=on)
    expected = p.to_vector() / (p + g).to_vector().norm()
    body(p, g)
    assert_near(p.to_vector(), expected)


def test_total_outside_a_rule_is_an_error():
    with pytest.raises(RuntimeError, match="only inside a fused rule"):
        fp.total(torch.ones(2))


# Passes


@pytest.mark.parametrize(
    ("source", "passes", "moved"),
    [
        ("p -= k * g", 1, 12),
        ("p -= k * g;; return p.norm(), g.max(), fp.total(g)", 1, 12),
        ("p -= g * p.norm() / g.norm()", 2, 20),
        ("p -= g / (g.norm() + fp.total(g * g))", 2, 16),
        ("m.lerp_(g, k);; p -= m / m.norm()", 2, 24),
        ("x = g - g.mean();; p -= x / x.norm()", 3, 20),
        ("unused = g.norm();; p -= g", 1, 12),
    ],
)
def test_explain_shows_the_fewest_passes_and_changes_nothing(source, passes, moved):
    operands = vectors()
    before, state = [vector.clone() for vector in operands], torch.get_rng_state()
    text = fp.rule(written(source)).explain(*operands)
    assert re.search(rf" {passes} pass(es)?, {moved} bytes per element", text)
    assert "define void" in text
    assert_same([vector.tensor for vector in operands], [vector.tensor for vector in before])
    assert torch.equal(state, torch.get_rng_state())


# One Vector passed twice


@pytest.mark.parametrize("source", ["p += k * g", "p.copy_(g / g.norm() + p.sum())", "m += p * g", "return p - g"])
def test_one_vector_twice_works(on, source):
    p, m = vectors(2, device=on)
    assert_means_its_loop(written(source), [p, p, m])


@pytest.mark.parametrize(
    "source",
    [
        "p += 1;; g *= 2",
        "p += 1;; p += g",
        "view = g.view(-1);; p += 1;; return view.sum()",
        "p += 1;; return g",
        "old = p.clone();; g += 1;; p.copy_(old)",
    ],
)
def test_one_vector_twice_raises_where_the_order_would_matter(source):
    p, m = vectors(2)
    before = p.clone()
    with pytest.raises(ValueError, match="share memory.*clone"):
        fp.rule(written(source))(p, p, m)
    assert_same(p, before)


# Rules as Python objects


def test_rules_call_rules_and_take_decorators():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @fp.rule
    @torch.no_grad()
    @logged
    def twice(p, g, m, lr=0.1):
        """Two steps."""
        for _ in range(2):
            lion(p, g, m, lr=lr)

    assert (twice.__name__, twice.__doc__) == ("twice", "Two steps.")
    ours, theirs = vectors(), vectors()
    for a, b in zip(ours, theirs):
        b.copy_(a)
    twice(*ours, lr=0.5)
    for _ in range(2):
        lion(*theirs, lr=0.5)
    assert_near(ours[0].tensor, theirs[0].tensor)
    assert pickle.loads(pickle.dumps(lion)) is copy.deepcopy(lion) is lion


def test_tracing_keeps_no_model_alive():
    def use(model):
        fp.rule(lambda p, *, k: p.mul_(k))(fp.flatten(model), k=2)
        return weakref.ref(model[0].weight)

    gc.disable()
    try:
        weight = use(mlp())
        assert weight() is None
    finally:
        gc.enable()


def test_a_deleted_rule_frees_what_it_captured():
    def use(model):
        fp.rule(lambda p: p.mul_(len(model)))(fp.flatten(model))
        return weakref.ref(model)

    model = use(mlp())
    gc.collect()
    assert model() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_compile_after_a_fork_during_another_threads_compilation():
    from llvmlite import binding

    inside, (p,) = threading.Event(), vectors(1)

    def linger():
        if threading.current_thread() is thread and not inside.is_set():
            inside.set()
            time.sleep(0.2)

    def nothing():
        pass

    thread = threading.Thread(target=fp.rule(lambda p: p.mul_(p.tanh().exp2() - p)), args=(p.clone(),))
    child = multiprocessing.get_context("fork").Process(target=fp.rule(lambda p: p.mul_(p.exp2().atan())), args=(p,))
    binding.ffi.register_lock_callback(linger, nothing)
    try:
        thread.start()
        assert inside.wait(100)
        child.start()
        child.join(100)
        assert child.exitcode == 0
    finally:
        child.kill()
        thread.join()
        binding.ffi.unregister_lock_callback(linger, nothing)


def test_a_call_runs_the_same_python_for_any_number_of_parameters():
    counts = []
    for size in (10, 1000):
        call = functools.partial(lion, *vectors(shapes=[(3,)] * size), lr={"1": 0.1, "*": 0.2})
        call()
        counts.append(bytecodes(call))
    assert counts[0] == counts[1] > 0
