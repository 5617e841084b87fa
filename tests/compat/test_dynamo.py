"""torch.compile must see every write, and must never trace into this library."""

import functools

import pytest
import torch
from stock import PlainEMA, assert_all_near
from support import assert_near, assert_same, mlp

import flatparams as fp
from flatparams.compat.dynamo import untraced


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request):
    """torch.compile, and a check afterwards that dynamo took up none of this library's functions."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    started = []
    convert = torch._dynamo.convert_frame
    original = convert._compile

    def recorded(code, *arguments, **keywords):
        started.append(code)
        return original(code, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "_compile", recorded)
        yield functools.partial(torch.compile, backend=request.param)
    assert [code for code in started if code.co_filename.startswith(fp.__path__[0])] == []


def twins(device):
    models = mlp().to(device), mlp().to(device)
    models[1].load_state_dict(models[0].state_dict())
    return models


def stock_run(model, batches):
    optimizer, ema = torch.optim.AdamW(model.parameters(), lr=0.01), PlainEMA(model, 0.5)
    for index, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + index)
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()
        ema.update()
    return ema.average


@pytest.mark.parametrize("part", ["model", "model, flattened later", "step", "optimizer"])
def test_a_compiled_run_trains_saves_and_resumes(compiled, device, part):
    (model, stock), batches = twins(device), torch.randn(6, 4, 5, device=device)
    saved = None
    for steps in (range(3), range(3, 6)):
        forward = compiled(model, fullgraph=True) if part.startswith("model") else model
        if part.endswith("later"):
            forward(batches[0])
        flat, ema = fp.flatten(forward), fp.EMA(model, 0.5)
        optimizer = fp.optim.AdamW(forward, lr=0.01)
        update = compiled(optimizer.step) if part == "optimizer" else optimizer.step

        def step(batch, optimizer=optimizer, forward=forward, update=update, ema=ema):
            optimizer.zero_grad()
            forward(batch).sin().mean().backward()
            update()
            ema.update()

        for each, state in zip((model, optimizer, ema), saved or ()):
            each.load_state_dict(state)
        for index in steps:
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + index)
            (compiled(step) if part == "step" else step)(batches[index])
        saved, trained, model = [each.state_dict() for each in (model, optimizer, ema)], model, mlp().to(device)
    assert_all_near(ema.weights, stock_run(stock, batches), steps=6)
    assert_all_near(trained, stock, steps=6)
    assert_same(flat.tensor.clone(), torch.nn.utils.parameters_to_vector(trained.parameters()))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 4


@fp.rule
def halve(p):
    p *= 0.5


def halve_tensor(flat):
    flat.tensor *= 0.5


def halve_by_name(flat):
    for name in flat.names:
        flat[name] *= 0.5


def halve_by_index(flat):
    flat[flat.index(dict.fromkeys(flat.names, slice(None)))] *= 0.5


WRITES = {
    "a method": lambda model, flat, held: flat.mul_(0.5),
    "an operator": lambda model, flat, held: flat.copy_(flat - flat / 2),
    "a rule": lambda model, flat, held: halve(flat),
    "tensor": lambda model, flat, held: halve_tensor(flat),
    "a held tensor": lambda model, flat, held: held.mul_(0.5),
    "a slice of it": lambda model, flat, held: (held[:7].mul_(0.5), held[7:].mul_(0.5)),
    "names": lambda model, flat, held: halve_by_name(flat),
    "an index": lambda model, flat, held: halve_by_index(flat),
    "flatten": lambda model, flat, held: fp.flatten(model).mul_(0.5),
    "average": lambda model, flat, held: fp.average([model], [0.5], normalize=False, out=model),
    "merge": lambda model, flat, held: fp.merge([flat * 0.5], "task_arithmetic", base=flat * 0, out=flat),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_two_forwards_in_one_compiled_function(compiled, write):
    (model, stock), x, write = twins("cpu"), torch.randn(4, 5), WRITES[write]
    flat = fp.flatten(model)
    held = flat.tensor

    @compiled
    def run(x):
        before = model(x)
        write(model, flat, held)
        return before, model(x)

    with torch.no_grad():
        for _ in range(3):
            before, after = run(x)
            assert_near(before, stock(x))
            torch._foreach_mul_(list(stock.parameters()), 0.5)
            assert_near(after, stock(x))


@pytest.mark.parametrize("block", ["preserved", "applied"])
def test_a_block_that_restores_the_weights_inside_a_compiled_function(compiled, block):
    (model, stock), x = twins("cpu"), torch.randn(4, 5)
    flat, ema = fp.flatten(model), fp.EMA(model)
    ema.weights.zero_()

    @compiled
    def run(x):
        with flat.preserved() if block == "preserved" else ema.applied():
            flat.zero_()
            inside = model(x)
        return inside, model(x)

    with torch.no_grad():
        for _ in range(2):
            inside, after = run(x)
            assert not inside.any()
            assert_near(after, stock(x))


def test_hiding_a_decorated_function_leaves_others_with_that_decorator_compilable():
    untraced(torch.no_grad()(lambda: None))
    graphs = []
    inner = torch.no_grad()(lambda x: x + 1)

    def outer(x):
        torch._dynamo.skip_frame()
        return inner(x)

    torch.compile(outer, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert graphs


def test_a_compiled_model_stays_compiled_inside_a_closure():
    calls = []
    model = torch.compile(mlp(), backend=lambda graph, _: lambda *inputs: calls.append(1) or graph(*inputs))
    torch.compiler.reset()
    fp.optim.SGD(model, lr=0.1).step(lambda: model(torch.ones(5)).sum().backward())
    assert calls == [1]


def test_a_write_before_a_compiled_backward_raises(compiled):
    model = mlp()
    flat, loss = fp.flatten(model), compiled(model)(torch.randn(4, 5)).sum()
    flat *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
