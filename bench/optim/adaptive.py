"""Adagrad, RMSprop and Adadelta."""

from __future__ import annotations

import functools

from ..harness import job
from .sides import LR, builtin

job("Adagrad step")(functools.partial(builtin, name="Adagrad", states=1))
job("RMSprop step", targets=2.5)(functools.partial(builtin, name="RMSprop", states=1))
job("Adadelta step", targets=2.5)(functools.partial(builtin, name="Adadelta", states=2, lr=300 * LR))
