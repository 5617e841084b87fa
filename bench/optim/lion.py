"""Lion."""

import functools

from ..harness import job
from .sides import builtin

job("Lion step", targets=2.5)(functools.partial(builtin, name="Lion", states=1))
