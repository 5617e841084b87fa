"""Moves an ensemble's members into the rows of one buffer per device and dtype."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..memory.alias import Link
from ..memory.layout import Layout, Placement, Segment
from ..memory.owned import Owned
from ..model.packing import owner_of
from ..model.params import FlatParams, packed, unpacked


def flat_of(model: nn.Module) -> FlatParams:
    """The FlatParams that the model has already, or a new one whose parameters have not moved yet."""
    flat = unpacked(model, frozen=True)
    return packed(flat) if any(map(owner_of, model.parameters())) else flat


def obstacle(flats: Sequence[FlatParams]) -> str | None:
    """Why these members cannot be the rows of one buffer, if they cannot."""
    layout = flats[0]._weights.check()
    for member, flat in enumerate(flats):
        if flat._packing.released:
            return f"member {member} was released"
        if flat._weights.check() is not layout:
            return f"members 0 and {member} differ in memory format or wrappers"
        for name, tensor in flat._weights.named.items():
            if not isinstance(tensor, nn.Parameter):
                return f"{name!r} of member {member} is not a Parameter"
        for name, reason in flat._packing._obstacles().items():
            return f"{name!r} of member {member} {reason}"
    return None


class Rows(Link):
    """The [K, N] buffers, which stand for every member's parameters."""

    def __init__(self, flats: Sequence[FlatParams]) -> None:
        self.layout = layout = flats[0]._weights.check()
        placement = layout.placement
        matrices = []
        for index, ((device, dtype, _), size) in enumerate(zip(placement.kinds, placement.sizes)):
            # Each row starts where a second tensor of its size would: on a GPU, at an aligned address.
            row = Segment("first", (size,), (1,), dtype, device)
            _, pitch = Placement.of([row, row._replace(name="second")]).spots[1]
            matrices.append(Segment(f"rows {index}", (len(flats), size), (pitch, 1), dtype, device))
        # Segments with strides that skip or repeat elements leave gaps, as alignment does.
        gaps = sum(placement.sizes) != layout.numel or any(s.span != s.count for s in layout.segments)
        memory = Owned.allocate(Layout.of(matrices), zero=gaps)
        self.matrices = [memory.view(index) for index in range(len(matrices))]
        self.packings = [flat._packing for flat in flats]
        with torch.inference_mode(False):
            rows = zip(*(matrix.unbind() for matrix in memory.tensors()))
            self.homes = [Owned(layout, list(each), watchers=list(self.matrices)) for each in rows]
        for packing, home in zip(self.packings, self.homes):
            packing.pack(into=home)
            packing.operand.watchers[:] = self.matrices

    def strayed(self) -> int | None:
        """A member that is no longer in its row."""
        homes = enumerate(zip(self.packings, self.homes))
        return next((k for k, (packing, home) in homes if packing.home is not home or not packing.is_whole()), None)

    def verify(self) -> None:
        if (member := self.strayed()) is not None:
            raise RuntimeError(f"Member {member} has moved since this tensor was taken from ens.tensor. Take it again.")

    def watchers(self) -> list[Tensor]:
        found: list[Tensor] = []
        for packing, home in zip(self.packings, self.homes):
            found += (*packing.operand.objects, *home.watchers)
        return found

    def aliases(self) -> tuple[Tensor, ...]:
        return self.packings[0].aliases(self.matrices, self, self.packings)

    def stacked(self, name: str) -> Tensor:
        """Every member's version of one weight, as a [K, ...] view."""
        index = self.layout.positions[name]
        segment, (buffer, offset) = self.layout.segments[index], self.layout.placement.spots[index]
        matrix = self.matrices[buffer].data
        shape, strides = (len(matrix), *segment.shape), (matrix.stride(0), *segment.strides)
        return matrix.as_strided(shape, strides, matrix.storage_offset() + offset).data
