"""`fp.state` and `fp.shared`, against the plain loop."""

import copy
import io

import pytest
import torch
from optimizing import assert_agree, groups, train, twins
from support import assert_near, assert_same, bag, give_gradients, state_of

import flatparams as fp

SHAPES = [(3, 5), (4,), (2, 3, 2), (3, 3)]


def rows(p):
    return p.new_zeros(*p.shape[:-1], 1) if p.ndim > 1 else None


def columns(p):
    return p.new_zeros(*p.shape[:-2], 1, p.shape[-1]) if p.ndim > 1 else None


def factored(p, g, row=fp.state(rows), column=fp.state(columns), *, lr=1e-2):
    if row is not None:
        row.lerp_(g.square().mean(-1, keepdim=True), 0.01)
        column.lerp_(g.square().mean(-2, keepdim=True), 0.01)
        g = g * (row * column / row.mean(-2, keepdim=True)).rsqrt()
    p -= lr * g


def preconditioned(p, g, m, lr=0.1, left=fp.state(lambda p: torch.eye(len(p)) if p.ndim == 2 else None)):
    m.lerp_(g, 0.5)
    if left is not None:
        left += 0.1 * g @ g.T
    p -= lr * (m if left is None else left @ m)


def anchored(p, g, start=fp.state(torch.clone, exact=True), *, speed=fp.state(lambda p: 0.5), step):
    p -= speed * g
    speed *= 0.9
    if step > 2:
        p.lerp_(start, 0.25)


def plain_loop(function, model, steps):
    rule = fp.rule(function)
    states = [{name: each.init(p.detach()) for name, each in rule.states.items()} for p in model]
    for p, state in zip(model, states):
        state.update({name: torch.tensor(value) for name, value in state.items() if isinstance(value, float)})
        state.update({each.name: torch.zeros_like(p) for each in rule.positional[2 : rule.vectors]})
    for step in range(steps):
        give_gradients(model, seed=step)
        for p, state in zip(model, states):
            function(p.data, p.grad, **state, **({"step": step + 1} if "step" in rule.keywords else {}))
    return states


def reloaded(optimizer, into):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    into.load_state_dict(torch.load(file))
    return into


def looped(function):
    """The rule, made to branch on a tensor."""

    def body(p, g, *state, **keywords):
        bool(p.sum() > 0)
        return function(p, g, *state, **keywords)

    body.__wrapped__ = function
    return fp.rule(body, fallback=True)


@pytest.mark.parametrize("form", [fp.rule, looped], ids=["fused", "loop"])
@pytest.mark.parametrize("function", [factored, preconditioned, anchored])
def test_state_of_any_shape_is_stepped_saved_and_loaded(function, form):
    ours, theirs = twins(*SHAPES)
    rule = form(function)
    train([(ours, first := fp.optim.RuleOptimizer(ours, rule))], range(2))
    train([(ours, resumed := reloaded(first, fp.optim.RuleOptimizer(ours, rule)))], range(2, 5))
    states = plain_loop(function, theirs, 5)
    assert_agree("", ours, theirs, 20)
    for p, expected in zip(ours, states):
        assert resumed.state[p].keys() == {"step"} | {key for key, value in expected.items() if value is not None}
        for key in resumed.state[p].keys() - {"step"}:
            assert_near(resumed.state[p][key], expected[key], steps=20)


def test_exact_state_stays_wide_and_resuming_is_exact(on):
    def drift(p, g, m=fp.state(torch.ones_like), start=fp.state(torch.clone, exact=True)):
        p -= 0.01 * (m.lerp_(g, 0.1) + p - start)

    ours, theirs = twins(dtype=torch.bfloat16, device=on)
    before = ours[0].float()
    first, straight = (fp.optim.RuleOptimizer(model, drift, state_dtype=torch.bfloat16) for model in (ours, theirs))
    train([(ours, first), (theirs, straight)], range(2))
    resumed = reloaded(first, fp.optim.RuleOptimizer(ours, drift))
    train([(ours, resumed), (theirs, straight)], range(2, 4))
    assert_same(ours, theirs)
    assert resumed.state[ours[0]]["m"].dtype == torch.bfloat16
    assert_same(resumed.state[ours[0]]["start"], before.detach())


def test_state_is_made_only_where_it_is_used():
    def sometimes(p, g, m=fp.state(lambda p, fill: torch.full_like(p, fill)), *, fill=2.0):
        p -= m.add_(g) if p.ndim > 1 else g

    model = bag((2, 2), (3,), (2, 2))
    optimizer = fp.optim.RuleOptimizer(model, sometimes, fill=3.0)
    give_gradients(model)
    model[2].grad, generator = None, torch.get_rng_state()
    optimizer.step()
    assert [sorted(optimizer.state.get(p, ())) for p in model] == [["m", "step"], ["step"], []]
    assert_same(optimizer.state[model[0]]["m"], model[0].grad + 3)
    assert_same(torch.get_rng_state(), generator)


def test_state_that_does_not_fit_is_refused():
    model = bag(*SHAPES)
    rule = fp.rule(factored)
    train([(model, optimizer := fp.optim.RuleOptimizer(model, rule))], [0])
    saved, before = copy.deepcopy(optimizer.state_dict()), state_of(model)
    saved["state"][0]["row"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"'row' of '0' has shape \(3,\), not \(3, 1\)"):
        optimizer.load_state_dict(saved)
    optimizer.state[model[3]]["row"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"'row' of '3' has shape \(3,\)"):
        optimizer.step()
    with pytest.raises(TypeError, match="is a list"):
        fp.optim.RuleOptimizer(model, lambda p, g, m=fp.state(lambda p: [p]): p.sub_(g)).step()
    with pytest.raises(TypeError, match="takes 'rank'"):
        fp.optim.RuleOptimizer(model, lambda p, g, m=fp.state(lambda p, rank: p): p.sub_(g))
    with pytest.raises(TypeError, match="function of the parameter"):
        fp.state(torch.zeros(3))
    assert_same(model, before)


def dog(p, g, squares=fp.shared(1e-8), count=fp.shared(0), *, lr=0.1, growth=1.0, step):
    count += 1
    squares += growth * (1 - 0.5**step) * fp.total(g * g)
    p -= lr * count * g / squares.sqrt()


@pytest.mark.parametrize("capturable", [False, True])
def test_a_shared_value_is_updated_once_a_step(on, capturable):
    ours, theirs = twins(device=on)
    optimizer, squares = fp.optim.RuleOptimizer(groups(ours), dog, squares=2.0, capturable=capturable), 2.0
    for step in range(1, 5):
        give_gradients(ours, theirs, seed=step)
        ours[0].grad = None
        optimizer.step()
        squares += (1 - 0.5**step) * sum(p.grad.double().square().sum().item() for p in theirs[1:])
        for p, lr in zip(theirs[1:], (0.1, 0.03, 0.03)):
            p.data -= lr * step * p.grad / squares**0.5
        if step == 2:
            assert optimizer.state_dict()["param_groups"][0]["count"] == 2
            optimizer = reloaded(optimizer, fp.optim.RuleOptimizer(groups(ours), dog))
    assert_agree("", ours, theirs, 4)
    assert [group["squares"].item() for group in optimizer.param_groups] == pytest.approx([squares] * 2)


@pytest.mark.parametrize("form", [fp.rule, looped], ids=["fused", "loop"])
def test_a_shared_count_goes_on_when_parameters_take_turns(form):
    def turns(p, g, count=fp.shared(0)):
        p.copy_(count.add_(1))

    model = bag((2,), (2,))
    optimizer = fp.optim.RuleOptimizer(model, form(turns))
    for turn in (0, 1, 0, None):
        optimizer.zero_grad()
        if turn is not None:
            model[turn].grad = torch.ones(2)
        optimizer.step()
    assert [p[0].item() for p in model] == [3, 2] and optimizer.param_groups[0]["count"] == 3


def by_its_norm(p, g, d=fp.shared(1.0)):
    p -= d.add_(g.norm()) * g


def by_its_shape(p, g, d=fp.shared(1.0)):
    p -= d.add_(p.numel()) * g


def by_a_branch(p, g, d=fp.shared(1.0)):
    p -= g * (d.mul_(2) if p.ndim > 1 else d)


def by_its_group(p, g, d=fp.shared(1.0), *, lr=0.1):
    p -= d.add_(lr) * g


@pytest.mark.parametrize("form", [fp.rule, looped], ids=["fused", "loop"])
@pytest.mark.parametrize("function", [by_its_norm, by_its_shape, by_a_branch, by_its_group])
def test_a_shared_value_that_depends_on_one_parameter_is_refused(function, form):
    model = bag(*SHAPES)
    before, optimizer = state_of(model), fp.optim.RuleOptimizer(groups(model), form(function))
    with pytest.raises(fp.RuleError, match="shared value 'd'"):
        train([(model, optimizer)], [0])
    assert_same(model, before)
    assert optimizer.param_groups[0]["d"] == 1


def test_a_shared_value_may_use_the_count_only_while_all_have_the_same():
    model = bag(*SHAPES)
    train([(model, optimizer := fp.optim.RuleOptimizer(model, dog))], range(2), missing=True)
    with pytest.raises(fp.RuleError, match="a count"):
        train([(model, optimizer)], [2])


def test_a_shared_value_that_is_rebound_is_an_error():
    def forgetful(p, g, d=fp.shared(1.0)):
        d = d + fp.total(g * g)
        p -= g / d

    model = bag((3,))
    with pytest.raises(fp.RuleError, match="assigns to 'd'"):
        train([(model, fp.optim.RuleOptimizer(model, forgetful))], [0])


@pytest.mark.parametrize("form", [fp.rule, looped], ids=["fused", "loop"])
def test_a_rule_with_state_runs_on_vectors(form):
    ours, theirs = twins(*SHAPES)
    flat, rule = fp.flatten(ours), form(factored)
    row, column = (
        fp.Vector({n: init(p) for n, p in ours.named_parameters() if p.ndim > 1}) for init in (rows, columns)
    )
    for step in range(2):
        give_gradients(ours, seed=step)
        rule(flat, flat.grad, row, column=column)
    assert_near(row["2"], plain_loop(factored, theirs, 2)[2]["row"])
    assert_agree("", ours, theirs, 4)
    with pytest.raises(ValueError, match=r"'row' has shape \(1, 5\) for '0', where fp.state gives shape \(3, 1\)"):
        rule(flat, flat.grad, column, row)
    with pytest.raises(TypeError, match="a Vector for each of"):
        rule(flat, flat.grad)
    with pytest.raises(TypeError, match="needs an optimizer"):
        fp.rule(by_its_norm)(flat, flat.grad)


def test_a_default_would_turn_per_parameter_state_into_a_number_that_is_lost():
    def counted(p, g, seen: fp.PerParameter = 0.0):
        seen += g.norm()
        p -= g / seen

    with pytest.raises(TypeError, match=r"'seen' a default.*fp\.state"):
        fp.rule(counted)
