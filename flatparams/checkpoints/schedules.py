"""Weights for the checkpoints of a run at a constant learning rate, whose mean imitates a decay of that rate.

A weighted mean of checkpoints is the first plus each later stretch of steps, times the weights of all the checkpoints
after that stretch. So the weights are the drops in the rate from one stretch to the next.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from . import runs

# The share of the learning rate that is left, from 1 at the start of the decay to 0 at its end.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


def _steps(paths: Sequence[Path]) -> Sequence[int]:
    """By the last number in their names that rises throughout, or else evenly spaced."""
    for names in ([path.name for path in paths], [path.absolute().parent.name for path in paths]):
        numbers = [[number for _, number in runs.numbers_in(name)] for name in names]
        varying = [each for each in zip(*numbers) if len(set(each)) > 1] if len(set(map(len, numbers))) == 1 else []
        if rising := [each for each in varying if all(a < b for a, b in itertools.pairwise(each))]:
            return rising[-1]
        if len(varying) == 1:
            raise ValueError(
                f"--schedule needs the checkpoints from oldest to newest, and their numbers are {list(varying[0])}. "
                f"Add --last {len(paths)}, which sorts them."
            )
    return range(len(paths))


def weights_for(schedule: str, paths: Sequence[Path]) -> tuple[float, ...]:
    """For checkpoints from oldest to newest. They sum to 1."""
    if schedule not in SCHEDULES:
        raise ValueError(f"--schedule is one of {', '.join(SCHEDULES)}; got {schedule!r}.")
    if len(paths) < 2:
        raise ValueError("--schedule needs two checkpoints or more. For a run's folder, add --last N.")
    steps = _steps(paths)
    # The decay reaches half a stretch beyond each end, which makes the linear one the plain mean.
    stretch = (steps[-1] - steps[0]) / (len(steps) - 1)
    start, length = steps[0] - stretch / 2, stretch * len(steps)
    rates = [SCHEDULES[schedule](((a + b) / 2 - start) / length) for a, b in itertools.pairwise(steps)]
    return tuple(before - after for before, after in itertools.pairwise([1.0, *rates, 0.0]))
