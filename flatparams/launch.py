"""Runs a prepared call whose passes Python must drive: on a GPU, on the eager engine, or with staged copies."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _runtime, staging
from .kernels import cuda, eager, frame
from .kernels.schedule import Pass
from .layout import Layout
from .operand import Operand

# What a captured CUDA graph reads at every replay, and so must outlive the plan.
_captured: list[Any] = []


@dataclass(eq=False)
class Place:
    """The segments that have the same dtypes on one device."""

    engine: str
    device: torch.device
    segments: list[int] = field(default_factory=list)
    host_memory: bool = False


class Compiled(NamedTuple):
    passes: tuple[Pass, ...]
    place: Place
    written: frozenset[int]
    code: list[Any]  # keeps the CPU engine's machine code alive


class _Gpu:
    """One device's share of a plan."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.grids: dict[Place, cuda.Grid] = {}
        self.launchers: dict[tuple[int, int], cuda.Launcher] = {}
        self.nothing = torch.empty(1, 0, dtype=torch.float64, device=device)
        # The last two, since snapshot and restore take turns on one plan.
        self.frames: list[tuple[bytes, int, Tensor]] = []

    def upload(self, words: bytes) -> tuple[Tensor, int]:
        """The frame on this device, and the current stream."""
        real = self.device.type == "cuda"
        stream = torch._C._cuda_getCurrentRawStream(self.device.index) if real else 0
        if real and torch.cuda.is_current_stream_capturing():
            _captured.append((self, *cuda.upload(words, self.device)))
            return _captured[-1][1], stream
        for known, its_stream, uploaded in self.frames:
            if its_stream == stream and known == words:
                return uploaded, stream
        uploaded, _ = cuda.upload(words, self.device)
        self.frames = [(words, stream, uploaded), *self.frames[:1]]
        return uploaded, stream


class Launch:
    def __init__(
        self,
        lead: Layout,
        table: Sequence[tuple[int, int, int, int, int, bool]],
        places: Sequence[Place],
        entries: Sequence[Sequence[int]],
        staged: Sequence[staging.Staged],
        compiled: dict[int, Compiled],
        ready: tuple[int, ...],
        members: int,
    ) -> None:
        self.lead, self.table, self.entries, self.staged, self.compiled = lead, table, entries, staged, compiled
        self.ready, self.members = ready, members
        self.sharded = any(segment.shard for segment in lead.segments)
        self.engines = {place.engine for place in places}
        self.gpus = {place.device: _Gpu(place.device) for place in places if place.engine == "cuda"}
        self.waits = {place.device for place in places if place.host_memory}
        self.words = frame.FIRST_POINTER + len(entries)
        needed = {item.operand for item in staged} | {item.into[0] for item in staged if item.into}
        self.needed = range(len(entries)) if "eager" in self.engines else sorted(needed)

    def run(self, call: _runtime.Call, operands: Sequence[Operand]) -> Tensor | None:
        """Returns the slots of every segment and the totals, if there are any."""
        tensors = {position: operands[position].tensors() for position in self.needed}
        copies = staging.stage(self.staged, tensors) if self.staged else []
        for item, copy in zip(self.staged, copies):
            if copy is not None:
                call.redirect(item.operand, item.segment, copy.data_ptr() or 16)
        shape, kernels = (len(self.table) + 1, call.slots), sorted({identity for _, identity in call.kernels()})
        # The CPU and eager engines share the runtime's slots; each GPU has its own.
        reduced: dict[Any, Tensor] = {}
        if call.slots and self.engines - {"cuda"}:
            memory = (ctypes.c_double * (shape[0] * shape[1])).from_address(call.reduced_address())
            reduced[None] = torch.frombuffer(memory, dtype=torch.float64).view(shape)
        words = call.frame() if self.gpus else b""
        uploads = {}
        for device, gpu in self.gpus.items():
            uploads[device] = gpu.upload(words)
            if call.slots:
                reduced[device] = torch.zeros(shape, dtype=torch.float64, device=device)
        segments = self._eager_segments(call, tensors, copies, reduced.get(None)) if "eager" in self.engines else []

        for index in range(call.passes):
            for identity in kernels:
                passes, place, _, _ = self.compiled[identity]
                if place.engine == "cuda" and index < len(passes) and passes[index].roots:
                    self._launch(identity, index, *uploads[place.device], reduced.get(place.device))
            if "cpu" in self.engines:
                call.launch(index)
            for segment, passes in segments:
                if index < len(passes):
                    segment.run(passes[index], len(self.ready))
            if reduced and (len(reduced) > 1 or self.sharded):
                self._exchange(list(reduced.values()), index, kernels)

        if copies:
            self._write_back(call, tensors, copies)
        for device in self.waits:
            torch.cuda.current_stream(device).synchronize()
        call.finish()
        return self._merged(reduced, kernels) if reduced else None

    def _launch(self, identity: int, index: int, words: Tensor, stream: int, reduced: Tensor | None) -> None:
        passes, place, _, _ = self.compiled[identity]
        gpu = self.gpus[place.device]
        launcher = gpu.launchers.get((identity, index))
        if launcher is None:
            if place not in gpu.grids:
                gpu.grids[place] = cuda.Grid(place.segments, [self.table[s][0] for s in place.segments], place.device)
            launcher = gpu.launchers[identity, index] = cuda.Launcher(passes[index], len(self.ready), gpu.grids[place])
        arguments = words, gpu.nothing if reduced is None else reduced, identity, self.words, stream
        if place.device.type != "cuda" or place.device.index == torch._C._cuda_getDevice():
            launcher(*arguments)
        else:
            with torch.cuda.device(place.device):
                launcher(*arguments)

    def _eager_segments(
        self,
        call: _runtime.Call,
        tensors: dict[int, Sequence[Any]],
        copies: Sequence[Tensor | None],
        reduced: Tensor | None,
    ) -> list[tuple[eager.Segment, tuple[Pass, ...]]]:
        rows, segments = call.rows(), []
        replaced = {(item.operand, item.segment): copy for item, copy in zip(self.staged, copies)}
        slots = torch.empty(len(self.table) + 1, 0) if reduced is None else reduced
        for index, row in enumerate(call.row_of()):
            identity, (_, *scalars) = rows[row]
            passes, place, _, _ = self.compiled[identity]
            if place.engine == "eager":
                fields = dict(
                    zip(("count", "numel", "origin", "key"), self.table[index]), segment=index, members=self.members
                )
                own = [
                    replaced.get((position, index), tensors[position][found[index]] if found[index] >= 0 else None)
                    for position, found in enumerate(self.entries)
                ]
                segments.append((eager.Segment(own, place.device, fields, scalars, slots), passes))
        return segments

    def _exchange(self, reduced: list[Tensor], index: int, kernels: Sequence[int]) -> None:
        """Gives every device the totals that pass `index` completed."""
        if self.sharded:
            raise NotImplementedError("Reductions over sharded parameters are not supported.")
        for slot, ready in enumerate(self.ready):
            if ready == index + 1:
                whole = sum(part[-1, slot].to(reduced[-1].device) for part in reduced)
                for part in reduced:
                    part[-1, slot] = whole

    def _merged(self, reduced: dict[Any, Tensor], kernels: Sequence[int]) -> Tensor:
        first = self.lead.segments[0].device
        if len(reduced) == 1:
            return next(iter(reduced.values())).to(first)
        merged = torch.stack([part.to(first) for part in reduced.values()]).sum(0)
        place = max((self.compiled[identity] for identity in kernels), key=lambda each: len(each.passes)).place
        merged[-1] = reduced[place.device if place.engine == "cuda" else None][-1]
        return merged

    def _write_back(
        self, call: _runtime.Call, tensors: dict[int, Sequence[Any]], copies: Sequence[Tensor | None]
    ) -> None:
        rows, row_of = call.rows(), call.row_of()
        # In reverse, so that memory under several names ends with the first one's value.
        for item, copy in reversed(list(zip(self.staged, copies))):
            if copy is not None and item.operand in self.compiled[rows[row_of[item.segment]][0]].written:
                tensors[item.operand][item.entry].detach().copy_(copy)
