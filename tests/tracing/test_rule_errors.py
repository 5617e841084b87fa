"""What cannot fuse, or would do nothing, raises with the user's line; with fallback=True the former runs as a loop."""

import inspect
import linecache

import pytest
import torch
from meaning import assert_means_its_loop, vectors, written
from support import assert_near, assert_same, bag, give_gradients, mlp

import flatparams as fp

MATRICES = [(3, 3), (4, 4)]
# Each runs as plain PyTorch, and its last statement does not fuse.
UNFUSABLE = {
    "if g.norm() > 1: p += 1": "branches on a tensor.*torch.where",
    "p += 1 if (g > 0).any() else 0": "branches on a tensor",
    "p += g.to(float)": "passes a .* to to",
    "p += g.nonzero().sum()": "uses nonzero.*depends on the values",
    "p += g.unique().sum()": "uses unique.*depends on the values",
    "p += g[: (g > 0).sum() % 3].sum()": "uses getitem.*depends on the values",
    "p += F.batch_norm(g, m[0], m[1], training=True)": "running_mean, which writes to an argument",
    "p += F.embedding(torch.arange(1), m, max_norm=k)": "max_norm, which writes to an argument",
    "torch._foreach_add_([p, m], [g, g])": "each tensor in turn",
    "p += g.stride(0)": "uses stride.*dense tensors",
    "p[g[0].argmax()] += 1": r"0-d tensor.*x\[i\] = x\[i\] \+ y",
    "p += g.as_strided((1,), (1,))": "uses as_strided",
    "p += g[g > 0].median()": "what a mask selects.*torch.where",
    "p += g[g[0] > 0].sum()": "indexes a tensor by a mask",
    "p += sum(row for row in g)": "loops over a tensor",
    "p += torch.from_numpy(np.ones(len(p), 'f'))": "not come from its arg",
    "p += float(np.linalg.norm(g))": "out of torch",
    "p += len(g.tolist())": "uses tolist",
    "p += len(f'{g.norm():.3f}')": "out of torch",
    "torch.Tensor.add_(p, g)": "cannot be traced",
    "p += np.clip(np.sqrt(g.abs()), 0, 1)": "cannot be traced",
    "print(end='')": "prints",
}
# A plain loop would not help these.
MISTAKEN = {
    "p = p - k * g": "assigns to 'p'.*in place",
    "m += g;; p = p - k * m": "assigns to 'p'",
    "p -= g;; m = m + g": "assigns to 'm'",
    "if k > 0:;;     p = p - g": "assigns to 'p'",
    "m += g;; p.add(m, alpha=-k)": "drops the result of add.*add_",
    "m += g;; p.mul_(k).sub(m)": "drops the result of sub",
    "m += g;; torch.clamp(p, -1, 1)": "drops the result of clamp",
    "m += g;; p - m": "drops the result of sub",
    "m += g;; p.norm()": "drops the result of norm.*Keep the result\\.$",
    "x = p.clone();; x -= g": "changes nothing",
    "pass": "changes nothing",
    "p -= p.grad": "reads .grad.*flat.grad",
    "if p.requires_grad: p -= g": "reads .requires_grad",
    "if not getattr(p, '_no_decay', False): p *= k": "reads ._no_decay",
    "p -= g.sqr()": "reads .sqr.*spelling",
    "p -= g;; p.grad = None": "sets .grad",
    "p.data = p.double()": "assigns .data of another dtype",
    "k.mul_(2)": "changes a keyword in place",
    "p += g.flatten()": r"combines shapes \(4, 4\) and \(16,\)",
    "g.sum(0).add_(p)": r"writes shape \(4, 4\) into shape \(4,\)",
    "p += g.sum(2)": "axis 2 of shape",
    "p += g.view(5, -1).sum()": "reshapes",
    "p += g.expand(4, 1).sum()": "expands shape",
    "p[:1].expand_as(p).add_(g)": "writes into an expanded tensor",
    "return g[g > 0]": "returns what a mask selects",
    "p.t_()": "changes the shape of an argument",
    "return g.sum(0)": r"returns shape \(4,\)",
    "return {'norm': g.norm()}": "returns a dict",
}
NOT_TORCH = {
    "p[g > 0] = m[m > 0]": "what a mask selects",
    "p += F.dropout(g)": "uses dropout",
    "p += g @ g.flatten()": r"uses matmul.*shapes \(4, 4\) and \(16,\)",
    "p += g & m": "floating-point",
    "p += (g > 0) - (m > 0)": "subtracts booleans",
    "p += torch.where(g, 1, 0)": "condition",
    "p += g.max(0.5)": "clamp",
    "x = g.sum();; x += g": "whole tensor into a per-parameter",
    "x = g > 0;; x *= g": "floating-point values into a torch.bool",
    "p += g * None": "NoneType",
    "p += torch.randn(())": "one random number for a whole parameter",
    "p += torch.randn_like(p, generator=torch.default_generator)": "generator",
    "p += torch.randint_like(p, 10**6)": "4,096",
    "torch.manual_seed(0)": "manual_seed",
    "try: p += g.nonzero();; except Exception: p += 1;; #": "nonzero",
}


def assert_refused(rule, source, message):
    operands = vectors(shapes=MATRICES)
    before = [vector.clone() for vector in operands]
    line = "\\d+" if source.endswith("#") else source.count(";;") + 2
    with pytest.raises(fp.RuleError, match=rf"(?s)^rule 'body' \(<string>:{line}\) .*{message}"):
        rule(*operands)
    for vector, old in zip(operands, before):
        assert_same(vector, old)


@pytest.mark.parametrize(("source", "message"), (UNFUSABLE | NOT_TORCH).items())
def test_what_cannot_fuse_names_its_line(source, message):
    assert_refused(fp.rule(written(source)), source, message)


@pytest.mark.parametrize("source", UNFUSABLE)
@pytest.mark.filterwarnings("ignore:__array")
def test_what_cannot_fuse_runs_as_a_loop_on_request(source):
    assert_means_its_loop(fp.rule(fallback=True)(written(source)), vectors(shapes=MATRICES))


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize(("source", "message"), MISTAKEN.items())
def test_what_would_do_nothing_is_refused_even_with_a_fallback(source, message, fallback):
    assert_refused(fp.rule(fallback=fallback)(written(source)), source + " #" * (source == "pass"), message)


def test_the_message_quotes_the_line_inside_a_helper():
    def clipped(g, limit):
        return g if g.abs().max() < limit else g.sign() * limit

    @fp.rule
    def clip_step(p, g):
        p -= clipped(g, 1)

    line = inspect.getsourcelines(clipped)[1] + 1
    with pytest.raises(fp.RuleError) as raised:
        clip_step(*vectors(2))
    first, quoted, remedy = str(raised.value).splitlines()
    assert first.startswith(f"rule 'clip_step' (test_rule_errors.py:{line}) branches on a tensor")
    assert quoted.strip() == linecache.getline(__file__, line).strip()
    assert "fallback=True" in remedy


def test_branches_must_return_alike():
    with pytest.raises(fp.RuleError, match="returns different things"):
        fp.rule(lambda p: p.sum() if p.ndim > 1 else p)(*vectors(1))


def test_an_optimizers_rule_may_not_return_the_new_weights():
    def optax_style(p, g, m):
        m += g
        return p - m

    model = mlp()
    give_gradients(model)
    with pytest.raises(fp.RuleError, match=r"(?s)an optimizer does not use.*return p - m"):
        fp.optim.RuleOptimizer(model, optax_style).step()


def test_the_users_own_errors_pass_through():
    with pytest.raises(TypeError, match="unsupported operand.*'int' and 'str'"):
        fp.rule(written("p += 1 + 'one'"))(*vectors())


# The plain loop


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "source",
    [
        "m += g.T;; p.data.add_(m)",
        "m += g.T;; p.data = p.data - m",
        "return g.T, g.trace(), g.T.flatten(), g.ndim",
    ],
)
def test_the_loop_writes_and_returns_as_a_kernel_would(device, source, dtype):
    rule = fp.rule(fallback=True)(written(f"g.tolist();; {source}"))
    assert_means_its_loop(rule, vectors(shapes=MATRICES, dtype=dtype, device=device))
    p, g = vectors(2, MATRICES, dtype=dtype, device=device)
    assert_means_its_loop(rule, [p, g, p])


def test_the_loop_takes_globs_skips_missing_gradients_and_tells_autograd():
    model = bag((2, 2), (2, 2), (2, 2))
    flat, rule = fp.flatten(model), fp.rule(fallback=True)(lambda p, g, *, k: g.tolist() and p.copy_(k * g.T).trace())
    give_gradients(model)
    model[1].grad, before, loss = None, model[1].clone(), model[0].square().sum()
    assert "runs as a plain loop" in rule.explain(flat, flat.grad, k=1)
    traces = rule(flat, flat.grad, k={"0": 2, "*": 3})
    assert_same(list(model), [2 * model[0].grad.T, before, 3 * model[2].grad.T])
    assert_near(traces, torch.stack([model[0].trace(), torch.tensor(0), model[2].trace()]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_fusable_rule_with_a_fallback_still_fuses():
    assert "1 pass" in fp.rule(fallback=True)(written("p += g")).explain(*vectors())


def test_the_loop_rounds_stochastically_and_follows_its_seed():
    rule = fp.rule(fallback=True)(lambda p: p.tolist() and p.add_(torch.rand_like(p).T * 2**-9))
    results, state = [], torch.get_rng_state()
    for seed in (1, 1, 2):
        p = fp.Vector({"p": torch.ones(64, 64, dtype=torch.bfloat16)})
        rule(p, seed=seed)
        results.append(p["p"].tolist())
    assert results[0] == results[1] != results[2]
    assert p["p"].double().mean().item() == pytest.approx(1 + 2**-10, abs=2**-12)
    assert torch.equal(state, torch.get_rng_state())


def test_a_rule_with_a_total_cannot_fall_back():
    source = "p += 1;; p += fp.total(g) * len(g.tolist())"
    assert_refused(fp.rule(fallback=True)(written(source)), source, "fp.total cannot fall back")


def test_the_loop_refuses_a_result_that_would_be_broadcast():
    with pytest.raises(ValueError, match=r"returned shape \(3,\) for '0'"):
        fp.rule(fallback=True)(lambda p: p.tolist() and p.sum(0))(*vectors(1, MATRICES))
