"""Runs an unmodified module on other tensors than its own, differentiably."""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.layers import weight_caches
from ..compat.recomputation import reentrant_checkpoints
from ..compat.transforms import saved_tensors_hooks
from .keepers import Keepers

_CHECKPOINTED = (
    "The model uses activation checkpointing or other saved-tensor hooks. Backward would recompute it with its own "
    "weights, not with the ones that this call stands in for them. Turn that off, or checkpoint the whole call."
)
_REENTRANT = "A reentrant checkpoint would send gradients to the members, not to ens.stacked. Pass use_reentrant=False."


class Substitution:
    """The places where modules keep some tensors. Others stand in for them while `call` runs."""

    _keepers: Keepers | None = None
    _search: Callable[[], Keepers]

    def __init__(self, places: Iterable[tuple[Any, str, int]], caches: Iterable[tuple[Any, str]] = ()) -> None:
        """A place is a registry, a key, and the index of the tensor for it. `caches` are only put back afterwards."""
        places = list(places)
        restored = [place[:2] for place in places] + list(caches)
        self.registries, self.keys = [registry for registry, _ in restored], [key for _, key in restored]
        self.indices = [index for _, _, index in places]

    @classmethod
    def of(cls, root: nn.Module, tensors: Sequence[Tensor], stand_ins: Iterable[int] | None = None) -> Substitution:
        """Every place of each of `tensors`, so that tied weights stay tied. `stand_ins` index what `call` is given."""
        indices = dict(zip(map(id, tensors), stand_ins or range(len(tensors))))
        modules = list(root.modules())
        places = (
            (registry, key, indices[id(tensor)])
            for module in modules
            for registry in (module._parameters, module._buffers)
            for key, tensor in registry.items()
            if id(tensor) in indices
        )
        # An RNN remembers the weights of its last call, which would keep that call's graph alive.
        made = cls(places, ((vars(module), key) for module in modules for key in weight_caches(module)))
        made._search = functools.partial(Keepers, modules, indices)
        made._keepers = made._search()
        return made

    @property
    def reads_globals(self) -> bool:
        return self._keepers is not None and self._keepers.reads_globals

    def _put(self, values: Iterable[Any]) -> None:
        deque(map(operator.setitem, self.registries, self.keys, values), maxlen=0)

    def stands(self, tensors: Sequence[Tensor]) -> bool:
        """Within `call`, whether `tensors` are still in place. A forward may assign to a buffer."""
        found = map(operator.getitem, self.registries, self.keys)
        return all(map(operator.is_, found, map(tensors.__getitem__, self.indices)))

    def call(
        self,
        tensors: Sequence[Tensor],
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        same_values: bool = False,
    ) -> Any:
        """With `same_values`, the module's own tensors can serve a checkpoint that recomputes only activations."""
        if self._keepers and not self._keepers.guard.holds():
            self._keepers = self._search()
        if self._keepers and self._keepers.places:
            function = self._keepers.holding(tensors)(function)
        own = list(map(operator.getitem, self.registries, self.keys))
        try:
            self._put(map(tensors.__getitem__, self.indices))
            if not torch.is_grad_enabled():
                return function(*args, **kwargs)
            return _uncheckpointed(function, args, kwargs, same_values)
        finally:
            self._put(own)


def _uncheckpointed(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], hooks: bool) -> Any:
    if saved_tensors_hooks(True) is not None:
        # The caller checkpoints the whole call, so the substitution is recomputed too.
        return function(*args, **kwargs)
    before = reentrant_checkpoints()
    with nullcontext() if hooks else torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTED):
        result = function(*args, **kwargs)
    if before and reentrant_checkpoints() > before:
        raise RuntimeError(_REENTRANT if hooks else _CHECKPOINTED)
    return result
