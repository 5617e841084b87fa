"""Keeps an optimizer that was given a model on the parameters that the model has now."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _runtime
from ..memory.layout import plain_name
from ..memory.modules import Contents, never
from ..model.params import FlatParams

# The names of each parameter. A tied one has several.
Names = dict[Tensor, list[str]]


def _names(contents: Contents) -> Names:
    names: Names = {}
    for name, tensor in contents.named.items():
        if name not in contents.buffers:
            names.setdefault(tensor, []).append(name)
    return names


def _layers(module: nn.Module, names: Names) -> dict[str, nn.Module]:
    """The layer that holds each name."""
    return {name: functools.reduce(getattr, name.split(".")[:-1], module) for each in names.values() for name in each}


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


class Followed:
    """The module that an optimizer was given, if any, and where each of its parameters was last seen."""

    def __init__(self, module: nn.Module | None, names: Names, layers: Mapping[str, nn.Module], whole: bool) -> None:
        """`whole`: the optimizer is for all of the module, and so for the parameters that it gains."""
        self.module, self.names, self.layers, self.whole = module, names, layers, whole
        self.guard = _runtime.Guard([], [], None) if module is None else never()
        # A layer that comes back finds its group and state, as it would with torch's optimizers.
        self._left: Any = WeakIdKeyDictionary()
        self.gained: dict[Tensor, bool] = {}

    @classmethod
    def of(cls, params: Any) -> tuple[Followed, Any]:
        """Also returns `params` in a form that torch's optimizers take."""
        module, names = params if isinstance(params, nn.Module) else None, {}
        if isinstance(params, FlatParams):
            weights = params._weights
            segments, module = weights.check().segments, getattr(weights, "module", None)
            names = {tensor: [s.name, *s.aliases] for tensor, s in zip(weights.objects, segments)}
            params = list(names)
        if module is None:
            return cls(None, names, {}, False), params
        names = _names(Contents(module))
        return cls(module, names, _layers(module, names), params is module), list(names) if params is module else params

    def keep_up(self, optimizer: Any, claimed: Sequence[Tensor] = ()) -> None:
        """`claimed` are about to get a group of their own."""
        if self.module is None or self.guard.holds():
            return
        contents = Contents(self.module)
        names = _names(contents)
        if [(id(p), each) for p, each in names.items()] != [(id(p), each) for p, each in self.names.items()]:
            layers = _layers(self.module, names)
            self._follow(optimizer, names, layers, set(claimed))
            self.names, self.layers = names, layers
            if optimizer._bound:
                optimizer._bound.guard = never()
        self.guard = contents.guard

    def _forebears(self, names: Names, layers: Mapping[str, nn.Module]) -> dict[Tensor, tuple[Tensor, bool]]:
        """For each new parameter that took another's place: that one, and whether both were in the same layer."""
        fresh = {name: p for p, each in names.items() if p not in self.names and p not in self._left for name in each}
        by_layer = {(id(layers[name]), _leaf(name)): p for name, p in fresh.items()}
        by_name = {plain_name(name): p for name, p in fresh.items()} | fresh
        present, known = set(map(id, layers.values())), set(map(id, self.layers.values()))
        settled = {p for name, p in fresh.items() if id(layers[name]) in known}
        found: dict[Tensor, tuple[Tensor, bool]] = {}
        for old, its_names in self.names.items():
            # One that has lost no name has at most moved, and what stands in its place is unrelated to it.
            for name in its_names if len(names.get(old, ())) < len(its_names) else ():
                layer = id(self.layers.get(name))
                if layer in present:
                    heir = by_layer.get((layer, _leaf(name)))
                else:
                    heir = by_name.get(name, by_name.get(plain_name(name)))
                    heir = None if heir in settled else heir
                if heir is not None:
                    found.setdefault(heir, (old, layer in present))
        return found

    def _follow(self, optimizer: Any, names: Names, layers: Mapping[str, nn.Module], claimed: set[Tensor]) -> None:
        """A parameter is known by identity, else by its place in its layer, else by its name."""
        groups, state = optimizer.param_groups, optimizer.state
        held = {p: number for number, group in enumerate(groups) for p in group["params"]}
        forebears = self._forebears(names, layers)
        newcomers = [p for p in names if p not in self.names and p not in held and p not in claimed]
        joining = {p: self._left[p] for p in newcomers if p in self._left and self._left[p][0] < len(groups)}
        passed_on = set()
        for heir in newcomers:
            old, same_layer = forebears.get(heir, (None, False))
            if old is not None and old in held:
                entry = state.get(old) if old in state and old.shape == heir.shape else None
                # Reloading a whole model must not need a second copy of the state.
                if same_layer and old not in names and old not in passed_on:
                    passed_on.add(old)
                else:
                    entry = copy.deepcopy(entry)
                joining[heir] = held[old], entry
        gained = [p for p in newcomers if self.whole and p not in joining and p not in forebears]
        joining |= {p: (number, None) for p, number in zip(gained, optimizer._globs.admit(optimizer, gained, names))}

        self.gained = {p: True for p in (*self.gained, *gained) if p in names}
        for old in [p for p in held if p in self.names and p not in names]:
            number, entry = held.pop(old), state.pop(old, None)
            if old not in passed_on:
                self._left[old] = number, entry
        for p, (number, entry) in joining.items():
            held[p] = number
            self._left.pop(p, None)
            if entry:
                state[p] = entry
        # In the model's order, which a new optimizer would have too.
        order = {p: position for position, p in enumerate(names)}
        for number, group in enumerate(groups):
            members = [p for p in held if held[p] == number]
            group["params"][:] = sorted(members, key=lambda p: order.get(p, len(order)))
            if "param_names" in group:
                group["param_names"] = [names.get(p, [""])[0] for p in group["params"]]

    def release(self, optimizer: Any, claimed: list[Tensor]) -> None:
        """A parameter that the model gained may still be given a group of its own."""
        moving = {p for p in claimed if self.gained.pop(p, None)}
        for group in optimizer.param_groups if moving else ():
            group["params"][:] = [p for p in group["params"] if p not in moving]
