"""Selection on a GPU: a radix select in Triton, which the host never waits for.

An element's key is an unsigned integer in the order of its value, and its position breaks ties. Each round counts one
byte of the keys that match so far, most significant first, and narrows every problem to the bin that holds its rank.
"""
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .engine import interpreted

TILE, TASK, WARPS = 2048, 16384, 8
# A problem's state. It is settled once every element that still matches is within its rank.
_RANK, _KEY, _POSITION, _SETTLED, _STATE = (tl.constexpr(word) for word in range(5))
_TYPES = {torch.float64: tl.float64, torch.float32: tl.float32, torch.bfloat16: tl.int16, torch.float16: tl.float16}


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


@triton.jit(do_not_specialize=["shift"])
def count_digits(
    tasks,
    addresses,
    states,
    counts,
    shift: tl.int32,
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


@triton.jit(do_not_specialize=["shift", "problems"])
def narrow(
    states,
    counts,
    results,
    shift: tl.int32,
    problems: tl.int64,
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
        self.types = {"REAL": tl.float64, "KEY": tl.uint64} if wide else {"REAL": tl.float32, "KEY": tl.uint32}
        per_part = -(-counts // TASK)
        part = np.repeat(np.arange(len(counts)), per_part)
        start = (np.arange(len(part)) - (per_part.cumsum() - per_part)[part]) * TASK
        positions = (rows.cumsum(1) - rows).ravel()
        end = np.minimum(start + TASK, counts[part])
        tasks = np.stack([part, part // rows.shape[1], start, end, positions[part]], axis=1)
        self.launches = [
            (self._upload(chosen), {"STORED": _TYPES[pair[0]], "BASE": _TYPES.get(pair[1])})  # type: ignore[arg-type]
            for pair in set(dtypes)
            if len(chosen := tasks[np.array([each == pair for each in dtypes])[part]])
        ]

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def __call__(self, addresses: np.ndarray, ranks: np.ndarray, magnitude: bool, ties: bool) -> Tensor:
        """`addresses` has a row for each part: its own, then its base's."""
        problems, zeros = len(ranks), np.zeros_like(ranks)
        states = self._upload(np.stack([ranks, zeros, zeros, ranks == 0], axis=1))
        results = self._upload(np.stack([np.full(problems, -np.inf), np.where(ranks, self.sizes - 1, -1)]))
        pointers, counts = self._upload(addresses), states.new_zeros(problems, 256)
        rounds = [(False, shift) for shift in reversed(range(0, self.bits, 8))]
        rounds += [(True, shift) for shift in reversed(range(0, int(self.sizes.max()).bit_length() * ties, 8))]
        context: contextlib.AbstractContextManager[object]
        context = np.errstate(all="ignore") if interpreted() else torch.cuda.device(self.device)
        with context:
            for tied, shift in rounds:
                for tasks, stored in self.launches:
                    options = {"MAGNITUDE": magnitude, "TIES": tied, "TILE": TILE, "num_warps": WARPS}
                    count_digits[(len(tasks),)](
                        tasks, pointers, states, counts, shift, **stored, **self.types, **options
                    )
                narrow[(problems,)](states, counts, results, shift, problems, **self.types, TIES=tied)
        return results
