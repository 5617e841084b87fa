"""Copies one member's optimizer state over another's."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..model.each import Each
from .members import Members
from .stacked import Stacked, stack_of


def copy_state(optimizer: Any, members: Members, stack: Stacked | None, source: int, target: int) -> Callable[[], None]:
    """Checks the optimizer, and returns what makes the copy. It may be on the stack or on the members' own tensors."""
    optimizer = getattr(optimizer, "base_optimizer", optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"copy_member takes optimizers after the two indices; got {type(optimizer).__name__}.")
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    stacked = [parameter for parameter in held if stack is not None and stack_of(parameter) is stack]
    pairs = zip(members.weights[source :: members.count], members.weights[target :: members.count])
    own = [pair for pair in pairs if held.issuperset(pair)]
    if not stacked and not own:
        raise ValueError(
            f"This {type(optimizer).__name__} trains neither ens.stacked nor both members {source} and {target}, so "
            "it has no state to copy. Nothing was changed."
        )
    state = optimizer.state
    # What one of our optimizers keeps in its groups, such as Prodigy's `d`.
    progress = getattr(optimizer, "_progress", ())

    def copied() -> None:
        for old, new in own:
            state.pop(new, None)
            if old in state:
                state[new] = copy.deepcopy(state[old])
        for value in (value for parameter in stacked for value in state.get(parameter, {}).values()):
            if isinstance(value, Tensor) and value.shape[:1] == (members.count,):
                value[target] = value[source]
        for group in optimizer.param_groups if stacked else ():
            for key in progress:
                if isinstance(group.get(key), Each):
                    values = [value.item() if isinstance(value, Tensor) else value for value in group[key]]
                    values[target] = values[source]
                    group[key] = Each(values)

    return copied
