"""A call's arguments, some of which may have a value for each member."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...compat.trees import tree_flatten, tree_map, tree_unflatten
from ..each import Each
from .likeness import same

_LEAVES = frozenset({Tensor, Each, type(None), bool, int, float, str})


def _stack(given: Each) -> Tensor | None:
    values = given.values
    if isinstance(values, Tensor):
        return values
    if not all(isinstance(value, Tensor) and value.layout is torch.strided for value in values):
        return None
    return torch.stack(values) if len({(each.shape, each.dtype, each.device) for each in values}) == 1 else None


class Arguments:
    def __init__(self, args: Any, kwargs: dict[str, Any], count: int) -> None:
        self.args, self.kwargs, self.count = args, kwargs, count
        self.leaves, self.structure = [*args, *kwargs.values()], None
        if not _LEAVES.issuperset(map(type, self.leaves)):
            self.leaves, self.structure = tree_flatten((args, kwargs))
        self.varying = {at: leaf.require(count) for at, leaf in enumerate(self.leaves) if type(leaf) is Each}

    def stacks(self) -> list[Tensor] | None:
        """Each varying argument as one tensor, if all of them are tensors of one shape."""
        found: list[Any] = list(map(_stack, self.varying.values()))
        return None if any(stack is None for stack in found) else found

    def given(self, values: Iterable[Any]) -> tuple[Any, dict[str, Any]]:
        """`args` and `kwargs`, with these in the places of the varying ones."""
        if not self.varying:
            return self.args, self.kwargs
        leaves, size = list(self.leaves), len(self.args)
        for at, value in zip(self.varying, values):
            leaves[at] = value
        if self.structure is not None:
            return tree_unflatten(leaves, self.structure)
        return leaves[:size], dict(zip(self.kwargs, leaves[size:]))

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """What each member gets."""
        return map(self.given, zip(*self.varying.values()) if self.varying else [()] * self.count)


def _stacked_leaf(*leaves: Any) -> Any:
    if isinstance(leaves[0], Tensor):
        if len(shapes := {tuple(leaf.shape) for leaf in leaves}) > 1:
            raise ValueError(
                f"The members' outputs have shapes {min(shapes)} and {max(shapes)}, so they cannot be stacked. "
                "Pad the inputs to one shape, or call the members one by one."
            )
        return torch.stack(leaves)
    return leaves[0] if all(same(leaves[0], leaf) for leaf in leaves) else list(leaves)


def in_turn(calls: Iterable[Callable[..., Any]], arguments: Arguments) -> Any:
    return tree_map(_stacked_leaf, *(call(*args, **kwargs) for call, (args, kwargs) in zip(calls, arguments)))
