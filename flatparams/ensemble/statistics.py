"""Lets the gradient of a mixture's shares pass through running statistics.

In eval mode a mixture's output depends on the shares through BatchNorm's mixed mean and variance, for which torch has
no derivative. So each layer gets a weight and a bias that keep their values, and carry that dependence instead.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..compat.layers import RUNNING_NORM
from ..compat.transforms import outside_transforms
from ..model.substitution import Substitution
from .members import Members

_training = operator.attrgetter("training")


class _Group:
    """Layers in eval mode with one device and dtype, whose channels are handled as one vector."""

    def __init__(self, members: Members, layers: Sequence[tuple[str, Any]]) -> None:
        self.layers = [layer for _, layer in layers]
        self.sizes = [len(layer.running_mean) for layer in self.layers]
        self.places = [(layer._parameters, key) for key in ("weight", "bias") for layer in self.layers]
        means, variances = (
            [members.layout.positions[prefix + key] for prefix, _ in layers] for key in ("running_mean", "running_var")
        )
        self.own = [operand.objects[index] for operand in members.operands for index in (*means, *variances)]
        like = self.layers[0].running_mean
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        with torch.inference_mode(False), outside_transforms():
            sizes = torch.tensor(self.sizes, device="cpu")
            self.columns, self.eps = (
                torch.tensor(values, dtype=dtype, device="cpu").repeat_interleave(sizes).to(like.device)
                for values, dtype in ((means, None), ([x.eps for x in self.layers], self.dtype))
            )
            # What a layer without a weight or a bias computes with.
            self.defaults = {
                (id(layer._parameters), key): like.new_full((size,), value)
                for layer, size in zip(self.layers, self.sizes)
                for key, value in (("weight", 1), ("bias", 0))
            }

    def affine(self, shares: Tensor) -> Sequence[Tensor]:
        """Every layer's weight, then every bias. The layers hold the mixture."""
        current = [self.defaults[id(own), key] if own[key] is None else own[key] for own, key in self.places]
        weight, bias = torch.cat(current).to(self.dtype).view(2, -1)
        variance = torch.cat([layer.running_var for layer in self.layers]).to(self.dtype) + self.eps
        shares = shares.to(self.eps)
        shares = shares if shares.shape[1] == 1 else shares.index_select(1, self.columns)
        zeros = (shares - shares.detach())[:, None]
        mean_shift, variance_shift = (zeros * torch.cat(self.own).view(len(shares), 2, -1)).sum(0)
        weight = weight * (variance / (variance + variance_shift)).sqrt()
        bias = bias - mean_shift * weight * variance.rsqrt()
        return torch.cat([weight, bias]).to(current[0].dtype).split_with_sizes(self.sizes * 2)


class Statistics:
    """The first member's layers that keep running statistics."""

    def __init__(self, members: Members) -> None:
        self.members = members
        named = ((f"{name}." if name else "", module) for name, module in members.models[0].named_modules())
        self.layers: dict[str, Any] = {
            prefix: module
            for prefix, module in named
            if isinstance(module, RUNNING_NORM)
            and f"{prefix}running_mean" in members.layout.positions
            and {"weight", "bias"} <= module._parameters.keys()
        }
        self._modes: list[bool] | None = None

    def call(self, shares: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the first member, which holds the mixture. `shares` has one column, or one for each segment."""
        modes = list(map(_training, self.layers.values()))
        if modes != self._modes:
            kinds: dict[Any, list[tuple[str, Any]]] = {}
            for prefix, layer in self.layers.items():
                if not layer.training:
                    dtypes = getattr(layer.weight, "dtype", None), layer.running_mean.dtype
                    kinds.setdefault((layer.running_mean.device, *dtypes), []).append((prefix, layer))
            self._groups = [_Group(self.members, layers) for layers in kinds.values()]
            places = chain.from_iterable(group.places for group in self._groups)
            self._substitution, self._modes = Substitution((*place, i) for i, place in enumerate(places)), modes
        tensors = list(chain.from_iterable(group.affine(shares) for group in self._groups))
        return self._substitution.call(tensors, self.members.models[0], args, kwargs)
