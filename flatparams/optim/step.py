"""The routine of an optimizer's step: clipping, the rule, then the EMAs, traced as one program."""

from __future__ import annotations

from typing import Any

import torch

from ..averaging.tracked import ema_update
from ..execution.routine import Routine
from ..rules.rule import Rule
from ..tracing.functions import total
from ..tracing.trace import EXTRA, Trace


def clipped(g: Any, max_norm: Any) -> Any:
    """What `clip_grad_norm_` would make of one gradient."""
    return g * torch.clamp(max_norm / (total(g * g).sqrt() + 1e-6), max=1)


class Step(Routine):
    """Its operands are parameters, gradients, the rule's state, the counts if they lie on the device, and EMAs."""

    def __init__(self, rule: Rule, emas: int, device_counts: bool, clips: bool, counts: bool, partial: bool) -> None:
        """`partial`: other ranks step the other parameters, without this optimizer knowing."""
        self.rule, self.device_counts, self.clips, self.counts = rule, device_counts, clips, counts
        self.partial = partial
        first_ema = rule.vectors + device_counts
        self.emas = range(first_ema, first_ema + emas)
        super().__init__(rule.__wrapped__, singles=[*rule.singles, *range(rule.vectors, first_ema)], optional=self.emas)

    def skips(self, trace: Trace) -> bool:
        return trace.absent[1] and all(trace.absent[position] for position in self.emas)

    def body(self, trace: Trace) -> None:
        operands: list[Any] = trace.operands
        p, g, *state = operands[: self.rule.vectors]
        if not trace.absent[1]:
            trace.step = operands[self.rule.vectors] + 1 if self.device_counts else trace.recorder.let("step")
            if self.device_counts and self.counts:
                operands[self.rule.vectors].copy_(trace.step)
            limit = trace.keyword("max_grad_norm", None) if self.clips else None
            g = g if limit is None else clipped(g, limit)
            trace.call(self.function, [p, g, *state], kept=[p, *state])
            if self.partial and trace._totals:
                raise ValueError(
                    "Under ZeroRedundancyOptimizer, max_grad_norm and fp.total would cover one rank's parameters only. "
                    "Call torch.nn.utils.clip_grad_norm_ before the step, or shard with fully_shard."
                )
        for index, position in enumerate(self.emas):
            weight = trace.proxy("decay", trace.recorder.let("context[{}][{}]", EXTRA, index))
            if weight is not None and not trace.absent[position]:
                trace.settle(0)
                ema_update(operands[position], p, weight=weight)


def step_routine(rule: Rule, *key: Any) -> Step:
    """Kept on the rule, so that it goes when the rule does, with all that the rule captured."""
    derived = vars(rule).setdefault("derived", {})
    found = derived.get(key)
    if found is None:
        found = derived[key] = Step(rule, *key)
    return found
