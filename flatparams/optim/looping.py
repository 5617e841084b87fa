"""The step of a rule that does not fuse."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..memory.clock import Clock, spaced
from ..rules import fallback
from ..rules.rule import Rule
from ..tracing.keywords import STREAM
from . import coded, norms, sharing
from .bound import Bound


def step(rule: Rule, bound: Bound, initial: Callable[[str, Mapping[str, Any]], float]) -> Any:
    """Returns what a fused step would."""
    layout = bound.parameters.check()
    layout.require_whole("a rule that runs as a plain loop", "Write it so that it fuses.")
    bound.gradients.check()
    active = [index for index, gradient in enumerate(bound.gradients.tensors()) if gradient is not None]
    bound.allocate(dict.fromkeys((*bound.keys, "step"), active), initial)
    if bound.clips and not bound.careful:
        bound.norms = norms.measure(bound)
    shared, returned = _shared_after(rule, bound, active), {}
    try:
        for index in active:
            returned[index], _ = _once(rule, bound, index, lambda tensor: tensor)
            bound.state[bound.parameters.objects[index]]["step"] += 1
    finally:
        torch.clear_autocast_cache()
    for key, value in shared.items():
        bound.groups[0][key].copy_(value)
    return fallback.collected(layout, {index: value for index, value in returned.items() if value is not None})


def _shared_after(rule: Rule, bound: Bound, active: list[int]) -> dict[str, Tensor]:
    """A trial on copies, since nothing else can show before a write that all parameters agree."""
    found: dict[str, Tensor] = {}
    for index in active if bound.shared else ():
        device = bound.layout.segments[index].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            _, shared = _once(rule, bound, index, lambda tensor: tensor.detach().clone())
        for key, value in shared.items():
            if not torch.allclose(found.setdefault(key, value), value, rtol=0, atol=0, equal_nan=True):
                raise sharing.differs(rule.__name__, key, "in a way that differs between parameters")
    return found


def _once(rule: Rule, bound: Bound, index: int, take: Callable[[Tensor], Tensor]) -> tuple[Any, dict[str, Tensor]]:
    parameter, group = bound.parameters.objects[index], bound.groups[bound.grouping.indices[index]]
    state, gradient, name = bound.state[parameter], parameter.grad, bound.layout.names[index]
    if group.get("max_grad_norm") is not None:
        assert bound.norms is not None
        gradient = gradient * (group["max_grad_norm"] / (bound.norms.clipped + 1e-6)).clamp(max=1)
    count, shared = int(state["step"]) + 1, {key: group[key].clone() for key in bound.shared}
    row: list[Any] = [
        None if each is None else take(each) for each in (parameter, gradient, *map(state.get, bound.keys))
    ]
    blanks = (bound.by_key[key].blank for key in bound.keys)
    blocks = (name in blank.positions and blank.segments[blank.positions[name]].block for blank in blanks)
    codes = {position: row[position] for position, block in enumerate(blocks, 2) if block}
    for position, each in codes.items():
        row[position] = coded.decode(each, bound.layout.segments[index])
    returned = rule.run_once(name, row, group | shared, Clock(spaced(count << 8, group.get(STREAM))), count)
    for position, each in codes.items():
        coded.encode(each, row[position], count, position)
    return returned, shared
