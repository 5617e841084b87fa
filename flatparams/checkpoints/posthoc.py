"""`flatparams posthoc`: an EMA of another width, from files and to a file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from ..averaging.posthoc import recombined, saved_in
from ..compat.dynamo import untraced
from . import locating
from .combining import Job, Options, Summary
from .formats import PathLike
from .replacing import taken


@untraced
def posthoc(
    paths: Iterable[PathLike] | PathLike,
    out: PathLike,
    sigma_rel: float,
    *,
    count: int | None = None,
    dtype: torch.dtype | str | None = None,
    force: bool = False,
) -> Summary:
    """Writes what `fp.posthoc_ema` gives for these files, as a state dict in the format that `out`'s suffix names."""
    inputs = locating.inputs(paths)
    if os.path.lexists(out) and not force:
        raise taken(Path(out))
    saved = saved_in(inputs)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(recombined(saved, sigma_rel, count).state_dict(), whole := Path(folder, "posthoc.pt"))
        job = Job([whole], out, Options(dtype=dtype, force=force))
        job.inputs = inputs
        if any(each.frozen for each in saved):
            job.notes.append(
                "Frozen weights have no average, so the output lacks them. Load it over the model, with strict=False."
            )
        return job.write(job.template.entries, {"method": "posthoc", "sigma_rel": float(sigma_rel), "count": count})
