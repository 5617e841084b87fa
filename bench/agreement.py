"""Whether two sides have done the same work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Side = Callable[[], Iterable[Tensor]]


def norm(tensors: Iterable[Tensor]) -> float:
    return sum(float(tensor.detach().float().square().sum()) for tensor in tensors) ** 0.5


def distance(a: Iterable[Tensor], b: Iterable[Tensor]) -> float:
    return norm(x.detach().float() - y.detach().float().to(x.device) for x, y in zip(a, b, strict=True))


def _rounding(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """Two units in the last place of the coarser side, as a norm: what a short chain of roundings adds up to."""
    units = [torch.finfo(tensor.dtype).eps for tensor in (*ours, *theirs) if tensor.is_floating_point()]
    return 2 * max(units, default=0) * norm(theirs)


def agree(ours: Iterable[Tensor], theirs: Iterable[Tensor], tolerance: float = 1e-5) -> None:
    """Two new values differ by at most `tolerance` of their norm, or by rounding. `same_update` is for changes."""
    ours, theirs = list(ours), list(theirs)
    error, size = distance(ours, theirs), norm(theirs)
    if not error <= max(tolerance * size, _rounding(ours, theirs) if tolerance else 0):
        raise AssertionError(f"The results differ by {error:.3g} in a norm of {size:.3g}.")


def same_update(ours: Side, *peers: Side, tolerance: float = 1e-5, random: bool = False) -> Callable[[], None]:
    """A check that, from now until it is called, each peer's tensors change as ours do.

    The changes may differ by `tolerance` of their norm, plus the rounding of the tensors that hold them. The check
    fails if that much could hide a side that did half its work. With `random`, only the changes' norms are compared.
    """
    start = [tensor.detach().clone() for tensor in ours()]

    def check() -> None:
        mine = list(ours())
        for peer in peers:
            theirs = list(peer())
            size = distance(theirs, start)
            error = abs(distance(mine, start) - size) if random else distance(mine, theirs)
            allowed = tolerance * size + _rounding(mine, theirs)
            if not allowed < size / 2:
                raise AssertionError(
                    f"An update of {size:.3g} cannot be checked, as rounding allows {allowed:.3g}. Take a larger step."
                )
            if not error <= allowed:
                raise AssertionError(f"The updates differ by {error:.3g} in a norm of {size:.3g}.")

    return check
