"""The five steps that make a plan: pair, trace, place, stage and bind. Each returns a record for the later ones."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .. import _runtime
from .._runtime import MAX_OPERANDS, OPTIONAL, WRITTEN
from ..kernels import codec
from ..kernels.ir import Port
from ..memory.layout import OPAQUE, Layout, Segment, contiguous_strides
from ..tracing.branches import Branches, Traits
from ..tracing.sizes import Site, site_of
from . import engines
from .fitting import Lie
from .launch import Place
from .staging import Staged

# A call that moves more bytes than this writes around the cache where it does not read first. Below, that is slower.
_STREAM_BYTES = 48 << 20

# One parameter's segment in each operand, or None where an optional operand lacks it.
Row = tuple[Segment | None, ...]


class Planned(Protocol):
    """What a plan needs to know of a routine."""

    name: str
    stack: int | None
    singles: frozenset[int]
    optional: frozenset[int]
    free: frozenset[int]
    copies: bool
    skip: bool

    def branches(self, ports: tuple[Port, ...], inert: int | None) -> Branches: ...


class Grouping:
    """Which of a call's sets of numbers each segment takes."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices


# 1. Pair the operands' segments by name.


class Paired(NamedTuple):
    layouts: list[Layout]
    entries: list[Sequence[int]]  # by operand, then by the first one's segment: its namesake's index, or -1
    rows: list[Row]
    surplus: str | None  # a name that the first operand lacks

    @property
    def lead(self) -> Layout:
        return self.layouts[0]

    def extended(self, outputs: Sequence[Layout]) -> Paired:
        """With the Vectors that the call returns as further operands."""
        rows = [(*row, *(output.segments[index] for output in outputs)) for index, row in enumerate(self.rows)]
        return Paired(
            [*self.layouts, *outputs], [*self.entries, *[range(len(rows))] * len(outputs)], rows, self.surplus
        )


def _pair_freely(lead: Layout, other: Layout) -> list[int]:
    found = (other.find(segment.name, *segment.aliases) for segment in lead.segments)
    return [-1 if index is None else index for index in found]


def _alike(segment: Segment, first: Segment) -> bool:
    """Whether a kernel can take their elements in pairs."""
    placed = segment.shard == first.shard or not (segment.distributed or first.distributed)
    return (segment.whole_shape, segment.shape) == (first.whole_shape, first.shape) and placed


def pair(routine: Planned, layouts: Sequence[Layout]) -> Paired:
    lead = layouts[0]
    keys = [
        (each, at in routine.optional, at in routine.singles, at in routine.free) for at, each in enumerate(layouts)
    ]
    pairs = {key: _pair_freely(lead, key[0]) if key[3] else lead.pair(*key[:3]) for key in dict.fromkeys(keys)}
    entries = [pairs[key] for key in keys]
    columns = ([layout.segments[e] if e >= 0 else None for e in found] for layout, found in zip(layouts, entries))
    others = (s for layout in dict.fromkeys(layouts) if layout is not lead for s in layout.segments)
    surplus = next((s.name for s in others if lead.find(s.name, *s.aliases) is None), None)
    return Paired(list(layouts), entries, list(zip(*columns)), surplus)


# 2. Trace one branch for each kind of segment, to learn what the routine reads, writes and returns.


class Traced(NamedTuple):
    ports: list[tuple[Port, ...]]  # by segment
    trees: list[Branches]  # by segment
    computing: set[Branches]
    inert: set[Branches]  # those of buffers that are only copied
    traits: Traits
    outputs: list[Layout]

    def variant_count(self) -> int:
        return sum(len(tree.variants) for tree in self.computing)

    def traits_now(self, name: str) -> Traits:
        return _traits(name, self.computing, self.inert)


def _traits(name: str, *trees: Iterable[Branches]) -> Traits:
    return Traits.of(name, *([v for tree in each for v in list(tree.variants.values())] for each in trees))


@functools.lru_cache(maxsize=1024)
def _ports(dtypes: tuple[torch.dtype, ...], singles: frozenset[int]) -> tuple[Port, ...]:
    return tuple(Port(position, dtype, position in singles) for position, dtype in enumerate(dtypes))


def _ports_of(routine: Planned, row: Row) -> tuple[Port, ...]:
    dtypes = [segment.dtype if segment else torch.float32 for segment in row]
    if routine.stack is not None:
        dtypes[routine.stack :] = [functools.reduce(torch.promote_types, set(dtypes[routine.stack :]))]
    ports = _ports(tuple(dtypes), routine.singles)
    return (
        tuple(_free(port, row) if port.position in routine.free else port for port in ports) if routine.free else ports
    )


def _free(port: Port, row: Row) -> Port:
    first, segment = row[0], row[port.position]
    assert first is not None
    if segment and segment.block:
        if segment.count != codec.size(first.count, segment.block):
            raise ValueError(f"The 8-bit state of {first.name!r} is for another shape than {first.whole_shape}.")
        crossed = not all(each.walks(contiguous_strides(each.shape)) for each in row if each and _alike(each, first))
        return port._replace(dtype=torch.float32, block=segment.block, crossed=crossed)
    if segment is None or _alike(segment, first):
        return port._replace(lacking=segment is None)
    return port._replace(single=not segment.whole_shape, own=bool(segment.whole_shape))


def _site(row: Row, ports: Sequence[Port], device: torch.device, members: int) -> Site:
    first = row[0]
    assert first is not None
    shapes = tuple(each.whole_shape if each and port.own else first.whole_shape for each, port in zip(row, ports))
    present = [each for each in row if each]
    contiguous = all(each.walks(contiguous_strides(each.shape)) for each in present)
    return site_of(shapes, device, members, contiguous, any(each.distributed for each in present))


def trace(
    routine: Planned,
    paired: Paired,
    sets: Sequence[int],
    numbers: list[Any],
    step: int,
    members: int,
    context: list[Any],
) -> Traced:
    lead, signatures = paired.lead, [_ports_of(routine, row) for row in paired.rows]
    computing, copying, known = set[Branches](), set[Branches](), {}
    keys = [(segment.inert, ports, number) for segment, ports, number in zip(lead.segments, signatures, sets)]
    examples = {key: index for index, key in enumerate(keys)}
    for (inert, ports, number), index in sorted(examples.items(), key=lambda item: item[0][0]):
        segment = lead.segments[index]
        returned = sum(r.elementwise for r in _traits(routine.name, computing, copying).results) if inert else None
        tree = known[inert, ports, number] = routine.branches(ports, returned)
        (copying if inert else computing).add(tree)
        try:
            tree.evaluate(numbers[number], step, 0, _site(paired.rows[index], ports, segment.device, members), context)
        except NotImplementedError as error:
            raise TypeError(f"{segment.name!r} {error}.") from None
    trees, traits = [known[key] for key in keys], _traits(routine.name, computing, copying)
    if traits.noisy:
        lead.require_consecutive()
    count = sum(result.elementwise for result in traits.results)
    outputs = [_output(routine.name, lead, trees, position) for position in range(count)]
    return Traced(signatures, trees, computing, copying, traits, outputs)


def _output(name: str, lead: Layout, trees: list[Branches], position: int) -> Layout:
    dtypes = {}
    for tree in set(trees):
        kinds = {[r for r in v.results if r.elementwise][position].dtype for v in tree.variants.values() if v.results}
        if len(kinds) > 1:
            raise TypeError(f"rule {name!r} returns different dtypes in different branches. Cast with .to(dtype).")
        dtypes[tree] = kinds.pop()
    by_name = {segment.name: dtypes[tree] for segment, tree in zip(lead.segments, trees)}
    return lead.fresh(lambda segment: by_name[segment.name])


# 3. Give each segment a device, an engine and a class.


class Class(NamedTuple):
    """Segments that run the same branch with the same scalars, given the same step count."""

    branches: Branches
    numbers: int
    site: Site
    place: Place
    lies: tuple[Lie, ...]  # by operand, if some branch has a script


class Placed(NamedTuple):
    homes: list[Segment]  # by segment: that of the first written operand, which the others walk in step with
    places: list[Place]  # by segment
    classes: list[Class]
    table: list[tuple[int, int, int, int, int, bool]]  # SegmentRow in csrc/call.h


def _home(row: Row, written: Sequence[int]) -> Segment:
    first = row[0]
    assert first is not None
    return next((segment for at in written if (segment := row[at]) and _alike(segment, first)), first)


def _device(row: Row, home: Segment) -> torch.device:
    """A GPU reads and writes pinned host memory in place."""
    gpus = (segment.device for segment in row if segment and segment.device.type == "cuda")
    return next(gpus, home.device) if home.pinned else home.device


def _strides(segment: Segment, port: Port, home: Segment, traits: Traits) -> tuple[int, ...]:
    """The order in which a kernel takes an operand's elements. Noise follows the logical one."""
    like = segment if port.own or segment.block else home
    return contiguous_strides(like.shape) if traits.noisy or segment.block else like.dense_strides


def _lies(row: Row, ports: Sequence[Port], home: Segment, own: Place, traits: Traits) -> tuple[Lie, ...]:
    return tuple(
        Lie.of(segment, None if own.engine == "eager" else _strides(segment, port, home, traits))
        if segment and not port.single
        else Lie()
        for segment, port in zip(row, itertools.chain(ports, itertools.repeat(ports[0])))
    )


def place(paired: Paired, traced: Traced, sets: Sequence[int], members: int) -> Placed:
    lead, written = paired.lead, sorted(traced.traits.written)
    homes, places, table = [_home(row, written) for row in paired.rows], [], []
    known: dict[Any, Place] = {}
    classes: dict[Class, int] = {}
    sites: dict[Hashable, Site] = {}
    for index, (segment, row, ports, tree) in enumerate(zip(lead.segments, paired.rows, traced.ports, traced.trees)):
        device = _device(row, homes[index])
        if (own := known.get((device, ports))) is None:
            own = known[device, ports] = Place(engines.choose(device, (port.dtype for port in ports)), device)
        own.segments.append(index)
        own.host_memory |= device.type == "cuda" and any(each and each.pinned for each in row)
        places.append(own)
        # Until a branch looks at shapes, one stands for all. Then the plan is outgrown before anything runs.
        if traced.traits.shaped or (tree, device) not in sites:
            sites[tree, device] = _site(row, ports, device, members)
        lies = _lies(row, ports, homes[index], own, traced.traits) if traced.traits.scripted else ()
        number = classes.setdefault(Class(tree, sets[index], sites[tree, device], own, lies), len(classes))
        origin, numel = (segment.shard.origin, math.prod(segment.shard.shape)) if segment.shard else (0, segment.count)
        table.append((segment.count, numel, origin, lead.keys[index], number, own.engine == "cpu"))
    return Placed(homes, places, list(classes), table)


# 4. Note the tensors that a kernel cannot walk where they lie.


def stage(routine: Planned, paired: Paired, traced: Traced, placed: Placed) -> list[Staged]:
    staged, traits = [], traced.traits
    for index, (row, ports, home, own) in enumerate(zip(paired.rows, traced.ports, placed.homes, placed.places)):
        for position, segment in enumerate(row):
            if segment is None:
                continue
            entry, parameters = paired.entries[position][index], paired.layouts[position].parameters
            port = ports[position] if position < len(ports) else ports[0]
            written, single, strides = position in traits.written, port.single, _strides(segment, port, home, traits)
            dtype = ports[-1].dtype if routine.stack is not None and position >= routine.stack else segment.dtype
            sharers = () if written or routine.copies or not parameters else _sharers(parameters, entry)
            if segment.access == OPAQUE and written and segment.device.type in ("cpu", "cuda"):
                raise ValueError(
                    f"{segment.name!r} is sparse or a lazy view in an operand that this call writes to. Make it dense."
                )
            regular = _reaches(own, segment, dtype, None if single else strides)
            if regular and not sharers and not (written and segment.shares):
                continue
            form = segment._replace(strides=() if single else strides, dtype=dtype, device=own.device)
            direct = routine.copies and segment.device != own.device and dtype == home.dtype and not written
            direct = direct and traits.written == {0} and home.walks(strides) and not home.shares
            staged.append(Staged(position, index, entry, form, sharers, (0, index) if direct else None))
    return staged


def _reaches(place: Place, segment: Segment, dtype: torch.dtype, strides: tuple[int, ...] | None) -> bool:
    if place.engine == "eager" and segment.device.type not in ("cpu", "cuda"):
        return True
    near = segment.device == place.device or (segment.pinned and place.device.type == "cuda")
    return near and segment.access != OPAQUE and dtype == segment.dtype and (strides is None or segment.walks(strides))


def _sharers(parameters: Layout, entry: int) -> tuple[tuple[int, Segment], ...]:
    own = parameters.segments[entry]
    if not own.shares:
        return ()
    others = (
        (i, s) for i, s in enumerate(parameters.segments) if i != entry and s.shares and s.shares[0] == own.shares[0]
    )
    return ((entry, own), *others)


# 5. Hand all that to the runtime.


def bind(
    routine: Planned, paired: Paired, traced: Traced, placed: Placed, staged: Sequence[Staged], members: int
) -> _runtime.Binding:
    layouts, traits = paired.layouts, traced.traits
    fixed = len(layouts) if routine.stack is None else routine.stack
    if fixed > MAX_OPERANDS:
        raise ValueError(
            f"rule {routine.name!r} has {fixed} Vectors, returned ones included; the limit is {MAX_OPERANDS}."
        )
    roles = [
        WRITTEN * (position in traits.written) + OPTIONAL * bool(layout.parameters or position in routine.optional)
        for position, layout in enumerate(layouts)
    ]
    moved = paired.lead.numel * sum(layout.segments[0].dtype.itemsize for layout in layouts if layout.segments)
    return _runtime.Binding(
        placed.table,
        [layout.forms for layout in layouts],
        [list(found) for found in paired.entries],
        roles,
        [(item.operand, item.segment) for item in staged],
        members,
        len(layouts) - fixed,
        traits.ready,
        moved > _STREAM_BYTES and not traits.scripted,
        traits.may_alias,
    )
