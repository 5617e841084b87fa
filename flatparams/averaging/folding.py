"""The average of a weight whose pruning mask, normalization or other parametrization has been folded into it."""

from __future__ import annotations

import torch
from torch import Tensor

from .kinds import Kinds
from .lineage import Lineage
from .spectral import Read, Spectral


def folded(name: str, now: Lineage, earlier: Lineage, average: Read, kinds: Kinds | None) -> Tensor | None:
    """What the layer computed from its averaged tensors, if the new name `name` stands for several old ones."""
    old, weight = earlier.tensors, now.tensors[name].detach()

    def had(*suffixes: str) -> bool:
        return all(name + each in old and earlier.owners[name + each] is now.owners[name] for each in suffixes)

    def read(key: str) -> Tensor:
        return average(key).to(weight.device)

    def spectral(weights: set[str]) -> list[Spectral]:
        return [each for each in (kinds.spectral if kinds else ()) if weights.issuperset(each.weights)]

    if had("_orig", "_mask"):
        # The model may have been pruned further since the average last saw its mask.
        return read(f"{name}_orig") * read(f"{name}_mask") * (weight != 0)
    if had("_g", "_v"):
        length, direction = read(f"{name}_g"), read(f"{name}_v")
        return direction * length / direction.square().sum_to_size(length.shape).sqrt()
    for each in spectral({f"{name}_orig"}) if had("_orig") else ():
        return read(f"{name}_orig") / each.norm(read)
    owner, dot, leaf = name.rpartition(".")
    head = f"{owner}{dot}parametrizations.{leaf}."
    chain = earlier.owners.get(f"{head}original", earlier.owners.get(f"{head}original0"))
    if chain is None or chain in now.owners.values():
        return None
    # Another layer may have moved to this name.
    if any(tensor is now.tensors[name] and not key.startswith(head) for key, tensor in old.items()):
        return None
    state = {key: read(key).clone() for key in old if key.startswith(head)}
    for each in spectral(set(state)):
        state |= each.vectors(read, old.__getitem__)
    with torch.no_grad():
        result = torch.func.functional_call(chain.eval(), {key[len(head) :]: state[key] for key in state}, ())
    raw = state.get(f"{head}original")
    # Only the values show whether it was removed with leave_parametrized=False.
    if raw is not None and raw.shape == weight.shape:
        return raw if result.shape != raw.shape or raw.dist(weight) < result.dist(weight) else result
    return result
