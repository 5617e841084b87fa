"""The CUDA engine: compiles passes with Triton and launches them on a frame."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import linecache
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import ops, rounding
from .cuda_source import CHUNK, WARPS, CombineSource, PassSource
from .schedule import Pass

# Fusing a multiplication into an addition would round differently from the CPU engine and from torch.
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False}


@functools.cache
def available() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def sources(work: Pass, totals: int) -> list[str]:
    """The pass, and after it the kernel that combines its partial results if it has any."""
    texts = [PassSource(work.lowered(ops.COMPILED | rounding.NATIVE_HALF)).render()]
    return texts + [CombineSource(work).render(totals)] if work.reductions else texts


@functools.lru_cache(maxsize=1024)
def function(source: str) -> Any:
    # Triton reads a function's text through `inspect`, which looks in linecache.
    name = "flatparams_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(True), f"<{name}>")
    scope: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"<{name}>", "exec", dont_inherit=True), scope)
    return scope.get("run_pass") or scope["combine"]


class Grid:
    """The tasks that cover some segments of one device, in the form that cuda_source.py describes."""

    def __init__(self, segments: Sequence[int], counts: Sequence[int], device: torch.device) -> None:
        per_segment = np.maximum(1, -(-np.array(counts, dtype=np.int64) // CHUNK))
        first = np.cumsum(per_segment) - per_segment
        self.segments, self.size = len(segments), int(per_segment.sum())
        tasks = np.zeros((self.size, 4), dtype=np.int64)
        tasks[:, 0] = np.repeat(segments, per_segment)
        tasks[:, 1] = (np.arange(self.size) - np.repeat(first, per_segment)) * CHUNK
        tasks[:, 2] = np.repeat(per_segment, per_segment)
        self.tasks = torch.from_numpy(np.concatenate([tasks.ravel(), [self.segments], first])).to(device)


def upload(frame: bytes, device: torch.device) -> tuple[Tensor, Tensor]:
    """The frame on the device, and the pinned memory that it is copied from. The host does not wait."""
    # Torch's pinned allocator does not reuse a block while a copy from it is in flight.
    staging = torch.empty(len(frame) // 8, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    staging.numpy()[:] = np.frombuffer(frame, dtype=np.int64)
    return staging.to(device, non_blocking=True), staging


class Launcher:
    """One pass on one grid."""

    def __init__(self, work: Pass, totals: int, grid: Grid) -> None:
        self.grid, self.reductions = grid, len(work.reductions)
        self.functions = [function(source) for source in sources(work, totals)]
        self.programs = [grid.size, grid.segments + 1]
        self.runners: list[Any] = []

    def __call__(self, frame: Tensor, reduced: Tensor, identity: int, words: int, stream: int) -> None:
        grid = self.grid
        partials = reduced.new_empty(self.reductions * grid.size) if self.reductions else reduced
        rows, slots = reduced.shape
        arguments = (frame, grid.tasks, partials, reduced, identity, words, slots, rows - 1, grid.size)
        if interpreted():
            with np.errstate(all="ignore"):
                for kernel, programs in zip(self.functions, self.programs):
                    kernel[(programs,)](*arguments)
            return
        if not self.runners:
            self.runners = [
                kernel.warmup(*arguments, grid=(programs,), **OPTIONS)[(programs, 1, 1)]
                for kernel, programs in zip(self.functions, self.programs)
            ]
        for runner in self.runners:
            runner(*arguments, stream=stream)
