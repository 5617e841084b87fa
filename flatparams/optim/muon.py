"""Muon."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..memory.layout import Layout, Segment, contiguous_strides, is_dtensor
from ..memory.owned import Owned
from ..rules.rule import Rule, rule
from .bound import Bound, is_stepped
from .optimizer import Builtin

_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")
# On a CPU, a batch that outgrows the cache is slower than its matrices one by one.
_CPU_BATCH_ELEMENTS = 1 << 20


def muon_momentum(
    p: Tensor, g: Tensor, momentum_buffer: Tensor, update: Tensor, *, momentum: float, nesterov: bool
) -> None:
    momentum_buffer.lerp_(g, 1 - momentum)
    update.copy_((g.lerp(momentum_buffer, momentum) if nesterov else momentum_buffer).bfloat16())


@rule
def muon_apply(
    p: Tensor,
    g: Tensor,
    momentum_buffer: Tensor,
    update: Tensor,
    *,
    lr: float,
    weight_decay: float,
    adjust_lr_fn: str | None,
) -> None:
    rows, columns = p.shape
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    else:
        scale = math.sqrt(rows / columns if adjust_lr_fn == "spectral_unclamped" else max(1, rows / columns))
    p.mul_(1 - lr * weight_decay).add_(update, alpha=-lr * scale)


_MOMENTUM = Rule(muon_momentum)


def orthogonalize_(batch: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> None:
    """Newton-Schulz iterations on [count, rows, columns], which push each matrix's singular values toward one."""
    a, b, c = coefficients
    wide = batch if batch.shape[1] <= batch.shape[2] else batch.mT
    x = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=eps)
    # On a CPU, a batch of one is slower than the matrix alone.
    x, product = (x[0], torch.addmm) if len(x) == 1 else (x, torch.baddbmm)
    for _ in range(steps):
        gram = x @ x.mT
        x = product(x, product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    wide.copy_(x)


class Muon(Builtin):
    """`torch.optim.Muon` (Jordan et al., 2024): momentum, orthogonalised in bfloat16. It takes matrices only.

    Matrices of one shape are orthogonalised as one batch, in a kept buffer of two bytes for each weight.

    >>> flat = fp.flatten(torch.nn.Linear(4, 4))
    >>> matrices = fp.optim.Muon(flat.select(where=lambda name, tensor: tensor.ndim == 2), lr=0.02)
    >>> others = fp.optim.AdamW(flat.select(where=lambda name, tensor: tensor.ndim != 2))
    """

    def __init__(
        self, params: Any, lr: Any = 1e-3, weight_decay: Any = 0.1, momentum: Any = 0.95, nesterov: bool = True,
        ns_coefficients: Any = (3.4445, -4.775, 2.0315), eps: float = 1e-7, ns_steps: int = 5,
        adjust_lr_fn: str | None = None, **options: Any,
    ) -> None:  # fmt: skip
        options.update(
            lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, adjust_lr_fn=adjust_lr_fn
        )
        super().__init__(params, muon_apply, ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, **options)

    def _prepare(self) -> None:
        super()._prepare()
        self._keys = ["momentum_buffer"]
        self._arranged: Any = None

    def _other_options(self) -> set[str]:
        return {"momentum", "nesterov", "ns_coefficients", "eps", "ns_steps"}

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        if group["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise ValueError(f"Invalid adjust_lr_fn: {group['adjust_lr_fn']!r}. It must be one of {_ADJUSTMENTS}.")
        if len(group["ns_coefficients"]) != 3 or group["ns_steps"] not in range(100):
            raise ValueError("Muon takes three ns_coefficients, and fewer than 100 ns_steps.")
        for parameter in group["params"]:
            if is_stepped(parameter) and (parameter.ndim != 2 or is_dtensor(parameter)):
                name = self._model.names.get(parameter, ["a parameter"])[0]
                found = "is sharded" if parameter.ndim == 2 else f"has shape {tuple(parameter.shape)}"
                raise ValueError(f"Muon takes only whole matrices, and {name} {found}. Give it to another optimizer.")

    def _arrange(self, bound: Bound) -> tuple[Owned, list[tuple[int, Tensor]]]:
        """Memory for the updates, with the matrices of each batch side by side, and each batch's group and view."""
        layout = bound.parameters.check()
        if self._arranged is None or self._arranged[:2] != (layout, bound.grouping):
            layout.require_whole("Muon", "Give these parameters to another optimizer.")
            items = sorted(
                (
                    (group, str(s.device), s.shape),
                    Segment(s.name, s.shape, contiguous_strides(s.shape), torch.bfloat16, s.device),
                )
                for group, s in zip(bound.grouping.indices, layout.segments)
            )
            memory, batches = Owned.allocate(Layout.of(segment for _, segment in items).fresh(), zero=True), []
            for (group, _, shape), run in itertools.groupby(
                zip(items, memory.placement.spots), lambda pair: pair[0][0]
            ):
                spots, size = [spot for _, spot in run], math.prod(shape)
                (buffer, first), stride = spots[0], spots[1][1] - spots[0][1] if len(spots) > 1 else size
                batch = memory.buffers[buffer].as_strided((len(spots), *shape), (stride, shape[1], 1), first)
                at_once = max(1, _CPU_BATCH_ELEMENTS // max(size, 1)) if batch.is_cpu else len(spots)
                batches += [(group, part) for part in batch.split(at_once)]
            self._arranged = layout, bound.grouping, memory, batches
        return self._arranged[2:]

    def _update(self, bound: Bound, weights: list[Any]) -> None:
        memory, batches = self._arrange(bound)
        self._run(bound, _MOMENTUM, [], (memory,), counts=False)
        for index, batch in batches:
            group = bound.groups[index]
            with torch.autocast(batch.device.type, enabled=False):
                orthogonalize_(batch, group["ns_coefficients"], group["ns_steps"], group["eps"])
        self._run(bound, muon_apply, weights, (memory,), clips=False)
