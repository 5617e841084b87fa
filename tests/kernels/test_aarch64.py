"""The CPU kernels compile for 64-bit Arm, to code that calls nothing: a JIT has no runtime library to call."""

import re

import pytest
import torch
from llvmlite import binding

import flatparams as fp
from flatparams.kernels import ir, lowering, ops
from flatparams.kernels.cpu import engine as cpu
from flatparams.kernels.cpu import source
from flatparams.kernels.schedule import Pass

GENERIC = ("aarch64-unknown-linux-gnu", "generic", "")
PROCESSORS = [
    pytest.param(GENERIC, id="generic"),
    pytest.param(("aarch64-unknown-linux-gnu", "neoverse-v1", "+sve,+bf16"), id="sve", marks=pytest.mark.slow),
    pytest.param(("arm64-apple-darwin", "apple-m1", ""), id="apple", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", autouse=True)
def backends():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def assembly(work, processor):
    # Eleven members make a stack of more than one group, which allocates on the call stack.
    text = cpu.assembly(work, cpu.processor(*processor), members=11)
    assert re.search(r"\bx\d+\b", text) and "%r" not in text
    return text


def calls(text):
    """Branches with a link, through a register, or to anything but a block of this function."""
    return re.findall(r"^\s*(?:(?:bl|blr|br)\s|b\s+(?!\.?LBB)\S).*", text, re.MULTILINE)


def applying(names, dtype):
    """A pass that stores each of these ops' results."""
    a, b, c = (ir.decode(ir.read(ir.Port(position, dtype)), dtype) for position in range(3))
    others = {name: [b] for name in ["add", "sub", "mul", "div", "maximum", "minimum", "copysign", "atan2", "pow"]}
    others |= {"lerp": [b, c], "fma": [b, c]}
    values = [
        ir.node(name, ir.BOOL, a, b) if name in ("lt", "le", "eq", "ne") else a.apply(name, *others.get(name, []))
        for name in names
    ]
    stores = (ir.Store(ir.Port(3 + at, dtype), ir.encode(value, dtype)) for at, value in enumerate(values))
    return Pass(tuple(stores), ())


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_op_on_floats(dtype, processor):
    """The others are part of these ops' lowerings, and of noise."""
    others = {"where", "and", "or", "xor", "shl", "shr", "mulhi"}
    names = [name for name, op in ops.OPS.items() if op.meaning and name not in others]
    assert {"exp", "pow", "round", "sqrt"} <= set(names)
    assert not calls(assembly(applying(names, dtype), processor))


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64], ids=str)
def test_conversions_to_and_from_every_dtype(dtype, processor):
    pairs = [pair for other in ir.STORAGE for pair in [(dtype, other), (other, dtype)]]
    stores = [
        ir.Store(ir.Port(2 * at, new), ir.encode(ir.decode(ir.read(ir.Port(2 * at + 1, old)), old), new))
        for at, (old, new) in enumerate(pairs)
    ]
    assert not calls(assembly(Pass(tuple(stores), ()), processor))


def test_a_call_would_be_noticed(monkeypatch):
    monkeypatch.delitem(lowering.COMPILED, "exp")
    monkeypatch.setitem(source.INTRINSICS, "exp", "exp")
    assert calls(assembly(applying(["exp"], torch.float32), GENERIC))


def training(new):
    model = torch.nn.ParameterDict(new(torch.bfloat16).state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    fp.optim.AdamW(model, max_grad_norm=1.0, ema=fp.EMA(model)).step()


def stacks(new):
    ensemble = fp.Ensemble([torch.nn.ParameterDict(new(torch.float16).state_dict()) for _ in range(11)])
    ensemble.average()
    ensemble.median()


# Each job, and ops that its passes must hold for it to test what its name says.
JOBS = {
    "training": (training, {"total", "dither", "sqrt"}),
    "noise": (
        lambda new: fp.rule(lambda x: torch.randn_like(x) + torch.rand_like(x))(new(), seed=1),
        {"normal", "uniform"},
    ),
    "noise in float64": (lambda new: new(torch.float64).perturb_(1.0, seed=1), {"normal"}),
    "reductions": (lambda new: fp.rule(lambda x: (x.max(), x.min(), x.std(), (x > 0).sum()))(new()), {"reduced"}),
    "stochastic float16": (lambda new: new(torch.float16).mul_(0.3), {"dither"}),
    "stacks": (stacks, {"fold", "ranked"}),
}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("job", JOBS)
def test_the_passes_of_a_job(job, processor, monkeypatch, request):
    def new(dtype=torch.float32):
        # A name of its own makes a new layout, so no plan that is already compiled serves it.
        return fp.Vector({re.sub(r"\W", "_", request.node.name): torch.ones(3, 5, dtype=dtype)})

    passes, compile_pass = set(), cpu.compile_pass
    monkeypatch.setattr(cpu, "compile_pass", lambda work, *rest: passes.add(work) or compile_pass(work, *rest))
    run, expected = JOBS[job]
    with fp.engine("auto"):
        run(new)
    assert expected <= {value.op for work in passes for value in work.nodes}
    for work in passes:
        assert not calls(assembly(work, processor))


def test_float16_converts_with_the_processors_own_instructions():
    text = assembly(applying(["sqrt"], torch.float16), GENERIC)
    assert {"fcvtl", "fcvtn", "fsqrt"} <= set(text.split())
