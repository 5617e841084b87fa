"""Merges of checkpoint files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..merging.merge import Recipe
from . import streaming
from .combining import Globs, Job, Options, Summary
from .formats import Keys, PathLike
from .streaming import Piece, Progress, Row


class _Merge:
    hides = True

    def __init__(self, recipe: Recipe, rows: Mapping[str, Row], based: bool) -> None:
        """A base is first in each row."""
        self.recipe, self.rows, self.based = recipe, rows, based
        self._measured: Any = None

    def _measure(self, first: Piece) -> Any:
        row = self.rows[first.name]
        width = 1 + row[0].form.dtype.is_complex
        step = first.stop

        def read(source: int | None, part: slice) -> Tensor:
            entry = row[0 if source is None else source + self.based]
            return streaming.as_real(entry.read(part.start // width, part.stop // width))

        starts = range(0, first.numel, step)
        return self.recipe.measure(read, [slice(at * width, min(at + step, first.numel) * width) for at in starts])

    def compute(self, pieces: Sequence[Piece], out: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]]) -> None:
        if not pieces[0].start:
            self._measured = None if pieces[0].whole else self._measure(pieces[0])
        target, *sources = (streaming.operand(pieces, tensors) for tensors in (out, *inputs))
        self.recipe.apply(target, sources.pop(0) if self.based else None, sources, self._measured)


@untraced
def merge(
    paths: Iterable[PathLike] | PathLike,
    out: PathLike,
    method: str = "task_arithmetic",
    *,
    base: PathLike | None = None,
    weights: Any = None,
    density: float | None = None,
    t: float | None = None,
    seed: int | None = None,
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
    """Writes a merge of fine-tunes, with `fp.merge`'s methods, options and results, and `average`'s handling of files.

    >>> for name, values in {"base": [1.0, 1.0], "a": [3.0, 1.0], "b": [1.0, 0.0]}.items():
    ...     torch.save({"weight": torch.tensor(values)}, f"{name}.pt")
    >>> tunes, out = ["a.pt", "b.pt"], "merged.pt"
    >>> _ = fp.checkpoints.merge(tunes, out, method="ties", base="base.pt", density=0.5)
    >>> torch.load(out)
    {'weight': tensor([3., 0.])}
    """
    options = Options(last, dtype, key, include, exclude, missing, ignore_config, resumable, force, progress)
    job, based = Job(paths, out, options, base), base is not None
    recipe = Recipe.of(method, len(job.sources), based, weights=weights, density=density, t=t, seed=seed)
    recorded = recipe._asdict() | {"weights": recipe.weights and list(recipe.weights)}
    return job.combine(lambda rows: _Merge(recipe, rows, based), recorded)
