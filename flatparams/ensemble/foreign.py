"""Watches the optimizers that know nothing of a stack: other libraries', and those of its members."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from ..compat.dynamo import untraced
from ..compat.optimizers import Stepper, before_foreign_steps
from ..memory.alias import announce

stacks: dict[int, weakref.ref[Any]] = {}


def watch(stack: Any) -> None:
    _install()
    stacks[id(stack)] = weakref.ref(stack, functools.partial(stacks.pop, id(stack)))


@functools.cache
def _install() -> None:
    """For good: removing a hook while another thread or the collector runs a step would break torch's loop."""
    before_foreign_steps(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if stacks and not isinstance(optimizer, Stepper):
        require_gradients(optimizer)
        _tell_members(optimizer)


@untraced
def require_gradients(optimizer: torch.optim.Optimizer) -> None:
    """Refuses a step on members whose gradients all went to their stack."""
    groups = optimizer.param_groups
    if not groups or any(parameter.grad is not None for parameter in groups[0]["params"][:1]):
        return
    for stack in _alive():
        own = [p for group in groups for p in group["params"] if id(p) in stack._member_ids]
        if own and all(p.grad is None for p in own) and any(leaf.grad is not None for leaf in stack._leaves):
            raise RuntimeError(
                "This optimizer has the members' own parameters, and backward gave its gradients to ens.stacked, so "
                "the step would do nothing. Make the optimizer on ens.stacked, or take the loss from ens(x)."
            )


def _alive() -> list[Any]:
    return [stack for reference in list(stacks.values()) if (stack := reference()) is not None]


@untraced
def _tell_members(optimizer: torch.optim.Optimizer) -> None:
    for stack in _alive():
        for group in optimizer.param_groups:
            if stack._ids.isdisjoint(map(id, group["params"])):
                continue
            stack._arrivals.require_no_strays()
            if group.get("fused"):
                _refuse_gaps(optimizer, [p for p in group["params"] if stack.holds(p)])
            # A zero gradient moves nothing under plain SGD.
            if type(optimizer) is not torch.optim.SGD or group["momentum"] or group["weight_decay"]:
                _refuse_absent(optimizer, stack._arrivals.absent(), group["params"])
            members = stack._batched.members
            written = set(group["params"])
            announce([w for at, leaf in enumerate(stack._leaves) if leaf in written for w in members.versions(at)])


def _refuse_gaps(optimizer: Any, parameters: list[Any]) -> None:
    """On a CPU, torch's fused kernels ignore strides, and would write over the weights between two members' parts."""
    if not all(p.is_contiguous() for p in parameters):
        raise RuntimeError(
            f"{type(optimizer).__name__} with fused=True needs contiguous parameters, and those of ens.stacked are "
            "not. Leave it out, or use an fp.optim optimizer, which is fused too."
        )


def _refuse_absent(optimizer: Any, absent: dict[Any, frozenset[int]], parameters: list[Any]) -> None:
    for members in filter(None, map(absent.get, parameters)):
        raise RuntimeError(
            f"Member {min(members)} did not use a weight that others did, and {type(optimizer).__name__} would step "
            "it on a gradient of zeros. Use an fp.optim optimizer on ens.stacked, which leaves it alone."
        )
