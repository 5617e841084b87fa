"""Stages run in batches: how many calls that takes, how much scratch, and what a failure leaves."""

import pytest
import torch
from meaning import assert_means_its_loop, traces, vectors, written
from support import assert_near, assert_same, bag, bytecodes, give_gradients

import flatparams as fp
from flatparams import _runtime
from flatparams.execution import batches
from flatparams.execution.routine import Routine
from flatparams.kernels.cpu import engine as cpu
from flatparams.memory.operand import Borrowed
from flatparams.optim.bound import State


@pytest.mark.parametrize("source", ["p -= k * g / g.norm(dim=0)", "p -= k * fp.orthogonalize(g).sin() @ m.T @ m"])
def test_python_does_as_much_for_many_parameters_as_for_few(source):
    rule, counts = fp.rule(written(source)), []
    for repeats in (2, 20):
        operands = vectors(shapes=[(3, 5), (4, 4)] * repeats)
        for _ in range(2):
            rule(*operands)
        counts.append(bytecodes(lambda: rule(*operands)))  # noqa: B023
    assert counts[0] == counts[1]


def test_shapes_of_one_pattern_share_a_trace_and_all_shapes_their_code(monkeypatch):
    rule = fp.rule(written("p -= g / g.flatten(1).norm(dim=1).view(-1, *[1] * (p.ndim - 1)) * m.mean(0)"))
    rule(*vectors(shapes=[(5, 7), (5, 9)]))  # short rows and long ones have code of their own
    seen, compiled = traces(monkeypatch), cpu.compile_pass.cache_info().misses
    rule(*vectors(shapes=[(rows, rows + 9) for rows in range(2, 80)]))
    assert not seen
    rule(*vectors(shapes=[(6, 6), (2, 5, 7), (5, 7, 3, 3)]))
    assert cpu.compile_pass.cache_info().misses == compiled


def test_a_scheduled_number_in_a_stage_traces_nothing(monkeypatch):
    rule, (p, g, m) = fp.rule(written("p.addmm_(g, m, alpha=-k)")), vectors(shapes=[(3, 3)])
    expected = p["0"] - 0.75 * g["0"] @ m["0"]
    rule(p, g, m, k=0.5)
    seen = traces(monkeypatch)
    rule(p, g, m, k=0.25)
    assert not seen
    assert_near(p["0"], expected, steps=2)


def test_a_large_model_is_staged_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(batches, "_CPU_BATCH", 100)
    live, advance = [], batches.Batch._stage

    def counted(self, step):
        live.append(sum(array.numel() for array in self.arrays if array is not None))
        advance(self, step)

    monkeypatch.setattr(batches.Batch, "_stage", counted)
    fp.rule(written("for _ in range(5): g = (g @ m).tanh();; p -= g"))(*vectors(shapes=[(10, 10)] * 64))
    assert len(live) == 5 * 16 and max(live) == 2 * 6400 // 16


def test_explain_shows_the_stages():
    text = fp.rule(written("p -= torch.linalg.qr(g @ m).Q * g.sum(0)")).explain(*vectors(shapes=[(3, 3)]))
    assert "for shape (3, 3): 2 stages" in text and "by sums" in text
    assert text.index("stage matmul((3, 3), (3, 3))") < text.index("stage linalg_qr((3, 3))")


def test_stages_ignore_autocast():
    p, g, m = vectors(shapes=[(4, 4)] * 2)
    with torch.autocast("cpu"):
        fp.rule(written("p.copy_(torch.addmm(g, g, m))"))(p, g, m)
    assert_near(p["1"], g["1"].addmm(g["1"], m["1"]))


def whitened(p, g, m, *, lr=0.1):
    m += g
    p -= lr * (torch.linalg.cholesky(g @ g.T) @ m if p.ndim > 1 else m)


@pytest.mark.parametrize(("bad", "state"), [(2, "Nothing was changed"), (3, "partial: '1', '2' took the whole step")])
def test_a_failed_decomposition_names_its_parameter_and_leaves_none_half_stepped(on, bad, state):
    model, twin = (bag((3,), (2, 3), (2, 3), (3, 4), device=on) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    optimizers = [fp.optim.RuleOptimizer(each, whitened) for each in (model, twin)]
    give_gradients(model, twin)
    for optimizer in optimizers:
        optimizer.step()
    before, loss = [p.clone() for p in model], model[1].square().sum()
    model[bad].grad.zero_()
    with pytest.raises(torch.linalg.LinAlgError, match=rf"(?s)'whitened': linalg_cholesky failed on '{bad}'.*{state}"):
        optimizers[0].step()
    optimizers[1].step()
    for index, parameter in enumerate(model):
        stepped = bad == 3 and index in (1, 2)
        assert_same(parameter, twin[index] if stepped else before[index])
        assert optimizers[0].state[parameter]["step"] == 1 + stepped
        assert_same(optimizers[0].state[parameter]["m"], twin[index].grad * (1 + stepped))
    if bad == 3:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_rule_that_catches_a_stage_s_error_does_so_when_it_may_fall_back():
    source = "try: p += torch.linalg.cholesky(g * 0);; except RuntimeError: p += 1"
    assert_means_its_loop(fp.rule(fallback=True)(written(source)), vectors(shapes=[(2, 2)]))
    with pytest.raises(torch.linalg.LinAlgError, match="Nothing was changed"):
        fp.rule(written(source))(*vectors(shapes=[(2, 2)]))


def test_an_interrupt_between_batches_says_what_was_written(monkeypatch):
    rule, (p, g, m) = fp.rule(written("p += g @ m")), vectors(shapes=[(2, 2), (3, 3)])
    before, stage = p.clone(), batches.Batch._stage

    def interrupted(self, step):
        if self.segments != [0]:
            raise KeyboardInterrupt
        stage(self, step)

    monkeypatch.setattr(batches.Batch, "_stage", interrupted)
    with pytest.warns(RuntimeWarning, match="partial: '0' took the whole step"), pytest.raises(KeyboardInterrupt):
        rule(p, g, m)
    assert_near(p["0"], before["0"] + g["0"] @ m["0"])
    assert_same(p["1"], before["1"])


def test_clipping_an_ema_and_missing_gradients_compose_with_stages(on):
    model = bag((3,), (2, 3), (2, 3), (2, 3), (3, 4), dtype=torch.float64, device=on)
    ema, before = fp.EMA(model, 0.5), [p.detach().clone() for p in model]
    give_gradients(model)
    model[2].grad = None
    fp.optim.RuleOptimizer(model, whitened, max_grad_norm=0.5, ema=ema).step()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for index, (parameter, old) in enumerate(zip(model, before)):
        expected = old.clone()
        if parameter.grad is not None:
            whitened(expected, parameter.grad, torch.zeros_like(old))
        assert_near(parameter, expected)
        with ema.applied():
            assert_near(model[index], (old + expected) / 2)


def test_a_stage_s_result_is_rounded_stochastically(on):
    p = fp.Vector({"p": torch.ones(64, 64, dtype=torch.bfloat16, device=on)})
    fp.rule(lambda p: p.addmm_(p, p, alpha=2.0**-16).sum())(p)
    assert p["p"].double().mean().item() == pytest.approx(1 + 2**-10, abs=2**-12)


def factored(p, row, count):
    if row is not None:
        row += p.sum(-1, keepdim=True)
        p *= row
    count += 1


def test_a_free_operand_has_any_shape_or_is_lacking(on):
    p = {name: torch.randn(shape, device=on) for name, shape in zip("abcd", [(3, 5), (4,), (4, 1), (2, 6)])}
    rows = {name: torch.randn(len(p[name]), 1, device=on) for name in "dca"}
    counts = {name: torch.zeros(shape, device=on) for name, shape in zip("abcd", [(), (4,), (2, 2), (1,)])}
    expected = [{name: each.clone() for name, each in operand.items()} for operand in (p, rows, counts)]
    for name in p:
        factored(*(operand.get(name) for operand in expected))
    Routine(factored, free=[1, 2]).run(tuple(map(Borrowed, (p, rows, counts))), [{}])
    for actual, wanted in zip((p, rows, counts), expected):
        for name in actual:
            assert_near(actual[name], wanted[name], steps=4)


def test_free_state_that_does_not_fit_or_exist_changes_nothing():
    p, counts = (
        Borrowed({"a": torch.ones(3, 5), "b": torch.ones(4, 2)}),
        Borrowed({"a": torch.ones(()), "b": torch.ones(())}),
    )
    routine, rows = Routine(factored, free=[1, 2]), Borrowed({"a": torch.ones(2, 1), "b": torch.ones(4, 1)})
    with pytest.raises(fp.RuleError, match=r"shapes \(2, 1\) and \(3, 1\).*parameter of shape \(3, 5\)"):
        routine.run((p, rows, counts), [{}])
    with pytest.raises(_runtime.Missing, match=r"\(1, 1\)"):
        routine.run((p, State("row", [None], Borrowed({"b": torch.ones(4, 1)}).layout), counts), [{}])
    assert all(each.eq(1).all() for operand in (p, counts) for each in operand.tensors())
