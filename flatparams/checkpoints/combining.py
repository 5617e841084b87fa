"""What averages and merges of files share: open the inputs, match them, then compute while writing."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import __version__
from ..averaging import kinds
from ..versioning import Format
from . import configs, formats, locating, matching, runs
from .checkpoint import RECIPE_KEY, Checkpoint, Output
from .computing import Computation, Mean, Method
from .destination import Destination
from .entries import Derived, Entry, Form, dtype_name
from .formats import Keys, PathLike
from .nesting import Nested
from .parsing import listing
from .streaming import Meter, Progress, Row

Globs = str | Sequence[str] | None
RECIPE_FORMAT = Format("recipe")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
_DTYPES |= {dtype_name(dtype): dtype for dtype in _DTYPES.values()} | {"half": torch.float16, "float": torch.float32}
_COPY = Mean((1.0,))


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


def dtype_named(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = _DTYPES.get(str(dtype).strip().lower().removeprefix("torch."))
    if dtype is not None and found is None:
        raise ValueError(f"Unknown dtype {str(dtype)!r}; choose from bfloat16, float16, float32, float64.")
    return found


def _labels(paths: Sequence[Path]) -> list[str]:
    """Only as much of each path as tells it from the others, since files get published with their recipe."""
    parts = [locating.label(Path(os.path.abspath(path))).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(each[-depth:]) for each in parts]


def _listed(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs or ())


def _shares(weights: Any, count: int) -> list[float]:
    """For the mean of only some of the sources, in which weights that cancel would make no sense."""
    listed = isinstance(weights, (list, tuple)) and len(weights) == count
    if not (listed and all(isinstance(each, (int, float)) and each >= 0 for each in weights) and any(weights)):
        return [1.0] * count
    # A source of weight 0 counts only where no other has a value.
    return [each or max(weights) * 2.0**-200 for each in weights]


def _settle(rows: dict[str, Row], forms: Mapping[str, Form], methods: dict[str, Method]) -> None:
    """Gives other rows to the floating tensors that are no quantities, such as masks and spectral_norm's vectors."""
    found = kinds.classify({name: kinds.Outline(form.shape, form.dtype) for name, form in forms.items()})
    if found is None:
        return

    def last(name: str) -> Tensor:
        return rows[name][-1].tensor()

    settled = {name: rows[name][-1] for name in found.from_last(last)}
    changed = tuple(each for each in found.spectral if len(rows[each.u]) > 1)
    result = Computation(rows, forms, {}, methods, Meter((), None)).tensor
    for name, value in found._replace(spectral=changed).recomputed(result, last).items():
        settled[name] = Derived(forms[name], rows[name][-1].path, lambda *ends, value=value: value[slice(*ends)])
    rows |= {name: (entry,) for name, entry in settled.items()}
    methods |= dict.fromkeys(settled, _COPY)


class Job:
    """The opened inputs of one output. `sources`, `base` and `template` may be replaced before it is written."""

    def __init__(
        self, paths: Iterable[PathLike] | PathLike, out: PathLike, options: Options, base: PathLike | None = None
    ) -> None:
        self.out, self.options, self.dtype = out, options, dtype_named(options.dtype)
        if options.missing not in matching.MISSING:
            raise ValueError(f"--missing is one of {', '.join(matching.MISSING)}; got {options.missing!r}.")
        self.choice = matching.Choice(_listed(options.include), _listed(options.exclude), options.missing)
        chosen = locating.inputs(paths)
        chosen = chosen if options.last is None else runs.newest(chosen, options.last, Path(out))
        self.base = None if base is None else formats.read(locating.local(base), options.key)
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
        destination, options = Destination.of(self.out, self.template, self.options.force), self.options
        lead = next((at for at, source in enumerate(self.sources) if source is self.template), 0)
        sources = [*self.sources[:lead], self._held(self.sources[lead], destination), *self.sources[lead + 1 :]]
        for other in (*sources, *([] if self.base is None else [self.base])):
            configs.check(sources[lead], other, _listed(options.ignore_config), other is self.base)
        shares = _shares(recipe.get("weights"), len(sources))
        matched = matching.match(sources, self.base, lead, self.choice, shares)
        self.notes += matched.notes
        rows = {name: each.row for name, each in matched.tensors.items()}
        forms = self._cast({name: each.form for name, each in matched.tensors.items()})
        method = make({name: each.row for name, each in matched.tensors.items() if each.holders is None})
        mean = functools.cache(lambda holders: Mean(tuple(shares[at] for at in holders)) if holders[1:] else _COPY)
        methods = {
            name: method if each.holders is None else mean(each.holders) for name, each in matched.tensors.items()
        }
        _settle(rows, forms, methods)
        settings = {"tie_word_embeddings": False} if matched.untied else {}
        return self._write(destination, rows, forms, methods, recipe, settings)

    def passed(self, entries: Mapping[str, Entry], template: Checkpoint) -> set[str]:
        """The names that --include and --exclude leave as the template has them."""
        return self.choice.passed({name: [entry] for name, entry in entries.items()}, template)

    def _held(self, template: Checkpoint, destination: Destination) -> Checkpoint:
        """The sets of weights that the output has room for."""
        if destination.format.name == template.format:
            return template
        if template.choices and not self.options.key:
            raise ValueError(
                f"{template.path}: it holds several sets of weights: {listing(map(repr, template.choices), 12)}. "
                f"Choose with --key, or write a {template.format} file, which holds them all."
            )
        if template.beside:
            names = listing(map(repr, sorted(template.beside)), 2)
            self.notes.append(f"Only an output of the template's format has its further sets of weights: {names}.")
        if isinstance(template, Nested) and template.sets.rest and not self.options.key:
            self.notes.append(f"The tensors under {listing(map(repr, template.sets.rest))} are left out.")
        return template.main()

    def _cast(self, forms: Mapping[str, Form]) -> dict[str, Form]:
        """A variant such as fp16 keeps the dtype that it is named for."""
        cast = (
            name for name, form in forms.items() if form.dtype.is_floating_point and name not in self.template.variants
        )
        return {**forms, **{name: forms[name]._replace(dtype=self.dtype) for name in cast}} if self.dtype else {**forms}

    def write(self, entries: Mapping[str, Entry], recipe: Mapping[str, Any]) -> Summary:
        """Writes the template with these tensors, for a result that is not computed element by element."""
        destination = Destination.of(self.out, self.template, self.options.force)
        rows: dict[str, Row] = {name: (entry,) for name, entry in entries.items()}
        forms = self._cast({name: entry.form for name, entry in entries.items()})
        return self._write(destination, rows, forms, dict.fromkeys(rows, _COPY), recipe, {})

    def _recorded(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        labels = _labels([*self.inputs, *([] if self.base is None else [self.base.path])])
        found = {"format": RECIPE_FORMAT.number, "version": __version__, "inputs": labels[: len(self.inputs)], **recipe}
        found |= {"base": None if self.base is None else labels[-1], "key": self.options.key}
        found["dtype"] = self.dtype and dtype_name(self.dtype)
        found |= {
            name: _listed(getattr(self.options, name)) or None for name in ("include", "exclude", "ignore_config")
        }
        found["missing"] = None if self.options.missing == "error" else self.options.missing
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
        settings |= configs.dtype_settings(self.dtype)
        firsts = {(row, forms[name]): name for name, row in reversed(list(rows.items()))}
        ties = {name: first for name, row in rows.items() if (first := firsts[row, forms[name]]) != name}
        ties = {name: first for name, first in ties.items() if forms[name].numel}
        recorded, format = self._recorded(recipe), destination.format.name
        written = [row for name, row in rows.items() if format != "torch" or name not in ties]
        pieces = Computation(rows, forms, ties, methods, Meter(written, self.options.progress)).pieces
        resumable = self.options.resumable
        if resumable is None and (self.options.last or runs.is_one_run(self.inputs)):
            resumable = True
        metadata = {RECIPE_KEY: json.dumps(recorded)}
        output = Output(self.template, forms, ties, pieces, metadata, settings, self.files, resumable)
        notes = self.notes + destination.write(output._replace(metadata=output.metadata_for(self.template)))
        size = sum(form.nbytes for form in forms.values())
        return Summary(destination.path, format, self.inputs, len(forms), size, recorded, notes)
