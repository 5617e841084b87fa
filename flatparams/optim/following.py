"""Keeps an optimizer that was given a model on the parameters that the model has now."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .. import _runtime
from ..compat import fsdp
from ..memory.layout import plain_name
from ..memory.modules import Contents
from ..model.params import FlatParams


class Followed:
    """The module that an optimizer was given, if any, and the name of each parameter that came from it."""

    def __init__(self, module: nn.Module | None, names: dict[Tensor, str]) -> None:
        self.module, self.names = module, names
        self._guard: _runtime.Guard | None = None

    @classmethod
    def of(cls, params: Any) -> Followed:
        if isinstance(params, nn.Module):
            fsdp.reshard(params)
            return cls(params, {parameter: name for name, parameter in params.named_parameters()})
        if isinstance(params, FlatParams):
            names = params.names
            return cls(getattr(params._weights, "module", None), dict(zip(params._weights.objects, names)))
        return cls(None, {})

    def keep_up(self, optimizer: torch.optim.Optimizer) -> None:
        if self.module is not None and not (self._guard and self._guard.holds()):
            self.follow(optimizer)

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Takes up the parameters that the names point to now, each with the state of its predecessor."""
        if self.module is None:
            return
        contents = Contents(self.module)
        # A wrapper may have renamed a parameter, with or without replacing it.
        by_identity = {parameter: name for name, parameter in reversed(contents.named.items())}
        by_plain_name = {plain_name(name): name for name in contents.named}
        names = {}
        for old, name in self.names.items():
            found = name if name in contents.named else by_identity.get(old) or by_plain_name.get(plain_name(name))
            if found is None:
                raise ValueError(f"The model no longer has a parameter {name!r}. Make a new optimizer.")
            names[old] = found
        new = {old: contents.named[name] for old, name in names.items() if contents.named[name] is not old}
        for group in optimizer.param_groups if new else ():
            group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]
        optimizer.state.update({new[old]: optimizer.state.pop(old) for old in new if old in optimizer.state})
        self.names = {new.get(parameter, parameter): name for parameter, name in names.items()}
        self._guard = contents.guard
