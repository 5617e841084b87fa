"""The mean of checkpoint files."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from ..averaging.sources import checked_weights
from ..compat.dynamo import untraced
from . import schedules, stacking
from .adapters import is_adapter
from .combining import Globs, Job, Options, Summary
from .computing import Mean
from .formats import Keys, PathLike
from .streaming import Progress


@untraced
def average(
    paths: Iterable[PathLike] | PathLike,
    out: PathLike,
    weights: Any = None,
    *,
    normalize: bool = True,
    schedule: str | None = None,
    rank: int | None = None,
    last: int | None = None,
    dtype: torch.dtype | str | None = None,
    key: Keys = None,
    include: Globs = None,
    exclude: Globs = None,
    missing: str = "error",
    ignore_config: Globs = None,
    resumable: bool | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Summary:
    """Writes the weighted mean of checkpoints of any size, as `fp.average` computes it.

    out: is the template with other numbers: the first input, or under `last` the newest. Its suffix may name a format.
    schedule: "linear", "cosine" or "sqrt", for weights that imitate that decay of the learning rate over the inputs.
    rank: for LoRA adapters, cuts the result to this rank. By default its update is exactly the mean of theirs.
    last: takes this many of the newest checkpoints, in a run's folder or among `paths`. `weights` go from the oldest.
    dtype: for the output's floating tensors. Integers keep theirs, and are copied from the last input.
    key: takes only this set of a file's weights, or these sets. By default every set is combined.
    include, exclude: globs for the tensors to combine, or not to. The rest are the template's.
    missing: "error", "keep" or "drop", for weights that only some inputs have.
    ignore_config: keys in which the inputs' configs may differ.
    resumable: whether a folder's optimizer and trainer state come along. By default, if the inputs are of one run.
    force: replaces an output that exists.
    progress: is called with the number of elements done, and their number in all.

    >>> for step, value in ((100, 1.0), (200, 5.0)):
    ...     torch.save({"weight": torch.tensor([value])}, f"step-{step}.pt")
    >>> summary = fp.checkpoints.average(".", "mean.safetensors", weights=[3, 1], last=2)
    >>> fp.checkpoints.open(summary.path)["weight"]
    tensor([2.])
    """
    options = Options(last, dtype, key, include, exclude, missing, ignore_config, resumable, force, progress)
    job = Job(paths, out, options)
    if schedule is not None:
        if weights is not None:
            raise ValueError("--schedule gives the weights, so it takes no --weights beside it.")
        weights = schedules.weights_for(schedule, job.inputs)
    weights = (1.0,) * len(job.sources) if weights is None else checked_weights(weights, len(job.sources))
    mean = Mean(weights, normalize)
    recipe = {"method": "average", "weights": list(weights), "normalize": normalize, "schedule": schedule}
    shares = [weight / (math.fsum(weights) if normalize else 1) for weight in weights]
    # One input at its own weight is only converted, whatever kind of adapter it is.
    if rank is not None or (shares != [1] and any(map(is_adapter, job.sources))):
        return stacking.combine(job, lambda _: shares, rank, recipe)
    stacking.note_lost_config(job)
    return job.combine(lambda _: mean, recipe)
