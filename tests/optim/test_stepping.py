"""`grad_norm`, `result` and `skip_nonfinite`."""

import copy
import math

import pytest
import torch
from optimizing import NAMES, assert_agree, groups, train, twins
from support import assert_near, assert_same, bag, give_gradients, state_of

import flatparams as fp


def norm_of(parameters):
    return torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]).double().norm()


@fp.rule(fallback=True)
def looped(p, g, *, lr=0.1):
    if g.sum() != 0:
        p -= lr * g
    return g.max()


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5}, {"max_grad_norm": 0.5, "skip_nonfinite": True}])
@pytest.mark.parametrize(
    "make", [fp.optim.AdamW, fp.optim.Muon, lambda *a, **k: fp.optim.RuleOptimizer(*a, looped, **k)]
)
def test_grad_norm_is_the_norm_before_clipping(on, make, options):
    model, _ = twins(device=on)
    optimizer, seen = make(model, **options), []
    for step in range(3):
        give_gradients(model, seed=step)
        model[step].grad = None
        expected = norm_of(model)
        optimizer.step()
        if step or options:
            optimizer.zero_grad()
        seen.append((optimizer.grad_norm, expected))
    for found, expected in seen:
        assert found.shape == () and found.dtype == torch.float32
        assert_near(found, expected)


def test_grad_norm_covers_the_groups_that_clip_and_is_never_stale():
    model, _ = twins()
    optimizer = fp.optim.SGD([{"params": model[:2]}, {"params": model[2:], "max_grad_norm": 1.0}])
    assert optimizer.grad_norm is None
    train([(model, optimizer)], [0])
    assert_near(optimizer.grad_norm, norm_of(model[2:]))
    train([(model, optimizer := fp.optim.SGD(model))], [0])
    optimizer.zero_grad(set_to_none=False)
    assert optimizer.grad_norm is None


def test_clipping_can_start_and_change_between_steps():
    model = bag((3,))
    train([(model, optimizer := fp.optim.SGD(model, lr=1.0))], [0])
    for limit in (0.5, 0.25):
        optimizer.param_groups[0]["max_grad_norm"], before = limit, model[0].detach().clone()
        assert_near(optimizer.grad_norm, norm_of(model))
        optimizer.step()
        assert torch.dist(model[0], before).item() == pytest.approx(limit, rel=1e-5)


def test_mezo_gives_the_norm_of_its_estimate_and_skips():
    model = bag((30,))
    optimizer, before = fp.optim.MeZO(model, lr=0.5, skip_nonfinite=True), model[0].detach().clone()
    optimizer.step(lambda: model[0].sum() * math.nan)
    assert optimizer.skipped == 1 and model[0].equal(before)
    optimizer.step(lambda: model[0].sum())
    assert_near(optimizer.grad_norm, (model[0] - before).norm() / 0.5)


@pytest.mark.parametrize("averaged", [False, True])
def test_result_is_what_the_rule_returned(on, averaged):
    def reporting(p, g):
        p -= g
        return g.max(), fp.total(g * g), 2 * g

    model, _ = twins(device=on)
    ema = fp.EMA(model, 0.0) if averaged else None
    optimizer = fp.optim.RuleOptimizer(model, reporting, ema=ema)
    assert optimizer.result is None
    train([(model, optimizer)], range(2), missing=True)
    peaks, squares, doubled = optimizer.result
    assert peaks.tolist() == [0 if p.grad is None else p.grad.max().item() for p in model]
    assert_near(squares, norm_of(model) ** 2)
    assert_same(doubled["2"].clone(), 2 * model[2].grad)
    if averaged:
        assert_same(ema.weights, model)


def test_result_of_a_loop_and_of_a_rule_that_returns_its_argument():
    model, _ = twins()
    pairs = [(model, fp.optim.RuleOptimizer(model, rule)) for rule in (looped, lambda p, g: p.sub_(g))]
    train(pairs, [0])
    assert pairs[0][1].result.tolist() == [p.grad.max().item() for p in model]
    assert pairs[1][1].result is None


def test_a_branch_that_returns_nothing_gives_zeros():
    def late(p, g, *, step):
        p -= g
        if step > 1 and len(p) != 4:
            return g.max()

    model, _ = twins()
    train([(model, optimizer := fp.optim.RuleOptimizer(model, late))], range(2))
    assert optimizer.result.tolist() == [model[0].grad.max().item(), model[1].grad.max().item(), 0, 0]


def counting(p, g, calls=fp.shared(0), *, lr=0.1):
    p -= lr * calls.add_(1) * g


def branching(p, g, *, lr=0.1, step):
    p -= lr * g if step > 2 else g


MAKERS = {name: getattr(fp.optim, name) for name in NAMES}
MAKERS |= {
    rule.__name__: lambda *args, rule=rule, **options: fp.optim.RuleOptimizer(*args, rule, **options)
    for rule in (counting, branching, looped)
}


# With counts on the device the kernel decides, as it does on a GPU.
@pytest.mark.parametrize(
    ("name", "in_kernel", "dtype"),
    [(name, False, torch.float32) for name in ("SGD", "Muon", "looped")]
    + [(name, True, torch.float32) for name in ("NAdam", "LAMB", "Muon", "counting", "looped")]
    + [("AdamW", in_kernel, torch.bfloat16) for in_kernel in (False, True)],
)
def test_a_skipped_step_leaves_no_trace(on, name, in_kernel, dtype):
    ours, theirs = twins(dtype=dtype, device=on)
    for model in ours, theirs:
        model.register_buffer("level", torch.zeros(2, device=on))
    emas = [fp.EMA(model, 0.9, warmup=True) for model in (ours, theirs)]
    options = {"max_grad_norm": 2.0, "capturable": in_kernel}
    optimizer = MAKERS[name](groups(ours), skip_nonfinite=True, ema=emas[0], **options)
    straight = MAKERS[name](groups(theirs), ema=emas[1], **options)
    for step, bad in enumerate([math.nan, None, math.inf, -math.inf, None]):
        if bad is None:
            train([(ours, optimizer), (theirs, straight)], [step])
            continue
        give_gradients(ours, seed=step)
        ours[step].grad[0, 0], ours.level[:] = bad, bad
        optimizer.step()
        ours.level.zero_()
        assert not optimizer.grad_norm.isfinite()
    assert_same(ours, theirs)
    assert_same(emas[0].weights, emas[1].weights)
    assert_same([optimizer.state[p] for p in ours], [straight.state[p] for p in theirs])
    assert (optimizer.skipped, emas[0].count) == (3, 2)
    resumed = MAKERS[name](groups(ours))
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert resumed.skip_nonfinite and resumed.skipped == 3


def test_skipping_can_be_switched_on_later():
    ours, theirs = twins()
    pairs = [(model, fp.optim.RuleOptimizer(model, branching)) for model in (ours, theirs)]
    train(pairs, [0])
    pairs[0][1].skip_nonfinite, before = True, state_of(ours)
    ours[1].grad.fill_(math.nan)
    pairs[0][1].step()
    assert_same(ours, before)
    train(pairs, range(1, 4))
    assert_agree("", ours, theirs, 4)


def test_sam_skips_with_its_base():
    model = bag((3,))
    optimizer, before = fp.optim.SAM(model, fp.optim.SGD, skip_nonfinite=True), state_of(model)
    optimizer.step(lambda: (loss := model[0].sum() * math.nan).backward() or loss)
    assert_same(model, before)
    assert optimizer.skipped == 1


@pytest.mark.cuda
def test_skipping_and_reading_do_not_wait_for_a_gpu():
    model, _ = twins(device="cuda")
    optimizer = fp.optim.RuleOptimizer(model, counting, max_grad_norm=1.0, skip_nonfinite=True, ema=fp.EMA(model))
    train([(model, optimizer)], range(2))
    model[0].grad.fill_(math.nan)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        norm, skipped = optimizer.grad_norm, optimizer.skipped
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert norm.isnan() and skipped == 1
