"""Adagrad, RMSprop and Adadelta."""

from __future__ import annotations

import functools

from ..harness import job
from .sides import builtin

job("Adagrad step")(functools.partial(builtin, name="Adagrad", states=1))
for _name, _states in {
    "RMSprop": 1,
    "Adadelta": 2,
}.items():
    job(f"{_name} step", targets=2.5)(functools.partial(builtin, name=_name, states=_states))
