"""The parts of a DTensor. Nothing here imports torch.distributed before the user has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .lookup import private, required

_PACKAGE = "torch.distributed.tensor"
_required = functools.cache(required)


def local_part(tensor: Any) -> Tensor:
    try:
        return tensor._local_tensor
    except AttributeError:
        with torch.no_grad():
            return tensor.to_local()


def local_offsets(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Sequence[int]:
    """Where this rank's part starts along each dimension."""
    compute = _required(f"{_PACKAGE}._utils:compute_local_shape_and_global_offset", "find a shard in its DTensor")
    return compute(shape, mesh, placements)[1]


def over(part: Tensor, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Tensor:
    """A DTensor over the memory of `part`. `DTensor.from_local` would copy an offloaded part to the mesh's device."""
    from torch.distributed.tensor import DTensor

    spec = _required(f"{_PACKAGE}._dtensor_spec:DTensorSpec", "hand out a DTensor")
    meta = _required(f"{_PACKAGE}._dtensor_spec:TensorMeta", "hand out a DTensor")
    whole = torch.empty(shape, device="meta")
    with torch.inference_mode(False):
        return DTensor(part, spec(mesh, placements, meta(whole.shape, whole.stride(), part.dtype)), requires_grad=False)


def placement_holders() -> Callable[[Iterable[Any]], Iterable[Any]]:
    """Maps DTensors to objects with their `placements`. The public property would run Python code for each."""
    if private(f"{_PACKAGE}:DTensor._spec", None) is None:
        return iter
    return lambda tensors: map(getattr, tensors, itertools.repeat("_spec"), itertools.repeat(None))
