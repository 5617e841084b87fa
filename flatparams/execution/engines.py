"""Which engine runs a segment."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..kernels.cuda import engine as cuda
from ..kernels.ir import STORAGE

_CHOICES = ("auto", "eager", "triton")
_chosen = os.environ.get("FLATPARAMS_ENGINE", "auto")
# Each holds `plans` that were made for the engine of the time.
routines: weakref.WeakSet[Any] = weakref.WeakSet()


def _validate(name: str) -> None:
    if name not in _CHOICES:
        raise ValueError(f"There is no engine {name!r}; choose from {', '.join(_CHOICES)}.")
    if name == "triton" and not (cuda.available() and cuda.interpreted()):
        raise ValueError("The 'triton' engine runs CPU tensors in Triton's interpreter. Set TRITON_INTERPRET=1.")


def choose(device: torch.device, dtypes: Iterable[torch.dtype]) -> str:
    _validate(_chosen)
    if _chosen == "eager" or not STORAGE.keys() >= set(dtypes):
        return "eager"
    if device.type == "cpu":
        return "cuda" if _chosen == "triton" else "cpu"
    return "cuda" if device.type == "cuda" and cuda.compiles_for(device) else "eager"


def _switch(name: str) -> None:
    global _chosen
    _chosen = name
    for routine in list(routines):
        routine.plans.clear()


@contextmanager
def engine(name: str) -> Iterator[None]:
    """Runs every rule in the block, in all threads, on another engine. For finding faults, not for speed.

    "eager" uses plain torch operations. "triton" runs the GPU kernels on CPU tensors in Triton's interpreter.
    """
    _validate(name)
    previous = _chosen
    _switch(name)
    try:
        yield
    finally:
        _switch(previous)
