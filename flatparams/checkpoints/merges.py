"""Merges of checkpoint files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..merging.measuring import Pieces
from ..merging.recipe import Recipe
from ..merging.settings import Model
from . import streaming
from .checkpoint import Checkpoint
from .combining import Globs, Job, Options, Summary
from .formats import Keys, PathLike
from .streaming import Piece, Progress, Row


class Merge:
    hides = True

    def __init__(
        self, recipe: Recipe, rows: Mapping[str, Row], template: Checkpoint, cast: torch.dtype | None = None
    ) -> None:
        """A base is first in each row. Inputs that do not fit in the dtype `cast` are rounded to it."""
        self.recipe, self.rows, self.cast = recipe, rows, cast
        tensors: dict[Row, list[str]] = {}
        for name, row in rows.items():
            tensors.setdefault(row, []).append(name)
        others = ([name] for name in template if name not in rows)
        self.model = Model([*tensors.values(), *others], template.statistics)
        # A missing value is found before the work starts.
        recipe.method.numbers(recipe.values(self.model, [name for name, row in rows.items() if row[0].form.averaged]))
        self._measured: Any = None

    def _rounded(self, values: Tensor) -> Tensor:
        fits = self.cast is None or torch.promote_types(values.dtype, self.cast) == self.cast
        return values if fits else values.to(self.cast)

    def _measure(self, first: Piece) -> Any:
        row = self.rows[first.name]
        width = 1 + row[0].form.dtype.is_complex

        def piece(part: slice) -> Piece:
            return first._replace(start=part.start // width, stop=part.stop // width)

        def read(source: int | None, part: slice) -> Tensor:
            entry = row[0 if source is None else source + self.recipe.method.based]
            return self._rounded(streaming.read(entry, piece(part)))

        parts = [
            slice(at * width, min(at + first.stop, first.numel) * width) for at in range(0, first.numel, first.stop)
        ]
        pieces = Pieces(read, parts, lambda values, part: streaming.operand([piece(part)], [values]))
        return self.recipe.measure(self.model, first.name, pieces)

    def compute(self, pieces: Sequence[Piece], out: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]]) -> None:
        if not pieces[0].start:
            self._measured = None if pieces[0].whole else self._measure(pieces[0])
        sources = [streaming.operand(pieces, list(map(self._rounded, tensors))) for tensors in inputs]
        base = sources.pop(0) if self.recipe.method.based else None
        self.recipe.apply(self.model, streaming.operand(pieces, out), base, sources, self._measured)


@untraced
def merge(
    paths: Iterable[PathLike] | PathLike,
    out: PathLike,
    method: str = "task_arithmetic",
    *,
    base: PathLike | None = None,
    weights: Any = None,
    density: Any = None,
    t: Any = None,
    normalize: bool | None = None,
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
    job = Job(paths, out, options, base)
    given = {"weights": weights, "density": density, "t": t, "normalize": normalize, "seed": seed}
    recipe = Recipe.of(method, len(job.sources), base is not None, **given)
    return job.combine(lambda rows: Merge(recipe, rows, job.template), recipe.described())
