"""An option's value for each tensor: one number, numbers by glob, or numbers by layer."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ..memory.layout import plain_name

Ramp = tuple[float, ...]  # values at even distances from the first layer to the last
Setting = tuple[tuple[str, Ramp], ...]  # a tensor takes the ramp of the first glob that matches it
_LAYER = re.compile(r"(?P<stack>(?:.*?[./])??)(?P<index>\d+)[./]")


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, Mapping)) and getattr(value, "ndim", 1) > 0


def ramp(option: str, value: Any) -> Ramp:
    try:
        found = tuple(map(float, value)) if _is_list(value) else (float(value),)
    except (TypeError, ValueError, OverflowError):
        found = ()
    if not found:
        raise ValueError(f"{option} takes a number, or a list of them by layer; got {reprlib.repr(value)}.")
    if not all(map(math.isfinite, found)):
        raise ValueError(f"The {option} must be finite; got {next(v for v in found if not math.isfinite(v))}.")
    return found


def setting(option: str, value: Any) -> Setting:
    """From a number, a list by layer, or a dict from globs to these."""
    globs = value if isinstance(value, Mapping) else {"*": value}
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise ValueError(f"A dict for {option} needs globs as its keys, as in {{'*mlp*': 0.5, '*': 1}}.")
    return tuple((glob, ramp(option, each)) for glob, each in globs.items())


def per_source(option: str, value: Any, count: int) -> tuple[Setting, ...]:
    """As `setting`, but the outermost list has an item for each source."""

    def items(each: Any) -> list[Any]:
        found = list(each) if _is_list(each) else [each] * count
        if len(found) != count:
            raise ValueError(
                f"There are {len(found)} {'densities' if option == 'density' else option} for {count} sources."
            )
        return found

    if isinstance(value, Mapping):
        columns = {glob: items(each) for glob, each in value.items()}
        value = [{glob: column[source] for glob, column in columns.items()} for source in range(count)]
    return tuple(setting(option, each) for each in items(value))


def constant(found: Setting) -> float | None:
    """Its value, if that is the same for every tensor."""
    return found[0][1][0] if len(found) == 1 and found[0][0] == "*" and len(found[0][1]) == 1 else None


def as_given(found: Setting) -> Any:
    """The shortest value that `setting` makes it from."""
    globs: dict[str, Any] = {}
    for glob, values in found:
        globs.setdefault(glob, values[0] if len(values) == 1 else list(values))
    return globs["*"] if list(globs) == ["*"] else globs


class Model:
    """What a setting needs to know of a whole model, since a merge may see only some of its tensors at a time."""

    def __init__(self, tensors: Iterable[Sequence[str]], statistics: Iterable[str] = ()) -> None:
        """`tensors` has the names of each, of which a tied one has several."""
        self.statistics = frozenset(statistics)
        self._names: dict[str, tuple[str, ...]] = {}
        self._last: dict[str, int] = {}
        for names in tensors:
            spellings = tuple(dict.fromkeys((*map(plain_name, names), *names)))
            self._names |= dict.fromkeys(spellings, spellings)
            for layer in filter(None, map(_LAYER.match, spellings)):
                self._last[layer["stack"]] = max(self._last.get(layer["stack"], 0), int(layer["index"]))

    def _spellings(self, name: str) -> tuple[str, ...]:
        return self._names.get(name) or self._names.get(plain_name(name), (name,))

    def _matches(self, glob: str) -> Callable[[str], bool]:
        return lambda name: name == glob or fnmatchcase(name, glob)

    def has(self, glob: str) -> bool:
        return any(map(self._matches(glob), self._names))

    @property
    def layer_counts(self) -> set[int]:
        """How many layers each stack has."""
        return {last + 1 for last in self._last.values()}

    def depth(self, name: str) -> float:
        """From 0 in a stack's first layer to 1 in its last or only one. As in mergekit, 0 outside the layers."""
        if not (layer := _LAYER.match(self._spellings(name)[0])):
            return 0.0
        last = self._last.get(layer["stack"])
        return int(layer["index"]) / last if last else 1.0

    def value(self, option: str, found: Setting, name: str) -> float:
        for glob, values in found:
            if glob == "*" or any(map(self._matches(glob), self._spellings(name))):
                if len(values) == 1:
                    return values[0]
                return float(np.interp(self.depth(name) * (len(values) - 1), range(len(values)), values))
        raise ValueError(f"{option} has no value for {name!r}. End it with one for all other tensors, under '*'.")

    def check(self, option: str, found: Setting) -> None:
        for glob, values in found:
            if not self.has(glob):
                some = ", ".join(list(self._names)[:3])
                raise ValueError(f"{glob!r} in {option} matches no tensor. The names start with {some}.")
            if len(values) > 1 and not self._last:
                raise ValueError(f"{option} has values by layer, and no name has a number, as in 'layers.0.weight'.")
