"""Global magnitude pruning."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..compat.dynamo import untraced
from ..execution import ranks
from ..execution.ranks import beyond
from ..execution.routine import Routine
from .vector import Vector


def prune(x: Tensor, *, cut: Any) -> Tensor:
    kept = beyond(x, *cut)
    x.masked_fill_(~kept, 0)
    return kept


_PRUNE = Routine(prune, rounding="nearest")


@untraced
def prune_(vector: Vector, amount: float) -> Vector:
    """Zeroes the `round(amount * numel)` smallest magnitudes, and returns the boolean mask of the weights kept.

    Of equal magnitudes, the earlier go first. `vector *= mask` applies the mask again.

    >>> flat = fp.flatten(torch.nn.Linear(3, 1)).load_vector(torch.tensor([1.0, -4.0, 2.0, 3.0]))
    >>> fp.prune_(flat, amount=0.5).to_vector()
    tensor([False,  True, False,  True])
    >>> flat.to_vector()
    tensor([ 0., -4.,  0.,  3.])
    """
    if not isinstance(vector, Vector):
        raise TypeError(f"prune_ takes a Vector, such as fp.flatten(model); got {type(vector).__name__}.")
    if not 0 <= amount <= 1:
        raise ValueError(f"amount={amount} is outside [0, 1]. It is the share of the weights to zero.")
    cut = ranks.cut_whole(vector._weights, round(float(amount) * vector.numel()))
    return object.__new__(Vector)._adopt(_PRUNE.run((vector._weights,), [{"cut": cut}]))
