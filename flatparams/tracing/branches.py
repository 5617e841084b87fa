"""The branches of a rule that have been traced so far, for one set of dtypes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..kernels import ir, schedule
from .errors import RuleError
from .results import Result, merged
from .trace import Variant

_MAX_BRANCHES = 64
_ids = itertools.count()

Numbers = Callable[..., "tuple[Any, ...] | None"]


class Branches:
    def __init__(self, trace: Callable[..., tuple[Variant, Callable[[int], Numbers], bool]]) -> None:
        """`trace(*arguments)` gives a variant, a maker of its function of numbers, and whether that may be kept."""
        self._trace = trace
        self._functions: list[Numbers] = []
        self._last: Numbers | None = None  # the one that gave the latest row
        self._ids: dict[Variant, int] = {}
        self.variants: dict[int, Variant] = {}

    def evaluate(self, given: Any, step: int, absent: int, site: Any, context: list[Any]) -> tuple[Any, ...]:
        """The id of the variant that these numbers select, then its scalars."""
        for function in self._functions:
            try:
                row = function(given, step, absent, site, context)
            except Exception:
                continue  # tracing raises it again, at the rule's own line
            if row is not None:
                self._last = function
                return row
        return self._find(given, step, absent, site, context)

    def _find(self, *arguments: Any) -> tuple[Any, ...]:
        variant, make, lasting = self._trace(*arguments)
        id = self._ids.setdefault(variant, next(_ids))
        self.variants[id] = variant
        function = make(id)
        if lasting:
            self._keep(function)
        row = function(*arguments)
        if row is None:
            raise RuleError("A number that this rule branches on or captures is NaN, or changes while the rule runs.")
        return row

    def _keep(self, function: Numbers) -> None:
        self._functions, self._last = [function, *self._functions[: _MAX_BRANCHES - 1]], function


class Shortlist(Branches):
    """The branches that parameters of one shape have taken, so that a call does not try every other shape's first."""

    def __init__(self, everything: Branches) -> None:
        self._everything, self._functions = everything, []

    def _find(self, *arguments: Any) -> tuple[Any, ...]:
        self._everything._last = None
        row = self._everything.evaluate(*arguments)
        # Any function is safe to keep, even another thread's: it checks its own guards.
        if self._everything._last is not None:
            self._keep(self._everything._last)
        return row


class Traits(NamedTuple):
    """What a plan must allow for, over all the variants that it may run."""

    written: frozenset[int]
    noisy: bool
    shaped: bool
    scripted: bool  # whether some values have other shapes than the parameter's
    stages: bool
    may_alias: bool
    ready: tuple[int, ...]  # the pass in which each total is complete
    results: tuple[Result, ...]
    returns_tuple: bool

    @classmethod
    def of(cls, name: str, variants: Iterable[Variant], inert: Iterable[Variant]) -> Traits:
        computing = [variant for variant in variants if variant.results is not None]
        everything = computing + list(inert)
        ops = frozenset[str]().union(*(variant.program.ops for variant in everything))
        kinds = {(variant.returns_tuple, *(r.elementwise for r in variant.results or ())) for variant in computing}
        if len(kinds) > 1:
            raise RuleError(f"rule {name!r} returns different things in different branches. Return the same in each.")
        results = tuple(map(merged, zip(*(variant.results or () for variant in computing))))
        return cls(
            frozenset(store.port.position for variant in everything for store in variant.program.stores),
            not ops.isdisjoint(("normal", "uniform")),
            any(variant.shaped for variant in everything),
            any(variant.program.counts for variant in everything),
            "stage" in ops,
            all(variant.may_alias for variant in everything),
            _ready(name, [variant.program for variant in computing if variant.program.totals]),
            results,
            any(variant.returns_tuple for variant in computing),
        )


@functools.lru_cache(maxsize=1024)
def _totals_ready(program: ir.Program, earliest: tuple[int, ...]) -> dict[int, int]:
    depth = schedule.depths(program, {total.attr: at for total, at in zip(program.totals, earliest)})
    return {total.attr: depth[total] for total in program.totals}


def _ready(name: str, programs: list[ir.Program]) -> tuple[int, ...]:
    ready: dict[int, int] = {}
    for _ in range(sum(len(program.totals) for program in programs) + 1):
        before = dict(ready)
        for program in programs:
            ready.update(_totals_ready(program, tuple(ready.get(total.attr, 0) for total in program.totals)))
        if ready == before:
            return tuple(ready.get(index, 0) for index in range(max(ready, default=-1) + 1))
    raise RuleError(
        f"rule {name!r} has totals that wait for each other in different branches. Compute them in one order."
    )
