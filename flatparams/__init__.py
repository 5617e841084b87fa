"""A model's parameters as one buffer, so that updates, averages and snapshots are each one kernel."""

# The runtime must come after torch, so that it shares torch's OpenMP threads.
import torch  # noqa: F401

from . import optim
from .averaging import EMA, average
from .engines import engine
from .indexing import Index
from .params import FlatParams, flatten
from .rules import PerParameter, Rule, rule
from .tracing.errors import RuleError
from .tracing.functions import total
from .vector import Snapshot, Vector

__version__ = "0.1.0"
__all__ = [
    "EMA",
    "FlatParams",
    "Index",
    "PerParameter",
    "Rule",
    "RuleError",
    "Snapshot",
    "Vector",
    "average",
    "engine",
    "flatten",
    "optim",
    "rule",
    "total",
]
