"""Merges of checkpoint files."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..merging.measuring import Pieces
from ..merging.recipe import Recipe
from ..merging.settings import Model
from . import mergekit, stacking, streaming, tokens
from .adapters import Adapter, is_adapter
from .checkpoint import Checkpoint
from .combining import Globs, Job, Options, Summary, dtype_named
from .folding import fold
from .formats import Keys, PathLike
from .parsing import listing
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
    paths: Iterable[PathLike] | PathLike = (),
    out: PathLike | None = None,
    method: str | None = None,
    *,
    base: PathLike | None = None,
    weights: Any = None,
    density: Any = None,
    t: Any = None,
    normalize: bool | None = None,
    seed: int | None = None,
    recipe: PathLike | None = None,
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

    paths: may be LoRA adapters, which are folded into `base`.
    method: "task_arithmetic" by default.
    recipe: a mergekit YAML file, which names the inputs, the method and its options.

    >>> for name, values in {"base": [1.0, 1.0], "a": [3.0, 1.0], "b": [1.0, 0.0]}.items():
    ...     torch.save({"weight": torch.tensor(values)}, f"{name}.pt")
    >>> tunes, out = ["a.pt", "b.pt"], "merged.pt"
    >>> _ = fp.checkpoints.merge(tunes, out, method="ties", base="base.pt", density=0.5)
    >>> torch.load(out)
    {'weight': tensor([3., 0.])}
    """
    options = Options(last, dtype, key, include, exclude, missing, ignore_config, resumable, force, progress)
    given = {"weights": weights, "density": density, "t": t, "normalize": normalize}
    if out is None:
        raise ValueError("There is nowhere to write the merge: pass out=.")
    if recipe is not None:
        given |= {"list of inputs": paths or None, "method": method, "base": base, "last": last}
        if extra := next((name for name, value in given.items() if value is not None), None):
            raise ValueError(f"A recipe says what to merge and how, so it takes no {extra} beside it.")
        return _by_recipe(mergekit.read(recipe), out, options, seed)
    job = Job(paths, out, options, base)
    checked = Recipe.of(method or "task_arithmetic", len(job.sources), base is not None, seed=seed, **given)
    if any(map(is_adapter, job.sources)) and (summary := _with_adapters(job, checked)):
        return summary
    return job.combine(lambda rows: Merge(checked, rows, job.template), checked.described())


def _with_adapters(job: Job, recipe: Recipe) -> Summary | None:
    """Writes a weighted sum of adapters. For another merge, it makes a fine-tune of each and writes nothing."""
    base, summing = job.base, recipe.method.factors
    if base is not None and is_adapter(base):
        if all(map(is_adapter, job.sources)):
            raise ValueError(f"{base.path}: it is an adapter. --base takes the model that the adapters were made for.")
        return None
    names = (name for each in ([base] if base else job.sources) for name in each)
    model = Model([name] for name in dict.fromkeys(names))

    def factors(name: str) -> list[float]:
        assert summing
        return summing(recipe.values(model, [name]))[0, recipe.method.based :].tolist()

    if base is None:
        if not summing:
            raise ValueError(f"The method {recipe.name!r} is not for adapters. Fold each into its base first.")
        return stacking.combine(job, factors, None, recipe.described())
    if job.options.resumable:
        raise ValueError("--resumable is not for adapters: their optimizer's state does not fit the whole model.")
    job.options = job.options._replace(resumable=False)
    if summing and all(map(is_adapter, job.sources)):
        adapters = list(map(Adapter, job.sources))
        folded = fold(base, adapters, factors, job.dtype, lambda entries: job.passed(entries, base))
        job.template, job.files, job.notes = base, folded.files, folded.notes
        return job.write(folded.checkpoint.entries, recipe.described())
    for at, source in enumerate(job.sources):
        if is_adapter(source):
            folded = fold(base, [Adapter(source)])
            job.sources[at], job.notes = folded.checkpoint, job.notes + folded.notes
            if source is job.template:
                job.template = folded.checkpoint
    if job.options.include or job.options.exclude:
        job.notes.append("What is not combined is as the template has it, with its adapter folded in.")
    return None


def _check_union(base: Checkpoint, others: Sequence[Checkpoint]) -> None:
    """The union of the tokenizers is the base's, unless another has further tokens."""
    known = (base.home and tokens.vocabulary(base.home)) or {}
    for other in others:
        if added := [token for token in (other.home and tokens.vocabulary(other.home)) or () if token not in known]:
            raise ValueError(
                f"The recipe's tokenizer is 'union', and {other.path} has tokens that {base.path} lacks: "
                f"{listing(map(repr, added))}. Tokens cannot be added; 'tokenizer_source: base' leaves them out."
            )


def _by_recipe(config: mergekit.Config, out: PathLike, options: Options, seed: int | None) -> Summary:
    """The base is the template, as in mergekit, so it is the first of the sources."""
    cast = dtype_named(config.dtype)
    job = Job(config.models, out, options._replace(dtype=options.dtype or config.out_dtype or cast))
    if len(job.sources) != len(config.models):
        raise ValueError("A model in a recipe is one path, not a pattern.")
    if config.unites:
        _check_union(job.template, job.sources[1:])
    dtypes = [
        {each.form.dtype for each in source.entries.values() if each.form.dtype.is_floating_point}
        for source in job.sources
    ]
    if job.dtype is None and any(each != dtypes[0] for each in dtypes):
        job.dtype = functools.reduce(torch.promote_types, (each for each in set().union(*dtypes) if each.itemsize > 1))
    if seed is not None and "seed" not in config.recipe.method.options:
        raise ValueError(f"The method {config.recipe.name!r} has no seed.")
    recipe, model = (
        config.recipe.seeded(config.seed if seed is None else seed),
        Model([name] for name in job.template.main()),
    )
    if config.layers is not None and {config.layers} != (counts := model.layer_counts):
        raise ValueError(
            f"The recipe's layer_range is [0, {config.layers}], and {job.template.path} has "
            f"{' and '.join(map(str, sorted(counts))) or 'no'} layers. Only slices of whole models are supported."
        )
    globs = dict.fromkeys(glob for columns in recipe.settings.values() for each in columns for glob, _ in each)
    job.notes += [
        *config.notes,
        *(f"The filter {glob[1:-1]!r} matches no tensor." for glob in globs if not model.has(glob)),
    ]
    job.files["mergekit_config.yml"] = config.text
    recorded = recipe.described()
    if recipe.method.based and "weights" in recorded:
        recorded["weights"] = ["base", *recorded["weights"]]
    return job.combine(lambda rows: Merge(recipe, rows, job.template, cast), recorded)
