"""A stage is a torch function that has no kernel. It runs once for a batch of parameters that have one shape."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..recent import cached_property


@dataclass(frozen=True)
class Input:
    """Stands for one of the stage's tensors among a function's arguments."""

    index: int


@dataclass(frozen=True)
class Scalar:
    """Stands for one of the call's numbers."""

    index: int


@dataclass(frozen=True)
class Device:
    """Stands for the parameter's device."""


def mapped(tree: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(item, leaf) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped((tree.start, tree.stop, tree.step), leaf))
    if isinstance(tree, (tuple, list)):
        return (list if isinstance(tree, list) else tuple)(mapped(item, leaf) for item in tree)
    return leaf(tree)


def _filler(tree: Any) -> Callable[..., Any]:
    """A function of the tensors, the scalars and the device that puts those in place of their stand-ins."""
    if isinstance(tree, Input):
        return lambda tensors, scalars, device: tensors[tree.index]
    if isinstance(tree, Scalar):
        return lambda tensors, scalars, device: scalars[tree.index]
    if isinstance(tree, Device):
        return lambda tensors, scalars, device: device
    if isinstance(tree, dict):
        values = _filler(list(tree.values()))
        return lambda *given: dict(zip(tree, values(*given)))
    if isinstance(tree, slice):
        ends = _filler((tree.start, tree.stop, tree.step))
        return lambda *given: slice(*ends(*given))
    if isinstance(tree, (tuple, list)):
        items, kind = list(map(_filler, tree)), type(tree)
        return lambda *given: kind([item(*given) for item in items])
    return lambda *_: tree


def listed(returned: Any) -> list[Any]:
    return [returned] if isinstance(returned, Tensor) else list(returned)


@dataclass(frozen=True)
class Function:
    """A torch function with its arguments. `batches` if it treats one more leading axis on every tensor as a batch."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], dict[str, Any]] = field(compare=False)
    spelling: str  # of the arguments, which cannot be hashed
    batches: bool

    @cached_property
    def _filled(self) -> Callable[..., Any]:
        return _filler(self.arguments)

    def once(self, tensors: Sequence[Tensor], scalars: Any, device: torch.device) -> Any:
        args, kwargs = self._filled(tensors, scalars, device)
        # What it gives must be what it gave when it was traced.
        casts = "cpu" if device.type == "meta" else device.type
        if torch.is_autocast_enabled(casts):
            with torch.autocast(casts, enabled=False):
                return self.function(*args, **kwargs)
        return self.function(*args, **kwargs)

    def batched(self, tensors: Sequence[Tensor], scalars: Any, device: torch.device, count: int) -> list[Tensor]:
        """Every tensor, given or returned, has the batch along its first axis."""
        # On a CPU, a batch of one matrix is slower than the matrix alone.
        if count == 1 or not tensors:
            results = listed(self.once([tensor[0] for tensor in tensors], scalars, device))
            return [result.contiguous().expand(count, *result.shape) for result in results]
        if self.batches:
            return listed(self.once(tensors, scalars, device))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return list(torch.vmap(lambda *each: tuple(listed(self.once(each, scalars, device))))(*tensors))


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Stage(NamedTuple):
    function: Function
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
