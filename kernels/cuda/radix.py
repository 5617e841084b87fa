"""Selection on a GPU: a radix select in Triton, which the host never waits for.

An element's key is an unsigned integer in the order of its value, and its position breaks ties. Each round counts one
byte of the keys that match so far, most significant first, and narrows every problem to the bin that holds its rank.
"""
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .engine import Source, launcher

TILE, TASK, WARPS = 2048, 16384, 8
# A problem's state. It is settled once every element that still matches is within its rank.
_RANK, _KEY, _POSITION, _SETTLED, _STATE = (tl.constexpr(word) for word in range(5))
_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.bfloat16: "tl.int16",
    torch.float16: "tl.float16",
}
# The kernels' arguments before their constants, each with the type that it is cast to.
_WORDS, _VALUES = "tl.pointer_type(tl.int64)", "tl.pointer_type(tl.float64)"
_ARGUMENTS = {
    "count_digits": {"tasks": _WORDS, "addresses": _WORDS, "states": _WORDS, "counts": _WORDS, "shift": "tl.int32"},
    "narrow": {"states": _WORDS, "counts": _WORDS, "results": _VALUES, "shift": "tl.int32", "problems": "tl.int64"},
}


@triton.jit
def _values(address, start, count, STORED: tl.constexpr, REAL: tl.constexpr, TILE: tl.constexpr):
    lanes = tl.arange(0, TILE)
    first = address.to(tl.pointer_type(STORED)) + start
    if (count >= TILE) & (address != 0) & (address % 16 == 0):
        raw = tl.load(tl.multiple_of(first, 16) + lanes)
    else:
        raw = tl.load(first + lanes, mask=lanes < tl.where(address != 0, count, 0), other=0)
    if tl.int16 == STORED:
        return (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True).to(REAL)
    else:
        return raw.to(REAL)


@triton.jit
def _ordered(values, KEY: tl.constexpr):
    top = tl.full((), 1, KEY) << (KEY.primitive_bitwidth - 1)
    all_ones = top | (top - 1)
    bits = values.to(KEY, bitcast=True)
    return tl.where(values != values, all_ones, tl.where(bits >= top, bits ^ all_ones, bits | top))


@triton.jit
def count_digits(
    tasks,
    addresses,
    states,
    counts,
    shift,
    STORED: tl.constexpr,
    BASE: tl.constexpr,
    REAL: tl.constexpr,
    KEY: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    TIES: tl.constexpr,
    TILE: tl.constexpr,
):
    """A task is five words: its part, its problem, its start and end in the part, and the part's position."""
    task = tasks + 5 * tl.program_id(0).to(tl.int64)
    part, problem, start, end = tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
    state = states + _STATE * problem
    if tl.load(state + _SETTLED) == 0:
        known = tl.load(state + _KEY).to(KEY)
        lanes, bins = tl.arange(0, TILE), tl.arange(0, 256)
        total = tl.zeros((256,), tl.int32)
        while start < end:
            count = (end - start).to(tl.int32)
            values = _values(tl.load(addresses + 2 * part), start, count, STORED, REAL, TILE)
            if BASE is not None:
                base = _values(tl.load(addresses + 2 * part + 1), start, count, BASE, REAL, TILE)
                values = tl.where(values == base, 0.0, values - base)
            if MAGNITUDE:
                values = tl.where(values == values, tl.abs(values), float("inf"))
            keys = _ordered(values, KEY)
            if TIES:
                digits = ((tl.load(task + 4) + start + lanes) ^ tl.load(state + _POSITION)) >> shift
                matching = (keys == known) & (digits < 256) & (lanes < count)
            else:
                digits = (keys ^ known) >> shift.to(KEY)
                matching = (digits < 256) & (lanes < count)
            matches = tl.sum(matching.to(tl.int32))
            if matches > 0:
                seen = tl.histogram(tl.where(matching, digits.to(tl.int32), 0), 256).to(tl.int32)
                total += seen - tl.where(bins == 0, TILE - matches, 0)
            start += TILE
        tl.atomic_add(counts + 256 * problem + bins, total.to(tl.int64), mask=total > 0, sem="relaxed")


@triton.jit
def narrow(
    states,
    counts,
    results,
    shift,
    problems,
    REAL: tl.constexpr,
    KEY: tl.constexpr,
    TIES: tl.constexpr,
):
    problem, bins = tl.program_id(0).to(tl.int64), tl.arange(0, 256)
    state = states + _STATE * problem
    rank, settled = tl.load(state + _RANK), tl.load(state + _SETTLED)
    key, position = tl.load(state + _KEY), tl.load(state + _POSITION)
    counted = tl.load(counts + 256 * problem + bins)
    passed = tl.cumsum(counted, 0) < rank
    digit, remaining = tl.sum(passed.to(tl.int64)), rank - tl.sum(tl.where(passed, counted, 0))
    whole_bin = (remaining == tl.sum(tl.where(bins == digit, counted, 0))) & (shift == 0)
    # Every thread has read the old state before one of them writes the new.
    tl.debug_barrier()
    if settled == 0:
        tl.store(counts + 256 * problem + bins, tl.zeros_like(counted))
        tl.store(state + _RANK, remaining)
        if TIES:
            position |= digit << shift
            tl.store(state + _POSITION, position)
            tl.store(results + problems + problem, position.to(tl.float64))
        else:
            key |= digit << shift
            tl.store(state + _KEY, key)
            tl.store(state + _SETTLED, whole_bin.to(tl.int64))
            top = tl.full((), 1, KEY) << (KEY.primitive_bitwidth - 1)
            bits = key.to(KEY) ^ tl.where(key.to(KEY) >= top, top, top | (top - 1))
            tl.store(results + problem, bits.to(REAL, bitcast=True).to(tl.float64))


@functools.cache
def source(kernel: str, *constants: object) -> Source:
    """One of the two kernels with its constants filled in, so that the runtime can launch it."""
    arguments = _ARGUMENTS[kernel]
    given = [*(f"{name}.to(tl.int64).to({type})" for name, type in arguments.items()), *map(str, constants)]
    lines = ["import triton", "import triton.language as tl", f"from {__name__} import {kernel}", "@triton.jit"]
    lines += [f"def run_pass({', '.join(f'{name}: tl.int64' for name in arguments)}):"]
    lines += [f"    {kernel}({', '.join(given)})", ""]
    return Source("\n".join(lines), WARPS if kernel == "count_digits" else 4, TASK, None, tuple(arguments))


class Radix:
    """Tasks over parts that are divided equally among `problems`. `dtypes` pairs each part's with its base's."""

    def __init__(
        self,
        counts: np.ndarray,
        dtypes: Sequence[tuple[torch.dtype, torch.dtype | None]],
        problems: int,
        wide: bool,
        device: torch.device,
    ) -> None:
        rows = counts.reshape(problems, -1)
        self.device, self.sizes, self.bits = device, rows.sum(1), 64 if wide else 32
        self.types = ("tl.float64", "tl.uint64") if wide else ("tl.float32", "tl.uint32")
        per_part = -(-counts // TASK)
        part = np.repeat(np.arange(len(counts)), per_part)
        start = (np.arange(len(part)) - (per_part.cumsum() - per_part)[part]) * TASK
        positions = (rows.cumsum(1) - rows).ravel()
        end = np.minimum(start + TASK, counts[part])
        tasks = np.stack([part, part // rows.shape[1], start, end, positions[part]], axis=1)
        self.launches = [
            (self._upload(chosen), (_TYPES[pair[0]], _TYPES.get(pair[1])))  # type: ignore[arg-type]
            for pair in set(dtypes)
            if len(chosen := tasks[np.array([each == pair for each in dtypes])[part]])
        ]

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def __call__(self, addresses: np.ndarray, ranks: np.ndarray, magnitude: bool, ties: bool) -> Tensor:
        """`addresses` has a row for each part: its own, then its base's."""
        problems = len(ranks)
        # One upload: the results, the states and the addresses.
        words = np.zeros(problems * (2 + _STATE.value) + addresses.size, dtype=np.int64)
        found = words[: 2 * problems].view(np.float64)
        found[:problems], found[problems:] = -np.inf, np.where(ranks, self.sizes - 1, -1)
        begun = words[2 * problems : -addresses.size].reshape(problems, -1)
        begun[:, _RANK.value], begun[:, _SETTLED.value] = ranks, ranks == 0
        words[-addresses.size :] = addresses.ravel()
        memory = self._upload(words)
        bins = memory.new_zeros(problems, 256)
        results, counts = memory.data_ptr(), bins.data_ptr()
        states = results + found.nbytes
        pointers, launch = states + begun.nbytes, launcher(self.device)
        rounds = [(False, shift) for shift in reversed(range(0, self.bits, 8))]
        rounds += [(True, shift) for shift in reversed(range(0, int(self.sizes.max()).bit_length() * ties, 8))]
        for tied, shift in rounds:
            for tasks, stored in self.launches:
                counting = source("count_digits", *stored, *self.types, bool(magnitude), tied, TILE)
                launch(counting, tasks.shape[0], (tasks.data_ptr(), pointers, states, counts, shift))
            launch(source("narrow", *self.types, tied), problems, (states, counts, results, shift, problems))
        return memory[: 2 * problems].view(torch.float64)
