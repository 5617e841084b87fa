"""A state dict in the form that torch.distributed.checkpoint can exchange with torch's optimizers.

Its loader demands every key of the dict that it fills. So a checkpoint has to hold torch's keys as well as ours, and
the dict that is being filled has to do without those that the checkpoint lacks.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..compat.wrappers import Stored, look_inside, stored_keys
from .options import ACCEPTED

_TORCH_ONLY = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


class _Yielding(dict[str, Any]):
    """Loses the keys that `spare` names when a checkpoint's loader looks through it."""

    def __init__(self, values: Mapping[str, Any], spare: Callable[[Any, Stored], set[str]]) -> None:
        super().__init__(values)
        self._spare = spare

    def items(self) -> Any:
        if (stored := stored_keys()) is not None:
            for key in self._spare(self, stored):
                del self[key]
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(super().items())


look_inside(_Yielding)


def _spare_options(optional: frozenset[str], group: Mapping[str, Any], stored: Stored) -> set[str]:
    return (group.keys() & optional) - stored.options


def _spare_state(group: Mapping[str, Any], position: int, entry: Mapping[str, Any], stored: Stored) -> set[str]:
    # By now the checkpoint's code has put names in place of the group's numbers.
    found = stored.state.get(str(group["params"][position]), set())
    fits = found <= entry.keys() if found else entry.keys() == {"step"}
    return entry.keys() - found if fits else set()


def portable(saved: Mapping[str, Any], **extra: Any) -> dict[str, Any]:
    """`extra` goes into each group, since a checkpoint keeps only the groups and the state."""
    groups, state = [], dict(saved["state"])
    for given in saved["param_groups"]:
        group = _Yielding(
            _TORCH_ONLY | given | extra, functools.partial(_spare_options, ACCEPTED.union(extra, ["skipped"]))
        )
        if isinstance(group.get("state_dtype"), torch.dtype):
            group["state_dtype"] = str(group["state_dtype"]).removeprefix("torch.")
        for position, number in enumerate(group["params"]):
            if number in state:
                state[number] = _Yielding(state[number], functools.partial(_spare_state, group, position))
        groups.append(group)
    return {"state": state, "param_groups": groups}
