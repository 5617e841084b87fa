"""The code that the built-in operations compile to, for processors that this one need not be."""

import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch

from bench.harness import jobs
from bench.models import Setting
from flatparams.execution import engines
from flatparams.kernels.cpu import engine as cpu
from flatparams.kernels.cuda import engine as cuda

# These run in every test run, and the other benchmark jobs, which cover every operation, among the slow tests.
QUICK = {
    ("clip + AdamW + EMA", torch.bfloat16),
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


def passes_of(name, dtype):
    """Each pass that a job runs, with its number of totals."""
    call = jobs()[name].build(Setting("mlp", dtype=dtype)).ours
    for routine in engines.routines:
        routine.plans.clear()
    call()
    plans = [plan for routine in engines.routines for plan in routine.plans.values()]
    found = {(work, len(p.traits.ready)) for p in plans for each in p.compiled.values() for work in each.passes}
    return found or pytest.skip("it runs no rule")


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_gpu_kernels_have_wide_accesses_and_no_spills(name, dtype, tmp_path):
    triton = pytest.importorskip("triton")
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    for work, totals in passes_of(name, dtype):
        kernels = [cuda.machine_code(source, 90) for source in cuda.sources(work, totals)]
        for kernel in kernels:
            (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([cuobjdump, "-res-usage", tmp_path / "kernel.cubin"], text=True)
            assert re.findall(r"STACK:(\d+)", usage) == ["0"]
        if not work.has("ranked"):
            wide = re.findall(r"(ld|st)\.global\S*\.(?:v4\.b32|v2\.b64)", kernels[0].asm["ptx"])
            stored = [store.port for store in work.stores if not store.port.single]
            assert wide.count("ld") >= sum(port.dtype.itemsize > 1 for port in work.reads)
            assert wide.count("st") >= sum(port.dtype.itemsize > 1 for port in stored)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the forced instruction sets are x86's")
@pytest.mark.parametrize("forced", ["", *cpu.FORCED])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_cpu_kernels_call_nothing(name, dtype, forced):
    for work, _ in passes_of(name, dtype):
        assert not re.findall(r"^\s*call.*", cpu.assembly(work, cpu.target(forced), members=11), re.MULTILINE)
