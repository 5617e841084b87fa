"""Fits a script to the tensors of one parameter: to their sizes, their order in memory, and this rank's rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..kernels import script, splits
from ..kernels.ir import Program
from ..kernels.maps import Map
from ..kernels.script import Domain, Route, Script, Staging, Sweep
from ..kernels.stages import Form
from ..memory.layout import Segment


class Team(NamedTuple):
    """The ranks that share a tensor's rows: those along one dimension of a mesh."""

    mesh: Any
    dim: int

    @property
    def size(self) -> int:
        return self.mesh.size(self.dim)

    def chunk(self, rows: int) -> int:
        return -(-rows // self.size)

    def share(self, rows: int) -> range:
        first = self.mesh.get_local_rank(self.dim) * self.chunk(rows)
        return range(rows)[first : first + self.chunk(rows)]


class Lie(NamedTuple):
    """How an operand lies on this rank."""

    map: Map | None = None  # None if in row-major order
    rows: int = 0  # Domain.rows
    team: Team | None = None
    refusal: str = ""  # its placements, if a script cannot follow them

    @classmethod
    def of(cls, segment: Segment, strides: tuple[int, ...] | None) -> Lie:
        map = None if strides is None or Map(segment.shape, strides).in_step else Map(segment.shape, strides)
        shard = segment.shard
        if shard is None or not shard.split or not math.prod(shard.shape):
            return cls(map)
        if len(shard.split) > 1 or not shard.consecutive:
            return cls(refusal=str(shard.placements))
        return cls(map, shard.shape[0], Team(shard.mesh, shard.split[0]))


@functools.lru_cache(maxsize=1024)
def _script(program: Program, ready: tuple[int, ...], aliased: bool, rows: tuple[int, ...]) -> Script:
    program, placed = splits.split(program, rows) if any(rows) else (program, {})
    return script.write(program, ready, aliased, placed)


def team_of(name: str, lies: Sequence[Lie]) -> Team | None:
    teams = {lie.team for lie in lies} - {None}
    refusal = next(filter(None, (lie.refusal for lie in lies)), "parts of several meshes" if len(teams) > 1 else "")
    if refusal:
        raise ValueError(
            f"{name!r} or its state is placed as {refusal}. A rule with axes or matrices needs Shard(0) along one "
            "dimension of a mesh, as fully_shard gives. Nothing was changed."
        )
    return next(iter(teams), None)


class _Fitter(NamedTuple):
    size: Callable[[int], int]
    lies: Sequence[Lie]
    team: Team | None
    arrays: Sequence[script.Array]

    def share(self, rows: int) -> range:
        assert self.team is not None
        return self.team.share(rows)

    def local(self, domain: Domain) -> Domain:
        count, rows = self.size(domain.count), domain.rows
        return Domain(count // rows * len(self.share(rows)) if rows else count, rows)

    def map(self, route: Route, domain: Domain) -> Map:
        whole = Map.dense([self.size(domain.count)])
        if route.port is None:
            map, split = route.map.resized(self.size) if route.map else whole, self.arrays[route.array].domain.rows
        else:
            map, split = self.lies[route.port.position].map or whole, self.lies[route.port.position].rows
            if split and map is not whole:
                return map
        if not domain.rows:
            return map
        by_rows, share = map.by_rows(domain.rows), self.share(domain.rows)
        if by_rows is None:
            raise ValueError("State that every rank holds whole must be contiguous. Nothing was changed.")
        offset = map.offset + (0 if split else share.start * by_rows.strides[0])
        return Map((len(share), *by_rows.sizes[1:]), by_rows.strides, offset)

    def sweep(self, sweep: Sweep) -> Sweep:
        domain = self.local(sweep.domain)
        maps = {r: self.map(r, sweep.domain) for r in sweep.routes if not (r.port and r.port.single)}
        # It walks in the memory order of its first operand, unless that cuts across a map. Noise and blocks are
        # row-major.
        lead = next((map for route, map in maps.items() if route.port and not map.in_step), None)
        if lead and not (sweep.work.has("normal", "uniform") or sweep.work.block):
            order = sorted(range(len(lead.sizes)), key=lambda axis: -lead.strides[axis])
            reordered = {route: each for route, map in maps.items() if (each := map.reordered(lead.sizes, order))}
            maps = reordered if len(reordered) == len(maps) else maps
        routes = tuple(route._replace(map=maps[route].merged()) if route in maps else route for route in sweep.routes)
        origin = self.share(domain.rows).start * (sweep.domain.count // domain.rows) if domain.rows else 0
        return Sweep(sweep.work, domain, routes, origin)

    def staging(self, step: Staging) -> Staging:
        def forms(each: Sequence[Form]) -> tuple[Form, ...]:
            return tuple(Form(tuple(map(self.size, shape)), dtype) for shape, dtype in each)

        stage = step.stage._replace(inputs=forms(step.stage.inputs), outputs=forms(step.stage.outputs))
        return Staging(stage, tuple(r._replace(map=r.map.resized(self.size)) if r.map else r for r in step.routes))


def fit(
    program: Program,
    ready: tuple[int, ...],
    aliased: bool,
    size: Callable[[int], int],
    lies: Sequence[Lie],
    team: Team | None,
) -> Script:
    """`size` turns the program's sizes into this parameter's. In the result, counts are those of this rank."""
    written = _script(program, ready, aliased, tuple(lie.rows for lie in lies))
    fitter = _Fitter(size, lies, team, written.arrays)
    steps = tuple(
        fitter.sweep(step) if isinstance(step, Sweep) else fitter.staging(step) if isinstance(step, Staging) else step
        for step in written.steps
    )
    arrays = tuple(array._replace(domain=fitter.local(array.domain)) for array in written.arrays)
    return written._replace(steps=steps, arrays=arrays)
