"""The CPU engine: compiles passes with llvmlite, for the runtime in csrc/ to call."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from typing import Any, NamedTuple

from .. import lowering, noise, rounding
from ..ir import I32, Node
from ..ops import ELEMENT, QUAD
from ..schedule import Pass
from .blocks import BlockSource
from .rows import Rows, RowSource
from .stacks import Stack, StackSource

# Instruction sets that FLATPARAMS_CPU can force on x86-64, as LLVM names them.
FORCED = {"avx2": ("x86-64-v3", "+avx2,+f16c"), "baseline": ("x86-64", "")}

# In nodes. A longer pass keeps narrow tiles, so that its first call stays quick.
_LONG = 200

_lock = threading.RLock()  # held around every use of LLVM
_forking = contextlib.ExitStack()


def _before_fork() -> None:
    """A child would inherit these locks, never released. llvmlite takes its own alone when it frees a kernel."""
    _forking.enter_context(_lock)
    if ffi := sys.modules.get("llvmlite.binding.ffi"):
        _forking.enter_context(getattr(getattr(ffi, "lib", None), "_lock", _lock))


def _after_fork() -> None:
    _forking.pop_all().close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 values in a register
    converts_half: bool


@functools.cache
def _llvm() -> Any:
    # Imported on the first call, because loading LLVM takes longer than the rest of `import flatparams`.
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def processor(triple: str, cpu: str, features: str) -> Target:
    """The arguments are in LLVM's words, such as "x86_64-linux-gnu", "znver2" and "+avx2,-avx512bw"."""
    has = features.split(",")
    lanes = 16 if "+avx512bw" in has else 8 if "+avx2" in has else 4
    return Target(triple, cpu, features, lanes, "+f16c" in has or triple.startswith(("aarch64", "arm64")))


@functools.cache
def target(forced: str) -> Target:
    with _lock:
        llvm = _llvm()
        triple = llvm.get_process_triple()
        if not forced:
            return processor(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if forced not in FORCED:
        raise ValueError(f"FLATPARAMS_CPU is {forced!r}; it takes {' or '.join(map(repr, FORCED))}.")
    if not triple.startswith("x86_64"):
        raise ValueError(f"FLATPARAMS_CPU names an instruction set of x86-64, and this machine is {triple}. Unset it.")
    return processor(triple, *FORCED[forced])


def current_target() -> Target:
    return target(os.environ.get("FLATPARAMS_CPU", ""))


def _unless_native(op: str, a: Node, b: Node) -> Node | None:
    """Integers have an instruction for this, which LLVM does not find in a comparison and a choice."""
    return None if a.type == I32 else lowering.COMPILED[op](a, b)


_NATIVE_ORDER = {op: functools.partial(_unless_native, op) for op in ("maximum", "minimum")}


@functools.lru_cache(maxsize=1)
def _lowered(work: Pass, cpu: Target) -> Pass:
    return work.lowered(
        lowering.COMPILED | noise.WIDE_LANES | _NATIVE_ORDER | (rounding.NATIVE_HALF if cpu.converts_half else {})
    )


def _registers(work: Pass, cpu: Target) -> int:
    """How many registers of float32 make a tile."""
    if work.has("ranked"):
        return 1 if cpu.lanes == 16 else 2
    if work.has("quad"):
        # A counter serves four elements, and Philox's rounds wait for each other unless two sets of them interleave.
        return 8 if cpu.lanes == 16 else 4
    # On Zen 5, four make AdamW 9% faster beyond the cache than two, and a copy slower. They take longer to compile.
    several = cpu.lanes == 16 and len(work.nodes) < _LONG and (len(work.reads) > 1 or work.reductions)
    return 4 if work.has("fold") or several else 2


def source(work: Pass, cpu: Target, form: Stack | Rows) -> str:
    work = _lowered(work, cpu)
    if isinstance(form, Rows):
        return RowSource(work, 2 * cpu.lanes, form).render("kernel")
    if work.block:
        return BlockSource(work, cpu.lanes).render("kernel")
    return StackSource(work, cpu.lanes * _registers(work, cpu), form).render("kernel")


def _machine(cpu: Target) -> Any:
    return (
        _llvm()
        .Target.from_triple(cpu.triple)
        .create_target_machine(cpu=cpu.cpu, features=cpu.features, opt=2, jit=True)
    )


def _module(work: Pass, cpu: Target, form: Stack | Rows) -> Any:
    module = _llvm().parse_assembly(source(work, cpu, form))
    module.triple = cpu.triple
    module.verify()
    return module


def assembly(work: Pass, cpu: Target, members: int, rows: Rows | None = None) -> str:
    with _lock:
        return str(_machine(cpu).emit_assembly(_module(work, cpu, rows or Stack.of(work, members))))


class Compiled(NamedTuple):
    address: int
    cost: int
    code: Any  # owns the memory at `address`


@functools.lru_cache(maxsize=1024)
def compile_pass(work: Pass, cpu: Target, form: Stack | Rows) -> Compiled:
    with _lock:
        code = _llvm().create_mcjit_compiler(_module(work, cpu, form), _machine(cpu))
        code.finalize_object()
        address = code.get_function_address("kernel")
    operations = sum(
        4 if value.axes & ELEMENT else 1 for value in _lowered(work, cpu).nodes if value.axes & (ELEMENT | QUAD)
    )
    return Compiled(address, 1 + work.bytes_per_element + operations // 8 if work.elementwise else 0, code)
