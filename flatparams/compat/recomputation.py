"""Notices reentrant activation checkpoints.

They set no hooks, and finding one in a graph would take a Python loop over all its nodes, on every call.
"""

from __future__ import annotations

import functools
import sys

from .lookup import changed, private

_MODULE = "torch.utils.checkpoint"
# What a checkpoint raises through the forward once it has recomputed enough.
RECOMPUTED = private(f"{_MODULE}:_StopRecomputationError", ())


@functools.cache
def _node_class() -> type:
    kind = private(f"{_MODULE}:CheckpointFunction._backward_cls", None)
    if kind is not None:
        before, _node = sys.getrefcount(kind), kind()
        if sys.getrefcount(kind) > before:
            return kind
    raise changed(f"{_MODULE}.CheckpointFunction._backward_cls", "notice activation checkpointing in a model")


def reentrant_checkpoints() -> int:
    """Goes up with each reentrant checkpoint in a graph, since each node refers to its class."""
    return sys.getrefcount(_node_class()) if _MODULE in sys.modules else 0
