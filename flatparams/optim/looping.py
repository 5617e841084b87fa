"""The step of a rule that does not fuse."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..memory.clock import Clock, spaced
from ..rules.rule import Rule
from ..tracing.keywords import STREAM
from ..vectors import arithmetic
from .bound import Bound


def step(rule: Rule, bound: Bound, initial: Callable[[str, Mapping[str, Any]], float]) -> None:
    bound.parameters.check().require_whole("a rule that runs as a plain loop", "Write it so that it fuses.")
    names = bound.gradients.check().names
    tensors, gradients = bound.parameters.tensors(), bound.gradients.tensors()
    active = [index for index, gradient in enumerate(gradients) if gradient is not None]
    bound.allocate(dict.fromkeys((*bound.keys, "step"), active), initial)
    groups = [bound.groups[number] for number in bound.grouping.indices]
    clipped = tuple(index for index in active if groups[index].get("max_grad_norm") is not None)
    if clipped:
        norm = arithmetic.routine(arithmetic.norm, ("x",)).run((bound.gradients.subset(clipped),), [{"p": 2}])
    try:
        for index in active:
            group, state, gradient = groups[index], bound.state[bound.parameters.objects[index]], gradients[index]
            if group.get("max_grad_norm") is not None:
                gradient = gradient * (group["max_grad_norm"] / (norm + 1e-6)).clamp(max=1)
            count = int(state["step"]) + 1
            row = [tensors[index], gradient, *(state[key] for key in bound.keys)]
            rule.run_once(names[index], row, group, Clock(spaced(count << 8, group.get(STREAM))), count)
            state["step"] += 1
    finally:
        torch.clear_autocast_cache()
