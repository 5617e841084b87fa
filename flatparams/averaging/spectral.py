"""Spectral normalization divides a weight by u' W v, so new weights need singular vectors of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..memory.shards import is_dtensor

Read = Callable[[str], Tensor]

# This finds the norm of a Gaussian 2048 x 2048 matrix, whose largest singular values lie close together, to about 0.2%.
_STEPS = 32


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def _matrix(weight: Tensor, axis: int) -> Tensor:
    matrix = weight.movedim(axis, 0).flatten(1)
    return matrix.to(torch.promote_types(matrix.dtype, torch.float32), memory_format=torch.contiguous_format)


def leading_pair(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The singular vectors of the largest singular value, by Lanczos from a fixed start, so that they repeat."""
    start = torch.randn(1, matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    # The SVD raises on a run that has diverged.
    matrix = matrix.nan_to_num(0, 0, 0)
    matrix = matrix / matrix.abs().max().clamp(min=torch.finfo(matrix.dtype).tiny)
    basis = normalize(start).to(matrix)
    for _ in range(min(_STEPS, matrix.shape[0] + 1, matrix.shape[1]) - 1):
        row = basis[-1:] @ matrix.mT @ matrix.conj()
        for _ in range(2):
            row = normalize(row - row @ basis.mH @ basis)
        basis = torch.cat([basis, row])
    span = torch.linalg.qr(basis.mT).Q
    left, _, right = torch.linalg.svd(matrix @ span, full_matrices=False)
    return left[:, 0], span @ right[0].conj()


class Spectral(NamedTuple):
    """One normalized weight, by the names of its tensors."""

    weights: tuple[str, ...]
    u: str
    v: str
    axis: int | None  # None if no module says
    earlier: tuple[tuple[str, nn.Module], ...]  # the parametrizations that the weight passes through first, by prefix

    @property
    def reads(self) -> list[str]:
        """The names that `vectors` asks for."""
        others = (prefix + name for prefix, module in self.earlier for name in module.state_dict())
        return [*self.weights, self.u, self.v, *others]

    def _weight(self, read: Read) -> Tensor:
        values = tuple(_whole(read(name)) for name in self.weights)
        for prefix, module in self.earlier:
            state = {name: _whole(read(prefix + name)).clone() for name in module.state_dict()}
            values = (torch.func.functional_call(module, state, values),)
        return values[0]

    def norm(self, read: Read) -> Tensor:
        """The weight's largest singular value."""
        matrix = _matrix(self._weight(read), self.axis or 0)
        return (matrix @ leading_pair(matrix)[1]).norm()

    def vectors(self, result: Read, last: Read) -> dict[str, Tensor]:
        """u and v for the result's weight. If that is the last source's weight, they are the last source's."""
        with torch.no_grad(), torch.autocast(last(self.u).device.type, enabled=False):
            weight, own, u, v = self._weight(result), self._weight(last), last(self.u), last(self.v)
            if not weight.numel() or torch.equal(weight, own.to(weight)):
                return {self.u: u, self.v: v}
            axis = self.axis
            if axis is None:
                # A transposed convolution is normalized along its second axis, and the two may be equally long.
                def fit(axis: int) -> float:
                    matrix = _matrix(own, axis)
                    return float((u.to(matrix).conj() @ matrix @ v.to(matrix)).abs())

                axis = max((at for at, size in enumerate(weight.shape) if size == len(u)), key=fit)
            return dict(zip((self.u, self.v), leading_pair(_matrix(weight, axis))))
