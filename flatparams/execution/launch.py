"""Runs a prepared call whose passes Python must drive: on a GPU, on the eager engine, or with staged copies."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _runtime
from ..kernels import eager, frame
from ..kernels.cuda import engine as cuda
from ..kernels.cuda.sweeps import Launcher
from ..kernels.schedule import Pass
from ..kernels.script import Sweep
from ..memory.layout import Layout
from ..memory.operand import Operand
from ..recent import Recent
from ..tracing.branches import Traits
from . import staging
from .batches import Batch, Course, StageError, failure
from .exchange import Exchange

_MAX_QUEUES = 16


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
    course: Course | None  # in place of passes

    @property
    def length(self) -> int:
        """In passes."""
        return len(self.course.runs if self.course else self.passes)

    @property
    def driven(self) -> bool:
        """Whether it has a script that Python runs."""
        steps = self.course.script.steps if self.course else ()
        return any(self.place.engine != "cpu" or not isinstance(step, Sweep) for step in steps)


class _Planned(NamedTuple):
    """A batch, as far as it is the same from call to call."""

    row: int
    kernel: Compiled
    segments: list[int]
    launcher: Launcher | None


def _sweep_natively(call: _runtime.Call, segments: list[int], first: int, last: int, arrays: list[Any]) -> None:
    places = [(0, 0) if each is None else (each.data_ptr(), each.stride(0) * each.element_size()) for each in arrays]
    call.sweep(segments, first, last, places)


def _sweep_eagerly(
    evaluators: Sequence[eager.Evaluator], course: Course, totals: int, first: int, last: int, arrays: list[Any]
) -> None:
    for member, evaluator in enumerate(evaluators):
        for sweep in course.script.sweeps[first:last]:
            evaluator.sweep(sweep, arrays, member, totals)


class Launch:
    def __init__(
        self,
        lead: Layout,
        table: Sequence[tuple[int, int, int, int, int, bool]],
        places: Sequence[Place],
        entries: Sequence[Sequence[int]],
        staged: Sequence[staging.Staged],
        compiled: dict[int, Compiled],
        traits: Traits,
        members: int,
    ) -> None:
        self.lead, self.table, self.entries, self.staged, self.compiled = lead, table, entries, staged, compiled
        ready = traits.ready
        self.ready, self.members, self.scripted = ready, members, traits.scripted
        self._batches: Recent[Hashable, list[_Planned]] = Recent(_MAX_QUEUES)
        self.exchange = Exchange(lead, compiled, ready) if lead.distributed else None
        self.engines = {place.engine for place in places}
        self.gpus = list(dict.fromkeys(place.device for place in places if place.engine == "cuda"))
        self.grids: dict[tuple[Place, int], cuda.Grid] = {}
        self.waits = {place.device for place in places if place.host_memory}
        self.shape = cuda.Shape(len(table), frame.FIRST_POINTER + len(entries), len(ready))
        needed = {item.operand for item in staged} | {item.into[0] for item in staged if item.into}
        self.needed = range(len(entries)) if "eager" in self.engines else sorted(needed)
        self.one_gpu = (
            self.engines == {"cuda"}
            and len(self.gpus) == 1
            and not (staged or self.exchange or self.waits or self.scripted)
        )

    def drive(self, call: _runtime.Call, operands: Sequence[Operand], name: str) -> Tensor | None:
        """Returns the slots of every segment and the totals, if there are any. The call's next use overwrites them."""
        if self.one_gpu:
            queue = self._queue(call, self.gpus[0])
            queue.submit(call, 0, call.passes, True)
            call.finish()
            return queue.reduced
        tensors = {position: operands[position].tensors() for position in self.needed}
        copies = staging.stage(self.staged, tensors) if self.staged else []
        for item, copy in zip(self.staged, copies):
            if copy is not None:
                call.redirect(item.operand, item.segment, copy.data_ptr() or 16)
        shape, kernels = (len(self.table) + 1, call.slots), call.kernels()
        # The CPU and eager engines share the runtime's slots; each GPU has its own.
        reduced: dict[Any, Tensor] = {}
        if call.slots and self.engines - {"cuda"}:
            memory = (ctypes.c_double * (shape[0] * shape[1])).from_address(call.reduced_address())
            reduced[None] = torch.frombuffer(memory, dtype=torch.float64).view(shape)
        queues = {device: self._queue(call, device) for device in self.gpus}
        if call.slots:
            reduced.update((device, queue.reduced) for device, queue in queues.items())
        segments = self._eager_segments(call, tensors, copies, reduced.get(None)) if "eager" in self.engines else {}
        batches = self._start_batches(call, reduced, queues, segments) if self.scripted else []

        for queue in queues.values():
            queue.submit(call, 0, 0, True)
        index = 0
        try:
            for index in range(call.passes):
                # Stages go first, so that one that fails most often does so before anything is written.
                for batch in batches:
                    batch.advance(index)
                for queue in queues.values():
                    queue.submit(call, index, index + 1, False)
                if "cpu" in self.engines:
                    call.launch(index)
                for segment, passes in segments.values():
                    if index < len(passes):
                        segment.evaluate(passes[index], len(self.ready))
                if reduced and self.exchange:
                    self.exchange.complete(call, index, reduced)
                if len(reduced) > 1:
                    self._exchange(list(reduced.values()), index)
        except BaseException as error:
            if not batches:
                raise
            done, begun = self._progress(call, batches, index, isinstance(error, StageError))
            call.count_only(done)
            self._finish(call, tensors, copies)
            raise failure(error, name, self.lead.names, done, begun) from error.__cause__
        self._finish(call, tensors, copies)
        return self._merged(reduced, kernels) if reduced else None

    def _finish(self, call: _runtime.Call, tensors: dict[int, Sequence[Any]], copies: Sequence[Tensor | None]) -> None:
        if copies:
            self._write_back(call, tensors, copies)
        for device in self.waits:
            torch.cuda.current_stream(device).synchronize()
        call.finish()

    def _progress(
        self, call: _runtime.Call, batches: Sequence[Batch], index: int, in_stage: bool
    ) -> tuple[list[int], list[int]]:
        """When a call stopped in pass `index`: the segments that are done, and those that may be partly written."""
        done = [segment for batch in batches if batch.finished for segment in batch.segments]
        begun = [segment for batch in batches if batch.writing and not batch.finished for segment in batch.segments]
        rows, started = call.rows(), index + (not in_stage)
        for segment, row in enumerate(call.row_of()):
            kernel = self.compiled[rows[row][0]]
            if kernel.driven:
                continue
            if 0 < kernel.length <= index:
                done.append(segment)
            elif any(work.stores for work in kernel.passes[:started]) or (kernel.course and kernel.length <= started):
                begun.append(segment)
        return sorted(done), sorted(begun)

    def _plan_batches(self, identities: Sequence[int], row_of: Sequence[int]) -> list[_Planned]:
        members: dict[int, list[int]] = {}
        for segment, row in enumerate(row_of):
            members.setdefault(row, []).append(segment)
        planned = []
        for row, segments in members.items():
            kernel = self.compiled[identities[row]]
            if kernel.course and kernel.driven:
                sweeps, device, gpu = kernel.course.script.sweeps, kernel.place.device, kernel.place.engine == "cuda"
                for part in kernel.course.batches(segments, device):
                    planned.append(
                        _Planned(row, kernel, part, Launcher(sweeps, part, device, self.shape) if gpu else None)
                    )
        return planned

    def _start_batches(
        self, call: _runtime.Call, reduced: dict[Any, Tensor], queues: dict[torch.device, cuda.Queue], eagers: Any
    ) -> list[Batch]:
        rows, batches = call.rows(), []
        key = tuple(identity for identity, _ in rows), tuple(call.row_of())
        if (planned := self._batches.get(key)) is None:
            planned = self._batches[key] = self._plan_batches(*key)
        for row, (_, place, _, _, course), segments, launcher in planned:
            assert course is not None
            if launcher:
                queues[place.device].keep(launcher)
                sweep = functools.partial(launcher, queues[place.device])
            elif place.engine == "cpu":
                sweep = functools.partial(_sweep_natively, call, segments)
            else:
                sweep = functools.partial(
                    _sweep_eagerly, [eagers[each][0] for each in segments], course, len(self.ready)
                )
            slots = reduced.get(place.device if launcher else None)
            batches.append(Batch(course, segments, place.device, rows[row][1][1:], slots, sweep))
        return batches

    def _queue(self, call: _runtime.Call, device: torch.device) -> cuda.Queue:
        stream = cuda.current_stream(device)
        if call.queues is None:
            call.queues = Recent(_MAX_QUEUES)
        # A graph must not share its memory with calls outside it.
        known = {} if stream and _runtime.capturing(stream) else call.queues
        key = (device, stream, call.kernels())
        queue = known.get(key)
        if queue is None or queue.capacity < call.words:
            kernels = ((identity, *self.compiled[identity][:2]) for identity in key[-1])
            works = [
                cuda.Work(identity, passes, functools.partial(self._grid, place))
                for identity, passes, place in kernels
                if place.engine == "cuda" and place.device == device
            ]
            queue = known[key] = cuda.Queue(device, call, works, self.shape)
        return queue

    def _grid(self, place: Place, chunk: int) -> cuda.Grid:
        if (place, chunk) not in self.grids:
            counts = [self.table[segment][0] for segment in place.segments]
            self.grids[place, chunk] = cuda.Grid(place.segments, counts, chunk, place.device)
        return self.grids[place, chunk]

    def _eager_segments(
        self,
        call: _runtime.Call,
        tensors: dict[int, Sequence[Any]],
        copies: Sequence[Tensor | None],
        reduced: Tensor | None,
    ) -> dict[int, tuple[eager.Evaluator, tuple[Pass, ...]]]:
        rows, segments = call.rows(), {}
        replaced = {(item.operand, item.segment): copy for item, copy in zip(self.staged, copies)}
        slots = torch.empty(len(self.table) + 1, 0) if reduced is None else reduced
        for index, row in enumerate(call.row_of()):
            identity, (_, *scalars) = rows[row]
            passes, place = self.compiled[identity][:2]
            if place.engine == "eager":
                fields = dict(
                    zip(("count", "numel", "origin", "key"), self.table[index]), segment=index, members=self.members
                )
                own = [
                    replaced.get((position, index), tensors[position][found[index]] if found[index] >= 0 else None)
                    for position, found in enumerate(self.entries)
                ]
                segments[index] = eager.Evaluator(own, place.device, fields, scalars, slots), passes
        return segments

    def _exchange(self, reduced: list[Tensor], index: int) -> None:
        """Gives every device the totals that pass `index` completed."""
        for slot, ready in enumerate(self.ready):
            if ready == index + 1:
                whole = sum(part[-1, slot].to(reduced[-1].device) for part in reduced)
                for part in reduced:
                    part[-1, slot] = whole

    def _merged(self, reduced: dict[Any, Tensor], kernels: Sequence[int]) -> Tensor:
        if len(reduced) == 1:
            return next(iter(reduced.values()))
        first = self.gpus[0]
        merged = torch.stack([part.to(first) for part in reduced.values()]).sum(0)
        place = max(
            (self.compiled[identity] for identity in kernels),
            key=lambda each: each.length,
        ).place
        merged[-1] = reduced[place.device if place.engine == "cuda" else None][-1]
        return merged

    def _write_back(
        self, call: _runtime.Call, tensors: dict[int, Sequence[Any]], copies: Sequence[Tensor | None]
    ) -> None:
        rows, row_of = call.rows(), call.row_of()
        # In reverse, so that memory under several names ends with the first one's value.
        for item, copy in reversed(list(zip(self.staged, copies))):
            if copy is not None and item.operand in self.compiled[rows[row_of[item.segment]][0]].written:
                staging.copy_into(tensors[item.operand][item.entry].detach(), copy)
