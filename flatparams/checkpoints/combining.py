"""Averages and merges of checkpoint files: open, match, then compute while writing."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import __version__
from ..averaging.average import WEIGHTED_MEAN, mean_numbers
from ..averaging.sources import checked_weights
from ..compat.dynamo import untraced
from ..memory.operand import DictOperand
from ..merging.merge import Recipe
from ..versioning import Format
from . import formats, matching, runs, streaming
from .checkpoint import Checkpoint, Form, Output, dtype_name
from .computing import Computation, Method
from .formats import Destination, PathLike
from .matching import Row
from .streaming import Meter, Piece, Progress

RECIPE_KEY = "flatparams"
RECIPE_FORMAT = Format("recipe")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
_DTYPES |= {dtype_name(dtype): dtype for dtype in _DTYPES.values()} | {"half": torch.float16, "float": torch.float32}


class Summary(NamedTuple):
    """What was written."""

    path: Path
    format: str
    inputs: list[Path]
    tensors: int
    nbytes: int
    recipe: dict[str, Any]
    notes: list[str]  # what the output copies or leaves out, beside the weights


class _Mean:
    hides = False

    def __init__(self, weights: tuple[float, ...], normalize: bool) -> None:
        self.numbers = mean_numbers(weights, normalize)

    def compute(self, pieces: Sequence[Piece], out: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]]) -> None:
        # Named by position, the batches of a model's repeated layers share a plan.
        names = list(map(str, range(len(pieces))))
        WEIGHTED_MEAN.run(tuple(DictOperand(dict(zip(names, tensors))) for tensors in (out, *inputs)), self.numbers)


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


def _dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = _DTYPES.get(str(dtype).strip().lower().removeprefix("torch."))
    if dtype is not None and found is None:
        raise ValueError(f"Unknown dtype {str(dtype)!r}; choose from bfloat16, float16, float32, float64.")
    return found


def _paths(paths: Iterable[PathLike] | PathLike, last: int | None, out: PathLike) -> list[Path]:
    given = [Path(os.path.expanduser(path)) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]
    if not given:
        raise ValueError("There is nothing to combine: the list of checkpoints is empty.")
    return given if last is None else runs.newest(given, last, Path(out))


def _labels(paths: Sequence[Path]) -> list[str]:
    """Only as much of each path as tells it from the others, since files get published with their recipe."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(each[-depth:]) for each in parts]


def _metadata(first: Checkpoint, recipe: dict[str, Any]) -> dict[str, str]:
    kept = {key: value for key, value in first.metadata.items() if "hash" not in key.lower()}
    return {"format": "pt"} | kept | {RECIPE_KEY: json.dumps(recipe)}


def _combine(
    paths: Sequence[Path],
    base: PathLike | None,
    out: PathLike,
    make: Callable[[Mapping[str, Row]], Method],
    options: dict[str, Any],
    dtype: torch.dtype | str | None,
    key: str | None,
    force: bool,
    progress: Progress | None,
) -> Summary:
    dtype = _dtype(dtype)
    bases = [] if base is None else [formats.open(base, key)]
    sources = [formats.open(path, key) for path in paths]
    destination = Destination.of(out, sources[0], force)
    matched = matching.match(sources, bases)
    rows = {name: row[len(sources) :] + row[: len(sources)] for name, row in matched.rows.items()}
    forms: dict[str, Form] = {}
    firsts: dict[Row, str] = {}
    for name, row in rows.items():
        form = row[len(bases)].form if row[0].form.averaged else row[-1].form
        forms[name] = form._replace(dtype=dtype) if dtype and form.dtype.is_floating_point else form
        firsts.setdefault(row, name)
    ties = {name: firsts[row] for name, row in rows.items() if firsts[row] != name and forms[name].numel}

    read = [checkpoint.path for checkpoint in (*bases, *sources)]
    labels = _labels(read)
    recipe = {"format": RECIPE_FORMAT.number, "version": __version__, "inputs": labels[len(bases) :]}
    recipe |= options | {"base": labels[0] if bases else None, "key": key, "dtype": dtype and dtype_name(dtype)}
    recipe = {name: value for name, value in recipe.items() if value is not None}
    settings: dict[str, Any] = dict.fromkeys(("dtype", "torch_dtype"), dtype_name(dtype)) if dtype else {}
    if matched.untied:
        settings["tie_word_embeddings"] = False

    written = [row for name, row in rows.items() if destination.format != "torch" or name not in ties]
    computation = Computation(rows, forms, ties, read, make(rows), Meter(written, progress))
    notes = destination.write(
        Output(sources[0], forms, ties, computation.pieces, _metadata(sources[0], recipe), settings)
    )
    size = sum(form.nbytes for form in forms.values())
    return Summary(destination.path, destination.format, read[len(bases) :], len(forms), size, recipe, notes)


@untraced
def average(
    paths: Iterable[PathLike] | PathLike,
    out: PathLike,
    weights: Any = None,
    *,
    normalize: bool = True,
    last: int | None = None,
    dtype: torch.dtype | str | None = None,
    key: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Summary:
    """Writes the weighted mean of checkpoints of any size, as `fp.average` computes it.

    out: gets the first input's format, nesting and dtypes, unless its suffix names another format.
    last: takes this many of the newest checkpoints, in a run's folder or among `paths`. `weights` go from the oldest.
    dtype: for the output's floating tensors. Integers keep theirs, and are copied from the last input.
    key: where the weights are, in torch files that hold several sets.
    force: replaces an output that exists.
    progress: is called with the number of elements done, and their number in all.

    >>> for step, value in ((100, 1.0), (200, 5.0)):
    ...     torch.save({"weight": torch.tensor([value])}, f"step-{step}.pt")
    >>> summary = fp.checkpoints.average(".", "mean.safetensors", weights=[3, 1], last=2)
    >>> fp.checkpoints.open(summary.path)["weight"]
    tensor([2.])
    """
    chosen = _paths(paths, last, out)
    weights = (1.0,) * len(chosen) if weights is None else checked_weights(weights, len(chosen))
    mean, options = _Mean(weights, normalize), {"method": "average", "weights": list(weights), "normalize": normalize}
    return _combine(chosen, None, out, lambda _: mean, options, dtype, key, force, progress)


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
    key: str | None = None,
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
    chosen, based = _paths(paths, last, out), base is not None
    recipe = Recipe.of(method, len(chosen), based, weights=weights, density=density, t=t, seed=seed)
    options = recipe._asdict() | {"weights": recipe.weights and list(recipe.weights)}
    return _combine(chosen, base, out, lambda rows: _Merge(recipe, rows, based), options, dtype, key, force, progress)
