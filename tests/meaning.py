"""A rule's meaning, which is its function run on each parameter in turn, as the reference for the fused rule."""

import contextlib
import inspect
import math
import numbers

import numpy as np
import torch
from support import assert_near, bag

import flatparams as fp
from flatparams.kernels.cpu import engine as cpu
from flatparams.tracing.trace import Trace

SHAPES = [(3, 5), (7,), (), (2, 3, 2, 2), (4, 1)]


def vectors(count=3, shapes=SHAPES, **options):
    return [fp.flatten(bag(*shapes, **options)) for _ in range(count)]


def written(source, keywords="k=0.3, step=3"):
    """The function `body(p, g, m)` with these statements, which `;;` separates."""
    scope = {"torch": torch, "F": torch.nn.functional, "math": math, "np": np, "fp": fp, "numbers": numbers}
    lines = "".join(f"    {line.removeprefix(' ')}\n" for line in source.split(";;"))
    exec(f"def body(p, g, m, *, {keywords}):\n{lines}", scope)
    return scope["body"]


def _listed(returned):
    return list(returned) if isinstance(returned, (tuple, list)) else [] if returned is None else [returned]


def assert_means_its_loop(rule, operands=None, steps=1, **keywords):
    """Calls the rule, and compares what it writes and returns with the plain loop's."""
    rule = rule if isinstance(rule, fp.Rule) else fp.rule(rule)
    operands = operands or vectors(rule.vectors)
    names, wide = operands[0].names, lambda x: x.to("cpu", torch.promote_types(x.dtype, torch.float32), copy=True)
    copies = {id(vector): {name: wide(vector[name].detach()) for name in names} for vector in operands}
    function = inspect.unwrap(rule, stop=lambda each: not isinstance(each, fp.Rule))
    expected = [_listed(function(*(copies[id(each)][name] for each in operands), **keywords)) for name in names]
    returned = _listed(rule(*operands, **keywords, rounding="nearest"))
    for vector in operands:
        for name in names:
            assert_near(vector[name], copies[id(vector)][name].to(vector[name].dtype), steps=steps)
    for position, (result, column) in enumerate(zip(returned, zip(*expected), strict=True)):
        for index, (name, value) in enumerate(zip(names, map(torch.as_tensor, column))):
            actual = result[name] if isinstance(result, fp.Vector) else result[index]
            assert actual.dtype == value.dtype or not isinstance(column[index], torch.Tensor), position
            assert_near(actual.flatten(), value.flatten(), steps=steps)


@contextlib.contextmanager
def nothing_compiles():
    before = cpu.compile_pass.cache_info()
    yield
    assert cpu.compile_pass.cache_info() == before


def traces(monkeypatch):
    """A list that grows whenever a rule is traced."""
    seen, enter = [], Trace.__enter__
    monkeypatch.setattr(Trace, "__enter__", lambda self: (seen.append(self), enter(self))[1])
    return seen


FORMS = ("float32", "bfloat16", "float16", "channels_last", "bfloat16 channels_last")


def model_of(form, seed=0):
    """Its weights and gradients are small whole numbers, on which no dtype rounds."""
    generator, model = torch.Generator().manual_seed(seed), torch.nn.Conv2d(2, 3, 2)
    model.to(getattr(torch, form.split()[0], torch.float32) if form != "channels_last" else torch.float32)
    model.to(memory_format=torch.channels_last if "channels_last" in form else torch.contiguous_format)
    for p in model.parameters():
        p.grad = torch.empty_like(p)
        for tensor in (p.data, p.grad):
            tensor.copy_(torch.randint(-3, 4, p.shape, generator=generator))
    return model


def assert_keeps_contract(rule, form, fallback=False, optimizer=False, make=None, **keywords):
    """Compares `rule(p, g, m)` with a loop over a twin's own tensors. Returns False if it was refused.

    With `make`, the rule is `make(model)`.
    """
    ours, theirs, refused = model_of(form), model_of(form), False
    rule, plain = (make(ours), make(theirs)) if make else (rule, getattr(rule, "__wrapped__", rule))
    rule = rule if isinstance(rule, fp.Rule) else fp.rule(fallback=fallback)(rule)
    flat = fp.flatten(ours)
    state = flat.zeros_like(dtype=ours.bias.dtype)
    expected = [torch.zeros_like(p) for p in theirs.parameters()]
    try:
        if optimizer:
            stepper = fp.optim.RuleOptimizer(ours, rule, **keywords)
            stepper.step()
            state = {name: stepper.state[p].get("m", state[name]) for name, p in ours.named_parameters()}
        else:
            rule(flat, flat.grad, state, **keywords)
    except fp.RuleError:
        refused = True
    keywords |= {"step": 1} if optimizer and "step" in rule.keywords else {}
    for (name, p), twin, m in zip(ours.named_parameters(), theirs.parameters(), expected):
        if not refused:
            with torch.no_grad():
                plain(twin, twin.grad, m, **keywords)
        assert [each.tolist() for each in (p, p.grad, state[name])] == [each.tolist() for each in (twin, twin.grad, m)]
    return not refused
