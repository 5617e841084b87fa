"""A call's arguments, some of which may have a value for each member."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _runtime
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


class Originals:
    """Copies of some inputs, for a forward that writes to them, as `x -= mean` or an in-place first layer does."""

    def __init__(self, values: Iterable[Any]) -> None:
        tensors = {id(x): x for x in values if type(x) is Tensor and x.layout is torch.strided}
        self.kept = [(x, x.clone(), None if x.is_inference() else _runtime.writes((x,))) for x in tensors.values()]

    def suspects(self) -> list[tuple[Tensor, Tensor]]:
        """Each input that may have been written, with its copy. An inference tensor keeps no count of writes."""
        return [(x, copy) for x, copy, writes in self.kept if writes is None or _runtime.writes((x,)) != writes]

    def restore(self) -> None:
        for x, copy in self.suspects():
            if not x.is_inference() or not x.isclose(copy, 0, 0, equal_nan=True).all():
                x.copy_(copy)


class Arguments:
    def __init__(self, args: Any, kwargs: dict[str, Any], count: int) -> None:
        self.args, self.kwargs, self.count = args, kwargs, count
        self.leaves, self.structure = [*args, *kwargs.values()], None
        if not _LEAVES.issuperset(map(type, self.leaves)):
            self.leaves, self.structure = tree_flatten((args, kwargs))
        self.varying = {at: leaf.require(count) for at, leaf in enumerate(self.leaves) if type(leaf) is Each}

    def kind(self) -> tuple[Any, ...]:
        """Tells apart calls that may take other paths through a forward, as one with `use_cache=False` does."""
        return tuple(self.kwargs), *(leaf if type(leaf) is bool else type(leaf) for leaf in self.leaves)

    def numel(self) -> int:
        """How many elements the first member gets."""
        own = (leaf[0] if type(leaf) is Each else leaf for leaf in self.leaves)
        return sum(leaf.numel() for leaf in own if isinstance(leaf, Tensor))

    def stacks(self) -> list[Tensor] | None:
        """Each varying argument as one tensor, if all of them are tensors of one shape."""
        found: list[Any] = list(map(_stack, self.varying.values()))
        return None if any(stack is None for stack in found) else found

    def given(self, values: Iterable[Any]) -> tuple[Any, dict[str, Any]]:
        """`args` and `kwargs`, with these in the places of the varying ones."""
        return self._filled(list(self.leaves), values) if self.varying else (self.args, self.kwargs)

    def _filled(self, leaves: list[Any], values: Iterable[Any]) -> tuple[Any, dict[str, Any]]:
        size = len(self.args)
        for at, value in zip(self.varying, values):
            leaves[at] = value
        if self.structure is not None:
            return tree_unflatten(leaves, self.structure)
        return leaves[:size], dict(zip(self.kwargs, leaves[size:]))

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """What each member gets, once the one before has run: shared inputs as the caller gave them."""
        shared = Originals(self.leaves)
        for values in zip(*self.varying.values()) if self.varying else [()] * self.count:
            fresh = {id(x): copy.clone() for x, copy in shared.suspects()}
            yield self._filled([fresh.get(id(x), x) for x in self.leaves], values) if fresh else self.given(values)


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
