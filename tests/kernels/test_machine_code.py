"""The code that the built-in operations compile to, for processors that this one need not be."""

import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch
from meaning import written
from support import bag, give_gradients

import flatparams as fp
from bench.harness import jobs
from bench.models import Setting
from flatparams.execution import engines
from flatparams.kernels.cpu import engine as cpu
from flatparams.kernels.cpu.sweeps import walk_of
from flatparams.kernels.cuda import engine as cuda
from flatparams.kernels.cuda import sweeps as cuda_sweeps

# These run in every test run, and the other benchmark jobs, which cover every operation, among the slow tests.
QUICK = {
    ("clip + AdamW + EMA", torch.bfloat16),
    ("8-bit AdamW step", torch.bfloat16),
    ("average of 8", torch.float32),
    ("seeded noise", torch.float16),
    ("snapshot + restore", torch.float32),
}
CASES = [
    pytest.param(name, dtype, id=f"{name}-{dtype}", marks=[] if (name, dtype) in QUICK else [pytest.mark.slow])
    for name, job in jobs().items()
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
    if "mlp" in job.models and (dtype != torch.float16 or (name, dtype) in QUICK)
]
FACTORED = (
    "r, c = g.square().mean(-1, True), g.square().mean(-2, True);; p -= k * g * (r * c / r.mean(-2, True)).rsqrt()"
)
NOISY = "x = torch.randn_like(p).exp();; m.lerp_(x / x.amax(0), k);; p -= m / m.norm();; return p.sum()"
WITH_AXES = [
    (FACTORED, torch.bfloat16, [(40, 300)], torch.contiguous_format),
    *(
        pytest.param(source, dtype, shapes, layout, marks=pytest.mark.slow)
        for source in (FACTORED, NOISY)
        for dtype in (torch.float16, torch.float32, torch.float64)
        for shapes, layout in [
            ([(40, 300), (9, 4, 3, 3)], torch.contiguous_format),
            ([(9, 4, 3, 3)], torch.channels_last),
        ]
    ),
]


def passes_of(name, dtype):
    """Each pass that a job runs, with its number of totals."""
    call = jobs()[name].build(Setting("mlp", dtype=dtype)).ours
    for routine in engines.routines:
        routine.plans.clear()
    call()
    plans = [plan for routine in engines.routines for plan in routine.plans.values()]
    found = {(work, len(p.traits.ready)) for p in plans for each in p.compiled.values() for work in each.passes}
    return found or pytest.skip("it runs no rule")


def assert_no_spills(kernel, folder):
    triton = pytest.importorskip("triton")
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([cuobjdump, "-res-usage", folder / "kernel.cubin"], text=True)
    assert re.findall(r"STACK:(\d+)", usage) == ["0"]


def sweeps_of(source, dtype, shapes, layout=torch.contiguous_format):
    rule, operands = fp.rule(written(source)), [bag(*shapes, dtype=dtype).to(memory_format=layout) for _ in range(3)]
    rule(*map(fp.flatten, operands))
    courses = (each.course for plan in rule.routine.plans.values() for each in plan.compiled.values())
    return [sweep for course in courses if course for sweep in course.script.sweeps]


@pytest.mark.parametrize(("source", "dtype", "shapes", "layout"), WITH_AXES)
def test_gpu_sweeps_have_no_spills(source, dtype, shapes, layout, tmp_path):
    pytest.importorskip("triton")
    parts = (part for sweep in sweeps_of(source, dtype, shapes, layout) for part in cuda_sweeps.parts(sweep))
    for text in {cuda_sweeps.source(part.work, part.tiling) for part in parts}:
        assert_no_spills(cuda.machine_code(text, 90), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "AdEMAMix", "CAME", "LAMB", "Muon", "Prodigy"])
def test_gpu_kernels_on_8_bit_state_have_no_spills(name, tmp_path):
    pytest.importorskip("triton")
    model = bag((64, 128), (64, 96), dtype=torch.bfloat16)
    optimizer = getattr(fp.optim, name)(model, state_dtype=torch.int8)
    give_gradients(model)
    optimizer.step()
    for plan in (plan for routine in optimizer.rule.derived.values() for plan in routine.plans.values()):
        for each in plan.compiled.values():
            texts = [text for work in each.passes if work.block for text in cuda.sources(work, len(plan.traits.ready))]
            parts = (
                [part for sweep in each.course.script.sweeps for part in cuda_sweeps.parts(sweep)]
                if each.course
                else []
            )
            for text in texts + [cuda_sweeps.source(part.work, part.tiling) for part in parts if part.work.block]:
                assert_no_spills(cuda.machine_code(text, 90), tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the forced instruction sets are x86's")
@pytest.mark.parametrize("forced", ["", *cpu.FORCED])
def test_cpu_kernels_on_rows_call_nothing(forced):
    for sweep in sweeps_of(f"{FACTORED};; m += g.amax(0) * g.amax(1, True)", torch.bfloat16, [(9, 40)]):
        assembly = cpu.assembly(sweep.work, cpu.target(forced), 0, walk_of(sweep).rows)
        assert not re.findall(r"^\s*call.*", assembly, re.MULTILINE)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_gpu_kernels_have_wide_accesses_and_no_spills(name, dtype, tmp_path):
    pytest.importorskip("triton")
    for work, totals in passes_of(name, dtype):
        kernels = [cuda.machine_code(source, 90) for source in cuda.sources(work, totals)]
        for kernel in kernels:
            assert_no_spills(kernel, tmp_path)
        if not work.has("ranked"):
            wide = re.findall(r"(ld|st)\.global\S*\.(?:v4\.b32|v2\.b64)", kernels[0].asm["ptx"])
            stored = [store.port for store in work.stores if not store.port.single]
            assert wide.count("ld") >= sum(port.dtype.itemsize > 1 and not port.block for port in work.reads)
            assert wide.count("st") >= sum(port.dtype.itemsize > 1 and not port.block for port in stored)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the forced instruction sets are x86's")
@pytest.mark.parametrize("forced", ["", *cpu.FORCED])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_cpu_kernels_call_nothing(name, dtype, forced):
    for work, _ in passes_of(name, dtype):
        assert not re.findall(r"^\s*call.*", cpu.assembly(work, cpu.target(forced), members=11), re.MULTILINE)
