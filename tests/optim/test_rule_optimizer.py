"""A user's own rule as an optimizer."""

import copy

import pytest
import torch
from optimizing import assert_agree, groups, train, twins
from support import assert_near, bag, give_gradients, mlp
from torch import nn

import flatparams as fp


def heavy_ball(p, g, velocity, unused, *, lr=0.1, decay, step):
    velocity.mul_(0.9).add_(g + decay * p)
    p -= lr / step * velocity


def test_rule_optimizer_with_globs():
    ours = mlp()
    theirs = copy.deepcopy(ours)
    optimizer = fp.optim.RuleOptimizer(ours, heavy_ball, decay={"*.bias": 0.0, "*": 0.5})
    assert [(group["decay"], len(group["params"])) for group in optimizer.param_groups] == [(0.5, 2), (0.0, 2)]
    velocities = [torch.zeros_like(p) for p in theirs.parameters()]
    for step in (1, 2):
        give_gradients(ours, theirs, seed=step)
        optimizer.step()
        for p, velocity in zip(theirs.parameters(), velocities):
            heavy_ball(p.data, p.grad, velocity, None, decay=0.5 * (p.ndim > 1), step=step)
    assert_agree("", ours, theirs, 2)
    assert optimizer.state[ours[0].bias].keys() == {"velocity", "step"}
    with pytest.raises(TypeError, match="needs a value for 'decay'"):
        fp.optim.RuleOptimizer(ours, heavy_ball)
    with pytest.raises(ValueError, match="covers '0.weight'"):
        fp.optim.RuleOptimizer(ours, heavy_ball, decay={"*.bias": 0.0})


def test_state_that_is_rebound_and_not_written_is_an_error():
    def forgetful(p, g, m, *, lr=0.1):
        m = 0.9 * m + g
        p -= lr * m

    model = mlp()
    give_gradients(model)
    with pytest.raises(fp.RuleError, match=r"(?s)assigns to 'm'.*m = 0.9 \* m \+ g"):
        fp.optim.RuleOptimizer(model, forgetful).step()


def test_noise_differs_by_step_and_repeats_by_seed(on):
    def langevin(p, g):
        p.copy_(torch.randn_like(p))

    draws = []
    for _ in range(2):
        model = bag((50,), device=on)
        optimizer = fp.optim.RuleOptimizer(model, langevin, seed=5)
        for step in range(2):
            train([(model, optimizer)], [step])
            draws.append(model[0].tolist())
    assert draws[0] == draws[2] != draws[1] == draws[3]


def test_a_rule_that_does_not_fuse_can_run_as_a_loop():
    @fp.rule(fallback=True)
    def centred(p, g, m, *, lr=0.1, step):
        m += g - g.mean(dim=0) if g.any() else 0
        p -= lr / step * m

    ours, theirs = twins()
    optimizer, sums = fp.optim.RuleOptimizer(ours, centred, max_grad_norm=1.0), [torch.zeros_like(p) for p in theirs]
    for step in (1, 2):
        give_gradients(ours, theirs, seed=step)
        optimizer.step()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for p, m in zip(theirs, sums):
            centred.__wrapped__(p.data, p.grad, m, step=step)
    assert_agree("", ours, theirs, 2)


@pytest.mark.parametrize("capturable", [False, True])
def test_state_may_be_one_number_for_each_parameter(on, capturable):
    def adagrad_norm(p, g, squares: fp.PerParameter, *, lr=0.5, step):
        squares += g.square().sum()
        p -= lr * min(1, step / 2) * g / squares.sqrt()

    ours, theirs = twins(device=on)
    optimizer, sums = fp.optim.RuleOptimizer(ours, adagrad_norm, capturable=capturable), torch.zeros(4, device=on)
    for step in (1, 2, 3):
        give_gradients(ours, theirs, seed=step)
        optimizer.step()
        for p, squares in zip(theirs, sums):
            adagrad_norm(p.data, p.grad, squares, step=step)
    assert_agree("", ours, theirs, 3)
    assert_near(torch.stack([optimizer.state[p]["squares"] for p in ours]), sums)


def test_each_parameter_branches_on_its_own_count(on):
    def marks(p, g, *, step):
        p.fill_(step * 10 if step > 2 else step)

    model = bag((2,), (2,), device=on)
    train([(model, fp.optim.RuleOptimizer(model, marks))], range(4), missing=True)
    assert [p[0].item() for p in model] == [40, 2]


def test_schedulers_drive_the_groups_that_globs_make():
    model = mlp()
    optimizer = fp.optim.RuleOptimizer(model, lambda p, g, *, lr: p.fill_(lr), lr={"0.*": 1.0, "*": 4.0})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        train([(model, optimizer)], [step])
        scheduler.step()
    assert [p.unique().item() for p in model.parameters()] == [0.25, 0.25, 1, 1]


def test_a_total_spans_the_groups():
    def normalized(p, g, *, lr):
        p -= lr * g / fp.total(g * g).sqrt()

    ours, theirs = twins()
    give_gradients(ours, theirs)
    fp.optim.RuleOptimizer(groups(ours), normalized, lr=0.5).step()
    nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
    torch.optim.SGD(groups(theirs), lr=0.5).step()
    assert_agree("", ours, theirs, 1)


@pytest.mark.parametrize("rule", [lambda p: p.zero_(), lambda p, g, step: p.add_(step)])
def test_a_rule_with_the_wrong_arguments_is_refused(rule):
    with pytest.raises(TypeError, match="must take the parameter, the gradient"):
        fp.optim.RuleOptimizer(mlp(), rule)


def test_a_loop_takes_a_function_for_its_rate():
    model = bag((2,))
    rule = fp.rule(lambda p, g, *, lr, step: p.fill_(lr(step)), fallback=True)
    train([(model, fp.optim.RuleOptimizer(model, rule, lr=lambda step: 10.0 * step))], range(2))
    assert model[0].tolist() == [20, 20]
