"""The power-function average of Karras et al. (2024), and how one width is made from others.

After t updates, the weights of time s count in proportion to s ** exponent.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# The width at an exponent of 0, where all times count alike.
WIDEST = 12**-0.5


def checked_width(sigma_rel: Any) -> float:
    if not 1e-6 <= float(sigma_rel) <= WIDEST:
        raise ValueError(f"sigma_rel={sigma_rel} is outside [1e-6, 0.288]. Usual widths are from 0.02 to 0.15.")
    return float(sigma_rel)


@functools.lru_cache(maxsize=64)
def exponent(sigma_rel: float) -> float:
    """The largest g with sigma_rel ** 2 = (g + 1) / ((g + 2) ** 2 * (g + 3))."""
    return float(np.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max())


def update_weight(count: int, sigma_rel: float) -> float:
    """1 - (1 - 1 / count) ** (exponent + 1)."""
    return 1.0 if count == 1 else -math.expm1((exponent(sigma_rel) + 1) * math.log1p(-1 / count))


def _overlaps(averages: Sequence[tuple[int, float]]) -> np.ndarray:
    """The inner products of the profiles of averages with these counts and widths."""
    t, b = np.array([(count, exponent(width) + 1) for count, width in averages]).T
    s, a = t[:, None], b[:, None]
    # The product of two profiles ends with the earlier one.
    half = (np.minimum(s, t) / t) ** b * b
    return half * half.T / ((a + b - 1) * np.minimum(s, t))


def shares(kept: Sequence[tuple[int, float]], wanted: tuple[int, float]) -> list[float]:
    """The weights, of sum 1, with which the averages of these counts and widths come nearest to the wanted one."""
    products = _overlaps([*kept, wanted])[:-1]
    scale = products.diagonal() ** -0.5
    products *= scale[:, None]
    # Snapshots that are nearly alike would get huge weights of opposite signs, which amplify their rounding errors.
    fit = np.linalg.lstsq(products[:, :-1] * scale, products[:, -1], rcond=1e-10)[0]
    return (fit * scale / (fit @ scale)).tolist()
