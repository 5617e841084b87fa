"""Checks a saved state dict against an optimizer and copies its state, without changing the optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..memory.shards import is_dtensor, local
from .bound import state_dtype
from .options import FORMAT


def checked_groups(optimizer: Any, saved: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The saved groups, with the optimizer's own value for each option that they lack."""
    sizes = [[len(group["params"]) for group in groups] for groups in (saved, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The state dict is for another model: its groups hold {sizes[0]} parameters, and these hold {sizes[1]}."
        )
    groups = [
        {key: own[key] for key in optimizer.defaults if key in own} | FORMAT.opened(group)
        for own, group in zip(optimizer.param_groups, saved)
    ]
    for group, own in zip(groups, optimizer.param_groups):
        optimizer._check(group | {"params": own["params"]})
    return groups


def copied_state(
    optimizer: Any, saved: Mapping[Any, Any], groups: Sequence[Mapping[str, Any]], extra_keys: bool
) -> dict[Tensor, dict[str, Any]]:
    """Each parameter's state, on its device. `extra_keys` allows tensors that the rule does not keep."""
    parameters, keys = [parameter for group in optimizer.param_groups for parameter in group["params"]], optimizer._keys
    entries = [(saved.get(index), group) for group in groups for index in group["params"]]
    copied = {}
    for parameter, name, (entry, group) in zip(parameters, optimizer._names_of(parameters), entries):
        if not entry:
            continue
        foreign = [key for key in entry if key not in ("step", *keys) and isinstance(entry[key], Tensor)]
        if foreign and not extra_keys:
            raise ValueError(
                f"The state dict is for another optimizer: it holds {foreign[0]!r}, and this one keeps {keys}."
            )
        copied[parameter] = state = {key: value for key, value in entry.items() if value is not None}
        if "step" in state:
            state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
        for key in state.keys() & keys:
            single = key in optimizer._singles
            like = local(parameter).new_empty(()) if single else parameter
            state[key] = _copy(f"{key!r} of {name!r}", state[key], like, state_dtype(parameter.dtype, group, single))
    return copied


def _copy(what: str, saved: Any, like: Tensor, dtype: torch.dtype) -> Tensor:
    value = torch.as_tensor(saved)
    if value.shape != like.shape:
        raise ValueError(
            f"The state dict is for another model: {what} has shape {tuple(value.shape)}, not {tuple(like.shape)}."
        )
    if is_dtensor(value) != is_dtensor(like):
        raise ValueError(
            f"{what} is sharded in only one of the state dict and the model. Load it with torch.distributed.checkpoint."
        )
    with torch.inference_mode(False), torch.no_grad():
        return torch.empty_like(like, dtype=dtype).copy_(value)
