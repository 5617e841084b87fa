"""A routine is a function of one parameter's tensors, with its traces and plans. Every operation runs through one."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any

from .. import _runtime
from ..kernels.ir import Port
from ..memory.layout import OPAQUE
from ..memory.operand import GradientOperand, Operand
from ..recent import Recent
from ..tracing import widening
from ..tracing.branches import Branches
from ..tracing.errors import RuleError
from ..tracing.trace import Trace
from . import engines
from .explain import report
from .plan import Plan
from .planning import Grouping

_layout_of = operator.attrgetter("layout")
_RETRY = (_runtime.Stale, _runtime.Missing, _runtime.Overlap)
_MAX_PLANS = 64
_MAX_ATTEMPTS = 256


class Routine:
    def __init__(
        self,
        function: Any,
        *,
        names: Sequence[str] | None = None,
        skip: bool = False,
        rounding: str = "stochastic",
        integers_from: int | None = None,
        copies: bool = False,
        stack: int | None = None,
        singles: Iterable[int] = (),
        optional: Iterable[int] = (),
        free: Iterable[int] = (),
        falls_back: bool = False,
    ) -> None:
        """
        names: the function's arguments that the operands fill, if not the first ones. The others come from the numbers.
        skip: leave out a parameter whose gradient is None. Otherwise that reads as zero.
        rounding: for 16-bit stores, unless the numbers give one.
        integers_from: the operand whose integer buffers go to the first one, or to the results. Of a stack, its last.
        copies: the function only moves values, so it runs on integer buffers too, and any operands may coincide.
        stack: from this position on, the operands are the members of one argument, which has them along dimension 0.
        singles: the positions of operands with one value per parameter.
        optional: the positions of operands that may lack some names.
        free: the positions of operands whose tensors may have any shape. A name that one lacks reads as None.
        falls_back: the caller has a plain loop, which alone can catch a stage's error for the function.
        """
        self.function: FunctionType = function
        self.name: str = function.__name__
        self.names, self.skip, self.rounding, self.integers_from, self.copies, self.stack = (
            names,
            skip,
            rounding,
            integers_from,
            copies,
            stack,
        )
        self.singles, self.optional, self.free = frozenset(singles), frozenset(optional), frozenset(free)
        self.falls_back = falls_back
        self.plans: Recent[Hashable, Plan] = Recent(_MAX_PLANS)
        self._branches: dict[Hashable, Branches] = {}
        self._totals: dict[Hashable, int] = {}
        engines.routines.add(self)

    # Tracing

    def branches(self, ports: tuple[Port, ...], inert: int | None) -> Branches:
        """`inert` is None, or for buffers that are only copied, the number of Vectors that the function returns."""
        key = (ports, None if self.copies else inert)
        if key not in self._branches:
            self._branches[key] = Branches(functools.partial(self._trace, *key))
        return self._branches[key]

    def body(self, trace: Trace) -> Any:
        return trace.call(self.function, trace.operands, self.names)

    def skips(self, trace: Trace) -> bool:
        return self.skip and any(trace.absent)

    def _copy_integers(self, trace: Trace, results: int) -> Any:
        source = trace.operands[self.integers_from or 0]
        source = source if self.stack is None else source[-1]
        if results:
            return [source.to(trace.operands[0].dtype)] * results
        if self.integers_from:
            trace.operands[0].copy_(source)
        return []

    def _trace(self, ports: tuple[Port, ...], inert: int | None, *arguments: Any) -> Any:
        return widening.traced(functools.partial(self._trace_as, ports, inert, arguments))

    def _trace_as(
        self, ports: tuple[Port, ...], inert: int | None, arguments: tuple[Any, ...], widens: bool, traces: list[Trace]
    ) -> Any:
        """Adds to `traces` those that it runs."""
        start = functools.partial(Trace, ports, arguments, self._totals, self.stack is not None, widens=widens)
        traces.append(trace := start(on_device=True))
        try:
            return self._trace_branch(trace, inert)
        except RuleError:
            if not trace.peeked:
                raise
        # The rule branches on a keyword that lies on a GPU, so the host has to wait for its value.
        traces.append(trace := start(on_device=False))
        return self._trace_branch(trace, inert)

    def _trace_branch(self, trace: Trace, inert: int | None) -> Any:
        trace.default_rounding, trace.falls_back = self.rounding, self.falls_back
        with trace:
            skipped = self.skips(trace)
            returned = None if skipped else self.body(trace) if inert is None else self._copy_integers(trace, inert)
            variant = trace.finish(returned, skipped)
        if self.copies:
            variant = variant._replace(may_alias=True)
        return variant, trace.recorder.function, not trace.captures.volatile

    # Running

    def run(
        self,
        operands: tuple[Operand, ...],
        numbers: list[Any],
        grouping: Grouping | None = None,
        steps: Operand | None = None,
        members: int = 0,
        extra: Any = None,
        exact: bool = False,
    ) -> Any:
        """The first operand's segments are the ones that run. `numbers` holds a mapping for each group of them.

        `steps` holds an optimizer's counts, `members` is the length of the Spreads among the numbers if there is no
        stack, and `extra` reaches the trace through the context.
        With `exact`, no operand may have names that the first lacks.
        """
        context = [operands, None, None, extra]
        plan = self.plans.get((grouping, members, *map(_layout_of, operands)))
        if plan is not None and not (exact and plan.surplus):
            try:
                if plan.direct:
                    return plan.binding.execute(plan.evaluators, plan.resolve, operands, numbers, steps, context)
                return plan.execute(operands, numbers, steps, context)
            except _RETRY:
                pass
        return self._recover(operands, numbers, grouping, steps, members, context, exact)

    def _plan(
        self,
        operands: tuple[Operand, ...],
        numbers: list[Any],
        grouping: Grouping | None,
        counted: bool,
        members: int,
        context: list[Any],
    ) -> Plan:
        layouts = [operand.check() for operand in operands]
        key = (grouping, members, *layouts)
        plan = self.plans.get(key)
        if plan is None or plan.outgrown():
            plan = Plan(self, layouts, numbers, grouping, members, counted, context)
            self.plans[key] = plan
        return plan

    def _recover(
        self,
        operands: tuple[Operand, ...],
        numbers: list[Any],
        grouping: Grouping | None,
        steps: Operand | None,
        members: int,
        context: list[Any],
        exact: bool,
    ) -> Any:
        """Brings the operands and the plan up to date until the call goes through. A failed attempt writes nothing."""
        overlapped = False
        for _ in range(_MAX_ATTEMPTS):
            plan = self._plan(operands, numbers, grouping, steps is not None, members, context)
            if exact and plan.surplus:
                raise ValueError(f"Only some of the models have {plan.surplus!r}. Are they different architectures?")
            try:
                return plan.execute(operands, numbers, steps, context)
            except _runtime.Stale:
                if steps is not None:
                    steps.check()
            except _runtime.Missing as missing:
                for position, segment in missing.args[0]:
                    gradients = operands[position] if position < len(operands) else None
                    if not isinstance(gradients, GradientOperand):
                        raise
                    gradients.create([plan.entries[position][segment]])
            except _runtime.Overlap:
                if overlapped:
                    raise ValueError(self._describe_overlap(plan, operands)) from None
                # Tensors may have come to share memory since they were last described.
                overlapped = True
                for operand in operands:
                    operand.rebind()
                # A plan allows for every branch so far, and those that this call does not take may write more.
                if not plan.traits.may_alias or any(len(tree.variants) > 1 for tree in plan.traced.computing):
                    self._branches.clear()
                    self.plans.clear()
        raise RuntimeError(f"The tensors given to {self.name!r} keep changing; is another thread replacing them?")

    def _describe_overlap(self, plan: Plan, operands: Sequence[Operand]) -> str:
        spans = sorted(
            (pointers[entry], pointers[entry] + segment.span * segment.dtype.itemsize, position, index, segment.name)
            for position, (operand, pointers) in enumerate((each, each.table.pointers) for each in operands)
            for index, entry in enumerate(plan.entries[position])
            if entry >= 0
            and pointers[entry]
            and (segment := operand.layout.segments[entry]).count
            and segment.access != OPAQUE
        )
        for at, first in enumerate(spans):
            for second in itertools.takewhile(lambda span: span[0] < first[1], spans[at + 1 :]):  # noqa: B023
                twins = first[:2] == second[:2] and first[3] == second[3]
                if plan.traits.written & {first[2], second[2]} and not (twins and plan.traits.may_alias):
                    return (
                        f"{first[4]!r} in argument {first[2] + 1} and {second[4]!r} in argument {second[2] + 1} "
                        f"share memory, and {self.name!r} writes to it. Pass a clone() as one of them."
                    )
        return f"Two arguments of {self.name!r} share memory that it writes to. Pass a clone() as one of them."

    def explain(
        self, operands: tuple[Operand, ...], numbers: list[Any], grouping: Grouping | None = None, members: int = 0
    ) -> str:
        """What a call would run. It changes nothing."""
        context = [operands, 0, 0, None]
        for _ in range(_MAX_ATTEMPTS):
            plan = self._plan(operands, numbers, grouping, False, members, context)
            ids = [evaluate(numbers[index], 0, 0, site, context)[0] for evaluate, index, site in plan.evaluators]
            if not plan.outgrown():
                break
        for number, id in enumerate(ids):
            plan.resolve(number, id)
        return report(plan)
