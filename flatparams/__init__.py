"""A model's parameters as one buffer, so that updates, averages and snapshots are each one kernel."""

import importlib
from typing import TYPE_CHECKING, Any

# The runtime must be loaded after torch, so that it shares torch's OpenMP threads.
import torch  # noqa: F401

from .averaging.average import average
from .averaging.ema import EMA
from .execution.engines import engine
from .model.each import each
from .model.params import FlatParams, flatten
from .rules.rule import PerParameter, Rule, rule
from .rules.state import shared, state
from .tracing.errors import RuleError
from .tracing.functions import orthogonalize, total
from .vectors.indexing import Index
from .vectors.vector import Snapshot, Vector

if TYPE_CHECKING:
    from . import checkpoints, distributed, optim
    from .averaging.batchnorm import update_bn
    from .averaging.posthoc import posthoc_ema
    from .averaging.soup import greedy_soup
    from .averaging.swa import SWA
    from .ensemble.ensemble import Ensemble
    from .merging.merge import merge
    from .vectors.pruning import prune_

__version__ = "0.1.0"
__all__ = [
    "EMA",
    "SWA",
    "Ensemble",
    "FlatParams",
    "Index",
    "PerParameter",
    "Rule",
    "RuleError",
    "Snapshot",
    "Vector",
    "average",
    "checkpoints",
    "distributed",
    "each",
    "engine",
    "flatten",
    "greedy_soup",
    "merge",
    "optim",
    "orthogonalize",
    "posthoc_ema",
    "prune_",
    "rule",
    "shared",
    "state",
    "total",
    "update_bn",
]

# Imported on first use, to keep `import flatparams` short.
_PACKAGES = ("checkpoints", "distributed", "optim")
_MODULES = {
    "Ensemble": ".ensemble.ensemble",
    "SWA": ".averaging.swa",
    "greedy_soup": ".averaging.soup",
    "merge": ".merging.merge",
    "posthoc_ema": ".averaging.posthoc",
    "prune_": ".vectors.pruning",
    "update_bn": ".averaging.batchnorm",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module 'flatparams' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
