"""The CUDA engine: compiles passes with Triton, for the runtime in csrc/ to launch."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import linecache
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _runtime
from ...compat.tensors import raw_stream
from .. import lowering, rounding
from ..ir import NARROW
from ..schedule import Pass
from .source import ARGUMENTS, CombineSource, PassSource

_WARP = 32
# Fusing a multiplication into an addition would round differently from the CPU engine and from torch.
_OPTIONS = {"enable_fp_fusion": False}
_COMBINING_WARPS = 8
MAX_REGISTERS = 255
# What a captured CUDA graph reads at every replay, and so must outlive the plan.
_captured: list[Queue] = []


@functools.cache
def available() -> bool:
    return importlib.util.find_spec("triton") is not None


def compiles_for(device: torch.device) -> bool:
    """Trying is no way to find out: for a GPU before Volta, Triton's LLVM ends the process."""
    return available() and not torch.version.hip and torch.cuda.get_device_capability(device) >= (7, 0)


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class Source(NamedTuple):
    text: str
    warps: int
    chunk: int  # of the grid's tasks
    registers: int | None = None  # the most for a thread; by default ptxas chooses
    arguments: tuple[str, ...] = ARGUMENTS


@functools.lru_cache(maxsize=1024)
def sources(work: Pass, totals: int) -> tuple[Source, ...]:
    """The pass, and after it the kernel that combines its partial results if it has any."""
    writer = PassSource(work.lowered(lowering.COMPILED | rounding.NATIVE_HALF))
    # On 16-bit arithmetic ptxas spills a few bytes to reach the next step of occupancy, unless it is given a limit.
    narrow = len(work.reads) > 1 and any(port.dtype in NARROW for port in work.reads)
    first = Source(writer.render(), writer.warps, writer.chunk, MAX_REGISTERS if narrow else None)
    if not work.reductions:
        return (first,)
    return first, Source(CombineSource(work).render(totals), _COMBINING_WARPS, writer.chunk)


@functools.lru_cache(maxsize=1024)
def function(source: str) -> Any:
    # Triton reads a function's text through `inspect`, which looks in linecache.
    name = "flatparams_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(True), f"<{name}>")
    scope: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"<{name}>", "exec", dont_inherit=True), scope)
    return scope.get("run_pass") or scope["combine"]


def machine_code(source: Source, capability: int) -> Any:
    """Triton's compiled kernel for a compute capability such as 90. It needs no GPU, and Triton caches it on disk."""
    import triton
    from triton.backends.compiler import GPUTarget

    signed = triton.compiler.ASTSource(function(source.text), dict.fromkeys(source.arguments, "i64"))
    options = _OPTIONS | {"num_warps": source.warps, "maxnreg": source.registers}
    return triton.compile(signed, target=GPUTarget("cuda", capability, _WARP), options=options)


def _interpret(source: str, programs: int, arguments: list[int]) -> None:
    with np.errstate(all="ignore"):
        function(source)[(programs,)](*arguments)


@functools.cache
def _loaded(source: Source, device: torch.device) -> tuple[Any, int]:
    """What the runtime launches, and the bytes of shared memory that it needs."""
    if device.type != "cuda":
        return functools.partial(_interpret, source.text), 0
    major, minor = torch.cuda.get_device_capability(device)
    kernel = machine_code(source, 10 * major + minor)
    name, shared = kernel.metadata.name, kernel.metadata.shared
    return _runtime.load_function(device.index, kernel.asm["cubin"], name, shared), shared


class Grid:
    """The tasks that cover some segments of one device, in the form that source.py describes."""

    def __init__(self, segments: Sequence[int], counts: Sequence[int], chunk: int, device: torch.device) -> None:
        per_segment = np.maximum(1, -(-np.array(counts, dtype=np.int64) // chunk))
        first = np.cumsum(per_segment) - per_segment
        self.segments, self.size = len(segments), int(per_segment.sum())
        tasks = np.zeros((self.size, 4), dtype=np.int64)
        tasks[:, 0] = np.repeat(segments, per_segment)
        tasks[:, 1] = (np.arange(self.size) - np.repeat(first, per_segment)) * chunk
        tasks[:, 2] = np.repeat(per_segment, per_segment)
        self.tasks = torch.from_numpy(np.concatenate([tasks.ravel(), [self.segments], first])).to(device)


class Work(NamedTuple):
    """One kernel of a call, and for each size of chunk, a grid over the segments that may take it."""

    identity: int
    passes: tuple[Pass, ...]
    grid: Callable[[int], Grid]


class Shape(NamedTuple):
    """The sizes that a plan's frames have in common."""

    segments: int
    record_words: int
    totals: int


def current_stream(device: torch.device) -> int:
    return raw_stream(device.index) if device.type == "cuda" else 0


def _index(device: torch.device) -> int:
    return device.index if device.type == "cuda" else _runtime.INTERPRETER


def _launch(
    queue: _runtime.Queue, device: torch.device, source: Source, programs: int, arguments: Sequence[int]
) -> None:
    loaded, shared = _loaded(source, device)
    queue.launch((0, loaded, programs, source.warps * _WARP, shared, arguments))


def launcher(device: torch.device) -> Callable[[Source, int, Sequence[int]], None]:
    """Enqueues kernels that read no frame on the current stream, given their programs and arguments."""
    return functools.partial(_launch, _runtime.Queue(_index(device), current_stream(device), 0, 0, 0, []), device)


class Queue:
    """The launches of some kernels on the current stream, with the device memory that they work in."""

    def __init__(self, device: torch.device, call: _runtime.Call, works: Sequence[Work], shape: Shape) -> None:
        stream = current_stream(device)
        # With room for more rows of scalars, which appear when parameters' step counts come to differ.
        self.capacity = 2 * call.words
        passes = [
            (index, each.identity, kernels, each.grid(kernels[0].chunk), len(work.reductions))
            for each in works
            for index, work in enumerate(each.passes)
            if work.roots and (kernels := sources(work, shape.totals))
        ]
        most = max((reductions * grid.size for *_, grid, reductions in passes), default=0)
        with torch.inference_mode(False):
            frame = torch.empty(self.capacity, dtype=torch.int64, device=device)
            partials = torch.empty(most, dtype=torch.float64, device=device)
            self.reduced = torch.empty(shape.segments + 1, call.slots, dtype=torch.float64, device=device)
        launches = []
        for index, identity, kernels, grid, _ in sorted(passes, key=lambda item: item[0]):
            addresses = (tensor.data_ptr() for tensor in (frame, grid.tasks, partials, self.reduced))
            arguments = [*addresses, identity, shape.record_words, call.slots, shape.segments, grid.size]
            for source, programs in zip(kernels, (grid.size, grid.segments + 1)):
                loaded, shared = _loaded(source, device)
                launches.append((index, loaded, programs, source.warps * _WARP, shared, arguments))
        self.device, self.frame, self._kept = device, frame, (partials, passes)
        self._queue = _runtime.Queue(
            _index(device), stream, frame.data_ptr(), self.capacity, self.reduced.data_ptr(), launches
        )
        self.submit, self._others = self._queue.submit, set[object]()
        if _runtime.capturing(stream):
            _captured.append(self)
        elif device.type == "cuda":
            for *_, grid, _ in passes:
                grid.tasks.record_stream(torch.cuda.current_stream(device))

    def keep(self, tables: object) -> None:
        """Holds what `launch` reads for as long as a captured graph may."""
        self._others.add(tables)

    def launch(self, source: Source, programs: int, arguments: Sequence[int]) -> None:
        """Enqueues a kernel that is not among its passes."""
        _launch(self._queue, self.device, source, programs, arguments)
