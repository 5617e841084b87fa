"""The names of an optimizer's parameters, and the param groups that {glob: value} hyperparameters make."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..memory.layout import Layout, Segment
from ..rules.rule import per_parameter
from .following import Names

Combination = tuple[str, ...]  # the glob that a parameter matches in each hyperparameter that has globs


def members(groups: Iterable[Mapping[str, Any]]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def known_names(optimizer: Any) -> Names:
    """The names that came with the parameters, or else their model's."""
    given: Names = {}
    for group in optimizer.param_groups:
        for parameter, name in zip(group["params"], group.get("param_names", ())):
            given.setdefault(parameter, []).append(name)
    return given | optimizer._model.names


def unique_names(parameters: Iterable[Tensor], known: Names) -> list[str]:
    """A name for each: its first, or else its position."""
    names = [known.get(parameter, [str(position)])[0] for position, parameter in enumerate(parameters)]
    repeated = {name for name, count in collections.Counter(names).items() if count > 1}
    return [f"{name}#{position}" if name in repeated else name for position, name in enumerate(names)]


def layout_of(parameters: Sequence[Tensor], known: Names) -> Layout:
    return Layout.of(
        Segment(name, (), (), torch.float32, torch.device("cpu"), aliases=tuple(known.get(parameter, ())[1:]))
        for parameter, name in zip(parameters, unique_names(parameters, known))
    )


class Globs:
    """The hyperparameters of one group that are {glob: value}, and the param group made for each combination."""

    def __init__(self, values: dict[str, dict[str, Any]], homes: dict[Combination, int]) -> None:
        self.values, self.homes = values, homes

    @classmethod
    def of(cls, group: Mapping[str, Any], options: Mapping[str, Any]) -> Globs:
        return cls({name: value for name, value in group.items() if type(value) is dict and name in options}, {(): 0})

    def _chosen(self, combination: Combination) -> dict[str, Any]:
        return {name: globs[glob] for (name, globs), glob in zip(self.values.items(), combination)}

    def split(self, group: dict[str, Any], everything: Sequence[Tensor], known: Names) -> list[dict[str, Any]]:
        if not self.values:
            return [group]
        position = {parameter: index for index, parameter in enumerate(dict.fromkeys(everything))}
        if not any(map(known.__contains__, position)) and not self._positional():
            raise ValueError(
                f"{next(iter(self.values))}= has globs, and these parameters came without names. Give the optimizer "
                'the model itself. With the Hugging Face Trainer, add "params": model to the optimizer\'s keywords.'
            )
        indices = [position[parameter] for parameter in group["params"]]
        chosen, combinations = per_parameter(layout_of(list(position), known), self.values, indices)
        self.homes = {combination: number for number, combination in enumerate(combinations)}
        lists = [key for key in ("params", "param_names") if key in group]
        return [
            group
            | self._chosen(combination)
            | {key: [item for item, its in zip(group[key], chosen) if its == number] for key in lists}
            for number, combination in enumerate(combinations)
        ]

    def _positional(self) -> bool:
        """Whether each glob can be meant for the positions that stand in for names."""
        return all(set(glob) <= set("0123456789*?[]!-") for globs in self.values.values() for glob in globs)

    def _combinations(self, parameters: Sequence[Tensor], known: Names) -> list[Combination]:
        if not (self.values and parameters):
            return [()] * len(parameters)
        layout, matched = layout_of(parameters, known), {name: dict[str, Any]() for name in self.values}
        for name, globs in self.values.items():
            for glob, value in globs.items():
                with contextlib.suppress(ValueError):
                    layout.matching(glob)
                    matched[name][glob] = value
        chosen, combinations = per_parameter(layout, matched)
        return [combinations[number] for number in chosen]

    def admit(self, optimizer: Any, parameters: Sequence[Tensor], known: Names) -> list[int]:
        """The number of the group for each parameter that the model has gained, which is made if there is none."""
        groups, combinations = optimizer.param_groups, self._combinations(parameters, known)
        made = {
            each: optimizer.defaults | self._chosen(each) | {"params": []}
            for each in combinations
            if self.homes.get(each, len(groups)) >= len(groups)
        }
        for parameter, each in zip(parameters, combinations):
            optimizer._check((made.get(each) or groups[self.homes[each]]) | {"params": [parameter]})
        for each, group in made.items():
            self.homes[each] = len(groups)
            groups.append(group)
        return [self.homes[each] for each in combinations]

    def find_homes(self, groups: Sequence[Mapping[str, Any]], known: Names) -> None:
        """After a state dict has moved parameters between groups."""
        numbers = {p: number for number, group in enumerate(groups) for p in group["params"] if p in known}
        with contextlib.suppress(ValueError):
            self.homes = dict(reversed(list(zip(self._combinations(list(numbers), known), numbers.values()))))
