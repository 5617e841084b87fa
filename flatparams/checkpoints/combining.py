"""What averages and merges of files share: open the inputs, match them, then compute while writing."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import __version__
from ..versioning import Format
from . import formats, matching, runs
from .checkpoint import Checkpoint, Output
from .computing import Computation, Mean, Method
from .destination import Destination
from .entries import Entry, Form, dtype_name
from .formats import Keys, PathLike
from .streaming import Meter, Progress, Row

Globs = str | Sequence[str] | None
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


class Options(NamedTuple):
    """Those that every way of combining takes. `average` describes them."""

    last: int | None = None
    dtype: torch.dtype | str | None = None
    key: Keys = None
    include: Globs = None
    exclude: Globs = None
    missing: str = "error"
    ignore_config: Globs = None
    resumable: bool | None = None
    force: bool = False
    progress: Progress | None = None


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


def _metadata(template: Checkpoint, recipe: dict[str, Any]) -> dict[str, str]:
    kept = {key: value for key, value in template.metadata.items() if "hash" not in key.lower()}
    return {"format": "pt"} | kept | {RECIPE_KEY: json.dumps(recipe)}


class Job:
    """The opened inputs of one output. `sources`, `base` and `template` may be replaced before it is written."""

    def __init__(
        self, paths: Iterable[PathLike] | PathLike, out: PathLike, options: Options, base: PathLike | None = None
    ) -> None:
        self.out, self.options, self.dtype = out, options, _dtype(options.dtype)
        chosen = _paths(paths, options.last, out)
        self.base = None if base is None else formats.read(base, options.key)
        self.sources = [formats.read(path, options.key) for path in chosen]
        self.template = self.sources[-1 if options.last else 0]
        self.inputs = [source.path for source in self.sources]
        self.files: dict[str, bytes] = {}  # for a folder: files to add, or to have in place of the template's
        self.notes: list[str] = []

    def combine(self, make: Callable[[Mapping[str, Row]], Method], recipe: Mapping[str, Any]) -> Summary:
        """Matches the inputs, and writes what a method computes from them.

        make: takes the rows that the method will be given, under the output's names. A base is first in each.
        recipe: the method's name and options, to record. Its "weights" also serve tensors that only some inputs have.
        """
        destination = Destination.of(self.out, self.template, self.options.force)
        bases, count = [] if self.base is None else [self.base], len(self.sources)
        matched = matching.match(self.sources, bases)
        rows = {name: row[count:] + row[:count] for name, row in matched.rows.items()}
        forms = {name: row[len(bases) if row[0].form.averaged else -1].form for name, row in rows.items()}
        settings = {"tie_word_embeddings": False} if matched.untied else {}
        return self._write(destination, rows, forms, dict.fromkeys(rows, make(rows)), recipe, settings)

    def write(self, entries: Mapping[str, Entry], recipe: Mapping[str, Any]) -> Summary:
        """Writes the template with these tensors, for a result that is not computed element by element."""
        destination = Destination.of(self.out, self.template, self.options.force)
        rows: dict[str, Row] = {name: (entry,) for name, entry in entries.items()}
        forms = {name: entry.form for name, entry in entries.items()}
        return self._write(destination, rows, forms, dict.fromkeys(rows, Mean((1.0,))), recipe, {})

    def _recorded(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        labels = _labels([*self.inputs, *([] if self.base is None else [self.base.path])])
        found = {"format": RECIPE_FORMAT.number, "version": __version__, "inputs": labels[: len(self.inputs)], **recipe}
        found |= {"base": None if self.base is None else labels[-1], "key": self.options.key}
        found["dtype"] = self.dtype and dtype_name(self.dtype)
        return {name: value for name, value in found.items() if value is not None}

    def _write(
        self,
        destination: Destination,
        rows: Mapping[str, Row],
        forms: dict[str, Form],
        methods: Mapping[str, Method],
        recipe: Mapping[str, Any],
        settings: dict[str, Any],
    ) -> Summary:
        if dtype := self.dtype:
            forms |= {name: form._replace(dtype=dtype) for name, form in forms.items() if form.dtype.is_floating_point}
            settings |= dict.fromkeys(("dtype", "torch_dtype"), dtype_name(dtype))
        firsts = {row: name for name, row in reversed(list(rows.items()))}
        ties = {name: firsts[row] for name, row in rows.items() if firsts[row] != name and forms[name].numel}
        recorded, format = self._recorded(recipe), destination.format.name
        written = [row for name, row in rows.items() if format != "torch" or name not in ties]
        pieces = Computation(rows, forms, ties, methods, Meter(written, self.options.progress)).pieces
        output = Output(self.template, forms, ties, pieces, _metadata(self.template, recorded), settings, self.files)
        notes = self.notes + destination.write(output)
        size = sum(form.nbytes for form in forms.values())
        return Summary(destination.path, format, self.inputs, len(forms), size, recorded, notes)
