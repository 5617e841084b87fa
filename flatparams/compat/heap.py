"""Finds live objects to which nothing that we are given refers."""

from __future__ import annotations

import gc
import itertools
import operator
from typing import Any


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
    return [each for each in objects if issubclass(type(each), kind)]
