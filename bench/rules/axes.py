"""Users' rules that reduce along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flatparams as fp

from ..harness import Call, Contest, job
from ..models import Setting
from ..optim.sides import LR, steps

# Below nearly every row's norm at first. Afterwards rows are multiplied by one, which takes as long.
_LIMIT = 0.01
# A 1 x 1 convolution has rows of one element, which may be zero.
_EPS = 1e-12


def max_norm(p: Tensor, *, limit: float = _LIMIT) -> None:
    if p.ndim > 1:
        p *= (limit / torch.linalg.vector_norm(p, dim=tuple(range(1, p.ndim)), keepdim=True)).clamp(max=1)


def _renorm(p: Tensor) -> None:
    p.renorm_(2, 0, _LIMIT)


def _each_matrix(body: Callable[[Tensor], None]) -> Callable[[list[Tensor]], Call]:
    def make(parameters: list[Tensor]) -> Call:
        matrices = [p.detach() for p in parameters if p.ndim > 1]

        def loop() -> None:
            for p in matrices:
                body(p)

        return loop

    return make


@job("max-norm of each row", targets=(4, 15, 4, 1.5))
def rows(setting: Setting) -> Contest:
    def ours(flat: fp.FlatParams) -> Call:
        fused = fp.rule(max_norm)
        return lambda: fused(flat)

    return steps(setting, ours, {"loop": _each_matrix(max_norm), "renorm_": _each_matrix(_renorm)}, -1, 0)


def _rows(p: Tensor) -> Tensor | None:
    return p.new_zeros(*p.shape[:-1], 1) if p.ndim > 1 else None


def _columns(p: Tensor) -> Tensor | None:
    return p.new_zeros(*p.shape[:-2], 1, p.shape[-1]) if p.ndim > 1 else None


def factored(
    p: Tensor, g: Tensor, row: Any = fp.state(_rows), column: Any = fp.state(_columns), *, lr: float = LR
) -> None:
    if row is not None:
        row.lerp_(g.square().mean(-1, keepdim=True) + _EPS, 0.01)
        column.lerp_(g.square().mean(-2, keepdim=True) + _EPS, 0.01)
        g = g * (row * column / row.mean(-2, keepdim=True)).rsqrt()
    p -= lr * g


def _factored_loop(parameters: list[Tensor]) -> Call:
    """The same step with the fewest temporaries of the parameter's size."""
    items = [(p.detach(), p.grad, _rows(p.detach()), _columns(p.detach())) for p in parameters]

    def loop() -> None:
        for p, g, row, column in items:
            assert g is not None
            if row is None or column is None:
                p.add_(g, alpha=-LR)
                continue
            squares = g.square()
            row.lerp_(squares.mean(-1, keepdim=True).add_(_EPS), 0.01)
            column.lerp_(squares.mean(-2, keepdim=True).add_(_EPS), 0.01)
            torch.mul((row / row.mean(-2, keepdim=True)).rsqrt_(), column.rsqrt(), out=squares)
            p.addcmul_(g, squares, value=-LR)

    return loop


@job("a user's rule (factored)")
def factored_rule(setting: Setting) -> Contest:
    return steps(setting, lambda flat: fp.optim.RuleOptimizer(flat, factored).step, {"loop": _factored_loop}, 0, 0)
