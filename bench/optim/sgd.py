"""SGD."""

from __future__ import annotations

import functools

from ..harness import job
from .sides import builtin

job("SGD step")(functools.partial(builtin, name="SGD", states=1, momentum=0.9))
