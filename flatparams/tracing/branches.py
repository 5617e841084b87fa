"""The branches of a rule that have been traced so far, for one set of dtypes."""

from __future__ import annotations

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
                return row
        variant, make, lasting = self._trace(given, step, absent, site, context)
        id = self._ids.setdefault(variant, next(_ids))
        self.variants[id] = variant
        function = make(id)
        if lasting:
            self._functions = [function, *self._functions[: _MAX_BRANCHES - 1]]
        row = function(given, step, absent, site, context)
        if row is None:
            raise RuleError("A number that this rule branches on or captures is NaN, or changes while the rule runs.")
        return row


class Traits(NamedTuple):
    """What a plan must allow for, over all the variants that it may run."""

    written: frozenset[int]
    noisy: bool
    shaped: bool
    may_alias: bool
    ready: tuple[int, ...]  # the pass in which each total is complete
    results: tuple[Result, ...]
    returns_tuple: bool

    @classmethod
    def of(cls, name: str, variants: Iterable[Variant], inert: Iterable[Variant]) -> Traits:
        computing = [variant for variant in variants if variant.results is not None]
        everything = computing + list(inert)
        nodes = [node for variant in everything for node in ir.walk(variant.program.roots)]
        kinds = {(variant.returns_tuple, *(r.elementwise for r in variant.results or ())) for variant in computing}
        if len(kinds) > 1:
            raise RuleError(f"rule {name!r} returns different things in different branches. Return the same in each.")
        results = tuple(map(merged, zip(*(variant.results or () for variant in computing))))
        return cls(
            frozenset(store.port.position for variant in everything for store in variant.program.stores),
            any(node.op in ("normal", "uniform") for node in nodes),
            any(variant.shaped for variant in everything),
            all(variant.may_alias for variant in everything),
            _ready(name, [variant.program for variant in computing if variant.program.totals]),
            results,
            any(variant.returns_tuple for variant in computing),
        )


def _ready(name: str, programs: list[ir.Program]) -> tuple[int, ...]:
    ready: dict[int, int] = {}
    for _ in range(sum(len(program.totals) for program in programs) + 1):
        before = dict(ready)
        for program in programs:
            depth = schedule.depths(program, ready)
            ready.update((total.attr, depth[total]) for total in program.totals)
        if ready == before:
            return tuple(ready.get(index, 0) for index in range(max(ready, default=-1) + 1))
    raise RuleError(
        f"rule {name!r} has totals that wait for each other in different branches. Compute them in one order."
    )
