"""Merges of fine-tunes that are in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ..averaging import kinds
from ..averaging.lora import Updates, fit, read_updates, updates_of
from ..averaging.sources import combining, kept, readable
from ..compat.dynamo import untraced
from ..memory.operand import DictOperand, Operand
from ..vectors import coercion
from ..vectors.vector import snapshot_of
from .recipe import Recipe, model_of
from .settings import Model


def _fitted(recipe: Recipe, model: Model, target: Operand, updates: Sequence[Updates]) -> dict[str, Tensor]:
    """LoRA factors for the merge of these updates, of which a base's are first."""
    based, factors = recipe.method.based, recipe.method.factors

    def dense(name: str, tensors: Sequence[Tensor]) -> Tensor:
        result = tensors[0].new_empty(tensors[0].shape)
        out, *inputs = (DictOperand({name: each}) for each in (result, *tensors))
        recipe.apply(model, out, inputs[0] if based else None, inputs[based:])
        return result

    if factors is None:
        return fit(target, updates, dense=dense, lead=based)
    return fit(target, updates, lambda name: factors(recipe.values(model, [name]))[0].tolist(), lead=based)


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
    lora: str | None = None,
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
    lora: needed if there are LoRA factors. "updates" gives the best fit, at the same rank, to the merge of the
        adapters' updates. "factors" merges the factors as any other weight.
    out: a module, Vector or state dict to write to and return; it may be a source or the base. By default, a Snapshot.

    >>> base, a, b = ({"w": torch.tensor(w)} for w in ([0.0, 0, 0, 0], [4.0, 3, 1, 0], [2.0, -5, 0, 1]))
    >>> fp.merge([a, b], "ties", base=base, density=0.5)["w"]
    tensor([ 3., -5.,  0.,  0.])
    """
    coercion.require_several(sources, "merge")
    yielded: list[Updates] = []
    if isinstance(sources, Iterator):
        copies = []
        for source in sources:
            copies.append(kept(source))
            # A copy does not know its adapters' scales.
            yielded += [updates_of(lora, readable(source))] if lora else []
        sources = copies
    sources = list(sources)
    recipe = Recipe.of(method, len(sources), base is not None, weights, density, t, normalize, seed)
    target, operands, exact = combining(sources if base is None else [base, *sources], out)
    settle, model = kinds.settling(target, operands), model_of(operands[-1].layout)
    updates = read_updates(lora, target, operands)
    fitted = updates and _fitted(recipe, model, target, updates[: len(updates) - len(yielded)] + yielded)
    recipe.apply(model, target, None if base is None else operands[0], operands[-len(sources) :], exact=exact)
    if settle:
        settle()
    if fitted:
        kinds.write(target, fitted)
    return snapshot_of(target) if out is None else out  # type: ignore[arg-type]
