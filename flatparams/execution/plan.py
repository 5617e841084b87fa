"""A plan binds a rule to operands of given layouts. It holds no tensors, so it serves every model of that shape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from ..kernels import ir, schedule
from ..kernels.cpu import engine as cpu
from ..kernels.cpu import sweeps
from ..memory.layout import Layout
from ..memory.operand import Operand
from ..memory.owned import Owned
from ..tracing.branches import Shortlist
from ..tracing.trace import Variant
from . import fitting, planning
from .batches import Course
from .launch import Compiled, Launch
from .planning import Grouping, Planned

_kernel_ids = itertools.count()


@functools.lru_cache(maxsize=1024)
def _schedule(program: ir.Program, ready: tuple[int, ...], aliased: bool) -> tuple[schedule.Pass, ...]:
    return schedule.schedule(program, ready, aliased)


class Plan:
    def __init__(
        self,
        routine: Planned,
        layouts: Sequence[Layout],
        numbers: list[Any],
        grouping: Grouping | None,
        members: int,
        counted: bool,
        context: list[Any],
    ) -> None:
        self.name, self.lead = routine.name, layouts[0]
        self.members = members if routine.stack is None else len(layouts) - routine.stack
        sets = grouping.indices if grouping else [0] * len(self.lead.segments)
        paired = planning.pair(routine, layouts)
        self.traced = traced = planning.trace(routine, paired, sets, numbers, int(counted), self.members, context)
        paired = paired.extended(traced.outputs)
        placed = planning.place(paired, traced, sets, self.members)
        self.staged = planning.stage(routine, paired, traced, placed)
        self.binding = planning.bind(routine, paired, traced, placed, self.staged, self.members)

        self.surplus, self.entries, self.classes = paired.surplus, paired.entries, placed.classes
        self.traits, self.outputs = traced.traits, traced.outputs
        self.zero_outputs = routine.skip and any(layout.parameters for layout in layouts)
        self.evaluators = tuple(
            ((Shortlist(each.branches) if self.traits.shaped else each.branches).evaluate, each.numbers, each.site)
            for each in self.classes
        )
        self.compiled: dict[int, Compiled] = {}
        self._kernels: dict[Hashable, _runtime.Kernel] = {}
        self._variant_count = traced.variant_count()
        places = list(dict.fromkeys(placed.places))
        self.launch = Launch(
            self.lead, placed.table, places, self.entries, self.staged, self.compiled, self.traits, self.members
        )
        # The runtime does all of a call on the CPU that needs no copy, no stage and no other process.
        self.native = not (self.staged or self.launch.exchange or self.traits.stages) and all(
            place.engine == "cpu" for place in places
        )
        # The names of a tied tensor that is written, where another operand has a tensor for each.
        doubled = ((at, each, self.lead.doubled(each)) for at, each in enumerate(layouts) if at not in routine.free)
        self.doubled = [entry for entry in doubled if entry[2]] if self.lead.tied and 0 in self.traits.written else []
        self.direct = self.native and not (self.traits.results or self.doubled)

    def outgrown(self) -> bool:
        """Whether a branch has been traced since that this plan does not allow for."""
        count = self.traced.variant_count()
        if count != self._variant_count and self.traced.traits_now(self.name) == self.traits:
            self._variant_count = count
        return count != self._variant_count

    def resolve(self, number: int, id: int) -> _runtime.Kernel:
        """The runtime asks for this when a class of segments first takes a branch."""
        if self.outgrown():
            raise _runtime.Stale
        each = self.classes[number]
        variant = each.branches.variants[id]
        key = (variant, each.place, (each.site, each.lies) if variant.program.counts else None)
        if key not in self._kernels:
            self._kernels[key] = self._kernel(variant, number)
        return self._kernels[key]

    def _kernel(self, variant: Variant, number: int) -> _runtime.Kernel:
        program, place, identity = variant.program, self.classes[number].place, next(_kernel_ids)
        written = frozenset(store.port.position for store in program.stores)
        used = written | {node.attr.position for node in ir.walk(program.roots) if node.op in ("read", "single")}
        course = self._course(variant, number) if program.counts else None
        passes = () if course else _schedule(program, self.traits.ready, variant.may_alias)
        code = [
            cpu.compile_pass(work, cpu.current_target(), cpu.Stack.of(work, self.members, self.lead.numel))
            for work in (passes if place.engine == "cpu" else ())
        ]
        slots = [len(self.traits.ready) + len(program.results), *(r.slot + 1 for w in passes for r in w.reductions)]
        kernel = _runtime.Kernel(
            identity,
            [(0, 0, ())] * len(course.runs)
            if course
            else [(*(code[i][:2] if code else (0, 0)), work.slots) for i, work in enumerate(passes)],
            sum(1 << position for position in used if position < _runtime.MAX_OPERANDS),
            sum(1 << position for position in written),
            course.script.slots if course else max(slots),
            bool(program.results),
        )
        if course and place.engine == "cpu":
            code = sweeps.follow(kernel, course.script, course.rows)
        self.compiled[identity] = Compiled(passes, place, written, code, course)
        return kernel

    def _course(self, variant: Variant, number: int) -> Course:
        each, program = self.classes[number], variant.program
        name = next(name for name, row in zip(self.lead.names, self.launch.table) if row[4] == number)
        team, size = fitting.team_of(name, each.lies), each.site.resizer(variant.factors)
        script = fitting.fit(program, self.traits.ready, variant.may_alias, size, each.lies, team)
        wholes = (array.domain.count for array in script.arrays if not array.domain.rows)
        return Course.of(script, team, each.site.shape, max([size(program.counts[0]), *wholes]))

    def execute(
        self, operands: tuple[Operand, ...], numbers: list[Any], steps: Operand | None, context: list[Any]
    ) -> Any:
        """Returns what the rule returns, with an Owned for each elementwise value."""
        if self.doubled:
            self._require_ties(operands)
        outputs: list[Owned] = []
        if self.outputs:
            outputs = [Owned.allocate(layout, self.zero_outputs, operands[0]) for layout in self.outputs]
            operands = (*operands, *outputs)
        if self.native:
            slots = self.binding.execute(self.evaluators, self.resolve, operands, numbers, steps, context)
            return self._results(slots, outputs) if self.traits.results else None
        call = self.binding.prepare(self.evaluators, self.resolve, operands, numbers, steps, context)
        reduced = self.launch.drive(call, operands, self.name)
        results = self._results(reduced, outputs) if self.traits.results else None
        self.binding.recycle(call)
        return results

    def _require_ties(self, operands: Sequence[Operand]) -> None:
        for position, layout, pairs in self.doubled:
            if operands[0].check() is not self.lead or operands[position].check() is not layout:
                raise _runtime.Stale
            for name, alias in operands[position].differing(pairs):
                raise ValueError(
                    f"{name!r} and {alias!r} are one tensor in the destination, but are given different values, so one "
                    "would be lost. Untie them there, or give only one of the names."
                )

    def _results(self, reduced: bytearray | Tensor | None, outputs: Sequence[Operand]) -> Any:
        if len(outputs) == len(self.traits.results):
            return tuple(outputs) if self.traits.returns_tuple else outputs[0]
        size, slot, pending = len(self.lead.segments), len(self.traits.ready), iter(outputs)
        if reduced is None or (isinstance(reduced, Tensor) and reduced.shape[1] <= slot):
            reduced = torch.zeros(size + 1, slot + len(self.traits.results), dtype=torch.float64, device="cpu")
        elif isinstance(reduced, bytearray):
            reduced = torch.frombuffer(reduced, dtype=torch.float64).view(size + 1, -1)
        results: list[Any] = []
        for result in self.traits.results:
            if result.elementwise:
                results.append(next(pending))
                continue
            weights = slice(size) if len(self.lead.weights) == size else list(self.lead.weights)
            # Cast before it moves, since the device may lack float64.
            value = reduced[weights if result.per_parameter else size, slot].to(result.dtype, copy=True)
            results.append(value if self.native else value.to(self.lead.segments[0].device))
            slot += 1
        return tuple(results) if self.traits.returns_tuple else results[0]
