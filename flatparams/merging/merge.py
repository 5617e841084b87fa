"""Merges of fine-tunes that are in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..averaging.kinds import settling
from ..averaging.sources import combining, kept
from ..compat.dynamo import untraced
from ..vectors import coercion
from ..vectors.vector import snapshot_of
from .recipe import Recipe, model_of


@untraced
def merge(
    sources: Iterable[Any],
    method: str = "task_arithmetic",
    *,
    base: Any = None,
    weights: Any = None,
    density: Any = None,
    t: Any = None,
    normalize: bool | None = None,
    seed: int | None = None,
    out: Any = None,
) -> Any:
    """Combines fine-tunes of one model, given as modules, Vectors or state dicts.

    Floating buffers are averaged. Integers, masks, codebooks and quantizers' state are copied from the last source.

    method: "task_arithmetic", "ties", "dare" (or "dare_linear"), "dare_ties" or "model_stock", which need a base;
        "linear", or "slerp" for two sources, which take none.
    base: the model that the sources were fine-tuned from.
    weights: one for each source, or {glob: these}. By default 1.
    density: for TIES and DARE, the share of each tensor's changes that is kept: one number, one for each source, or
        {glob: these}. By default 0.2. A source's weight or density may itself be a list by layer, or {glob: value}.
    t: for SLERP, from 0 at the first source to 1 at the second: a number, a list by layer, or {glob: these}. By
        default 0.5.
    normalize: as in mergekit, whether to divide by the sum of the weights; in TIES, of those whose changes have the
        elected sign. By default only "linear" does, and TIES divides by the number of those changes, as peft does.
    seed: for DARE. Without it, `torch.manual_seed` governs.
    out: a module, Vector or state dict to write to and return; it may be a source or the base. By default, a Snapshot.

    >>> base, a, b = ({"w": torch.tensor(w)} for w in ([0.0, 0, 0, 0], [4.0, 3, 1, 0], [2.0, -5, 0, 1]))
    >>> fp.merge([a, b], "ties", base=base, density=0.5)["w"]
    tensor([ 3., -5.,  0.,  0.])
    """
    coercion.require_several(sources, "merge")
    sources = list(map(kept, sources) if isinstance(sources, Iterator) else sources)
    options = {"weights": weights, "density": density, "t": t, "normalize": normalize, "seed": seed}
    recipe = Recipe.of(method, len(sources), base is not None, **options)
    target, operands, exact = combining(sources if base is None else [base, *sources], out)
    settle, model = settling(target, operands), model_of(operands[0].check())
    recipe.apply(model, target, None if base is None else operands[0], operands[-len(sources) :], exact=exact)
    if settle:
        settle()
    return snapshot_of(target) if out is None else out  # type: ignore[arg-type]
