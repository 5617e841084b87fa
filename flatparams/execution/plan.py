"""A plan binds a rule to operands of given layouts. It holds no tensors, so it serves every model of that shape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import _runtime
from ..kernels import ir, schedule
from ..kernels.cpu import engine as cpu
from ..kernels.ir import Port
from ..memory.layout import OPAQUE, Layout, Segment, contiguous_strides
from ..memory.operand import Operand
from ..memory.owned import Owned
from ..tracing.branches import Branches, Traits
from ..tracing.trace import Site, Variant
from . import engines
from .launch import Compiled, Launch, Place
from .staging import Staged

_WRITTEN, _OPTIONAL = 1, 2  # Role in csrc/call.h
MAX_OPERANDS = 64
# A call that moves more bytes than this writes around the cache where it does not read first. Below, that is slower.
_STREAM_BYTES = 48 << 20
_kernel_ids = itertools.count()


class Planned(Protocol):
    """What a plan needs to know of a routine."""

    name: str
    stack: int | None
    singles: frozenset[int]
    optional: frozenset[int]
    copies: bool

    def branches(self, ports: tuple[Port, ...], inert: int | None) -> Branches: ...


class Grouping:
    """Which of a call's sets of numbers each segment takes."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices


class _Class(NamedTuple):
    """Segments that run the same branch with the same scalars, given the same step count."""

    branches: Branches
    numbers: int
    site: Site
    place: Place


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
        self.name, self.lead, self.stack = routine.name, layouts[0], routine.stack
        self.members = members if self.stack is None else len(layouts) - self.stack
        lead = self.lead.segments
        self.entries = self._pair(routine, layouts)
        others = (s for layout in dict.fromkeys(layouts) if layout is not self.lead for s in layout.segments)
        self.surplus = next((s.name for s in others if self.lead.find(s.name, *s.aliases) is None), None)
        rows = list(
            zip(
                *(
                    [layout.segments[e] if e >= 0 else None for e in found]
                    for layout, found in zip(layouts, self.entries)
                )
            )
        )
        sets = grouping.indices if grouping else [0] * len(lead)
        signatures = [self._signature(routine, row) for row in rows]
        trees = self._trace(routine, signatures, sets, numbers, int(counted), context)
        self._variant_count = sum(len(tree.variants) for tree in self._computing)
        self.traits = traits = self._traits()
        if traits.noisy:
            self.lead.require_consecutive()
        self.outputs = [self._output(index, trees) for index, result in enumerate(traits.results) if result.elementwise]
        layouts = [*layouts, *self.outputs]
        self.entries += [range(len(lead))] * len(self.outputs)
        rows = [(*row, *(output.segments[s] for output in self.outputs)) for s, row in enumerate(rows)]
        self.zero_outputs = any(layout.parameters for layout in layouts)
        fixed = len(layouts) if self.stack is None else self.stack
        if fixed > MAX_OPERANDS:
            raise ValueError(
                f"rule {self.name!r} has {fixed} Vectors, returned ones included; the limit is {MAX_OPERANDS}."
            )

        self.staged: list[Staged] = []
        classes: dict[_Class, int] = {}
        places: dict[Any, Place] = {}
        shapes: dict[Branches, tuple[int, ...]] = {}
        table = []
        for index, (segment, row, ports) in enumerate(zip(lead, rows, signatures)):
            device = self._device(row)
            place = places.get((device, ports))
            if place is None:
                place = places[device, ports] = Place(engines.choose(device, (port.dtype for port in ports)), device)
            place.segments.append(index)
            place.host_memory |= self._stage(routine, index, row, layouts, ports, place)
            # Until a branch looks at shapes, one stands for all. Then the plan is outgrown before anything runs.
            shape = segment.whole_shape if traits.shaped else shapes.setdefault(trees[index], segment.whole_shape)
            site = Site(shape, device, self.members)
            number = classes.setdefault(_Class(trees[index], sets[index], site, place), len(classes))
            origin, numel = (
                (segment.shard.origin, int(np.prod(segment.shard.shape))) if segment.shard else (0, segment.count)
            )
            table.append((segment.count, numel, origin, self.lead.keys[index], number, place.engine == "cpu"))
        self.classes = list(classes)
        self.evaluators = tuple((each.branches.evaluate, each.numbers, each.site) for each in self.classes)
        roles = [
            _WRITTEN * (position in traits.written)
            + _OPTIONAL * bool(layout.parameters or position in routine.optional)
            for position, layout in enumerate(layouts)
        ]
        moved = self.lead.numel * sum(layout.segments[0].dtype.itemsize for layout in layouts if layout.segments)
        self.binding = _runtime.Binding(
            table,
            [layout.forms for layout in layouts],
            [list(found) for found in self.entries],
            roles,
            [(item.operand, item.segment) for item in self.staged],
            self.members,
            len(layouts) - fixed,
            len(traits.ready),
            moved > _STREAM_BYTES,
            traits.may_alias,
        )
        self.compiled: dict[int, Compiled] = {}
        self._kernels: dict[tuple[Variant, Place], _runtime.Kernel] = {}
        self.launch = Launch(
            self.lead,
            table,
            list(places.values()),
            self.entries,
            self.staged,
            self.compiled,
            traits.ready,
            self.members,
        )
        # The runtime does all of a call on the CPU that needs no copy and no other process.
        self.native = (
            not self.staged and not self.launch.exchange and all(place.engine == "cpu" for place in places.values())
        )
        self.direct = self.native and not traits.results

    def _pair(self, routine: Planned, layouts: Sequence[Layout]) -> list[Sequence[int]]:
        pairs: dict[Any, Sequence[int]] = {}
        keys = [(layout, at in routine.optional, at in routine.singles) for at, layout in enumerate(layouts)]
        return [pairs.get(key) or pairs.setdefault(key, self.lead.pair(*key)) for key in keys]

    def _signature(self, routine: Planned, row: Sequence[Segment | None]) -> tuple[Port, ...]:
        dtypes = [segment.dtype if segment else torch.float32 for segment in row]
        if self.stack is not None:
            dtypes[self.stack :] = [functools.reduce(torch.promote_types, set(dtypes[self.stack :]))]
        return _ports(tuple(dtypes), routine.singles)

    def _trace(
        self,
        routine: Planned,
        signatures: list[tuple[Port, ...]],
        sets: Sequence[int],
        numbers: list[Any],
        step: int,
        context: list[Any],
    ) -> list[Branches]:
        """Traces one branch of each kind of segment, to learn what the rule reads, writes and returns."""
        self._computing: set[Branches] = set()
        self._inert: set[Branches] = set()
        trees: dict[Any, Branches] = {}
        keys = [(segment.inert, ports, number) for segment, ports, number in zip(self.lead.segments, signatures, sets)]
        for (inert, ports, number), segment in sorted(
            dict(zip(keys, self.lead.segments)).items(), key=lambda item: item[0][0]
        ):
            outputs = sum(result.elementwise for result in self._traits().results) if inert else None
            tree = trees[inert, ports, number] = routine.branches(ports, outputs)
            (self._inert if inert else self._computing).add(tree)
            try:
                tree.evaluate(
                    numbers[number], step, 0, Site(segment.whole_shape, segment.device, self.members), context
                )
            except NotImplementedError as error:
                raise TypeError(f"{segment.name!r} {error}.") from None
        return [trees[key] for key in keys]

    def _traits(self) -> Traits:
        computing, inert = (
            [v for tree in trees for v in list(tree.variants.values())] for trees in (self._computing, self._inert)
        )
        return Traits.of(self.name, computing, inert)

    def _output(self, index: int, trees: list[Branches]) -> Layout:
        position = sum(result.elementwise for result in self.traits.results[:index])
        dtypes = {}
        for tree in set(trees):
            kinds = {
                [r for r in v.results if r.elementwise][position].dtype for v in tree.variants.values() if v.results
            }
            if len(kinds) > 1:
                raise TypeError(
                    f"rule {self.name!r} returns different dtypes in different branches. Cast with .to(dtype)."
                )
            dtypes[tree] = kinds.pop()
        by_name = {segment.name: dtypes[tree] for segment, tree in zip(self.lead.segments, trees)}
        return self.lead.fresh(lambda segment: by_name[segment.name])

    def _home(self, row: Sequence[Segment | None]) -> Segment:
        written = (row[position] for position in sorted(self.traits.written))
        home = next((segment for segment in written if segment and segment.shape == row[0].shape), row[0])  # type: ignore[union-attr]
        assert home is not None
        return home

    def _device(self, row: Sequence[Segment | None]) -> torch.device:
        """That of the first written operand. A GPU reads and writes pinned host memory in place."""
        home = self._home(row)
        gpus = (segment.device for segment in row if segment and segment.device.type == "cuda")
        return next(gpus, home.device) if home.pinned else home.device

    def _stage(
        self,
        routine: Planned,
        index: int,
        row: Sequence[Segment | None],
        layouts: Sequence[Layout],
        ports: tuple[Port, ...],
        place: Place,
    ) -> bool:
        """Notes which operands of a segment need a copy. Returns whether a GPU reaches into host memory for it."""
        home, host_memory = self._home(row), False
        # Noise follows the logical order of the elements.
        strides = contiguous_strides(home.shape) if self.traits.noisy else home.dense_strides
        for position, segment in enumerate(row):
            if segment is None:
                continue
            entry, layout, written = self.entries[position][index], layouts[position], position in self.traits.written
            single = position in routine.singles
            dtype = ports[-1].dtype if self.stack is not None and position >= self.stack else segment.dtype
            reachable = segment.device == place.device or (segment.pinned and place.device.type == "cuda")
            host_memory |= segment.pinned and place.device.type == "cuda"
            sharers = () if written or routine.copies or not layout.parameters else _sharers(layout.parameters, entry)
            if segment.access == OPAQUE and written and segment.device.type in ("cpu", "cuda"):
                raise ValueError(
                    f"{segment.name!r} is sparse or a lazy view in an operand that this call writes to. Make it dense."
                )
            regular = (
                reachable and segment.access != OPAQUE and dtype == segment.dtype and (single or segment.walks(strides))
            )
            if place.engine == "eager" and segment.device.type not in ("cpu", "cuda"):
                regular = True
            if regular and not sharers and not (written and segment.shares):
                continue
            form = segment._replace(strides=() if single else strides, dtype=dtype, device=place.device)
            direct = routine.copies and segment.device != place.device and dtype == home.dtype and not written
            into = (
                (0, index)
                if direct and self.traits.written == {0} and home.walks(strides) and not home.shares
                else None
            )
            self.staged.append(Staged(position, index, entry, form, sharers, into))
        return host_memory

    def outgrown(self) -> bool:
        """Whether a branch has been traced since that this plan does not allow for."""
        count = sum(len(tree.variants) for tree in self._computing)
        if count != self._variant_count and self._traits() == self.traits:
            self._variant_count = count
        return count != self._variant_count

    def resolve(self, number: int, id: int) -> _runtime.Kernel:
        """The runtime asks for this when a class of segments first takes a branch."""
        if self.outgrown():
            raise _runtime.Stale
        each = self.classes[number]
        variant, place = each.branches.variants[id], each.place
        if (variant, place) not in self._kernels:
            passes = _schedule(variant.program, self.traits.ready, variant.may_alias)
            code = [
                cpu.compile_pass(work, cpu.current_target(), cpu.Stack.of(work, self.members))
                for work in (passes if place.engine == "cpu" else ())
            ]
            written = {store.port.position for store in variant.program.stores}
            used = written | {
                node.attr.position for work in passes for node in work.nodes if node.op in ("read", "single")
            }
            identity = next(_kernel_ids)
            self.compiled[identity] = Compiled(passes, place, frozenset(written), code)
            self._kernels[variant, place] = _runtime.Kernel(
                identity,
                [
                    (
                        *(code[i][:2] if code else (0, 0)),
                        [(r.slot, schedule.REDUCTIONS.index(r.kind)) for r in work.reductions],
                    )
                    for i, work in enumerate(passes)
                ],
                sum(1 << position for position in used if position < MAX_OPERANDS),
                sum(1 << position for position in written),
                max(
                    [len(self.traits.ready) + len(variant.program.results)]
                    + [r.slot + 1 for w in passes for r in w.reductions]
                ),
                bool(variant.program.results),
            )
        return self._kernels[variant, place]

    def execute(
        self, operands: tuple[Operand, ...], numbers: list[Any], steps: Operand | None, context: list[Any]
    ) -> Any:
        """Returns what the rule returns, with an Owned for each elementwise value."""
        outputs: list[Owned] = []
        if self.outputs:
            outputs = [Owned.allocate(layout, self.zero_outputs, operands[0]) for layout in self.outputs]
            operands = (*operands, *outputs)
        if self.native:
            slots = self.binding.execute(self.evaluators, self.resolve, operands, numbers, steps, context)
            return self._results(slots, outputs) if self.traits.results else None
        call = self.binding.prepare(self.evaluators, self.resolve, operands, numbers, steps, context)
        reduced = self.launch.drive(call, operands)
        results = self._results(reduced, outputs) if self.traits.results else None
        self.binding.recycle(call)
        return results

    def _results(self, reduced: bytearray | Tensor | None, outputs: Sequence[Operand]) -> Any:
        if len(outputs) == len(self.traits.results):
            return tuple(outputs) if self.traits.returns_tuple else outputs[0]
        size, slot, pending = len(self.lead.segments), len(self.traits.ready), iter(outputs)
        if reduced is None or (isinstance(reduced, Tensor) and reduced.shape[1] <= slot):
            reduced = torch.zeros(
                size + 1, slot + len(self.traits.results), dtype=torch.float64, device=self.classes[0].place.device
            )
        elif isinstance(reduced, bytearray):
            reduced = torch.frombuffer(reduced, dtype=torch.float64).view(size + 1, -1)
        results: list[Any] = []
        for result in self.traits.results:
            if result.elementwise:
                results.append(next(pending))
                continue
            weights = slice(size) if len(self.lead.weights) == size else list(self.lead.weights)
            results.append(reduced[weights if result.per_parameter else size, slot].to(result.dtype, copy=True))
            slot += 1
        return tuple(results) if self.traits.returns_tuple else results[0]


@functools.lru_cache(maxsize=1024)
def _ports(dtypes: tuple[torch.dtype, ...], singles: frozenset[int]) -> tuple[Port, ...]:
    return tuple(Port(position, dtype, position in singles) for position, dtype in enumerate(dtypes))


def _sharers(parameters: Layout, entry: int) -> tuple[tuple[int, Segment], ...]:
    own = parameters.segments[entry]
    if not own.shares:
        return ()
    others = (
        (i, s) for i, s in enumerate(parameters.segments) if i != entry and s.shares and s.shares[0] == own.shares[0]
    )
    return ((entry, own), *others)
