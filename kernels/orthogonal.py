"""Newton-Schulz iterations, which push a matrix's singular values toward one with products alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Coefficients = Sequence[Sequence[Any]]  # (a, b, c) for each step: x <- a x + b x x' x + c (x x')^2 x

# How many steps the first Gram matrix serves, and how many each later one: its rounding errors grow with every step.
# With (2, 3) in bfloat16, matrices whose singular values fall off reached a norm of 377 in five steps, and not 1.
_STEPS_ON_A_GRAM, _STEPS_ON_A_NARROW_GRAM = (2, 3), (1, 2)
# From this ratio of the sides on, products of Gram matrices are the cheaper.
_OBLONG = 1.5
# They also round worse, which buys nothing where a product takes as long as its call.
_SHORTEST = 128


def _add_product(base: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any = 1) -> Tensor:
    return (torch.addmm if base.ndim == 2 else torch.baddbmm)(base, left, right, beta=beta, alpha=alpha)


def _iterate(x: Tensor, steps: Coefficients, tall: bool) -> Tensor:
    """With r = x x', a step multiplies x by z = a + b r + c r^2, and so makes r into z r z.

    The a is kept out of z, where it would swamp the digits of the rest. A tall x stands for its transpose, and is
    multiplied from the right, so that no product has to transpose it.
    """
    gram, product = x.mT @ x if tall else x @ x.mT, None
    for index, (a, b, c) in enumerate(steps):
        z = _add_product(gram, gram, gram, b, c)
        if len(steps) == 1:
            return _add_product(x, x, z.mT, a) if tall else _add_product(x, z, x, a)
        if product is None:
            product = z.clone()
            product.diagonal(dim1=-2, dim2=-1).add_(a)
        else:
            product = _add_product(product, z, product, a)
        if index + 1 < len(steps):
            half = _add_product(gram, gram, z, a)
            gram = _add_product(half, z, half, a)
    return x if product is None else x @ product.mT if tall else product @ x


def newton_schulz(matrices: Tensor, steps: Coefficients, scale: float, eps: Any) -> Tensor:
    """Over the last two axes. It first divides by `scale` times the Frobenius norm, or by `eps` if larger."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.flatten(0, -3) if matrices.ndim > 2 else matrices
    # The norm of float16 values can overflow.
    wide = torch.float32 if x.dtype == torch.float16 else None
    norms = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True, dtype=wide)
    x = (x / (norms * scale if scale != 1 else norms).clamp(min=eps)).to(x.dtype)
    short, long = sorted(x.shape[-2:])
    oblong = long >= _OBLONG * short and short >= _SHORTEST
    first, later = (1, 1) if not oblong else _STEPS_ON_A_NARROW_GRAM if x.dtype.itemsize < 4 else _STEPS_ON_A_GRAM
    starts = [0, *range(first, len(steps), later)]
    for start, stop in zip(starts, [*starts[1:], len(steps)]):
        x = _iterate(x, steps[start:stop], tall)
    return x.reshape(matrices.shape)
