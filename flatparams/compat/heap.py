"""Finds live objects to which nothing that we are given refers."""

from __future__ import annotations

import gc
import itertools
import operator
from typing import Any


def of_types(items: list[Any], kinds: Any) -> list[Any]:
    types = list(map(type, items))
    wanted = {kind for kind in set(types) if issubclass(kind, kinds)}
    return list(itertools.compress(items, map(wanted.__contains__, types)))


def since(older: object) -> list[Any]:
    """At least the objects that are younger than `older`. The two young generations hold some thousands in all."""
    objects: list[Any] = []
    for generation in (0, 1):
        # Not in place: the list is young too, and one that held itself would keep all these until a collection.
        objects = objects + gc.get_objects(generation)
        if any(map(operator.is_, objects, itertools.repeat(older))):
            return objects
    return gc.get_objects()


def instances(kind: type, older: object) -> list[Any]:
    """The live instances of `kind`, of which at least those are found that are as young as `older`."""
    objects = gc.get_objects()
    if not any(map(operator.is_, objects, itertools.repeat(older))):
        # gc.freeze() has hidden `older`, and so perhaps them. Garbage goes first, or it would be frozen too.
        del objects
        gc.collect()
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return of_types(objects, kind)
