"""Copies one member's optimizer state and averages over another's."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..averaging.tracked import Tracked
from ..model.each import Each
from ..vectors.vector import snapshot_of
from .members import Members
from .stacked import Stacked, stack_of


def copy_average(
    average: Tracked, members: Members, stack: Stacked | None, source: int, target: int, required: bool = True
) -> Callable[[], None]:
    """Checks an EMA or SWA of the ensemble or of its stack, and returns what makes the copy."""
    average._require_own_weights()
    average._whole_model.check()
    names = {id(tensor): name for name, tensor in average._whole_model.named.items()}
    stacked = [names[id(tensor)] for tensor in (stack._tensors.values() if stack else ()) if id(tensor) in names]
    pairs = zip(members.operands[source].objects, members.operands[target].objects)
    own = [(names[id(old)], names[id(new)]) for old, new in pairs if id(old) in names and id(new) in names]
    if required and not stacked and not own:
        raise ValueError(
            f"This {type(average).__name__} averages neither ens.stacked nor both members {source} and {target}, so "
            "it has nothing to copy. Nothing was changed."
        )

    def copied() -> None:
        weights = snapshot_of(average._settled())
        for name in filter(weights.__contains__, stacked):
            weights[name][target] = weights[name][source]
        for old, new in own:
            if new in weights:
                # A frozen weight is its own average.
                weights[new] = weights[old] if old in weights else average._whole_model.named[old].detach()

    return copied


def copy_state(optimizer: Any, members: Members, stack: Stacked | None, source: int, target: int) -> Callable[[], None]:
    """Checks the optimizer, and returns what makes the copy. It may be on the stack or on the members' own tensors."""
    if isinstance(optimizer, Tracked):
        return copy_average(optimizer, members, stack, source, target)
    optimizer = getattr(optimizer, "base_optimizer", optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"copy_member takes optimizers, EMAs and SWAs after two indices; got {type(optimizer).__name__}."
        )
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
    averages = [copy_average(each, members, stack, source, target, False) for each in getattr(optimizer, "_emas", ())]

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
        for average in averages:
            average()

    return copied
