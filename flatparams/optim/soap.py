"""SOAP."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.stages import Form
from ..rules.rule import rule
from ..rules.state import state
from ..tracing import stages
from .adam import Betas
from .formulas import rms
from .options import require
from .ported import Entry, Ported, converted

_SHAPING = ("max_precondition_dim", "merge_dims", "precondition_1d", "data_format")


class Axes:
    """The axes that a parameter is preconditioned along. Their square matrices lie end to end in one tensor."""

    def __init__(self, shape: Sequence[int], most: int, merge: bool, vectors: bool, data_format: str) -> None:
        self.permutes = merge and data_format == "channels_last" and len(shape) == 4
        self.shape = [int(shape[axis]) for axis in ((0, 3, 1, 2) if self.permutes else range(len(shape)))]
        self.merged = self.shape
        if merge and len(shape) != 1:
            self.merged = [1]
            for size in self.shape:
                self.merged += [self.merged.pop() * size if self.merged[-1] * size <= most else size]
        self.sides = [size if size <= most and (vectors or len(shape) != 1) else 0 for size in self.merged]
        self.ends = list(itertools.accumulate((side * side for side in self.sides), initial=0))

    def fold(self, x: Tensor) -> Tensor:
        return (x.permute(0, 3, 1, 2) if self.permutes else x).reshape(self.merged)

    def unfold(self, x: Tensor) -> Tensor:
        x = x.reshape(self.shape)
        return x.permute(0, 2, 3, 1) if self.permutes else x

    def matrices(self, packed: Tensor) -> dict[int, Tensor]:
        return {
            axis: packed[self.ends[axis] : self.ends[axis + 1]].view(side, side)
            for axis, side in enumerate(self.sides)
            if side
        }

    def rotate(self, x: Tensor, bases: Mapping[int, Tensor], back: bool = False) -> Tensor:
        """Each turn contracts the first axis and puts the result last."""
        x = self.fold(x)
        for axis in range(len(self.merged)):
            x = torch.tensordot(x, bases[axis].type_as(x), ([0], [int(back)])) if axis in bases else x.movedim(0, -1)
        return self.unfold(x)


def _squares(p: Tensor, max_precondition_dim: int, merge_dims: bool, precondition_1d: bool, data_format: str) -> Any:
    count = Axes(p.shape, max_precondition_dim, merge_dims, precondition_1d, data_format).ends[-1]
    return p.new_zeros(count) if count else None


def _eigenvectors(matrices: Tensor) -> Tensor:
    """The largest first. In float32, eigh may not converge on the many equal eigenvalues of a matrix of low rank."""
    matrices = matrices + 1e-30 * torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    try:
        return torch.linalg.eigh(matrices).eigenvectors.flip(-1)
    except torch.linalg.LinAlgError:
        return torch.linalg.eigh(matrices.double()).eigenvectors.flip(-1).to(matrices.dtype)


def _eigenbasis(matrix: Any) -> Any:
    return stages.known("eigh", _eigenvectors, (matrix,), [Form(matrix.sizes, matrix.dtype)], True)[0]


_SQUARES = state(_squares, exact=True)


@rule
def soap(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, GG: Tensor = _SQUARES, Q: Tensor = _SQUARES, *,
    lr: float, betas: Betas, shampoo_beta: float | None, weight_decay: float, precondition_frequency: int,
    max_precondition_dim: int, merge_dims: bool, precondition_1d: bool, correct_bias: bool, normalize_gradient: bool,
    data_format: str, eps: float, maximize: bool, step: int,
) -> None:  # fmt: skip
    """Adam in the eigenbases Q of the mean of g g' along each axis. The first step only finds them."""
    axes = Axes(p.shape, max_precondition_dim, merge_dims, precondition_1d, data_format)
    products, bases, t = axes.matrices(GG), axes.matrices(Q), step - 1
    if t == 0:
        exp_avg.zero_()
        exp_avg_sq.zero_()
    else:
        exp_avg.lerp_(-g if maximize else g, 1 - betas[0])
        exp_avg_sq.lerp_(axes.rotate(g, bases).square(), 1 - betas[1])
        update = axes.rotate(axes.rotate(exp_avg, bases) / (exp_avg_sq.sqrt() + eps), bases, back=True)
        update = update / (rms(update) + eps) if normalize_gradient else update
        correction = math.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t) if correct_bias else 1
        p.add_(update, alpha=-lr * correction).mul_(1 - lr * weight_decay)
    for axis, product in products.items():
        others = [other for other in range(len(axes.merged)) if other != axis]
        outer = torch.tensordot(axes.fold(g), axes.fold(g), (others, others))
        product.lerp_(outer, 1 - (betas[1] if shampoo_beta is None else shampoo_beta))
        if t == 0:
            bases[axis].copy_(_eigenbasis(product))
        elif t % precondition_frequency == 0:  # one power iteration, with the second moments kept in step
            powers = product @ bases[axis]
            order = (bases[axis] * powers).sum(0).argsort(descending=True)
            exp_avg_sq.copy_(axes.unfold(axes.fold(exp_avg_sq).index_select(axis, order)))
            bases[axis].copy_(torch.linalg.qr(powers.index_select(1, order)).Q)


def _listed(entry: Entry, parameter: Tensor, group: Mapping[str, Any]) -> Entry:
    axes = Axes(parameter.shape, *(group[name] for name in _SHAPING))
    matrices = {key: axes.matrices(entry[key]) if key in entry else {} for key in ("GG", "Q")}
    lists: Entry = {key: [each.get(axis, []) for axis in range(len(axes.sides))] for key, each in matrices.items()}
    beta = group["betas"][1] if group["shampoo_beta"] is None else group["shampoo_beta"]
    return entry | lists | {"precondition_frequency": group["precondition_frequency"], "shampoo_beta": beta}


class SOAP(Ported):
    """SOAP (Vyas et al., 2024), as in pytorch_optimizer. A parameter's first step leaves it unchanged.

    `GG` and `Q` are lists of matrices in the state dict. In `optimizer.state` each is one flat tensor.

    >>> weight = torch.ones(2, 3, requires_grad=True)
    >>> optimizer = fp.optim.SOAP([weight])
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> [basis.shape for basis in optimizer.state_dict()["state"][0]["Q"]]
    [torch.Size([2, 2]), torch.Size([3, 3])]
    """

    # Its rounding error is as large in the weak directions as in the strong, and the step divides by their strength.
    _delicate: ClassVar = {"exp_avg": None}

    def __init__(
        self, params: Any, lr: Any = 3e-3, betas: Any = (0.95, 0.95), shampoo_beta: Any = None,
        weight_decay: Any = 1e-2, precondition_frequency: Any = 10, max_precondition_dim: Any = 10000,
        merge_dims: bool = False, precondition_1d: bool = False, correct_bias: bool = True,
        normalize_gradient: bool = False, data_format: str = "channels_first", eps: Any = 1e-8, maximize: bool = False,
        **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, shampoo_beta=shampoo_beta, weight_decay=weight_decay, eps=eps)
        options.update(precondition_frequency=precondition_frequency, max_precondition_dim=max_precondition_dim)
        options.update(merge_dims=merge_dims, precondition_1d=precondition_1d, correct_bias=correct_bias)
        options.update(normalize_gradient=normalize_gradient, data_format=data_format, maximize=maximize)
        super().__init__(params, soap, **options)

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        for name in "precondition_frequency", "max_precondition_dim":
            require(isinstance(group[name], int) and group[name] > 0, name, group[name], "a positive integer")
        beta, order = group["shampoo_beta"], group["data_format"]
        require(0 <= (beta or 0) <= 1, "shampoo_beta", beta, "from 0 to 1, or None for betas[1]")
        require(
            order in ("channels_first", "channels_last"), "data_format", order, "'channels_first' or 'channels_last'"
        )
        require(
            not group.get("capturable"), "capturable", True, "False: some of SOAP's steps do other work than the rest"
        )

    def state_dict(self) -> dict[str, Any]:
        return converted(self, super().state_dict(), _listed)

    def _restored(self, entry: Entry, parameter: Tensor, group: Mapping[str, Any]) -> Entry:
        entry = {key: value for key, value in entry.items() if key not in ("precondition_frequency", "shampoo_beta")}
        if "GG" not in entry and Axes(parameter.shape, *(group[name] for name in _SHAPING)).ends[-1]:
            raise ValueError("The state dict is for another optimizer: it lacks SOAP's preconditioners, 'GG'.")
        for key in "GG", "Q":
            if isinstance(entry.get(key), list):
                parts = [matrix.flatten() for matrix in entry[key] if isinstance(matrix, Tensor)]
                entry[key] = torch.cat(parts) if parts else None
        return entry
