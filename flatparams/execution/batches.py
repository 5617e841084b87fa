"""Runs the scripts that the runtime cannot run alone, on batches of parameters that have one shape and one branch."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.eager import widest_float
from ..kernels.script import Collective, Route, Script, Staging, Step, Sweep
from .fitting import Team

# In elements of a script's largest array. On a CPU, a batch that outgrows the cache is slower than its members alone.
_CPU_BATCH, _GPU_BATCH = 1 << 20, 1 << 25
# However many parameters have one shape, they make no more batches than this, and so no more calls.
_MOST_BATCHES = 16
_NAMED = 8
# Ranks share a batch of these out, since computing one costs more than sending its result. A batch is made long enough
# for this many ranks.
_COSTLY = ("orthogonalize", "linalg_eigh", "linalg_qr", "linalg_svd", "linalg_pinv", "svd")
_MOST_SHARING = 8

# Runs a script's sweeps from one up to another on a batch. Each array has a row for each segment, or is None.
Sweeper = Callable[[int, int, list[Any]], None]


class StageError(Exception):
    """Its arguments are a stage's name, and the segment that it failed on or None. Its cause is torch's error."""


def failure(
    error: BaseException, rule: str, names: Sequence[str], done: Sequence[int], begun: Sequence[int]
) -> BaseException:
    """The error to raise when a call stops between batches. It says what has been written."""

    def listed(segments: Sequence[int]) -> str:
        more = f" and {len(segments) - _NAMED} more" if len(segments) > _NAMED else ""
        return ", ".join(repr(names[segment]) for segment in segments[:_NAMED]) + more

    parts = [
        f"{listed(each)} {verb}"
        for each, verb in ((done, "took the whole step"), (begun, "may have taken part of it"))
        if each
    ]
    state = (
        f"The step is partial: {'; '.join(parts)}. The others are as they were." if parts else "Nothing was changed."
    )
    if not isinstance(error, StageError):
        if parts:
            warnings.warn(f"rule {rule!r} was stopped by {type(error).__name__}. {state}", RuntimeWarning, stacklevel=2)
        return error
    (stage, segment), cause = error.args, error.__cause__
    kind = type(cause) if isinstance(cause, (torch.linalg.LinAlgError, torch.OutOfMemoryError)) else RuntimeError
    where = "" if segment is None else f" on {names[segment]!r}"
    return kind(f"rule {rule!r}: {stage} failed{where}. {str(cause).strip()}\n{state}")


def _plain(tensor: Tensor, device: torch.device) -> Tensor:
    """Asking is several times cheaper than a call that does nothing."""
    unusual = tensor.device != device or tensor.is_conj() or tensor.is_neg()
    return tensor.to(device).resolve_conj().resolve_neg() if unusual else tensor


def _is_shared(step: Step) -> bool:
    return isinstance(step, Staging) and step.stage.function.name in _COSTLY


class Course(NamedTuple):
    """A fitted script, with what each run of it needs to know."""

    script: Script
    team: Team | None
    shape: tuple[int, ...]  # of the parameter
    largest: int  # the elements of its largest array, on all ranks together
    runs: list[list[range]]  # for each pass: its steps, with neighbouring sweeps together
    ends: dict[int, list[int]]  # by the end of a run: the arrays that nothing later reads
    sweeps_before: list[int]  # by step
    first_store: int  # the first step that writes an operand

    @classmethod
    def of(cls, script: Script, team: Team | None, shape: tuple[int, ...], largest: int) -> Course:
        sweeps = [isinstance(step, Sweep) for step in script.steps]
        runs = []
        for first, last in itertools.pairwise(script.bounds):
            starts = [at for at in range(first, last) if at == first or not (sweeps[at] and sweeps[at - 1])]
            runs.append([range(*ends) for ends in itertools.pairwise([*starts, last])])
        lasts = [last for _, last in script.lifetimes()]
        ends = {run.stop: [array for array, last in enumerate(lasts) if last in run] for each in runs for run in each}
        stores = (at for at, step in enumerate(script.steps) if any(r.port and r.move != "read" for r in step.routes))
        before = list(itertools.accumulate(sweeps, initial=0))
        return cls(script, team, shape, largest, runs, ends, before, next(stores, len(sweeps)))

    @property
    def rows(self) -> int:
        """The parameter's first size, on this rank."""
        whole = self.shape[0] if self.shape else 1
        return len(self.team.share(whole)) if self.team else whole

    def batches(self, segments: Sequence[int], device: torch.device) -> Iterator[list[int]]:
        fitting = (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH) // max(self.largest, 1)
        fewest = min(self.team.size, _MOST_SHARING) if self.team and any(map(_is_shared, self.script.steps)) else 1
        count = min(_MOST_BATCHES, -(-len(segments) // max(fitting, fewest)))
        for index in range(count):
            yield list(segments[len(segments) * index // count : len(segments) * (index + 1) // count])


class Batch:
    """One call's run of a course on some segments. `slots` has a row for each of the plan's segments."""

    def __init__(
        self, course: Course, segments: list[int], device: torch.device, scalars: Any, slots: Any, sweep: Sweeper
    ) -> None:
        self.course, self.segments, self.device, self.scalars = course, segments, device, scalars
        self.slots, self.sweep = slots, sweep
        self.arrays: list[Any] = [None] * len(course.script.arrays)
        self.writing = self.finished = False

    def advance(self, index: int) -> None:
        """Runs one pass."""
        course = self.course
        for run in course.runs[index] if index < len(course.runs) else ():
            steps = course.script.steps[run.start : run.stop]
            if isinstance(steps[0], Staging):
                self._stage(steps[0])
            elif isinstance(steps[0], Collective):
                self._exchange(steps[0])
            else:
                for route in (route for step in steps for route in step.routes):
                    self._allocate(route.array)
                self.writing |= run.stop > course.first_store
                self.sweep(course.sweeps_before[run.start], course.sweeps_before[run.stop], self.arrays)
            for array in course.ends[run.stop]:
                self.arrays[array] = None
        self.finished = index + 1 >= len(course.runs)

    def _allocate(self, array: int) -> None:
        if array >= 0 and self.arrays[array] is None:
            domain, dtype = self.course.script.arrays[array]
            dtype = widest_float(self.device) if dtype == torch.float64 else dtype
            self.arrays[array] = torch.empty(len(self.segments), domain.count, dtype=dtype, device=self.device)

    def _input(self, route: Route, shape: tuple[int, ...]) -> Tensor:
        array, count = self.arrays[route.array], len(self.segments)
        if route.map is not None:
            sizes, strides, offset = route.map
            array = array.as_strided((count, *sizes), (array.stride(0), *strides), array.storage_offset() + offset)
        return array.reshape(count, *shape)

    def _stage(self, step: Staging) -> None:
        given, count, team = step.stage.inputs, len(self.segments), self.course.team
        inputs = [self._input(route, form.shape) for route, form in zip(step.routes, given)]
        shared = team and count > 1 and _is_shared(step)
        outputs = self._shared_out(step, inputs) if shared else self._called(step, inputs, range(count))
        for route, rows in zip(step.routes[len(given) :], outputs):
            self.arrays[route.array] = rows if rows.stride(1) == 1 else rows.contiguous()

    def _called(self, step: Staging, inputs: Sequence[Tensor], members: range) -> list[Tensor]:
        """Each output, with a row for each of these members."""
        (function, _, expected), count = step.stage, len(members)
        own = inputs if count == len(self.segments) else [each[members.start : members.stop] for each in inputs]
        try:
            outputs = function.batched(own, self.scalars, self.device, count)
        except torch.OutOfMemoryError as error:
            raise StageError(function.name, None) from error
        except Exception:
            # One at a time shows which parameter it fails on, and serves a function that vmap refuses.
            each = [self._alone(step, inputs, member) for member in members]
            outputs = [torch.cat(parts) for parts in zip(*each)]
        for output, (shape, dtype) in zip(outputs, expected, strict=True):
            if (output.shape[1:], output.dtype) != (shape, dtype):
                found = (
                    f"It gave {output.dtype} of shape {tuple(output.shape[1:])}, and when traced {dtype} of {shape}."
                )
                raise StageError(function.name, self.segments[0]) from RuntimeError(found)
        return [_plain(output, self.device).reshape(count, output.numel() // count) for output in outputs]

    def _shared_out(self, step: Staging, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each rank computes some of the members."""
        team, count, failed = self.course.team, len(self.segments), False
        assert team is not None
        members = team.share(count)
        parts = [
            torch.zeros(team.chunk(count), math.prod(shape), dtype=dtype, device=self.device)
            for shape, dtype in step.stage.outputs
        ]
        # Values cannot make it fail, so the host need not wait to hear from the other ranks.
        certain = step.stage.function.name == "orthogonalize"
        try:
            for part, output in zip(parts, self._called(step, inputs, members) if members else ()):
                part[: len(members)] = output
        except StageError:
            failed = True
            if certain:
                raise
        if not certain and self._from_all(torch.tensor([failed], device=self.device)).any():
            return self._called(step, inputs, range(count))  # every rank raises alike
        return [self._from_all(part).flatten(0, 1)[:count] for part in parts]

    def _alone(self, step: Staging, inputs: Sequence[Tensor], member: int) -> list[Tensor]:
        try:
            return step.stage.function.batched([each[member, None] for each in inputs], self.scalars, self.device, 1)
        except Exception as error:
            raise StageError(step.stage.function.name, self.segments[member]) from error

    # Collectives

    def _from_all(self, part: Tensor) -> Tensor:
        """Every rank's, along a new first axis. As bytes, since backends lack some dtypes."""
        assert self.course.team is not None
        mesh, dim = self.course.team
        sent = part.to(mesh.device_type).contiguous()
        received = sent.new_empty(mesh.size(dim), *sent.shape)
        dist.all_gather(list(received.view(torch.uint8)), sent.view(torch.uint8), group=mesh.get_group(dim))
        return received.to(part.device)

    def _exchange(self, step: Collective) -> None:
        team = self.course.team
        assert team is not None
        if step.reductions:
            parts = self._from_all(self.slots[self.segments])
            for slot, kind, _, _ in step.reductions:
                self.slots[self.segments, slot] = parts[..., slot].sum(0) if kind == "sum" else parts[..., slot].amax(0)
            return
        source, array = step.routes[0], self.arrays[step.routes[0].array]
        if source.move == "add":
            dist.all_reduce(array, group=team.mesh.get_group(team.dim))
        elif source.reduces:  # the backends' maximum drops NaN
            self.arrays[source.array] = self._from_all(array).amax(0)
        else:
            rows, whole = self.course.script.arrays[source.array].domain.rows, step.routes[1].array
            count = self.course.script.arrays[whole].domain.count
            padded = array.new_zeros(len(array), team.chunk(rows) * (count // rows))
            padded[:, : array.shape[1]] = array
            self.arrays[whole] = self._from_all(padded).transpose(0, 1).flatten(1)[:, :count].contiguous()
