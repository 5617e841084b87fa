"""Where a rank's part of a DTensor lies in the whole. Nothing here imports torch.distributed before the user has."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import Tensor

from ..compat import dtensor


class Shard(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    origin: int  # the row-major position of its first element in the whole
    mesh: Any  # None for a piece of a tensor that one process works through alone
    placements: tuple[Any, ...]

    @property
    def split(self) -> tuple[int, ...]:
        """The dimensions of the mesh along which ranks hold different elements."""
        return tuple(dim for dim, placement in enumerate(self.placements) if not placement.is_replicate())

    @property
    def replicated(self) -> bool:
        """Whether some ranks hold the same elements."""
        return len(self.split) < len(self.placements)

    @property
    def consecutive(self) -> bool:
        """Whether its elements follow each other in the whole."""
        return all(p.is_replicate() or (type(p).__name__ == "Shard" and p.dim == 0) for p in self.placements)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return dtensor.local_part(tensor) if type(tensor) is not Tensor and is_dtensor(tensor) else tensor


def shard_of(name: str, tensor: Any) -> Shard:
    shape, mesh, placements = tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements)
    if any(placement.is_partial() for placement in placements):
        raise ValueError(
            f"{name!r} is placed as {placements}, so its sum over ranks is pending. Redistribute it first."
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"{name!r} lies on a mesh that this rank is not part of. Leave it out on this rank.")
    origin = 0
    for size, offset in zip(shape, dtensor.local_offsets(shape, mesh, placements)):
        origin = origin * size + offset
    return Shard(shape, origin, mesh, placements)


def distribute(part: Tensor, shard: Shard | None) -> Tensor:
    """A rank's part as a DTensor over the same memory, which is what distributed checkpoints save and reshard."""
    if shard is None or shard.mesh is None:
        return part
    return dtensor.over(part, shard.shape, shard.mesh, shard.placements)
