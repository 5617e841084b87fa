"""SGD."""

from __future__ import annotations

import functools

from ..harness import job
from .sides import LR, builtin

job("SGD step")(functools.partial(builtin, name="SGD", states=1, lr=100 * LR, momentum=0.9))
