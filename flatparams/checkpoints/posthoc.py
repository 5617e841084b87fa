"""`flatparams posthoc`: an EMA of another width, from files and to a file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from ..averaging.posthoc import recombined, saved_in
from ..compat.dynamo import untraced
from .combining import Summary
from .formats import PathLike
from .means import average
from .replacing import taken


@untraced
def posthoc(
    paths: Iterable[PathLike],
    out: PathLike,
    sigma_rel: float,
    *,
    count: int | None = None,
    dtype: torch.dtype | str | None = None,
    force: bool = False,
) -> Summary:
    """Writes what `fp.posthoc_ema` gives for these files, as a state dict in the format that `out`'s suffix names."""
    inputs = list(map(Path, [paths] if isinstance(paths, (str, os.PathLike)) else paths))
    if os.path.lexists(out) and not force:
        raise taken(Path(out))
    saved = saved_in(inputs)
    with tempfile.TemporaryDirectory() as folder:
        # The mean of one file is that file, in any of the formats and dtypes that can be written.
        torch.save(recombined(saved, sigma_rel, count).state_dict(), whole := Path(folder, "posthoc.pt"))
        summary = average([whole], out, dtype=dtype, force=force)
    frozen = "Frozen weights have no average, so the output lacks them. Load it over the model, with strict=False."
    return summary._replace(inputs=inputs, notes=summary.notes + [frozen] * any(each.frozen for each in saved))
