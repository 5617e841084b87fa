"""The routine of an optimizer's step: clipping, the rule, then the EMAs, traced as one program."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..averaging.tracked import ema_update
from ..execution.routine import Routine
from ..rules.rule import Rule, result_of
from ..tracing.functions import total
from ..tracing.numbers import is_number
from ..tracing.trace import EXTRA, Trace
from ..tracing.values import Value, as_value, typed
from . import coded, sharing

PARTIAL = (
    "Under ZeroRedundancyOptimizer, max_grad_norm, skip_nonfinite, grad_norm and fp.total would cover one rank's "
    "parameters only. Call torch.nn.utils.clip_grad_norm_ before the step, or shard with fully_shard."
)


class Partial(ValueError):
    """The rule needs all parameters at once, and this form of the step sees only some."""


class Returns(BaseException):
    """The rule returns something, which this form of the step has no place for. The argument is its `Kinds`."""


class Kinds(NamedTuple):
    """What a rule returns, so that a branch of it that returns nothing can give zeros."""

    several: bool
    items: tuple[tuple[bool, torch.dtype], ...]  # whether each has a value for every element

    @classmethod
    def of(cls, returned: Any) -> Kinds:
        several = isinstance(returned, (tuple, list))
        values = [item for item in (returned if several else [returned]) if isinstance(item, Value) or is_number(item)]
        return cls(several, tuple((value.elementwise, value.dtype) for value in map(as_value, values)))

    def zeros(self, p: Any) -> Any:
        items = [(torch.zeros_like(p) if whole else p.new_zeros(())).to(dtype) for whole, dtype in self.items]
        return tuple(items) if self.several else next(iter(items), 0.0)


class Form(NamedTuple):
    """All that a Step depends on, besides its rule."""

    emas: int
    measured: bool  # the norm to clip by is given
    gated: bool  # a norm is given, and the kernel writes back what it read unless that is finite
    returns: Kinds | None
    device_counts: bool
    may_clip: bool  # there is a report for the norm
    partial: bool  # other ranks step the other parameters, without this optimizer knowing
    free: frozenset[str]  # the state that does not have the shape of every parameter


def clipped(g: Any, max_norm: Any, norm: Any = None) -> Any:
    """What `clip_grad_norm_` would make of one gradient."""
    norm = total(g * g).sqrt() if norm is None else norm
    return g * torch.clamp(max_norm / (norm + 1e-6), max=1)


class Step(Routine):
    """Its operands are the rule's tensors, the counts if they lie on the device, the reports, and the EMAs.

    A report has a number for each parameter: the norm that it was clipped by, then each shared value as it left that.
    The context's extra is the EMAs' weights, followed if need be by the norm to clip by, the norm that must be finite,
    and a dict for `sharing`.
    """

    def __init__(self, rule: Rule, form: Form) -> None:
        self.rule, self.form = rule, form
        self.tensors, self.shared = rule.tensors, list(rule.shared)
        self.reports = len(self.tensors) + form.device_counts
        first_ema = self.reports + form.may_clip + len(self.shared)
        self.emas = range(first_ema, first_ema + form.emas)
        singles = [*rule.singles, *range(len(self.tensors), first_ema)]
        super().__init__(
            rule.__wrapped__,
            singles=singles,
            optional=self.emas,
            free=map(self.tensors.index, form.free),
            falls_back=rule.fallback,
        )

    def skips(self, trace: Trace) -> bool:
        return trace.absent[1] and all(trace.absent[position] for position in self.emas)

    def _plan(self, *arguments: Any) -> Any:
        """Planning makes up its counts, which must not be compared with the real ones."""
        extra = arguments[-1][EXTRA] if self.shared else [None]
        extra[-1] = None
        plan = super()._plan(*arguments)
        extra[-1] = {}
        return plan

    def _given(self, trace: Trace, index: int) -> Any:
        return trace.proxy("ema", trace.recorder.let("context[{}][{}]", EXTRA, index))

    def body(self, trace: Trace) -> Any:
        operands: list[Any] = trace.operands
        if all(
            port.dtype != torch.float64 for port in (*trace.ports[: len(self.tensors)], *trace.ports[self.emas.start :])
        ):
            trace.widest = torch.float32  # the float64 of a count or a report is not the model's
        finite = as_value(self._given(trace, self.form.emas + 1)).isfinite() if self.form.gated else None
        returned = None if trace.absent[1] else self._apply(trace, finite)
        for index, position in enumerate(self.emas):
            weight = self._given(trace, index)
            if weight is not None and not trace.absent[position]:
                trace.settle(0)
                gated_update(operands[position], operands[0], weight=weight, finite=finite)
        coded.seal(trace)
        return returned

    def _apply(self, trace: Trace, finite: Any) -> Any:
        form, size = self.form, len(self.tensors)
        operands: list[Any] = trace.operands
        p, g, *state = operands[:size]
        shared = {key: sharing.traced(trace, key) for key in self.shared}
        starts = {key: value.node for key, value in shared.items()}
        kept: list[Any] = [
            each for each in (p, *state, *operands[size : self.reports], *shared.values()) if each is not None
        ]
        before: list[Any] = [] if finite is None else [each.clone() for each in kept]
        trace.step = (
            typed(operands[size].add_(1).node, torch.float32, False)
            if form.device_counts
            else trace.recorder.let("step")
        )
        limit = trace.keyword("max_grad_norm", None) if form.may_clip else None
        if limit is not None:
            norm = as_value(self._given(trace, form.emas)) if form.measured else total(g * g).sqrt()
            g = clipped(g, limit, norm)
            if not form.measured:
                operands[self.reports].copy_(norm)
        if finite is not None:
            g = g.where(finite, 0.0)  # a decomposition would raise on NaN
        values = [p, g, *state, *shared.values()]
        names = [*self.tensors, *shared] if len(values) > self.rule.vectors else None
        expected = [each for each in (p, *state, *shared.values()) if each is not None]
        returned = result_of(trace.call(self.function, values, names, kept=expected), values)
        if form.partial and trace._totals:
            raise Partial(PARTIAL)
        if returned is not None and not form.returns:
            raise Returns(Kinds.of(returned))
        sharing.refuse_rebound(trace._called[-1], shared, starts)
        sharing.require_common(trace, self.name, shared, size if form.device_counts else None)
        coded.refuse_weights(trace, self.name, self.tensors)
        for each, old in zip(kept, before):
            if each.node is not old.node:
                each.copy_(each.where(finite, old))
        for report, value in zip(operands[self.reports + form.may_clip :], shared.values()):
            report.copy_(value)
        return form.returns.zeros(p) if returned is None and form.returns else returned


def gated_update(average: Any, current: Any, *, weight: Any, finite: Any) -> None:
    before = None if finite is None else average.clone()
    ema_update(average, current, weight=weight)
    if finite is not None:
        average.copy_(average.where(finite, before))


def step_routine(rule: Rule, form: Form) -> Step:
    """Kept on the rule, so that it goes when the rule does, with all that the rule captured."""
    if form not in rule.derived:
        rule.derived[form] = Step(rule, form)
    return rule.derived[form]
